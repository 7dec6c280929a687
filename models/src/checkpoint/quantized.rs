//! Linears as ModelOpt, compressed-tensors and Qwen's FP8 releases store them. The tensors present decide a
//! module's format, since published lists of excluded modules have been wrong.

use std::collections::HashSet;
use std::path::Path;

use eitri_ir::number::{BLOCK, Fp8, Granularity, Nvfp4, TensorScale};
use eitri_ir::tensor::{SourceTensor, WeightError};
use safetensors::Dtype;
use serde_json::Value as Json;

use super::names::bare;
use super::{Checkpoint, Stored, fault};
use crate::files::read_json;
use crate::methods::{SUPPORTED, check_method};
use crate::{Config, ModelError};

pub const RECIPE_FILE: &str = "hf_quant_config.json";
const WEIGHT_ONLY: &str = "W4A16_NVFP4";
/// A module may have these tensors beside its weight. Queries are never rounded, so they need no scale.
pub const PARTS: [&str; 10] = [
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "input_scale",
    "input_global_scale",
    "k_scale",
    "v_scale",
    "q_scale",
];

/// The checkpoint's quantization recipe. It is read only for what the tensors themselves cannot tell.
pub struct Recipe {
    fields: Json,
    /// The bare names of the weights whose modules leave their inputs alone.
    weight_only: HashSet<String>,
}

impl Recipe {
    pub fn read(folder: &Path, config: &Config) -> Result<Self, ModelError> {
        let own = folder.join(RECIPE_FILE);
        let fields = if own.exists() {
            let whole: Json = read_json(&own)?;
            whole.get("quantization").cloned().unwrap_or(whole)
        } else {
            config.optional("quantization_config")?.unwrap_or_default()
        };
        check_method(&fields).map_err(|error| error.blaming(own))?;
        let layers = fields["quantized_layers"].as_object().into_iter().flatten();
        let weight_only = layers.filter(|(_, layer)| layer["quant_algo"] == WEIGHT_ONLY);
        let weight_only = weight_only.map(|(module, _)| bare(&format!("{module}.weight")).into()).collect();
        Ok(Self { fields, weight_only })
    }

    /// Weight-only modules have been published with an `input_scale`, which they must not use. A layer's experts are
    /// listed once for all.
    fn is_weight_only(&self, module: &str) -> bool {
        let lists = |module: &str| self.weight_only.contains(bare(&format!("{module}.weight")));
        let all_experts = module.rsplit_once(".experts.").map(|(layer, _)| format!("{layer}.experts"));
        self.fields["quant_algo"] == WEIGHT_ONLY || lists(module) || all_experts.as_deref().is_some_and(lists)
    }
}

impl Checkpoint {
    pub fn is_quantized(&self) -> bool {
        self.tensors.keys().any(|name| name.ends_with(".weight_scale") || name.ends_with(".weight_scale_inv"))
    }

    pub fn has_input_scales(&self) -> bool {
        let modules = self.tensors.keys().filter_map(|name| name.strip_suffix(".weight_scale"));
        modules
            .into_iter()
            .any(|module| self.scale_of(module, "input_scale").is_ok_and(|scale| scale.is_some()))
    }

    /// A recipe that only casts the cache stores no scales.
    pub fn has_fp8_kv(&self) -> bool {
        let recipe = &self.recipe.fields;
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
        let scalar = |part: &str| self.scalar(&name(part))?.ok_or_else(|| missing_scale(&name(part)));
        let (codes, tensor_scale) = match self.stored(&name("weight")).map(|stored| stored.dtype) {
            Some(Dtype::F8_E4M3) => {
                let codes = part("weight", Dtype::F8_E4M3, depth)?.into();
                let (scales, granularity) = self.fp8_scales(module, [rows, depth])?;
                return Ok(Some(SourceTensor::Fp8(Fp8 { codes, scales, granularity, width: depth })));
            }
            Some(Dtype::U8) => ("weight", TensorScale::Multiplier(scalar("weight_scale_2")?)),
            None if self.stored(&name("weight_packed")).is_some() => {
                ("weight_packed", TensorScale::Divisor(scalar("weight_global_scale")?))
            }
            Some(dtype) if self.stored(&name("weight_scale_inv")).is_some() => {
                let problem = format!(
                    "is stored as {dtype}, so its `weight_scale_inv` may or may not be applied already; use a checkpoint of {SUPPORTED}"
                );
                return Err(fault(&name("weight"), problem));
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

    /// The shape of the scales tells what each covers. Despite its name, `weight_scale_inv` multiplies too.
    fn fp8_scales(&self, module: &str, matrix: [usize; 2]) -> Result<(Vec<f32>, Granularity), WeightError> {
        let names = ["weight_scale", "weight_scale_inv"].map(|part| format!("{module}.{part}"));
        let stored = match names.each_ref().map(|name| self.stored(name)) {
            [Some(stored), None] | [None, Some(stored)] => stored,
            [None, None] => return Err(missing_scale(&names[0])),
            _ => {
                return Err(fault(
                    &names[0],
                    "has a `weight_scale_inv` beside it; use another checkpoint".into(),
                ));
            }
        };
        let Stored { name, shape, .. } = stored;
        if shape.iter().product::<usize>() == 1 && name.ends_with(".weight_scale") {
            return Ok((self.scalar(name)?.into_iter().collect(), Granularity::Tensor));
        }
        let found = match shape[..] {
            [] => [1, 1],
            [rows] => [rows, 1],
            // ModelOpt keeps an axis for each side of a block.
            [down, across] | [down, 1, across, 1] => [down, across],
            _ => [0, 0],
        };
        let kinds = [Granularity::Block, Granularity::Row, Granularity::Tensor];
        let Some(granularity) = kinds.into_iter().find(|kind| kind.shape(matrix) == found) else {
            let remedy = "use a checkpoint with an FP8 scale for each tensor, row, or block of 128 x 128";
            return Err(fault(name, format!("has shape {shape:?} for a weight of {matrix:?}; {remedy}")));
        };
        Ok((self.numbers(stored)?, granularity))
    }

    /// Finds a scale in either dialect, given ModelOpt's name for it.
    pub(super) fn scale_of(&self, module: &str, part: &str) -> Result<Option<f32>, WeightError> {
        let other = match part {
            "input_scale" if self.recipe.is_weight_only(module) => return Ok(None),
            "input_scale" => match self.scalar(&format!("{module}.input_global_scale"))? {
                Some(inverse) => Some(inverse.recip()),
                None => self.input_scale_of_experts(module)?,
            },
            "k_scale" | "v_scale" => {
                self.scalar(&format!("{}.{part}", module.rsplit_once('.').unwrap_or_default().0))?
            }
            _ => return Ok(None),
        };
        Ok(self.scalar(&format!("{module}.{part}"))?.or(other))
    }

    /// A module such as `experts.up_proj` stands for all of a layer's experts, and the greatest of their scales covers
    /// all their inputs. An expert that no calibration sample chose may have no scale, or zero.
    fn input_scale_of_experts(&self, module: &str) -> Result<Option<f32>, WeightError> {
        let stack = module.rsplit_once('.').filter(|(parent, _)| parent.ends_with(".experts"));
        let Some((experts, projection)) = stack else { return Ok(None) };
        let holds = |name: String, unused: f32| {
            self.stored(&name)
                .is_some_and(|scale| self.numbers(scale).is_ok_and(|numbers| numbers == [unused]))
        };
        // One dialect stores the inverse.
        let is_unused = |module: &str| {
            holds(format!("{module}.input_scale"), 0.0)
                || holds(format!("{module}.input_global_scale"), f32::INFINITY)
        };
        let modules = (0..).map(|expert: usize| format!("{experts}.{expert}.{projection}"));
        let mut scales = vec![];
        for module in modules.take_while(|module| self.has(&format!("{module}.weight"))) {
            if !is_unused(&module) {
                scales.extend(self.scale_of(&module, "input_scale")?);
            }
        }
        Ok(scales.into_iter().reduce(f32::max))
    }

    fn scalar(&self, name: &str) -> Result<Option<f32>, WeightError> {
        let Some(stored @ Stored { shape, .. }) = self.stored(name) else { return Ok(None) };
        if shape.iter().product::<usize>() != 1 {
            return Err(fault(
                name,
                format!("has shape {shape:?}; use a checkpoint with one scale for each tensor"),
            ));
        }
        match self.numbers(stored)?[0] {
            scale if scale.is_normal() && scale > 0.0 => Ok(Some(scale)),
            scale => Err(fault(
                name,
                format!("is {scale}, and a scale must be positive and finite; use another checkpoint"),
            )),
        }
    }
}

fn missing_scale(name: &str) -> WeightError {
    fault(name, "is not in the checkpoint, and its module is quantized; download it again".into())
}
