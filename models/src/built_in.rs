//! The published dimensions of the models that can be compiled with no checkpoint at hand.

use serde_json::json;

use crate::Config;
use crate::family::merged;

pub const BUILT_IN: [&str; 3] = ["qwen3.6-27b", "qwen3.6-35b-a3b", "qwen3.5-0.8b"];

impl Config {
    pub fn built_in(name: &str) -> Option<Self> {
        let own = match name {
            "qwen3.6-27b" => json!({
                "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17408, "tie_word_embeddings": false,
                "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48,
            }),
            "qwen3.6-35b-a3b" => json!({
                "model_type": "qwen3_5_moe", "num_hidden_layers": 40, "hidden_size": 2048, "tie_word_embeddings": false,
                "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32,
                "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
                "shared_expert_intermediate_size": 512,
            }),
            "qwen3.5-0.8b" => json!({
                "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584, "tie_word_embeddings": true,
                "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16,
            }),
            _ => return None,
        };
        let family = json!({
            "model_type": "qwen3_5", "vocab_size": 248_320, "max_position_embeddings": 262_144, "eos_token_id": 248_044,
            "rms_norm_eps": 1e-6, "full_attention_interval": 4, "mtp_num_hidden_layers": 1,
            "head_dim": 256, "partial_rotary_factor": 0.25, "rope_theta": 1e7,
            "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
        });
        Some(Self::of_model(merged([family, own])))
    }
}
