//! The commands that need only an artifact. Both `eitri` and `eitri-runner` have them.

mod bench;
mod inspect;
mod run;
mod verify;

use std::fmt::Display;
use std::io::{self, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};

use crate::model::{Model, ModelOptions};
use crate::server;

#[derive(Subcommand)]
pub enum Command {
    /// Answer a prompt, or chat
    Run(run::Run),
    /// Serve the OpenAI API
    Serve(Serve),
    /// Show what an artifact holds
    Inspect(inspect::Inspect),
    /// Check each kernel on this device against the interpreter
    Verify(verify::Verify),
    /// Measure prefill and decoding, or replay recorded conversations
    Bench(bench::Bench),
}

#[derive(Args)]
pub struct Serve {
    /// The artifact to serve
    artifact: PathBuf,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The key that clients must send as `Authorization: Bearer KEY` [default: $EITRI_API_KEY, or none]
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// How many requests may wait for the engine; further ones get a 429
    #[arg(long, value_name = "N", default_value_t = 16)]
    max_queue: usize,
    #[command(flatten)]
    model: ModelOptions,
}

impl Command {
    /// `locate` turns the `ARTIFACT` argument into the path of an artifact.
    pub fn run(self, locate: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<()> {
        match self {
            Self::Run(command) => command.run(&locate(&command.artifact)?),
            Self::Serve(command) => command.run(&locate(&command.artifact)?),
            Self::Verify(command) => command.run(&locate(&command.artifact)?),
            Self::Bench(command) => {
                command.run(command.artifact.as_deref().map(locate).transpose()?.as_deref())
            }
            Self::Inspect(command) => command.run(&locate(&command.artifact)?),
        }
    }
}

impl Serve {
    fn run(&self, artifact: &Path) -> Result<()> {
        let api_key = self.api_key.clone().or_else(|| std::env::var("EITRI_API_KEY").ok());
        ensure!(
            api_key
                .as_ref()
                .is_none_or(|key| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic())),
            "the API key is empty, or has more than ASCII's visible characters; check --api-key or EITRI_API_KEY"
        );
        let (model, engine) = Model::load(artifact, &self.model)?;
        let Self { host, port, .. } = self;
        let listener = TcpListener::bind((host.as_str(), *port))
            .with_context(|| format!("cannot listen on {host}:{port}; choose another --host or --port"))?;
        server::serve(
            listener,
            model,
            engine,
            server::Settings { api_key, max_queue: self.max_queue, logs_replies: true },
        )
    }
}

/// Writes a line to stderr. Unlike `eprintln!`, it carries on if nobody is reading.
pub(crate) fn log(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

/// Prints a command's error, if any. A reader that stopped reading, as `head` does, is none.
pub fn report(result: Result<()>) -> ExitCode {
    match result {
        Err(error)
            if error.downcast_ref().is_none_or(|io: &io::Error| io.kind() != io::ErrorKind::BrokenPipe) =>
        {
            log(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// A count of bytes, for people.
pub(crate) fn size(bytes: usize) -> String {
    let units = [("GiB", 30), ("MiB", 20), ("KiB", 10)];
    match units.into_iter().find(|(_, shift)| bytes >> shift > 0) {
        Some((unit, shift)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}
