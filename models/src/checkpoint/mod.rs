//! Reads the safetensors files of a checkpoint folder, without copying them.

mod quantized;
mod stacked;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;
use std::path::{Component, Path};

use eitri_ir::Type;
use eitri_ir::artifact::map_file;
use eitri_ir::tensor::{Element, SourceTensor, WeightError, Weights};
use memmap2::Mmap;
pub use quantized::RECIPE_FILE;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use stacked::Slot;

use crate::files::{LFS_POINTER, LFS_PROBLEM, read_json, unreadable};
use crate::{Config, ModelError};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The files that a sharded checkpoint's index names.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>, ModelError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<String> = read_json::<Index>(index)?.weight_map.into_values().collect();
    let is_inside =
        |name: &&String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    match names.iter().find(|name| !is_inside(name)) {
        Some(name) => Err(ModelError::File {
            path: index.into(),
            problem: format!("it names {name}, outside its folder; use another checkpoint"),
        }),
        None => Ok(names),
    }
}

struct Stored {
    shard: usize,
    bytes: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
}

pub struct Checkpoint {
    shards: Vec<Mmap>,
    tensors: BTreeMap<String, Stored>,
    recipe: quantized::Recipe,
    /// The config's `num_experts`, if it has that.
    expert_count: Option<usize>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let index = folder.join(INDEX_FILE);
        let files = if index.exists() { shard_names(&index)? } else { [SINGLE_FILE.into()].into() };
        let mut checkpoint = Self {
            shards: vec![],
            tensors: BTreeMap::new(),
            recipe: quantized::Recipe::read(folder)?,
            expert_count: Config::read(&folder.join(Config::FILE))?.optional("num_experts")?,
        };
        for file in files.iter() {
            checkpoint.add_shard(&folder.join(file))?;
        }
        Ok(checkpoint)
    }

    fn add_shard(&mut self, path: &Path) -> Result<(), ModelError> {
        let shard = map_file(path).map_err(|error| unreadable(path, &error))?;
        let (header_len, metadata) = SafeTensors::read_metadata(&shard).map_err(|error| {
            let problem = if shard.starts_with(LFS_POINTER.as_bytes()) {
                LFS_PROBLEM.into()
            } else {
                format!("it is not a whole safetensors file ({error}); download it again")
            };
            ModelError::File { path: path.into(), problem }
        })?;
        let data = size_of::<u64>() + header_len;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            self.tensors.insert(
                name,
                Stored { shard: self.shards.len(), bytes, dtype: info.dtype, shape: info.shape.clone() },
            );
        }
        self.shards.push(shard);
        Ok(())
    }

    /// Whether the tensor is stored, under its own name or as a quantized weight.
    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name) || self.tensors.contains_key(&format!("{name}_packed"))
    }

    /// The language model's tensors that are neither one of `used` nor a scale of one.
    pub fn unused<'a>(&'a self, used: &'a HashSet<&str>) -> impl Iterator<Item = &'a str> {
        let stacks: HashSet<String> =
            used.iter().filter_map(|name| Some(self.slot_of(name)?.stack)).collect();
        let is_used = move |name: &str| {
            let (module, part) = name.rsplit_once('.').unwrap_or_default();
            let serves = |weight: &str| used.contains(&*format!("{module}.{weight}"));
            used.contains(name)
                || stacks.contains(name)
                || quantized::PARTS.contains(&part) && (serves("weight") || serves("k_proj.weight"))
        };
        let is_vision = |name: &str| name.trim_start_matches("model.").starts_with("visual.");
        self.tensors.keys().map(String::as_str).filter(move |name| !is_vision(name) && !is_used(name))
    }

    /// Where an expert's matrix lies, if it is stored in a stack and not by itself.
    fn slot_of(&self, name: &str) -> Option<Slot> {
        Slot::of(name).filter(|slot| !self.has(name) && self.tensors.contains_key(&slot.stack))
    }

    fn in_stack(&self, slot: &Slot, [rows, depth]: [usize; 2]) -> Result<SourceTensor<'_>, WeightError> {
        let stored_count = self.tensors[&slot.stack].shape.first().copied();
        let count = self.expert_count.or(stored_count).unwrap_or(0).max(slot.expert + 1);
        let shape = [count, slot.parts * rows, depth];
        let element = self.element(&slot.stack)?;
        let (_, bytes) = self.bytes(&slot.stack, &shape)?;
        let len = bytes.len() / (count * slot.parts);
        let matrix = &bytes[(slot.expert * slot.parts + slot.part) * len..][..len];
        Ok(SourceTensor::Stored { element, bytes: matrix.into() })
    }

    /// The bytes of a tensor that must have this shape.
    fn bytes(&self, name: &str, shape: &[usize]) -> Result<(Dtype, &[u8]), WeightError> {
        const REMEDY: &str = "check that config.json and the weights come from the same revision";
        let stored = self
            .tensors
            .get(name)
            .ok_or_else(|| fault(name, format!("is not in the checkpoint; {REMEDY}")))?;
        if stored.shape != shape {
            return Err(fault(
                name,
                format!("has shape {:?}, but config.json implies {shape:?}; {REMEDY}", stored.shape),
            ));
        }
        Ok((stored.dtype, &self.shards[stored.shard][stored.bytes.clone()]))
    }

    fn dense(&self, name: &str, shape: &[usize]) -> Result<SourceTensor<'_>, WeightError> {
        Ok(SourceTensor::Stored { element: self.element(name)?, bytes: self.bytes(name, shape)?.1.into() })
    }

    fn element(&self, name: &str) -> Result<Element, WeightError> {
        match self.tensors.get(name).map(|stored| stored.dtype) {
            Some(Dtype::F32) | None => Ok(Element::F32),
            Some(Dtype::F16) => Ok(Element::F16),
            Some(Dtype::BF16) => Ok(Element::Bf16),
            Some(other) => Err(fault(
                name,
                format!("is stored as {other}; use a checkpoint of {}", crate::methods::SUPPORTED),
            )),
        }
    }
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
