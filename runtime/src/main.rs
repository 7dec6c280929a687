use std::process::ExitCode;

use clap::Parser;
use eitri_ir::artifact::FORMAT_VERSION;
use eitri_runtime::cli::{Command, parse, report};

eitri_runtime::install_allocator!();

/// Tells `eitri bundle`, which cannot run a runner for another machine, that this is one and what it reads.
// SAFETY: the section is ours alone, and nothing reads it at run time.
#[unsafe(link_section = ".eitri.reads")]
#[used]
static READS: [u8; 4] = FORMAT_VERSION.to_le_bytes();

/// Runs or serves an artifact that `eitri compile` made.
#[derive(Parser)]
#[command(
    name = "eitri-runner",
    version,
    after_help = "Examples:
  eitri-runner verify model.eitri
  eitri-runner serve model.eitri --port 8080"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    report(parse::<Cli>().command.run::<Cli>(|artifact| Ok(artifact.into())))
}
