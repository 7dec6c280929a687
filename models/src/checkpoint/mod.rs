//! Finds a checkpoint's tensors in its safetensors files, without copying them.

mod names;
mod open;
mod quantized;
mod shard;
mod stacked;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use eitri_ir::Type;
use eitri_ir::artifact::Overwritten;
use eitri_ir::image::CHANNELS;
use eitri_ir::tensor::{Element, SourceTensor, WeightError, Weights};
use names::bare;
pub use open::INDEX_FILE;
pub use quantized::RECIPE_FILE;
use safetensors::Dtype;
pub use shard::Shard;
use stacked::Slot;

use crate::methods::SUPPORTED;

const SAME_REVISION: &str = "check that config.json and the weights come from the same revision";

#[derive(Clone)]
struct Stored {
    /// The name as it was saved.
    name: String,
    shard: usize,
    bytes: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
}

/// Some of its files may be only headers. Their tensors are then found and checked as usual, but have no numbers.
pub struct Checkpoint {
    shards: Vec<(String, Shard)>,
    /// They are listed by their bare names.
    tensors: BTreeMap<String, Stored>,
    recipe: quantized::Recipe,
    /// The config's `num_experts`, if it has that.
    expert_count: Option<usize>,
    /// Whether the saved LM head is the embedding over again.
    head_is_tied: bool,
    /// What the user should know of how it is read.
    pub notes: Vec<&'static str>,
}

impl Checkpoint {
    /// The files of which only the headers are at hand.
    pub fn absent_files(&self) -> Vec<String> {
        self.shards.iter().filter(|(_, shard)| shard.file.is_none()).map(|(name, _)| name.clone()).collect()
    }

    pub fn check_unchanged(&self) -> Result<(), Overwritten> {
        self.shards.iter().filter_map(|(_, shard)| shard.file.as_ref()).try_for_each(|file| file.check())
    }

    /// Whether the tensor is stored, under its own name or as a quantized weight. A mere copy of the embedding is not.
    pub fn has(&self, name: &str) -> bool {
        let is_copy = self.head_is_tied && bare(name) == names::HEAD;
        !is_copy && (self.stored(name).is_some() || self.stored(&format!("{name}_packed")).is_some())
    }

    /// The language model's tensors that are neither one of `used` nor a scale of one. It is an error if one of
    /// those, such as a bias, would change what a used module computes.
    pub fn unused(&self, used: &[&str]) -> Result<Vec<&str>, WeightError> {
        let stacks: HashSet<String> =
            used.iter().filter_map(|name| Some(self.slot_of(bare(name))?.stack)).collect();
        let used: HashSet<&str> = used.iter().map(|name| bare(name)).collect();
        let mut unused = vec![];
        for (name, stored) in &self.tensors {
            let (module, part) = name.rsplit_once('.').unwrap_or_default();
            let serves = |weight: &str| used.contains(&*format!("{module}.{weight}"));
            let is_scale = quantized::PARTS.contains(&part) && (serves("weight") || serves("k_proj.weight"));
            let is_copy = self.head_is_tied && name == names::HEAD;
            if used.contains(name.as_str())
                || stacks.contains(name)
                || is_scale
                || is_copy
                || names::is_passed_over(name)
            {
                continue;
            }
            let is_beside_stacks = stacks.contains(&format!("{module}.down_proj"));
            if serves("weight") || is_beside_stacks {
                let problem = "is in the checkpoint, but the model's definition does not apply it; use a checkpoint without it, or `eitri compile --graph`";
                return Err(fault(&stored.name, problem.into()));
            }
            unused.push(stored.name.as_str());
        }
        Ok(unused)
    }

    fn stored(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(bare(name))
    }

    fn contents(&self, stored: &Stored) -> Option<&[u8]> {
        let (_, shard) = &self.shards[stored.shard];
        shard.file.as_ref().map(|file| &file[stored.bytes.clone()])
    }

    /// Where an expert's matrix lies, if it is stored in a stack and not by itself.
    fn slot_of(&self, name: &str) -> Option<Slot> {
        Slot::of(name).filter(|slot| !self.has(name) && self.stored(&slot.stack).is_some())
    }

    fn in_stack(&self, slot: &Slot, [rows, depth]: [usize; 2]) -> Result<SourceTensor<'_>, WeightError> {
        let stored_count = self.stored(&slot.stack).and_then(|stack| stack.shape.first().copied());
        let count = self.expert_count.or(stored_count).unwrap_or(0).max(slot.expert + 1);
        let element = self.element(&slot.stack)?;
        let (_, bytes) = self.bytes(&slot.stack, &[count, slot.parts * rows, depth])?;
        let len = bytes.len() / (count * slot.parts);
        let matrix = &bytes[(slot.expert * slot.parts + slot.part) * len..][..len];
        Ok(SourceTensor::Stored { element, bytes: matrix.into() })
    }

    /// The bytes of a tensor that must have this shape.
    fn bytes(&self, name: &str, shape: &[usize]) -> Result<(Dtype, &[u8]), WeightError> {
        let stored = self.stored(name).ok_or_else(|| self.absence(name))?;
        if stored.shape == shape || is_filter_of(&stored.shape, shape) {
            return Ok((stored.dtype, self.contents(stored).unwrap_or_default()));
        }
        let problem = match (shape, &stored.shape[..]) {
            (&[channels, 1, taps], found) if found == [channels, taps, 1] => {
                "is transposed, as in a conversion for MLX, which also shifts the norms' weights; use the checkpoint that it was converted from".into()
            }
            (_, found) => format!("has shape {found:?}, but config.json implies {shape:?}; {SAME_REVISION}"),
        };
        Err(fault(&stored.name, problem))
    }

    /// What a module has in place of its weight tells more than that the weight is missing.
    fn absence(&self, name: &str) -> WeightError {
        let absent = |cause: String| fault(name, format!("is not in the checkpoint{cause}"));
        if let Some(module) = name.strip_suffix("weight").map(bare) {
            let later = self.tensors.range(module.to_string()..);
            for (_, other) in later.take_while(|(other, _)| other.starts_with(module)) {
                let other = &other.name;
                if other.ends_with(".qweight") {
                    return absent(format!(
                        ", which has `{other}` as GPTQ and AWQ do; use a checkpoint of {SUPPORTED}"
                    ));
                }
                if other.contains(".base_layer.") {
                    return absent(format!(", which has `{other}`; merge the adapter into the weights"));
                }
            }
        }
        absent(format!("; {SAME_REVISION}"))
    }

    fn dense(&self, name: &str, shape: &[usize]) -> Result<SourceTensor<'_>, WeightError> {
        Ok(SourceTensor::Stored { element: self.element(name)?, bytes: self.bytes(name, shape)?.1.into() })
    }

    fn element(&self, name: &str) -> Result<Element, WeightError> {
        match self.stored(name).map(|stored| stored.dtype) {
            Some(Dtype::F32) | None => Ok(Element::F32),
            Some(Dtype::F16) => Ok(Element::F16),
            Some(Dtype::BF16) => Ok(Element::Bf16),
            Some(other) => Err(fault(name, format!("is stored as {other}; use a checkpoint of {SUPPORTED}"))),
        }
    }

    /// All of a small tensor. Where there is only a header, ones stand in, so that the model can be planned.
    fn numbers(&self, stored: &Stored) -> Result<Vec<f32>, WeightError> {
        let tensor = self.dense(&stored.name, &stored.shape)?;
        let len = stored.shape.iter().product();
        Ok(if self.contents(stored).is_some() { tensor.values(0..len) } else { vec![1.0; len] })
    }
}

/// A convolution that cuts an image into patches is a matrix, saved as `[outputs, channels, frames, height, width]`.
fn is_filter_of(stored: &[usize], matrix: &[usize]) -> bool {
    matches!(*stored, [outputs, CHANNELS, frames, height, width] if matrix == [outputs, CHANNELS * frames * height * width])
}

fn fault(name: &str, problem: String) -> WeightError {
    WeightError { name: name.into(), problem }
}

impl Weights for Checkpoint {
    fn find(&self, name: &str, ty: &Type) -> Result<SourceTensor<'_>, WeightError> {
        let shape = ty.shape();
        if let (Some(slot), &[rows, depth]) = (self.slot_of(name), &shape[..]) {
            return self.in_stack(&slot, [rows, depth]);
        }
        if let (Some(module), &[rows, depth]) = (name.strip_suffix(".weight"), &shape[..])
            && let Some(given) = self.quantized(module, rows, depth)?
        {
            return Ok(given);
        }
        match self.scale(name)? {
            Some(scale) if shape == [1] => Ok(SourceTensor::from_f32(&[scale])),
            _ => self.dense(name, &shape),
        }
    }

    fn scale(&self, name: &str) -> Result<Option<f32>, WeightError> {
        name.rsplit_once('.').map_or(Ok(None), |(module, part)| self.scale_of(module, part))
    }
}
