//! Finds the checkpoint that a `MODEL` argument names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::hub;

/// A checkpoint folder on this machine.
pub struct Source {
    /// The hub id, or the folder's name.
    pub name: String,
    pub folder: PathBuf,
    pub revision: Option<String>,
}

impl Source {
    /// A folder wins over a hub id of the same spelling.
    pub fn find(model: &Path) -> Result<Self> {
        if model.is_dir() {
            let folder = model.canonicalize().with_context(|| format!("cannot open {}", model.display()))?;
            let name = folder.file_name().map_or("model".into(), |name| name.to_string_lossy().into_owned());
            return Ok(Self { name, folder, revision: None });
        }
        if model.exists() {
            bail!("{} is a file; name the checkpoint's folder, which holds config.json", model.display());
        }
        match hub_id(model) {
            Some((owner, name)) => hub::download(owner, name),
            None => bail!(
                "{} does not exist, and is not a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct",
                model.display()
            ),
        }
    }

    /// Whether `path` is an existing file of the checkpoint, as opposed to an artifact beside it.
    pub fn holds(&self, path: &Path) -> bool {
        let namesake = path.file_name().and_then(|name| self.folder.join(name).canonicalize().ok());
        namesake.is_some()
            && namesake == path.canonicalize().ok()
            && path.extension() != Some("eitri".as_ref())
    }

    /// The name without its owner.
    pub fn short_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or(&self.name)
    }
}

pub fn hub_id(model: &Path) -> Option<(&str, &str)> {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model
        .to_str()?
        .split_once('/')
        .filter(|(owner, name)| is_name(owner) && is_name(name) && !name.ends_with(".eitri"))
}
