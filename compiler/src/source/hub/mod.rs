//! Downloads the files of a checkpoint from the Hugging Face hub into its shared cache.
//!
//! The `hf-hub` crate would do this too, but it brings a third of the workspace's packages for Xet
//! and async I/O, and it cannot resume a download.

mod client;
mod retry;
mod settings;
mod store;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use client::Client;
use eitri_models::{
    Config, IMAGE_FILES, INDEX_FILE, OPTIONAL_FILES, RECIPE_FILE, Shard, TOKENIZER_FILE,
    define_without_checkpoint,
};
use retry::Retries;
use settings::Settings;
use store::{Store, is_commit};

use super::{Extras, Source, WeightSource};

const DEFAULT_REVISION: &str = "main";

/// Downloads all but the weights.
pub fn open(owner: &str, name: &str, weights: WeightSource, extras: Extras) -> Result<Source> {
    let id = format!("{owner}/{name}");
    let revision = extras.revision.as_deref().unwrap_or(DEFAULT_REVISION);
    let snapshot = Snapshot::open(&id, revision, &Settings::from_env()?)?;

    // The config comes first, since it may show that the rest is not worth fetching.
    let config = Config::read(&snapshot.required(Config::FILE)?)?;
    if extras.graph.is_none() {
        define_without_checkpoint(&config)?;
    }
    if weights == WeightSource::Checkpoint {
        snapshot.required(TOKENIZER_FILE)?;
    } else {
        snapshot.optional(TOKENIZER_FILE)?;
    }
    for file in OPTIONAL_FILES.into_iter().chain([RECIPE_FILE, INDEX_FILE]) {
        snapshot.optional(file)?;
    }
    if config.has_tower() && !extras.no_vision {
        for file in IMAGE_FILES {
            snapshot.optional(file)?;
        }
    }
    let folder = Some(snapshot.folder());
    Ok(Source {
        name: id,
        folder,
        revision: Some(snapshot.commit.clone()),
        weights,
        extras,
        hub: Some(snapshot),
    })
}

/// What the hub says of a safetensors file without sending its tensors.
struct Header {
    /// The file up to the end of its header.
    start: Vec<u8>,
    file_bytes: u64,
}

/// The files of one commit of a repository.
pub struct Snapshot {
    id: String,
    commit: String,
    store: Store,
    /// There is no client when only the cache may be used.
    client: Option<Client>,
    /// What the hub has said of the weights that are not cached. A file that it lacks has no header.
    headers: Mutex<HashMap<String, Option<Header>>>,
}

impl Snapshot {
    /// Finds the commit that a revision stands for, so that all the files come from the same one.
    fn open(id: &str, revision: &str, settings: &Settings) -> Result<Self> {
        let store = Store::new(&settings.cache, id);
        let cached = store.commit_of(revision)?.filter(|commit| store.file(commit, Config::FILE).is_some());
        let at =
            |commit, store, client| Self { id: id.into(), commit, store, client, headers: Mutex::default() };
        if settings.is_offline {
            return Ok(at(cached.with_context(|| not_cached(id, Config::FILE))?, store, None));
        }
        let client = Client::new(settings, id);
        // A cached commit is still looked up, to learn whether the hub can be asked for files that the copy lacks.
        if is_commit(revision) && cached.is_none() {
            return Ok(at(revision.into(), store, Some(client)));
        }

        // With a copy at hand, a hub that fails is not worth waiting for.
        let retries = if cached.is_some() { Retries::NONE } else { Retries::SOME };
        let config = client
            .metadata(revision, Config::FILE, retries)
            .with_context(|| cannot_download(id, Config::FILE))
            .and_then(|found| found.with_context(|| not_on_hub(id, Config::FILE)));
        match (config, cached) {
            (Ok(config), _) => {
                store.set_commit(revision, &config.commit).with_context(|| store.unwritable())?;
                Ok(at(config.commit, store, Some(client)))
            }
            (Err(error), Some(commit)) => {
                log::warn!("using the cached copy of {id}, which may be outdated: {error:#}");
                Ok(at(commit, store, None))
            }
            (Err(error), None) => Err(error),
        }
    }

    fn folder(&self) -> PathBuf {
        self.store.snapshot_folder(&self.commit)
    }

    /// Maps a safetensors file if it is cached, and otherwise fetches only its header.
    pub fn shard(&self, file: &str) -> Result<Option<Shard>> {
        let path = self.folder().join(file);
        let client = match &self.client {
            Some(client) if !path.exists() => client,
            _ => return Ok(Shard::map(&path)?),
        };
        let mut headers = self.headers.lock().unwrap_or_else(PoisonError::into_inner);
        if !headers.contains_key(file) {
            let header = self.header(client, file).with_context(|| cannot_download(&self.id, file))?;
            headers.insert(file.into(), header);
        }
        let Some(header) = &headers[file] else { return Ok(None) };
        Ok(Some(Shard::describe(file.as_ref(), &header.start, header.file_bytes)?))
    }

    fn header(&self, client: &Client, file: &str) -> Result<Option<Header>> {
        let Some(metadata) = client.metadata(&self.commit, file, Retries::SOME)? else { return Ok(None) };
        let start = |len: usize| client.start_of(&self.commit, file, len.min(metadata.bytes as usize));
        let end = Shard::header_end(file.as_ref(), &start(Shard::PREFIX_BYTES)?)?;
        Ok(Some(Header { start: start(end)?, file_bytes: metadata.bytes }))
    }

    /// What to add to an error that may only mean that a file has not been downloaded yet.
    pub fn offline_remedy(&self) -> Option<String> {
        self.client.is_none().then(|| not_cached(&self.id, "a whole copy"))
    }

    pub fn required(&self, file: &str) -> Result<PathBuf> {
        match (self.optional(file)?, &self.client) {
            (Some(path), _) => Ok(path),
            (None, Some(_)) => bail!(not_on_hub(&self.id, file)),
            (None, None) => bail!(not_cached(&self.id, file)),
        }
    }

    fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.store.file(&self.commit, file) {
            return Ok(Some(path));
        }
        match &self.client {
            Some(client) => self.fetch(client, file).with_context(|| cannot_download(&self.id, file)),
            None => Ok(None),
        }
    }

    fn fetch(&self, client: &Client, file: &str) -> Result<Option<PathBuf>> {
        let Some(metadata) = client.metadata(&self.commit, file, Retries::SOME)? else { return Ok(None) };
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
