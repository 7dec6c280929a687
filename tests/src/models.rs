//! Models that have a config and no checkpoint.

use eitri::{Options, Source, WeightSource};
use eitri_ir::{Module, Op, Rope};
use eitri_models::{Config, Definition, ModelError};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir, TempPath};

use crate::api::with;

/// Qwen3.6-27B's config.json with one layer of each kind, and a small vocabulary.
pub fn slice_of_the_27b() -> Value {
    json!({
        "model_type": "qwen3_5", "num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 4100,
        "max_position_embeddings": 262_144, "rms_norm_eps": 1e-6, "hidden_size": 5120, "intermediate_size": 17408,
        "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25, "rope_theta": 1e7,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    })
}

/// The same for Qwen3.6-35B-A3B.
pub fn slice_of_the_35b() -> Value {
    let own = json!({
        "model_type": "qwen3_5_moe", "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2,
        "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    });
    with(slice_of_the_27b(), own)
}

/// One small layer of attention, whose rows choose three of five experts.
pub fn odd_moe() -> Value {
    json!({
        "model_type": "qwen3_5_moe", "num_hidden_layers": 1, "full_attention_interval": 1, "vocab_size": 50,
        "hidden_size": 320, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64,
        "num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 192, "shared_expert_intermediate_size": 64,
    })
}

/// No size is a power of two, or fills a tile.
pub fn odd_hybrid() -> Value {
    json!({
        "model_type": "qwen3_5", "num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 301, "mtp_num_hidden_layers": 1,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "hidden_size": 576, "intermediate_size": 320,
        "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 48, "partial_rotary_factor": 0.25, "rope_theta": 1e4,
        "linear_num_key_heads": 1, "linear_num_value_heads": 4, "linear_key_head_dim": 96, "linear_value_head_dim": 48,
        "linear_conv_kernel_dim": 3,
    })
}

pub fn odd_llama() -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": 2, "vocab_size": 50, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 20, "num_key_value_heads": 1, "head_dim": 80,
        "tie_word_embeddings": true,
    })
}

pub fn compile(config: &Value, numbers: WeightSource, options: Options) -> TempPath {
    let folder = TempDir::new().unwrap();
    let artifact = NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(folder.path().join(Config::FILE), config.to_string()).unwrap();
    eitri::compile(&Source::find(folder.path(), numbers).unwrap(), options, &artifact).unwrap();
    artifact
}

pub fn try_define(config: &Value) -> Result<Definition, ModelError> {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    eitri_models::define_without_checkpoint(&Config::read(file.path())?)
}

pub fn define(config: &Value) -> Module {
    try_define(config).unwrap().module
}

pub fn rope_of(module: &Module) -> Rope {
    let mut nodes = module.functions.iter().flat_map(|function| &function.nodes);
    nodes.find_map(|node| if let Op::Rope(rope) = node.op { Some(rope) } else { None }).unwrap()
}
