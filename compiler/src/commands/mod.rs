//! The `eitri` command: its own commands, and the runner's commands with a `MODEL` allowed for `ARTIFACT`.

mod bundle;
mod cache;
mod choices;
mod eval;
mod native;

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand};
use eitri_ir::artifact::Partial;
use eitri_ir::human_bytes;
use eitri_runtime::cli::{parse, report};

use crate::commands::bundle::Bundle;
use crate::commands::cache::Cache;
use crate::commands::choices::Choices;
use crate::commands::eval::Eval;
use crate::compile::{Outcome, dry_run};
use crate::passes::calibrate::Calibration;
use crate::passes::quantize::FormatRule;
use crate::{Extras, Source, WeightSource, compile};

/// Compiles a language model into one artifact of generated kernels, and runs or serves it.
///
/// Where an ARTIFACT is asked for, a hub id or a checkpoint folder is compiled once into a cache. All commands
/// but bundle then take the fastest target that this machine has.
#[derive(Parser)]
#[command(
    name = "eitri",
    version,
    after_help = "Examples:
  eitri run HuggingFaceTB/SmolLM2-360M-Instruct -p \"Why is the sky blue?\"
  eitri compile HuggingFaceTB/SmolLM2-360M-Instruct -o smol.eitri
  eitri serve smol.eitri"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Compile a checkpoint into an artifact
    #[command(after_help = "Examples:
  eitri compile HuggingFaceTB/SmolLM2-360M-Instruct -o smol.eitri
  eitri compile ./checkpoint --cpu neon
  eitri compile qwen3.6-27b --target thor --no-weights")]
    Compile(Compile),
    /// Put an artifact, its tokenizer, a runner and a service unit into a folder for the device
    #[command(after_help = "Example:
  eitri bundle model.eitri --runner aarch64/eitri-runner -o thor")]
    Bundle(Bundle),
    /// Compare an artifact's predictions with the unquantized model's
    #[command(after_help = "Example:
  eitri eval HuggingFaceTB/SmolLM2-360M-Instruct smol.eitri --text book.txt")]
    Eval(Eval),
    /// List or remove the artifacts that were compiled into the cache
    #[command(
        subcommand,
        after_help = "Examples:
  eitri cache list
  eitri cache clear SmolLM2-360M-Instruct"
    )]
    Cache(Cache),
    #[command(flatten)]
    Runner(eitri_runtime::cli::Command),
}

#[derive(Args)]
struct Compile {
    /// A hub id such as HuggingFaceTB/SmolLM2-360M-Instruct, a checkpoint folder, qwen3.6-27b, qwen3.6-35b-a3b or
    /// qwen3.5-0.8b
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
    /// The hub's branch, tag or commit [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// A definition in IR text, to use over the model's weights
    #[arg(long, value_name = "FILE.ir")]
    graph: Option<PathBuf>,
    /// Chats or texts, one JSON record a line, that set the scales and guide the rounding
    #[arg(long, value_name = "FILE.jsonl", conflicts_with = "no_weights")]
    calibration: Option<PathBuf>,
    /// The most records to use
    #[arg(long, value_name = "N", default_value = "64", requires = "calibration")]
    calibration_samples: NonZero<usize>,
    /// The most tokens of a record; a longer one keeps its start and its end
    #[arg(long, value_name = "N", default_value_t = 4096, requires = "calibration", value_parser = clap::value_parser!(u32).range(2..))]
    calibration_tokens: u32,
    /// Give eight bits to the most sensitive linears, until the weights take this many on average
    #[arg(long, value_name = "N", conflicts_with_all = ["no_weights", "dry_run"], value_parser = parse_bits)]
    bits: Option<f64>,
    /// Give the linears and embeddings whose names match a format of their own: nvfp4, int8, fp8 or bf16
    #[arg(long = "format", value_name = "GLOB=FORMAT")]
    formats: Vec<FormatRule>,
    /// Leave the vision tower out, so that the model takes only text
    #[arg(long, conflicts_with = "graph")]
    no_vision: bool,
    /// Check the checkpoint and plan the model, but write nothing and download no weights
    #[arg(long, conflicts_with = "calibration")]
    dry_run: bool,
    #[command(flatten)]
    choices: Choices,
}

fn parse_bits(text: &str) -> Result<f64> {
    let bits = text.parse().ok().filter(|bits| (1.0..=32.0).contains(bits));
    bits.context("it must be a number from 1 to 32, such as 6.5")
}

impl Compile {
    fn run(self) -> Result<()> {
        let given = if self.no_weights { WeightSource::Absent } else { WeightSource::Checkpoint };
        let weights = self.random_weights.map_or(given, WeightSource::Random);
        let calibration = self.calibration.map(|file| Calibration {
            file,
            max_samples: self.calibration_samples.get(),
            max_tokens: self.calibration_tokens as usize,
        });
        let inputs = [self.graph.as_ref(), calibration.as_ref().map(|calibration| &calibration.file)];
        let inputs: Vec<PathBuf> = inputs
            .into_iter()
            .flatten()
            .map(|file| file.canonicalize().with_context(|| format!("cannot open {}", file.display())))
            .collect::<Result<_>>()?;
        self.choices.target()?;
        let started = Instant::now();
        let source = Source::find_with(
            &self.model,
            weights,
            Extras {
                revision: self.revision,
                graph: self.graph,
                calibration,
                bits: self.bits,
                formats: self.formats,
                no_vision: self.no_vision,
            },
        )?;
        let choices = self.choices.resolved(&source)?;
        if self.dry_run {
            let Outcome { formats, weight_bytes } = dry_run(&source, choices.options(&source)?)?;
            return Ok(writeln!(io::stdout(), "{weight_bytes} bytes of weights; {formats}")?);
        }
        let path = self.output.unwrap_or_else(|| format!("{}.eitri", source.short_name()).into());
        ensure!(
            !source.holds(&path) && !path.canonicalize().is_ok_and(|path| inputs.contains(&path)),
            "{} is part of the checkpoint or another input; choose another --output",
            path.display()
        );
        // A download and a calibration may take hours, so a path that cannot be written is found first.
        Partial::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        let options = choices.download_and_choose(&source)?;
        let formats = compile(&source, options, &path)?;
        let size = human_bytes(path.metadata()?.len() as usize);
        let seconds = started.elapsed().as_secs_f64();
        log::info!("wrote {} ({size}; {formats}) in {seconds:.1} s", path.display());
        Ok(())
    }
}

pub fn main() -> ExitCode {
    report(match parse::<Cli>().command {
        Command::Bundle(command) => command.run(),
        Command::Cache(command) => command.run(),
        Command::Compile(command) => command.run(),
        Command::Eval(command) => command.run(),
        Command::Runner(command) => command.run::<Cli>(cache::artifact_for),
    })
}
