//! Reads a checkpoint's files, with errors that say how to mend them.

use std::io;
use std::path::Path;

use eitri_ir::files::read_at_most;
use eitri_ir::human_bytes;
use serde::de::DeserializeOwned;

use crate::ModelError;

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const ADAPTER_FILE: &str = "adapter_config.json";
pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub(crate) const LFS_POINTER: &str = "version https://git-lfs";
pub(crate) const LFS_PROBLEM: &str = "it is a Git LFS pointer; run `git lfs pull` in that folder";
/// The largest tokenizers and indexes have a few tens of megabytes.
const MAX_TEXT_BYTES: usize = 256 << 20;
const MAX_CORPUS_BYTES: usize = 2 << 30;

/// The file's text without a byte-order mark and with Unix line ends, as Python would read it.
pub fn read_text(path: &Path) -> Result<String, ModelError> {
    read_within(path, MAX_TEXT_BYTES)
}

/// The same for text to calibrate or evaluate on, which may be a whole data set.
pub fn read_corpus(path: &Path) -> Result<String, ModelError> {
    if !path.exists() {
        return Err(ModelError::File { path: path.into(), problem: "it is missing".into() });
    }
    read_within(path, MAX_CORPUS_BYTES)
}

fn read_within(path: &Path, max_bytes: usize) -> Result<String, ModelError> {
    let Some(bytes) = read_at_most(path, max_bytes).map_err(|error| unreadable(path, &error))? else {
        let problem =
            format!("it is longer than {}; check that it is the right file", human_bytes(max_bytes));
        return Err(ModelError::File { path: path.into(), problem });
    };
    let text = String::from_utf8(bytes).map_err(|_| unreadable(path, &io::ErrorKind::InvalidData.into()))?;
    if text.starts_with(LFS_POINTER) {
        return Err(ModelError::File { path: path.into(), problem: LFS_PROBLEM.into() });
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, ModelError> {
    serde_json::from_str(&read_text(path)?).map_err(|error| ModelError::File {
        path: path.into(),
        problem: format!("{error}; mend it or download it again"),
    })
}

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> ModelError {
    let problem = match error.kind() {
        io::ErrorKind::NotFound if path.with_file_name(ADAPTER_FILE).exists() => {
            "it is missing, and the folder has an adapter; merge that into its base model first".into()
        }
        io::ErrorKind::NotFound => format!(
            "it is missing; a checkpoint needs {CONFIG_FILE}, {TOKENIZER_FILE} and safetensors weights"
        ),
        io::ErrorKind::InvalidData => "it is not UTF-8; save it as UTF-8".into(),
        _ => error.to_string(),
    };
    ModelError::File { path: path.into(), problem }
}
