//! A file that is read in place, and that can tell whether someone has written to it since.
//!
//! Renaming another file over it leaves the map alone. `cp` writes into the file itself, and so changes the map.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use memmap2::Mmap;

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{} was overwritten while it was in use; start again once it is whole. To replace a file that is in use, write the new one beside it and `mv` that over it",
    .0.display()
)]
pub struct Overwritten(PathBuf);

pub struct MappedFile {
    map: Mmap,
    file: File,
    path: PathBuf,
    stamp: Stamp,
}

/// A file's length, and when it was last written.
type Stamp = (u64, SystemTime);

fn stamp(file: &File) -> io::Result<Stamp> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

impl MappedFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        if path.is_dir() {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let file = File::open(path)?;
        let stamp = stamp(&file)?;
        // SAFETY: Linux cannot keep others from writing to the file. What is made of its bytes counts only if
        // `check` passes afterwards, and a read beyond a new end raises SIGBUS.
        let map = unsafe { Mmap::map(&file)? };
        Ok(Self { map, file, path: path.into(), stamp })
    }

    /// Linux stamps a file before it changes its bytes. So if this passes, all that has been read so far was right.
    pub fn check(&self) -> Result<(), Overwritten> {
        if stamp(&self.file).is_ok_and(|now| now == self.stamp) {
            return Ok(());
        }
        Err(Overwritten(self.path.clone()))
    }
}

impl Deref for MappedFile {
    type Target = Mmap;

    fn deref(&self) -> &Mmap {
        &self.map
    }
}
