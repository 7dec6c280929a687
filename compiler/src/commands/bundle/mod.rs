//! `bundle`: one folder with all that a device needs to serve a model.

mod runner;
mod tokenizer;
mod unit;

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use eitri_ir::artifact::{Artifact, MappedFile, Partial};
use eitri_ir::human_bytes;
use sha2::{Digest, Sha256};

use super::cache;
use super::choices::Choices;
use crate::progress;

const RUNNER: &str = "eitri-runner";
const UNIT: &str = "eitri.service";
const SUMS: &str = "SHA256SUMS";
/// The service runs as a user of its own, who must be able to read the bundle's files.
const READABLE: u32 = 0o644;
const EXECUTABLE: u32 = 0o755;

#[derive(Args)]
pub struct Bundle {
    /// The artifact to serve
    artifact: PathBuf,
    /// An eitri-runner that was built for the device
    #[arg(long, value_name = "FILE")]
    runner: PathBuf,
    /// The folder to fill; no file in it is ever replaced
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
}

impl Bundle {
    pub fn run(&self) -> Result<()> {
        let unusable = || format!("cannot use {} as the runner", self.runner.display());
        let program = MappedFile::open(&self.runner).with_context(unusable)?;
        // A bundle is for another machine, so this one's GPU has no say.
        let path = cache::artifact_with(Choices::default(), &self.artifact)?;
        let artifact = Artifact::open(&path)?;
        let glibc = runner::check(&program, &artifact).with_context(unusable)?;

        let name = self.artifact_name(&path, &artifact)?;
        let unit = unit::text(&name, artifact.manifest.device.gpu.is_some());
        let mut files = vec![
            (&*name, artifact.file(), READABLE),
            (RUNNER, &program, EXECUTABLE),
            (UNIT, unit.as_bytes(), READABLE),
        ];
        let tokenizer = tokenizer::files(&artifact);
        files.extend(tokenizer.iter().map(|(name, bytes)| (*name, &bytes[..], READABLE)));
        let mut paths = files.iter().map(|(name, ..)| *name).chain([SUMS]).map(|name| self.output.join(name));
        if let Some(taken) = paths.find(|path| path.symlink_metadata().is_ok()) {
            bail!("{} exists; remove the earlier bundle, or choose another --output", taken.display());
        }
        let unwritable = || format!("cannot write into {}", self.output.display());
        let staged = stage_all(&self.output, &files).with_context(unwritable)?;
        artifact.check_unchanged().and(program.check())?;
        for (partial, file) in staged {
            partial.publish(&file).with_context(unwritable)?;
        }

        if artifact.manifest.weights.is_none() {
            log::warn!("the artifact has no weights, so the device can verify and time it but not serve it");
        }
        if let Some(version) = glibc {
            log::info!(
                "note: the runner needs glibc {version}; JetPack 6 has 2.35 and JetPack 5 has 2.31. For an older one, build it on the device"
            );
        }
        let bytes = human_bytes(artifact.file().len() + program.len());
        log::info!("wrote {} ({bytes}); {UNIT} begins with the steps to install it", self.output.display());
        Ok(())
    }

    /// An artifact from the cache is named after its model.
    fn artifact_name(&self, path: &Path, artifact: &Artifact) -> Result<String> {
        let of_model = PathBuf::from(format!("{}.eitri", artifact.manifest.model.name));
        let name = if path == self.artifact { path } else { &of_model }.file_name().unwrap_or_default();
        let name = name.to_str().filter(|name| !name.contains(|c: char| c.is_control() || c == '\\'));
        let name = name.context("the artifact's name cannot stand in a service unit; rename it")?;
        ensure!(
            ![RUNNER, UNIT, SUMS, tokenizer::FOLDER].contains(&name),
            "the bundle has a {name} of its own; rename the artifact"
        );
        Ok(name.into())
    }
}

/// Writes the files and their checksums. None gets its name before all are written.
fn stage_all(folder: &Path, files: &[(&str, &[u8], u32)]) -> io::Result<Vec<(Partial, File)>> {
    let mut staged = vec![];
    let mut sums = String::new();
    for &(name, bytes, mode) in files {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        let (partial, file, digest) = stage(&path, bytes, mode)?;
        sums += &format!("{digest}  {name}\n");
        staged.push((partial, file));
    }
    let (partial, file, _) = stage(&folder.join(SUMS), sums.as_bytes(), READABLE)?;
    staged.push((partial, file));
    Ok(staged)
}

/// Writes a file that has no name yet, and returns it with its SHA-256.
fn stage(path: &Path, bytes: &[u8], mode: u32) -> io::Result<(Partial, File, String)> {
    const PIECE_BYTES: usize = 8 << 20;
    let (partial, mut file) = Partial::create(path)?;
    let mut digest = Sha256::new();
    let pieces = bytes.chunks(PIECE_BYTES);
    for piece in progress::steps("copying", pieces.len()).wrap_iter(pieces) {
        digest.update(piece);
        file.write_all(piece)?;
    }
    // A memory stick's file system has no modes to set.
    _ = file.set_permissions(Permissions::from_mode(mode));
    Ok((partial, file, digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect()))
}
