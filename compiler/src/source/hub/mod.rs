//! Downloads the files of a checkpoint from the Hugging Face hub into its shared cache.
//!
//! The `hf-hub` crate would do this too, but it brings a third of the workspace's packages for Xet
//! and async I/O, and it cannot resume a download.

mod client;
mod settings;
mod store;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use client::Client;
use eitri_models::{
    Config, INDEX_FILE, OPTIONAL_FILES, RECIPE_FILE, SINGLE_FILE, TOKENIZER_FILE, define_without_checkpoint,
    shard_names,
};
use settings::Settings;
use store::{Store, is_commit};

use super::{Extras, Source, WeightSource};

const DEFAULT_REVISION: &str = "main";

pub fn download(owner: &str, name: &str, weights: WeightSource, extras: Extras) -> Result<Source> {
    let id = format!("{owner}/{name}");
    let revision = extras.revision.as_deref().unwrap_or(DEFAULT_REVISION);
    let snapshot = Snapshot::open(&id, revision, &Settings::from_env()?)?;

    // The config comes first, since it may show that the rest is not worth fetching.
    let config = Config::read(&snapshot.required(Config::FILE)?)?;
    if extras.graph.is_none() {
        define_without_checkpoint(&config)?;
    }
    snapshot.required(TOKENIZER_FILE)?;
    for file in OPTIONAL_FILES.into_iter().chain([RECIPE_FILE]) {
        snapshot.optional(file)?;
    }
    let shards = match snapshot.optional(INDEX_FILE)? {
        Some(index) => shard_names(&index)?,
        None => [SINGLE_FILE.into()].into(),
    };
    if weights == WeightSource::Checkpoint {
        for shard in shards {
            snapshot.required(&shard)?;
        }
    }
    let folder = snapshot.store.snapshot_folder(&snapshot.commit);
    Ok(Source { name: id.clone(), folder: Some(folder), revision: Some(snapshot.commit), weights, extras })
}

/// The files of one commit of a repository.
struct Snapshot<'a> {
    id: &'a str,
    commit: String,
    store: Store,
    /// There is no client when only the cache may be used.
    client: Option<Client>,
}

impl<'a> Snapshot<'a> {
    /// Finds the commit that a revision stands for, so that all the files come from the same one.
    fn open(id: &'a str, revision: &str, settings: &Settings) -> Result<Self> {
        let store = Store::new(&settings.cache, id);
        let cached = store.commit_of(revision)?.filter(|commit| store.file(commit, Config::FILE).is_some());
        if settings.is_offline {
            let commit = cached.with_context(|| not_cached(id, Config::FILE))?;
            return Ok(Self { id, commit, store, client: None });
        }
        let client = Client::new(settings, id);
        if is_commit(revision) {
            return Ok(Self { id, commit: revision.into(), store, client: Some(client) });
        }

        let config = client
            .metadata(revision, Config::FILE)
            .with_context(|| cannot_download(id, Config::FILE))
            .and_then(|found| found.with_context(|| not_on_hub(id, Config::FILE)));
        match (config, cached) {
            (Ok(config), _) => {
                store.set_commit(revision, &config.commit).with_context(|| store.unwritable())?;
                Ok(Self { id, commit: config.commit, store, client: Some(client) })
            }
            (Err(error), Some(commit)) => {
                log::warn!("using the cached copy of {id}, which may be outdated: {error:#}");
                Ok(Self { id, commit, store, client: None })
            }
            (Err(error), None) => Err(error),
        }
    }

    fn required(&self, file: &str) -> Result<PathBuf> {
        match (self.optional(file)?, &self.client) {
            (Some(path), _) => Ok(path),
            (None, Some(_)) => bail!(not_on_hub(self.id, file)),
            (None, None) => bail!(not_cached(self.id, file)),
        }
    }

    fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.store.file(&self.commit, file) {
            return Ok(Some(path));
        }
        match &self.client {
            Some(client) => self.fetch(client, file).with_context(|| cannot_download(self.id, file)),
            None => Ok(None),
        }
    }

    fn fetch(&self, client: &Client, file: &str) -> Result<Option<PathBuf>> {
        let Some(metadata) = client.metadata(&self.commit, file)? else { return Ok(None) };
        let unwritable = || self.store.unwritable();
        if let Some(mut blob) = self.store.start_blob(&metadata.etag).with_context(unwritable)? {
            client.download(&self.commit, file, metadata.bytes, &mut blob.file)?;
            blob.finish().with_context(unwritable)?;
        }
        let path = self.store.link(&self.commit, file, &metadata.etag).with_context(unwritable)?;
        Ok(Some(path))
    }
}

fn cannot_download(id: &str, file: &str) -> String {
    format!("cannot download {file} of {id}")
}

fn not_cached(id: &str, file: &str) -> String {
    format!("{file} of {id} is not cached, and the hub is not in reach; check the network and HF_HUB_OFFLINE")
}

fn not_on_hub(id: &str, file: &str) -> String {
    format!(
        "the hub has no {file} for {id}; check the id, any --revision, and that the model has safetensors weights"
    )
}
