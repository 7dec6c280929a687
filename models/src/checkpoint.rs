//! Reads the safetensors files of a checkpoint folder, without copying them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use eitri_ir::artifact::map_file;
use eitri_ir::tensor::{Dense, Element, WeightError, Weights};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::ModelError;
use crate::text_files::{read_json, unreadable};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The files that a sharded checkpoint's index names.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>, ModelError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    Ok(read_json::<Index>(index)?.weight_map.into_values().collect())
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
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let index = folder.join(INDEX_FILE);
        let files = if index.exists() { shard_names(&index)? } else { [SINGLE_FILE.into()].into() };
        let mut checkpoint = Self { shards: vec![], tensors: BTreeMap::new() };
        files.iter().try_for_each(|file| checkpoint.add_shard(&folder.join(file)))?;
        Ok(checkpoint)
    }

    fn add_shard(&mut self, path: &Path) -> Result<(), ModelError> {
        let shard = map_file(path).map_err(|error| unreadable(path, &error))?;
        let (header_len, metadata) = SafeTensors::read_metadata(&shard).map_err(|error| {
            let problem = if shard.starts_with(b"version https://git-lfs") {
                "it is a Git LFS pointer; run `git lfs pull` in that folder".into()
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

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The names of the language model's tensors: all but a vision tower's.
    pub fn text_tensors(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str).filter(|name| !name.starts_with("model.visual."))
    }
}

impl Weights for Checkpoint {
    fn find(&self, name: &str, shape: &[usize]) -> Result<Dense<'_>, WeightError> {
        const REMEDY: &str = "check that config.json and the weights come from the same revision";
        let error = |problem: String| WeightError { name: name.into(), problem };
        let stored =
            self.tensors.get(name).ok_or_else(|| error(format!("is not in the checkpoint; {REMEDY}")))?;
        let element = match stored.dtype {
            Dtype::F32 => Element::F32,
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            other => return Err(error(format!("is stored as {other}; use a bf16, f16 or f32 checkpoint"))),
        };
        if stored.shape != shape {
            return Err(error(format!(
                "has shape {:?}, but config.json implies {shape:?}; {REMEDY}",
                stored.shape
            )));
        }
        Ok(Dense::Stored { element, bytes: self.shards[stored.shard][stored.bytes.clone()].into() })
    }
}
