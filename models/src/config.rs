//! Reads `config.json`.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use crate::ModelError;
use crate::files::{CONFIG_FILE, read_json};
use crate::methods::check_method;

/// The largest size that a config may give; products of three stay within a `usize`.
const MAX_SIZE: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3_5,
}

/// The fields of `config.json`, with those of `text_config` and of RoPE's options lifted to the top.
#[derive(Clone, Debug)]
pub struct Config(Map<String, Json>);

impl Config {
    pub const FILE: &str = CONFIG_FILE;

    pub fn read(path: &Path) -> Result<Self, ModelError> {
        let config = Self::from_fields(read_json(path)?);
        if let Some(quantization) = config.0.get("quantization_config") {
            check_method(quantization)?;
        }
        Ok(config)
    }

    pub fn max_context(&self) -> Result<usize, ModelError> {
        self.required("max_position_embeddings")
    }

    pub fn from_fields(mut fields: Map<String, Json>) -> Self {
        fields.retain(|_, value| !value.is_null());
        for nested in ["text_config", "rope_parameters", "rope_scaling"] {
            if let Some(Json::Object(inner)) = fields.remove(nested) {
                fields.extend(inner.into_iter().filter(|(_, value)| !value.is_null()));
            }
        }
        Self(fields)
    }

    pub(crate) fn family(&self) -> Result<Family, ModelError> {
        match self.required::<String>("model_type")?.as_str() {
            "llama" => Ok(Family::Llama),
            "qwen2" => Ok(Family::Qwen2),
            "qwen3" => Ok(Family::Qwen3),
            "qwen3_5" | "qwen3_5_text" => Ok(Family::Qwen3_5),
            other => Err(ModelError::Unsupported {
                found: format!("the model type `{other}`"),
                supported: "`llama`, `qwen2`, `qwen3` and `qwen3_5`, and a definition of your own with --graph",
            }),
        }
    }

    pub(crate) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ModelError> {
        self.0
            .get(key)
            .map(T::deserialize)
            .transpose()
            .map_err(|error| ModelError::Config(format!("`{key}`: {error}")))
    }

    pub(crate) fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T, ModelError> {
        self.optional(key)?.ok_or_else(|| ModelError::Config(format!("it lacks `{key}`")))
    }

    pub(crate) fn size(&self, key: &str) -> Result<usize, ModelError> {
        match self.required(key)? {
            size @ 1..=MAX_SIZE => Ok(size),
            size => {
                Err(ModelError::Config(format!("`{key}` is {size}, and must be between 1 and {MAX_SIZE}")))
            }
        }
    }

    pub(crate) fn size_or(&self, key: &str, default: usize) -> Result<usize, ModelError> {
        if self.0.contains_key(key) { self.size(key) } else { Ok(default) }
    }

    /// Refuses an option that would change the model's maths, unless it is absent or `allowed`.
    pub(crate) fn only(
        &self,
        key: &str,
        allowed: &[Json],
        supported: &'static str,
    ) -> Result<(), ModelError> {
        match self.0.get(key) {
            Some(value) if !allowed.contains(value) => {
                Err(ModelError::Unsupported { found: format!("`{key}`: {value}"), supported })
            }
            _ => Ok(()),
        }
    }
}
