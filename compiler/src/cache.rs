//! Compiles a `MODEL` once, where an `ARTIFACT` is asked for.

use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs, io};

use anyhow::{Context, Result};
use tempfile::TempDir;
use xxhash_rust::xxh3::Xxh3;

use crate::choices::Choices;
use crate::source::{built_in, hub_id};
use crate::{Numbers, Source, compile};

/// The artifact that an argument stands for.
pub fn artifact_for(argument: &Path) -> Result<PathBuf> {
    if !argument.is_dir()
        && (argument.exists() || (hub_id(argument).is_none() && built_in(argument).is_none()))
    {
        return Ok(argument.into());
    }
    let source = Source::find(argument, Numbers::Checkpoint)?;
    let options = Choices::default().options(&source)?;
    let files = source.folder.as_deref().expect("a checkpoint has a folder");
    let identity = if source.revision.is_some() { digest(&source.name) } else { digest(&files) };
    let folder = root()?.join(format!("{}-{identity}", source.short_name()));
    let inputs = stamps(files).with_context(|| format!("cannot read {}", files.display()))?;
    let path = folder.join(format!("{}.eitri", digest(&(options, inputs))));
    if !path.exists() {
        let unwritable =
            || format!("cannot write to {}; set XDG_CACHE_HOME to another folder", folder.display());
        fs::create_dir_all(&folder).with_context(unwritable)?;
        eprintln!("compiling {} into {}", source.name, path.display());
        compile(&source, options, &path)?;
        remove_outdated(&folder, &path).with_context(unwritable)?;
    }
    Ok(path)
}

/// On a disk, as the system's folder for such files may not be.
pub fn scratch_folder() -> Result<TempDir> {
    let root = root()?;
    fs::create_dir_all(&root)
        .and_then(|()| TempDir::new_in(&root))
        .with_context(|| format!("cannot write to {}; set XDG_CACHE_HOME to another folder", root.display()))
}

fn root() -> Result<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let cache = named.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(cache.context("there is no home folder to cache the artifact in; set XDG_CACHE_HOME")?.join("eitri"))
}

/// What changes when the checkpoint or the compiler does.
fn stamps(folder: &Path) -> io::Result<Vec<(PathBuf, u64, SystemTime)>> {
    let mut files: Vec<PathBuf> =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    files.retain(|file| file.is_file());
    files.sort();
    files.push(env::current_exe()?);
    let stamp =
        |file: PathBuf| fs::metadata(&file).and_then(|facts| Ok((file, facts.len(), facts.modified()?)));
    files.into_iter().map(stamp).collect()
}

fn remove_outdated(folder: &Path, current: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path != current && path.extension() == current.extension() {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

fn digest(value: &impl Hash) -> String {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
