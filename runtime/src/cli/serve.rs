//! `serve`: OpenAI's and Anthropic's APIs on a port.

use std::net::TcpListener;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use eitri_engine::{DiskOptions, LoadOptions};

use super::model_flags::{ModelFlags, parse_requests, parse_size};
use crate::http::{self, Origin, Verbosity};

#[derive(Args)]
pub struct Serve {
    /// The artifact to serve
    pub artifact: PathBuf,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The key that clients must send as `Authorization: Bearer KEY` or `x-api-key: KEY` [default: $EITRI_API_KEY, or none]
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// How many requests run at once [default: 4, or as many as --cache-memory holds]
    #[arg(long, value_name = "N", value_parser = parse_requests)]
    parallel: Option<NonZero<usize>>,
    /// Also keep the cache in this folder, so that it outlives a restart; its files hold prompts and replies
    #[arg(long, value_name = "DIR", conflicts_with = "no_prefix_cache")]
    cache_dir: Option<PathBuf>,
    /// The most that the files in --cache-dir may take
    #[arg(long, value_name = "SIZE", default_value = "16G", value_parser = parse_size, requires = "cache_dir")]
    cache_disk: usize,
    /// How many more requests may wait; further ones get a 429
    #[arg(long, value_name = "N", default_value_t = 16)]
    max_queue: usize,
    /// Let web pages from this origin, or from any with *, call the server; may be repeated [default: none]
    #[arg(long, value_name = "ORIGIN")]
    cors_origin: Vec<Origin>,
    /// Log each prompt, and the details of errors that may quote one
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    model: ModelFlags,
}

impl Serve {
    pub fn run(&self, artifact: &Path) -> Result<()> {
        let api_key = super::api_key(self.api_key.as_ref());
        ensure!(
            api_key
                .as_ref()
                .is_none_or(|key| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic())),
            "the API key is empty, or has more than ASCII's visible characters; check --api-key or EITRI_API_KEY"
        );
        let disk = self.cache_dir.clone().map(|folder| DiskOptions { folder, max_bytes: self.cache_disk });
        let options = LoadOptions { parallel: self.parallel, disk, ..self.model.options() };
        let (model, engine) = eitri_engine::load(artifact, &options)?;
        super::suggest_target(&engine.device, &self.artifact, artifact);
        if let Some(asked) = self.parallel.filter(|asked| asked.get() > model.parallel) {
            log::warn!(
                "--parallel {asked} is lowered to {}, which is what the cache holds; raise --cache-memory",
                model.parallel
            );
        }
        let Self { host, port, .. } = self;
        let listener = TcpListener::bind((host.as_str(), *port))
            .with_context(|| format!("cannot listen on {host}:{port}; choose another --host or --port"))?;
        let settings = http::Settings {
            api_key,
            max_queue: self.max_queue,
            cors_origins: self.cors_origin.clone(),
            verbosity: if self.verbose { Verbosity::Verbose } else { Verbosity::Usual },
        };
        super::logging::detach()?;
        http::serve(listener, model, engine, settings)
    }
}
