//! An optional cache of LLVM's results on disk. Tests compile the same kernels hundreds of times.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use tempfile::NamedTempFile;
use xxhash_rust::xxh3::xxh3_128;

use crate::KernelError;

/// This names the cache's folder. Without it, nothing is cached.
pub const CODE_CACHE_VARIABLE: &str = "EITRI_CODE_CACHE";

/// Returns what `compile` gives, or what it gave earlier. `input` must spell out all that it depends on.
pub fn cached(
    input: impl FnOnce() -> Vec<u8>,
    compile: impl FnOnce() -> Result<Vec<u8>, KernelError>,
) -> Result<Vec<u8>, KernelError> {
    let Some(folder) = env::var_os(CODE_CACHE_VARIABLE).map(PathBuf::from) else {
        return compile();
    };
    let path = folder.join(format!("{:032x}", xxh3_128(&input())));
    let unusable = |cause| KernelError::Cache { folder: folder.clone(), cause };
    if path.exists() {
        return fs::read(&path).map_err(unusable);
    }
    let code = compile()?;
    write_whole(&folder, &path, &code).map_err(unusable)?;
    Ok(code)
}

/// Other processes may be reading the cache, so a file gets its name only when it is complete.
fn write_whole(folder: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}
