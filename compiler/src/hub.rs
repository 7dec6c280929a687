//! Downloads the files of a checkpoint into the hub's shared cache.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use eitri_models::{Config, INDEX_FILE, OPTIONAL_FILES, SINGLE_FILE, TOKENIZER_FILE, shard_names};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use indicatif::ProgressBar;

use crate::{Numbers, Source, progress};

pub fn download(owner: &str, name: &str, numbers: Numbers) -> Result<Source> {
    let client = HFClientSync::new().context("cannot set up the hub client")?;
    let mut repository = Repository { client, owner, name, revision: None, is_offline: false };

    // The config comes first: it pins the revision, and may show that the rest is not worth fetching.
    let config = repository.required(Config::FILE).or_else(|online| {
        repository.is_offline = true;
        repository.required(Config::FILE).map_err(|_| online)
    })?;
    Config::read(&config)?;
    let folder = config.parent().context("the hub's cache has no snapshot folder")?.to_path_buf();
    repository.revision = folder.file_name().map(|commit| commit.to_string_lossy().into_owned());

    repository.required(TOKENIZER_FILE)?;
    for file in OPTIONAL_FILES {
        repository.optional(file)?;
    }
    let shards = match repository.optional(INDEX_FILE)? {
        Some(index) => shard_names(&index)?,
        None => [SINGLE_FILE.into()].into(),
    };
    for shard in shards.into_iter().filter(|_| numbers == Numbers::Checkpoint) {
        repository.required(&shard)?;
    }
    Ok(Source {
        name: format!("{owner}/{name}"),
        folder: Some(folder),
        revision: repository.revision,
        numbers,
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
            true => anyhow!("{file} of {owner}/{name} is not cached, and the hub cannot be reached; check the network"),
            false => anyhow!("the hub has no {file} for {owner}/{name}; check the id, and that the model has safetensors weights"),
        })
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
            _ => "check the network and the disk, or name a checkpoint folder",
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
