//! The families of models, and what transformers assumes where their configs are silent.

use serde_json::{Map, Value as Json, json};

use crate::ModelError;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3_5,
    Qwen3_5Moe,
}

impl Family {
    pub fn of(model_type: &str) -> Result<Self, ModelError> {
        match model_type {
            "llama" => Ok(Self::Llama),
            "qwen2" => Ok(Self::Qwen2),
            "qwen3" => Ok(Self::Qwen3),
            "qwen3_5" | "qwen3_5_text" => Ok(Self::Qwen3_5),
            "qwen3_5_moe" | "qwen3_5_moe_text" => Ok(Self::Qwen3_5Moe),
            other => Err(ModelError::Unsupported {
                found: format!("the model type `{other}`"),
                supported: "`llama`, `qwen2`, `qwen3`, `qwen3_5` and `qwen3_5_moe`, and a definition of your own with `eitri compile --graph`",
            }),
        }
    }

    /// Tools that save only what differs from these are why they matter.
    pub fn defaults(self) -> Map<String, Json> {
        let qwen = json!({
            "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
            "rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 28,
        });
        let hybrid = json!({
            "vocab_size": 248_320, "num_attention_heads": 16, "head_dim": 256, "partial_rotary_factor": 0.25,
            "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "full_attention_interval": 4,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
            "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
        });
        match self {
            Self::Llama => merged([json!({
                "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 2,
            })]),
            Self::Qwen2 => merged([qwen]),
            Self::Qwen3 => merged([qwen, json!({ "head_dim": 128 })]),
            Self::Qwen3_5 => merged([
                hybrid,
                json!({ "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4 }),
            ]),
            Self::Qwen3_5Moe => merged([
                hybrid,
                json!({
                    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
                    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                }),
            ]),
        }
    }
}

/// The fields of some JSON objects, of which the later win.
pub(crate) fn merged(objects: impl IntoIterator<Item = Json>) -> Map<String, Json> {
    let mut all = Map::new();
    for object in objects {
        if let Json::Object(fields) = object {
            all.extend(fields);
        }
    }
    all
}
