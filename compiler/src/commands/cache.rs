//! Compiles a `MODEL` once, where an `ARTIFACT` is asked for, and keeps it in `NAME-DIGEST/DIGEST.eitri`.

use std::hash::{Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use eitri_ir::human_bytes;
use eitri_kernels_gen::Target;
use eitri_models::OPTIONAL_FILES;
use tempfile::TempDir;
use xxhash_rust::xxh3::Xxh3;

use crate::commands::choices::Choices;
use crate::source::{built_in, hub_id, is_gguf};
use crate::{Source, WeightSource, compile};

#[derive(Subcommand)]
pub enum Cache {
    /// Print each artifact's model, size and path
    List,
    /// Remove artifacts; they are compiled again when they are next asked for
    Clear {
        /// Remove only the artifacts of these models, as `list` names them [default: all]
        #[arg(value_name = "MODEL")]
        models: Vec<PathBuf>,
    },
}

impl Cache {
    pub fn run(&self) -> Result<()> {
        let root = root()?;
        let mut all = cached(&root).with_context(|| format!("cannot read {}", root.display()))?;
        let Self::Clear { models } = self else {
            for Cached { model, bytes, path } in &all {
                writeln!(io::stdout(), "{model}\t{}\t{}", human_bytes(*bytes), path.display())?;
            }
            return Ok(());
        };
        if let Some(unknown) = models.iter().find(|model| !all.iter().any(|one| model.ends_with(&one.model)))
        {
            bail!(
                "the cache has no artifact of {}; `eitri cache list` names those it has",
                unknown.display()
            );
        }
        all.retain(|one| models.is_empty() || models.iter().any(|model| model.ends_with(&one.model)));
        for Cached { path, .. } in &all {
            fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))?;
            // A folder stays if it has files that are not ours.
            _ = path.parent().map(fs::remove_dir);
        }
        log::info!("freed {} in {}", human_bytes(all.iter().map(|one| one.bytes).sum()), root.display());
        Ok(())
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cached {
    model: String,
    path: PathBuf,
    bytes: usize,
}

fn cached(root: &Path) -> io::Result<Vec<Cached>> {
    let mut all = vec![];
    for folder in if root.exists() { paths_in(root)? } else { vec![] } {
        let name = folder.file_name().and_then(|name| name.to_str()?.rsplit_once('-'));
        let Some((model, _)) = name.filter(|(_, identity)| is_digest(identity) && folder.is_dir()) else {
            continue;
        };
        for path in artifacts_in(&folder)? {
            all.push(Cached { model: model.into(), bytes: path.metadata()?.len() as usize, path });
        }
    }
    all.sort();
    Ok(all)
}

/// The artifact that an argument stands for on this machine.
pub fn artifact_for(argument: &Path) -> Result<PathBuf> {
    artifact_with(Choices::native(), argument)
}

/// The artifact that an argument stands for, where a `MODEL` is compiled with these choices.
pub fn artifact_with(choices: Choices, argument: &Path) -> Result<PathBuf> {
    let may_name_a_model = hub_id(argument).is_some() || built_in(argument).is_some() || is_gguf(argument);
    let is_model = argument.is_dir() || (may_name_a_model && !argument.exists());
    if !is_model {
        return Ok(argument.into());
    }
    let source = Source::find(argument, WeightSource::Checkpoint)?;
    let options = choices.resolved(&source)?.download_and_choose(&source)?;
    let files = source.folder.as_deref().expect("a checkpoint has a folder");
    let mut identity = if source.revision.is_some() { digest(&source.name) } else { digest(&files) };
    // Each target has a folder of its own, so that none makes another's artifact outdated.
    if let Target::Gpu(gpu) = options.target {
        identity = digest(&(identity, gpu.target));
    }
    let folder = root()?.join(format!("{}-{identity}", source.short_name()));
    let inputs = stamps(files).with_context(|| format!("cannot read {}", files.display()))?;
    let path = folder.join(format!("{}.eitri", digest(&(options, inputs))));
    if !path.exists() {
        let unwritable =
            || format!("cannot write to {}; set XDG_CACHE_HOME to another folder", folder.display());
        fs::create_dir_all(&folder).with_context(unwritable)?;
        log::info!("compiling {} into {}", source.name, path.display());
        compile(&source, options, &path)?;
        let mut outdated = artifacts_in(&folder)?.into_iter().filter(|other| *other != path);
        outdated.try_for_each(fs::remove_file).with_context(unwritable)?;
    }
    Ok(path)
}

/// Makes a temporary folder in the cache, because the system's temporary folder may be held in memory.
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

/// Lists the sizes and times of the files whose change means that the artifact must be compiled again.
fn stamps(folder: &Path) -> io::Result<Vec<(PathBuf, u64, SystemTime)>> {
    let mut files = paths_in(folder)?;
    // One of these lies in a folder of its own.
    files.extend(OPTIONAL_FILES.map(|name| folder.join(name)));
    files.retain(|file| file.is_file());
    files.sort();
    files.dedup();
    files.push(env::current_exe()?);
    let stamp =
        |file: PathBuf| fs::metadata(&file).and_then(|facts| Ok((file, facts.len(), facts.modified()?)));
    files.into_iter().map(stamp).collect()
}

fn paths_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn artifacts_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = paths_in(folder)?;
    files.retain(|file| {
        file.file_name().and_then(|name| name.to_str()?.strip_suffix(".eitri")).is_some_and(is_digest)
    });
    Ok(files)
}

fn is_digest(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn digest(value: &impl Hash) -> String {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
