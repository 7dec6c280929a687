//! Downloads the files of a checkpoint into the hub's shared cache.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use eitri_models::{
    Config, INDEX_FILE, OPTIONAL_FILES, RECIPE_FILE, SINGLE_FILE, TOKENIZER_FILE, define_without_checkpoint,
    shard_names,
};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use indicatif::ProgressBar;

use crate::{Extras, Numbers, Source, progress};

pub fn download(owner: &str, name: &str, numbers: Numbers, extras: Extras) -> Result<Source> {
    let client = HFClientSync::new().context("cannot set up the hub client")?;
    let is_set = |value: String| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str());
    let is_offline =
        ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().any(|name| env::var(name).is_ok_and(is_set));
    let mut repository = Repository { client, owner, name, revision: extras.revision.clone(), is_offline };

    // The config comes first: it pins the revision, and may show that the rest is not worth fetching.
    let config = repository.required(Config::FILE).or_else(|online| {
        repository.is_offline = true;
        repository.required(Config::FILE).map_err(|_| online)
    })?;
    let fields = Config::read(&config)?;
    if extras.graph.is_none() {
        define_without_checkpoint(&fields)?;
    }
    let folder = config.parent().context("the hub's cache has no snapshot folder")?.to_path_buf();
    repository.revision = folder.file_name().map(|commit| commit.to_string_lossy().into_owned());

    repository.required(TOKENIZER_FILE)?;
    for file in OPTIONAL_FILES.into_iter().chain([RECIPE_FILE]) {
        repository.optional(file)?;
    }
    let shards = match repository.optional(INDEX_FILE)? {
        Some(index) => shard_names(&index)?,
        None => [SINGLE_FILE.into()].into(),
    };
    for shard in shards.into_iter().filter(|_| numbers == Numbers::Checkpoint) {
        repository.resume(&shard, &folder).with_context(|| {
            format!("cannot resume {shard}; check the network and the disk, and try again")
        })?;
        repository.required(&shard)?;
    }
    Ok(Source {
        name: format!("{owner}/{name}"),
        folder: Some(folder),
        revision: repository.revision,
        numbers,
        extras,
    })
}

struct Repository<'a> {
    client: HFClientSync,
    owner: &'a str,
    name: &'a str,
    revision: Option<String>,
    is_offline: bool,
}

impl Repository<'_> {
    fn required(&self, file: &str) -> Result<PathBuf> {
        let Self { owner, name, is_offline, .. } = self;
        self.optional(file)?.ok_or_else(|| match is_offline {
            true => anyhow!("{file} of {owner}/{name} is not cached, and the hub is not in reach; check the network and HF_HUB_OFFLINE"),
            false => anyhow!("the hub has no {file} for {owner}/{name}; check the id, any --revision, and that the model has safetensors weights"),
        })
    }

    /// Finishes what a broken download left in the cache, which the client would fetch again.
    /// Xet writes its files out of order, so those do start again.
    fn resume(&self, file: &str, snapshot: &Path) -> Result<()> {
        const PART_BYTES: u64 = 64 << 20;
        let Some(cached) =
            snapshot.ancestors().nth(2).filter(|_| !self.is_offline && !snapshot.join(file).exists())
        else {
            return Ok(());
        };
        let model = self.client.model(self.owner, self.name);
        let facts = model.get_file_metadata().filepath(file).maybe_revision(self.revision.as_deref()).send();
        let Some(facts) = facts.ok().filter(|facts| facts.xet_hash.is_none() && !facts.etag.contains('/'))
        else {
            return Ok(());
        };
        let [blob, partial] =
            ["", ".incomplete"].map(|suffix| cached.join(format!("blobs/{}{suffix}", facts.etag)));
        if !partial.exists() {
            return Ok(());
        }
        let locks = cached.with_file_name(".locks").join(cached.file_name().unwrap_or_default());
        fs::create_dir_all(&locks)?;
        let lock = File::create(locks.join(format!("{}.lock", facts.etag)))?;
        lock.lock()?;
        // Another process may have finished it while we waited.
        let Ok(mut out) = File::options().append(true).open(&partial) else { return Ok(()) };
        let bar = progress::bytes(file);
        bar.set_length(facts.file_size);
        while let done = out.metadata()?.len()
            && done != facts.file_size
        {
            bar.set_position(done);
            let range = done..facts.file_size.min(done + PART_BYTES);
            let request = model.download_file_to_bytes().filename(file).maybe_revision(self.revision.clone());
            let part = (!range.is_empty()).then(|| request.range(range.clone()).send()).transpose()?;
            match part.filter(|part| part.len() as u64 == range.end - range.start) {
                Some(part) => out.write_all(&part)?,
                // The server takes no ranges, or the piece is not of this file.
                None => return Ok(fs::remove_file(partial)?),
            }
        }
        Ok(fs::rename(partial, blob)?)
    }

    fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        let model = self.client.model(self.owner, self.name);
        let request = model.download_file().filename(file).maybe_revision(self.revision.clone());
        let error =
            match request.local_files_only(self.is_offline).progress(Bar(progress::bytes(file))).send() {
                Ok(path) => return Ok(Some(path)),
                Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => return Ok(None),
                Err(error) => error,
            };
        let remedy = match error {
            HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                "check the id, and set HF_TOKEN if the model is private or gated"
            }
            HFError::RevisionNotFound { .. } => "check --revision",
            _ => "check the network and the disk, and try again",
        };
        Err(anyhow!("cannot download {file} of {}/{}: {error}; {remedy}", self.owner, self.name))
    }
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            _ => return,
        };
        self.0.set_length(total);
        self.0.set_position(done);
    }
}
