//! The methods of quantization whose checkpoints can be read.

use eitri_ir::number::FP8_BLOCK;
use serde_json::{Value as Json, json};

use crate::ModelError;

pub const SUPPORTED: &str = "bf16, f16 or f32, ModelOpt's or compressed-tensors' NVFP4, or FP8 with a scale for each tensor, row or block of 128 x 128";

const KNOWN_VALUES: [(&str, &[&str]); 5] = [
    ("quant_method", &["modelopt", "compressed-tensors", "fp8"]),
    (
        "quant_algo",
        &[
            "NVFP4",
            "W4A16_NVFP4",
            "FP8",
            "FP8_PER_CHANNEL_PER_TOKEN",
            "FP8_PB_WO",
            "FP8_BLOCK_SCALES",
            "MIXED_PRECISION",
        ],
    ),
    ("format", &["nvfp4-pack-quantized", "float-quantized", "mixed-precision", "dense"]),
    ("fmt", &["e4m3"]),
    ("kv_cache_quant_algo", &["FP8", "none"]),
];

/// Refuses a `quantization_config` whose tensors would mean something else than we take them to.
pub fn check_method(config: &Json) -> Result<(), ModelError> {
    check_part(config)?;
    for group in members(&config["config_groups"]) {
        check_part(group)?;
        check_part(&group["weights"])?;
    }
    members(&config["quantized_layers"]).try_for_each(check_part)
}

fn members(object: &Json) -> impl Iterator<Item = &Json> {
    object.as_object().into_iter().flat_map(|object| object.values())
}

/// The whole config, its groups and its layers spell their options alike.
fn check_part(part: &Json) -> Result<(), ModelError> {
    let refuse = |key: &str| {
        Err(ModelError::Unsupported {
            found: format!("quantization with `{key}`: {:.80}", part[key].to_string()),
            supported: SUPPORTED,
        })
    };
    for (key, known) in KNOWN_VALUES {
        if part[key].as_str().is_some_and(|value| !known.contains(&value)) {
            return refuse(key);
        }
    }
    for key in ["weight_block_size", "block_structure"] {
        if !part[key].is_null() && part[key] != json!([FP8_BLOCK, FP8_BLOCK]) {
            return refuse(key);
        }
    }
    if members(&part["transform_config"]).next().is_some() {
        return refuse("transform_config");
    }
    if part["kv_cache_scheme"]["num_bits"].as_u64().is_some_and(|bits| bits != 8) {
        return refuse("kv_cache_scheme");
    }
    Ok(())
}
