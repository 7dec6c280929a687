//! One safetensors file: its header, and its bytes if they are on this machine.

use std::path::Path;

use eitri_ir::artifact::MappedFile;
use safetensors::tensor::Metadata;

use crate::ModelError;
use crate::files::{LFS_POINTER, LFS_PROBLEM, unreadable};

/// This is the limit of the format's own reader.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Shard {
    pub(super) metadata: Metadata,
    /// The tensors' offsets count from here.
    pub(super) data_start: usize,
    pub(super) file: Option<MappedFile>,
}

impl Shard {
    /// A file starts with this many bytes that give the length of its header.
    pub const PREFIX_BYTES: usize = size_of::<u64>();

    /// It gives `None` if there is no such file.
    pub fn map(path: &Path) -> Result<Option<Self>, ModelError> {
        if !path.exists() {
            return Ok(None);
        }
        let file = MappedFile::open(path).map_err(|error| unreadable(path, &error))?;
        let described = Self::describe(path, &file, file.len() as u64)?;
        Ok(Some(Self { file: Some(file), ..described }))
    }

    /// Where the header ends in a file that starts with `start`.
    pub fn header_end(path: &Path, start: &[u8]) -> Result<usize, ModelError> {
        match start.first_chunk().map(|&prefix| u64::from_le_bytes(prefix)) {
            Some(len @ ..=MAX_HEADER_BYTES) => Ok(Self::PREFIX_BYTES + len as usize),
            _ if start.starts_with(&LFS_POINTER.as_bytes()[..Self::PREFIX_BYTES]) => {
                Err(ModelError::File { path: path.into(), problem: LFS_PROBLEM.into() })
            }
            _ => Err(damaged(path, "it has no header")),
        }
    }

    /// A file of `file_bytes` bytes, of which only the start is at hand.
    pub fn describe(path: &Path, start: &[u8], file_bytes: u64) -> Result<Self, ModelError> {
        let data_start = Self::header_end(path, start)?;
        let header =
            start.get(Self::PREFIX_BYTES..data_start).ok_or_else(|| damaged(path, "its header is cut"))?;
        let metadata: Metadata =
            serde_json::from_slice(header).map_err(|error| damaged(path, &error.to_string()))?;
        let expected = (metadata.data_len() as u64).saturating_add(data_start as u64);
        if expected != file_bytes {
            return Err(damaged(
                path,
                &format!("it has {file_bytes} bytes, and its header needs {expected}"),
            ));
        }
        Ok(Self { metadata, data_start, file: None })
    }
}

fn damaged(path: &Path, cause: &str) -> ModelError {
    let problem = format!("it is not a whole safetensors file ({cause}); download it again");
    ModelError::File { path: path.into(), problem }
}
