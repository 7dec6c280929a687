//! Reads `config.json` as transformers does.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use crate::ModelError;
use crate::family::Family;
use crate::files::{CONFIG_FILE, read_json};
use crate::methods::{SUPPORTED, check_method};

/// The largest size that a config may give; products of three stay within a `usize`.
pub(crate) const MAX_SIZE: usize = 1 << 20;
/// The work of compiling grows with the layers, however few bytes ask for them.
pub(crate) const MAX_LAYERS: usize = 512;
/// A step holds a position in 32 bits.
pub(crate) const MAX_POSITIONS: usize = u32::MAX as usize;

/// In a nested config, only these fields of the outer level count.
const OUTER_FIELDS: [&str; 7] = [
    "model_type",
    "quantization",
    "quantization_config",
    "eos_token_id",
    "transformers_weights",
    "vision_config",
    "image_token_id",
];

/// The language model's fields, with its family's defaults filled in and without nulls.
#[derive(Clone, Debug)]
pub struct Config(Map<String, Json>);

impl Config {
    pub const FILE: &str = CONFIG_FILE;

    pub fn read(path: &Path) -> Result<Self, ModelError> {
        let config = Self::of_model(unnested(read_json(path)?)?);
        if config.0.get("quantization").is_some_and(|mlx| mlx.get("bits").is_some()) {
            return Err(ModelError::Unsupported { found: "MLX's quantization".into(), supported: SUPPORTED });
        }
        if let Some(quantization) = config.0.get("quantization_config") {
            check_method(quantization)?;
        }
        Ok(config)
    }

    pub fn max_context(&self) -> Result<usize, ModelError> {
        self.within("max_position_embeddings", 1..=MAX_POSITIONS)
    }

    pub fn to_json(&self) -> Json {
        self.0.clone().into()
    }

    /// A null gets no default: it means that the field follows from others.
    pub fn of_model(fields: Map<String, Json>) -> Self {
        let family = fields.get("model_type").and_then(Json::as_str).and_then(|name| Family::of(name).ok());
        let mut all = family.map(Family::defaults).unwrap_or_default();
        all.extend(fields);
        Self::of_fields(all)
    }

    pub(crate) fn of_fields(mut fields: Map<String, Json>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }

    pub(crate) fn family(&self) -> Result<Family, ModelError> {
        Family::of(&self.required::<String>("model_type")?)
    }

    pub fn has_tower(&self) -> bool {
        self.0.contains_key("vision_config")
    }

    /// The vision tower's fields.
    pub(crate) fn tower(&self) -> Result<Self, ModelError> {
        self.required("vision_config").map(Self::of_fields)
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

    pub(crate) fn within<T>(&self, key: &str, range: RangeInclusive<T>) -> Result<T, ModelError>
    where
        T: DeserializeOwned + Display + PartialOrd,
    {
        let value = self.required(key)?;
        if range.contains(&value) {
            return Ok(value);
        }
        let (least, most) = range.into_inner();
        Err(ModelError::Config(format!("`{key}` is {value}, and must be between {least} and {most}")))
    }

    pub(crate) fn within_or<T>(
        &self,
        key: &str,
        range: RangeInclusive<T>,
        default: T,
    ) -> Result<T, ModelError>
    where
        T: DeserializeOwned + Display + PartialOrd,
    {
        if self.0.contains_key(key) { self.within(key, range) } else { Ok(default) }
    }

    pub(crate) fn size(&self, key: &str) -> Result<usize, ModelError> {
        self.within(key, 1..=MAX_SIZE)
    }

    pub(crate) fn size_or(&self, key: &str, default: usize) -> Result<usize, ModelError> {
        self.within_or(key, 1..=MAX_SIZE, default)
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

/// Each of the two is a key with its size.
pub(crate) fn check_multiple(
    (key, size): (&str, usize),
    (other, divisor): (&str, usize),
) -> Result<(), ModelError> {
    if size.is_multiple_of(divisor) {
        return Ok(());
    }
    Err(ModelError::Config(format!("`{key}` is {size}, which is not a multiple of `{other}`, {divisor}")))
}

/// The fields of `text_config`, if there is one, with those of the outer level that count.
fn unnested(mut outer: Map<String, Json>) -> Result<Map<String, Json>, ModelError> {
    let Some(Json::Object(mut fields)) = outer.remove("text_config") else { return Ok(outer) };
    outer.retain(|_, value| !value.is_null());
    let scales =
        |level: &Map<String, Json>, key: &str| level.get(key).is_some_and(|rope| !rope["factor"].is_null());
    let spellings = ["rope_parameters", "rope_scaling"];
    if let Some(key) = spellings.iter().find(|key| scales(&outer, key))
        && !spellings.iter().any(|key| scales(&fields, key))
    {
        return Err(ModelError::Config(format!(
            "`{key}` lies beside `text_config`, where it has no effect; move its fields into the \
             `rope_parameters` of `text_config`"
        )));
    }
    // A saved LM head wins over this field, so it matters only where there is no other head to take.
    if outer.get("tie_word_embeddings") == Some(&Json::Bool(true)) {
        fields.insert("tie_word_embeddings".into(), true.into());
    }
    fields.extend(outer.into_iter().filter(|(key, _)| OUTER_FIELDS.contains(&key.as_str())));
    Ok(fields)
}
