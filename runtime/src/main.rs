use std::process::ExitCode;

use clap::Parser;
use eitri_runtime::cli::{Command, report};

/// Runs or serves an artifact that `eitri compile` made.
#[derive(Parser)]
#[command(name = "eitri-runner", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    report(Cli::parse().command.run(|artifact| Ok(artifact.into())))
}
