//! The `eitri` command: `compile`, and the runner's commands with a `MODEL` allowed for `ARTIFACT`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Args, Parser, Subcommand};
use indicatif::HumanBytes;

use crate::choices::Choices;
use crate::source::built_in;
use crate::{Numbers, Source, cache, compile};

/// Compiles a language model into one artifact of generated kernels, and runs or serves it.
///
/// Where an ARTIFACT is asked for, a hub id or a checkpoint folder is compiled once into a cache.
#[derive(Parser)]
#[command(name = "eitri", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Compile a checkpoint into an artifact
    Compile(Compile),
    #[command(flatten)]
    Runner(eitri_runtime::cli::Command),
}

#[derive(Args)]
struct Compile {
    /// A hub id such as HuggingFaceTB/SmolLM2-360M-Instruct, a checkpoint folder, qwen3.6-27b or qwen3.5-0.8b
    model: PathBuf,
    /// Where to write the artifact [default: the model's name with .eitri]
    #[arg(short, long, value_name = "FILE.eitri")]
    output: Option<PathBuf>,
    /// Leave the weights out; the artifact can be inspected and verified
    #[arg(long, conflicts_with = "random_weights")]
    no_weights: bool,
    /// Make up the weights from this seed
    #[arg(long, value_name = "SEED")]
    random_weights: Option<u64>,
    #[command(flatten)]
    choices: Choices,
}

impl Compile {
    fn run(self) -> Result<()> {
        let given = if self.no_weights { Numbers::Absent } else { Numbers::Checkpoint };
        let numbers = self.random_weights.map_or(given, Numbers::Random);
        let takes_recipe = self.no_weights || (built_in(&self.model).is_some() && !self.model.exists());
        let (options, started) = (self.choices.options(takes_recipe)?, Instant::now());
        let source = Source::find(&self.model, numbers)?;
        let path = self.output.unwrap_or_else(|| format!("{}.eitri", source.short_name()).into());
        ensure!(
            !source.holds(&path),
            "{} is part of the checkpoint; choose another --output",
            path.display()
        );
        compile(&source, options, &path)?;
        let (size, seconds) = (HumanBytes(path.metadata()?.len()), started.elapsed().as_secs_f64());
        eprintln!("wrote {} ({size}; {}) in {seconds:.1} s", path.display(), options.precision);
        Ok(())
    }
}

pub fn main() -> ExitCode {
    eitri_runtime::cli::report(match Cli::parse().command {
        Command::Compile(command) => command.run(),
        Command::Runner(command) => {
            command.run(|argument| cache::artifact_for(argument, || Choices::default().options(false)))
        }
    })
}
