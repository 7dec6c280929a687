//! Linears as ModelOpt and compressed-tensors store them. The tensors present decide a module's
//! format, since published lists of excluded modules have been wrong.

use std::path::Path;

use eitri_ir::number::{BLOCK, Nvfp4, TensorScale};
use eitri_ir::tensor::{SourceTensor, WeightError};
use safetensors::Dtype;
use serde_json::Value as Json;

use super::{Checkpoint, fault};
use crate::files::read_json;
use crate::methods::{SUPPORTED, check_method};
use crate::{Config, ModelError};

pub const RECIPE_FILE: &str = "hf_quant_config.json";
/// A module may have these tensors beside its weight. Queries are never rounded, so they need no scale.
pub const PARTS: [&str; 9] = [
    "weight_packed",
    "weight_scale",
    "weight_scale_2",
    "weight_global_scale",
    "input_scale",
    "input_global_scale",
    "k_scale",
    "v_scale",
    "q_scale",
];

/// The checkpoint's quantization recipe. It is read only for what the tensors themselves cannot tell.
pub struct Recipe(Json);

impl Recipe {
    pub fn read(folder: &Path) -> Result<Self, ModelError> {
        let own = folder.join(RECIPE_FILE);
        let recipe = if own.exists() {
            read_json::<Json>(&own)?.get("quantization").cloned()
        } else {
            Config::read(&folder.join(Config::FILE))?.optional("quantization_config")?
        };
        let recipe = recipe.unwrap_or_default();
        check_method(&recipe)?;
        Ok(Self(recipe))
    }

    /// Weight-only modules have been published with an `input_scale`, which they must not use.
    fn is_weight_only(&self, module: &str) -> bool {
        [&self.0, &self.0["quantized_layers"][module]].iter().any(|part| part["quant_algo"] == "W4A16_NVFP4")
    }
}

impl Checkpoint {
    pub fn is_quantized(&self) -> bool {
        self.tensors.keys().any(|name| name.ends_with(".weight_scale"))
    }

    pub fn has_input_scales(&self) -> bool {
        let modules = self.tensors.keys().filter_map(|name| name.strip_suffix(".weight_scale"));
        modules
            .into_iter()
            .any(|module| self.scale_of(module, "input_scale").is_ok_and(|scale| scale.is_some()))
    }

    /// A recipe that only casts the cache stores no scales.
    pub fn has_fp8_kv(&self) -> bool {
        let recipe = &self.recipe.0;
        recipe["kv_cache_quant_algo"] == "FP8"
            || recipe["kv_cache_scheme"]["num_bits"] == 8
            || self.tensors.keys().any(|name| name.ends_with(".k_scale"))
    }

    pub(super) fn quantized(
        &self,
        module: &str,
        rows: usize,
        depth: usize,
    ) -> Result<Option<SourceTensor<'_>>, WeightError> {
        let name = |part: &str| format!("{module}.{part}");
        let part = |part: &str, dtype: Dtype, depth: usize| match self.bytes(&name(part), &[rows, depth])? {
            (found, bytes) if found == dtype => Ok(bytes),
            (found, _) => Err(fault(
                &name(part),
                format!("is stored as {found}, not {dtype}; use a checkpoint of {SUPPORTED}"),
            )),
        };
        let scalar = |part: &str| {
            self.scalar(&name(part))?.ok_or_else(|| {
                fault(
                    &name(part),
                    "is not in the checkpoint, and its module is quantized; download it again".into(),
                )
            })
        };
        let (codes, tensor_scale) = match self.tensors.get(&name("weight")).map(|stored| stored.dtype) {
            Some(Dtype::F8_E4M3) => {
                return Ok(Some(SourceTensor::Fp8 {
                    codes: part("weight", Dtype::F8_E4M3, depth)?,
                    scale: scalar("weight_scale")?,
                }));
            }
            Some(Dtype::U8) => ("weight", TensorScale::Multiplier(scalar("weight_scale_2")?)),
            None if self.tensors.contains_key(&name("weight_packed")) => {
                ("weight_packed", TensorScale::Divisor(scalar("weight_global_scale")?))
            }
            _ => return Ok(None),
        };
        let codes = part(codes, Dtype::U8, depth.div_ceil(2))?;
        let block_scales = part("weight_scale", Dtype::F8_E4M3, depth.div_ceil(BLOCK))?;
        Ok(Some(SourceTensor::Nvfp4(Nvfp4 {
            codes: codes.into(),
            block_scales: block_scales.into(),
            tensor_scale,
        })))
    }

    /// Finds a scale in either dialect, given ModelOpt's name for it.
    pub(super) fn scale_of(&self, module: &str, part: &str) -> Result<Option<f32>, WeightError> {
        let other = match part {
            "input_scale" if self.recipe.is_weight_only(module) => return Ok(None),
            "input_scale" => self.scalar(&format!("{module}.input_global_scale"))?.map(f32::recip),
            "k_scale" | "v_scale" => {
                self.scalar(&format!("{}.{part}", module.rsplit_once('.').unwrap_or_default().0))?
            }
            _ => return Ok(None),
        };
        Ok(self.scalar(&format!("{module}.{part}"))?.or(other))
    }

    fn scalar(&self, name: &str) -> Result<Option<f32>, WeightError> {
        let Some(shape) = self.tensors.get(name).map(|stored| &stored.shape) else { return Ok(None) };
        if shape.iter().product::<usize>() != 1 {
            return Err(fault(
                name,
                format!("has shape {shape:?}; use a checkpoint with one scale for each tensor"),
            ));
        }
        match self.dense(name, shape)?.values(0..1)[0] {
            scale if scale.is_normal() && scale > 0.0 => Ok(Some(scale)),
            scale => Err(fault(
                name,
                format!("is {scale}, and a scale must be positive and finite; use another checkpoint"),
            )),
        }
    }
}
