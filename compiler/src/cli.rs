//! The `eitri` command: `compile`, and the runner's commands with a `MODEL` allowed for `ARTIFACT`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum};
use eitri_ir::Format;
use eitri_kernels_gen::cpu::Isa;
use indicatif::HumanBytes;

use crate::quantize::Precision;
use crate::{Options, Source, cache, compile, host_isa};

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
    /// A hub id, such as HuggingFaceTB/SmolLM2-360M-Instruct, or a checkpoint folder
    model: PathBuf,
    /// Where to write the artifact [default: the model's name with .eitri]
    #[arg(short, long, value_name = "FILE.eitri")]
    output: Option<PathBuf>,
    #[command(flatten)]
    choices: Choices,
}

#[derive(Args, Default)]
struct Choices {
    /// The kind of device
    #[arg(long, value_enum, default_value_t)]
    target: Target,
    /// The instruction set [default: the fastest that this machine has]
    #[arg(long, value_enum)]
    cpu: Option<Cpu>,
    /// The format of the linears' weights
    #[arg(long, value_enum, default_value_t)]
    weights: WeightFormat,
    /// The format of the linears' inputs [default: int8, or 16 with bf16 weights]
    #[arg(long, value_enum)]
    activations: Option<ActivationFormat>,
    /// The format of the KV cache
    #[arg(long, value_enum, default_value_t)]
    kv: KvFormat,
    /// Launch each op on its own; the answers are the same
    #[arg(long)]
    no_fuse: bool,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Target {
    #[default]
    Cpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum Cpu {
    Avx2,
    Avx512,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum WeightFormat {
    #[default]
    Nvfp4,
    Bf16,
}

#[derive(Clone, Copy, ValueEnum)]
enum ActivationFormat {
    Nvfp4,
    Int8,
    #[value(name = "16")]
    F16,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum KvFormat {
    Fp8,
    #[default]
    #[value(name = "16")]
    F16,
}

impl Choices {
    fn options(&self) -> Result<Options> {
        let weights = match self.weights {
            WeightFormat::Nvfp4 => Format::Nvfp4,
            WeightFormat::Bf16 => Format::Bf16,
        };
        let activations = match (self.activations, self.weights) {
            (Some(ActivationFormat::Nvfp4), _) => Format::Nvfp4,
            (Some(ActivationFormat::Int8), _) | (None, WeightFormat::Nvfp4) => Format::Int8,
            (Some(ActivationFormat::F16), _) | (None, WeightFormat::Bf16) => Format::F16,
        };
        ensure!(
            weights == Format::Nvfp4 || activations == Format::F16,
            "bf16 weights go with 16-bit activations; pass --activations 16, or --weights nvfp4"
        );
        let kv = match self.kv {
            KvFormat::Fp8 => Format::E4m3,
            KvFormat::F16 => Format::F16,
        };
        let isa = match (self.target, self.cpu) {
            (Target::Cpu, Some(Cpu::Avx2)) => Isa::Avx2,
            (Target::Cpu, Some(Cpu::Avx512)) => Isa::Avx512,
            (Target::Cpu, None) => host_isa()?,
        };
        Ok(Options { precision: Precision { weights, activations, kv }, isa, fuse: !self.no_fuse })
    }
}

impl Compile {
    fn run(self) -> Result<()> {
        let (options, started) = (self.choices.options()?, Instant::now());
        let source = Source::find(&self.model)?;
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
            command.run(|argument| cache::artifact_for(argument, || Choices::default().options()))
        }
    })
}
