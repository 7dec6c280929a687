//! One repository's folder in the hub's cache, laid out as the hub's own clients expect it.
//!
//! `blobs/ETAG` holds a file's bytes, `snapshots/COMMIT/NAME` links to that blob, and `refs/REVISION`
//! names the commit that a branch or tag was last seen at.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};

/// Other clients write their unfinished files out of order, so only our own can be resumed.
const UNFINISHED_SUFFIX: &str = ".eitri.incomplete";

pub struct Store {
    folder: PathBuf,
    locks: PathBuf,
}

/// A blob that is being downloaded. If it is dropped unfinished, its bytes stay for the next try.
pub struct UnfinishedBlob {
    /// Writes go to the end of the file.
    pub file: File,
    path: PathBuf,
    final_path: PathBuf,
    _lock: File,
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Store {
    pub fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn unwritable(&self) -> String {
        format!("cannot write into {}; make room there, or set HF_HOME", self.folder.display())
    }

    pub fn commit_of(&self, revision: &str) -> Result<Option<String>> {
        if is_commit(revision) {
            return Ok(Some(revision.into()));
        }
        let stays_inside = Path::new(revision).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            stays_inside && !revision.is_empty(),
            "`{revision}` is not a branch, tag or commit; check --revision"
        );
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).unwrap_or_default();
        Ok(Some(commit.trim().to_string()).filter(|commit| is_commit(commit)))
    }

    /// It writes nothing if the commit is known already, so a whole cache may be read-only.
    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision)?.as_deref() != Some(commit) {
            let path = self.folder.join("refs").join(revision);
            create_parent(&path)?;
            fs::write(path, commit)?;
        }
        Ok(())
    }

    pub fn snapshot_folder(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn file(&self, commit: &str, name: &str) -> Option<PathBuf> {
        Some(self.snapshot_folder(commit).join(name)).filter(|path| path.is_file())
    }

    /// Waits for any other process that is downloading the blob. It gives `None` if the blob is whole.
    pub fn start_blob(&self, etag: &str) -> io::Result<Option<UnfinishedBlob>> {
        fs::create_dir_all(&self.locks)?;
        let lock = File::create(self.locks.join(format!("{etag}.lock")))?;
        lock.lock()?;

        let final_path = self.folder.join("blobs").join(etag);
        if final_path.exists() {
            return Ok(None);
        }
        let path = final_path.with_file_name(format!("{etag}{UNFINISHED_SUFFIX}"));
        create_parent(&path)?;
        let file = File::options().create(true).append(true).open(&path)?;
        Ok(Some(UnfinishedBlob { file, path, final_path, _lock: lock }))
    }

    /// Gives a whole blob its name in a snapshot. The link is relative, so that the cache can be moved.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<PathBuf> {
        let path = self.snapshot_folder(commit).join(name);
        create_parent(&path)?;
        let up_to_repository = "../".repeat(1 + Path::new(name).components().count());
        let linked = symlink(format!("{up_to_repository}blobs/{etag}"), &path);
        // Another process may have made the same link just now.
        if !path.is_file() {
            linked?;
        }
        Ok(path)
    }
}

impl UnfinishedBlob {
    pub fn finish(self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(self.path, self.final_path)
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(folder) => fs::create_dir_all(folder),
        None => Ok(()),
    }
}
