//! The methods of quantization whose checkpoints can be read.

use serde_json::Value as Json;

use crate::ModelError;

pub const SUPPORTED: &str = "bf16, f16 or f32, ModelOpt's NVFP4 or FP8, or compressed-tensors' NVFP4";

/// Refuses a `quantization_config` whose tensors would mean something else than we take them to.
pub fn check_method(config: &Json) -> Result<(), ModelError> {
    let refuse = |key: &str| {
        Err(ModelError::Unsupported {
            found: format!("quantization with `{key}`: {:.80}", config[key].to_string()),
            supported: SUPPORTED,
        })
    };
    let known: [(&str, &[&str]); 3] = [
        ("quant_method", &["modelopt", "compressed-tensors"]),
        ("quant_algo", &["NVFP4", "W4A16_NVFP4", "FP8", "MIXED_PRECISION"]),
        ("format", &["nvfp4-pack-quantized", "float-quantized", "mixed-precision", "dense"]),
    ];
    if let Some((key, _)) =
        known.iter().find(|(key, values)| config[key].as_str().is_some_and(|value| !values.contains(&value)))
    {
        return refuse(key);
    }
    if config["transform_config"].as_object().is_some_and(|transforms| !transforms.is_empty()) {
        refuse("transform_config")
    } else {
        Ok(())
    }
}
