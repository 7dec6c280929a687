//! Decides which files and tensors make up a checkpoint, as transformers does.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Component, Path};

use serde::Deserialize;

use super::names::{EMBEDDING, HEAD, MTP, bare};
use super::quantized::Recipe;
use super::{Checkpoint, Shard, Stored};
use crate::files::{ADAPTER_FILE, read_json, unreadable};
use crate::{Config, ModelError};

const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// Tools that quantize or fine-tune through transformers lose the MTP layer, and some put it back in one of these.
const MTP_FILES: [&str; 4] =
    ["model_mtp.safetensors", "model-mtp.safetensors", "mtp.safetensors", "model_extra_tensors.safetensors"];

/// Every name starts with this root.
const EVERY_TENSOR: &str = "";

/// Each tensor's file.
#[derive(Default, Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    fn read(path: &Path) -> Result<Self, ModelError> {
        let index: Self = read_json(path)?;
        let is_inside =
            |name: &&String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        match index.weight_map.values().find(|name| !is_inside(name)) {
            Some(name) => {
                Err(problem(path, format!("it names {name}, outside its folder; use another checkpoint")))
            }
            None => Ok(index),
        }
    }

    /// The files of the tensors whose bare names start with `root`.
    fn files(&self, root: &str) -> BTreeSet<&str> {
        let own = self.weight_map.iter().filter(|(tensor, _)| bare(tensor).starts_with(root));
        own.map(|(_, file)| file.as_str()).collect()
    }
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        Self::open_with(folder, |file| Shard::map(&folder.join(file)))
    }

    /// `find` gives the safetensors file of a name, if there is one. All other files must be in `folder`.
    pub fn open_with<E: From<ModelError>>(
        folder: &Path,
        find: impl Fn(&str) -> Result<Option<Shard>, E>,
    ) -> Result<Self, E> {
        let config = Config::read(&folder.join(Config::FILE))?;
        config.only(
            "transformers_weights",
            &[SINGLE_FILE.into(), INDEX_FILE.into()],
            "the usual names of files",
        )?;
        let mut checkpoint = Self {
            shards: vec![],
            tensors: BTreeMap::new(),
            recipe: Recipe::read(folder, &config)?,
            expert_count: config.optional("num_experts")?,
            head_is_tied: false,
            notes: vec![],
        };
        let index_path = folder.join(INDEX_FILE);
        let index = if index_path.exists() { Index::read(&index_path)? } else { Index::default() };
        let indexed = index.files(EVERY_TENSOR);

        // Saving one file leaves an earlier index behind, so the file wins over an index that does not name it.
        let prefers_index = indexed.contains(SINGLE_FILE)
            || config.optional::<String>("transformers_weights")?.is_some_and(|file| file == INDEX_FILE);
        if !prefers_index && let Some(shard) = find(SINGLE_FILE)? {
            checkpoint.add(folder, SINGLE_FILE, shard, EVERY_TENSOR)?;
        } else if indexed.is_empty() {
            return Err(no_weights(folder).into());
        } else {
            for file in indexed {
                let shard = find(file)?.ok_or_else(|| missing_shard(&index_path, file))?;
                checkpoint.add(folder, file, shard, EVERY_TENSOR)?;
            }
        }

        if config.optional::<usize>("mtp_num_hidden_layers")?.unwrap_or(0) > 0 && !checkpoint.has_mtp() {
            checkpoint.look_for_mtp(folder, &index, find)?;
        }
        if config.optional("tie_word_embeddings")?.unwrap_or(false) {
            checkpoint.tie_head();
        }
        if folder.join(ADAPTER_FILE).exists() {
            checkpoint.notes.push(
                "the adapter beside the weights is not applied; if they lack it, merge it into them first",
            );
        }
        Ok(checkpoint)
    }

    /// Takes an MTP layer from the files that have not been read yet.
    fn look_for_mtp<E: From<ModelError>>(
        &mut self,
        folder: &Path,
        index: &Index,
        find: impl Fn(&str) -> Result<Option<Shard>, E>,
    ) -> Result<(), E> {
        for file in index.files(MTP).into_iter().chain(MTP_FILES) {
            let is_new = self.shards.iter().all(|(name, _)| name != file);
            if is_new && let Some(shard) = find(file)? {
                self.add(folder, file, shard, MTP)?;
            }
        }
        if !self.has_mtp() {
            self.notes.push(
                "config.json has an MTP layer, and the weights do not, so drafts will come from lookup alone",
            );
        }
        Ok(())
    }

    fn has_mtp(&self) -> bool {
        self.tensors.keys().any(|name| name.starts_with(MTP))
    }

    /// Takes the file's tensors whose bare names start with `root`. Of two with one full name, the later counts.
    fn add(&mut self, folder: &Path, file: &str, shard: Shard, root: &str) -> Result<(), ModelError> {
        let mut has_any = false;
        for (name, info) in shard.metadata.tensors() {
            if !bare(&name).starts_with(root) {
                continue;
            }
            let bytes = shard.data_start + info.data_offsets.0..shard.data_start + info.data_offsets.1;
            let stored = Stored {
                name: name.clone(),
                shard: self.shards.len(),
                bytes,
                dtype: info.dtype,
                shape: info.shape.clone(),
            };
            if let Some(other) =
                self.tensors.insert(bare(&name).into(), stored).filter(|other| other.name != name)
            {
                let cause = format!(
                    "`{name}` and `{}` name one tensor; save the model again with one of them",
                    other.name
                );
                return Err(problem(&folder.join(file), cause));
            }
            has_any = true;
        }
        if has_any || root == EVERY_TENSOR {
            self.shards.push((file.into(), shard));
        }
        Ok(())
    }

    /// Either of the two tensors stands for both. If both are saved, they are tied only if they are equal.
    fn tie_head(&mut self) {
        let Some(head) = self.tensors.get(HEAD).cloned() else { return };
        let embedding = self.tensors.entry(EMBEDDING.into()).or_insert_with(|| head.clone()).clone();
        if head.dtype != embedding.dtype || head.shape != embedding.shape {
            return;
        }
        // Headers alone cannot tell.
        let (Some(head), Some(embedding)) = (self.contents(&head), self.contents(&embedding)) else { return };
        if std::ptr::eq(head, embedding) || head == embedding {
            self.head_is_tied = true;
        } else {
            self.notes.push("config.json ties the LM head to the embedding, but a different head was saved, so that is used");
        }
    }
}

fn problem(path: &Path, problem: String) -> ModelError {
    ModelError::File { path: path.into(), problem }
}

fn missing_shard(index: &Path, file: &str) -> ModelError {
    problem(
        index,
        format!(
            "it names {file}, which is missing; download that, or save the model again if the index is stale"
        ),
    )
}

fn no_weights(folder: &Path) -> ModelError {
    let mut pickles =
        ["pytorch_model.bin", "pytorch_model.bin.index.json"].map(|file| folder.join(file)).into_iter();
    match pickles.find(|path| path.exists()) {
        Some(path) => {
            problem(&path, "Eitri reads only safetensors; save the model again with transformers".into())
        }
        None => unreadable(&folder.join(SINGLE_FILE), &io::ErrorKind::NotFound.into()),
    }
}
