use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use clap::{Args, Parser};
use eitri_device::Cut;
use eitri_ir::artifact::Artifact;
use eitri_ir::image::ImageSize;
use thor_model::curve::Study;
use thor_model::steps::{Machine, Work};
use thor_model::turns::{CONTEXT, Language, Table};
use thor_model::{edge_llm, fit, profile, residual};

/// Models the time that an artifact takes on Jetson AGX Thor or DGX Spark. Nothing here is measured.
#[derive(Parser)]
#[command(name = "thor-model")]
enum Cli {
    /// Compare the model with the measurements that it was fitted to, and with NVIDIA's of single steps
    Residuals,
    /// Time the usual steps, for one agent and for several
    Steps {
        #[command(flatten)]
        source: Source,
    },
    /// Give each kernel's time and counts in one step
    Kernels {
        #[command(flatten)]
        source: Source,
        /// Up to 64 rows make a draft, and more a prefill
        #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=2048))]
        rows: u16,
        /// The tokens before the step
        #[arg(long, default_value_t = CONTEXT as u32, value_parser = clap::value_parser!(u32).range(..=1 << 20))]
        context: u32,
        /// Take the MTP layer's step after a wait, without its head
        #[arg(long)]
        draft: bool,
    },
    /// Give each kernel's time and counts as the vision tower encodes an image of 1024 x 768 pixels
    Tower {
        #[command(flatten)]
        source: Source,
    },
    /// Replay recorded turns through the engine, and give the time of a mean one
    Turn {
        #[command(flatten)]
        source: Source,
        /// The conversations, in MLPerf's format
        #[arg(long, value_name = "FILE.jsonl")]
        dataset: PathBuf,
        /// Qwen3.6's chat template
        #[arg(long, value_name = "FILE.jinja")]
        template: PathBuf,
        /// Any tokenizer.json that has <|im_start|> and <|im_end|>
        #[arg(long, value_name = "FILE")]
        tokenizer: PathBuf,
        /// Add a check of the table of steps, the switches, the curve over acceptance and the range
        #[arg(long)]
        all: bool,
    },
}

#[derive(Args)]
struct Source {
    /// An artifact with cubins for Thor or for Spark; it needs no weights
    artifact: PathBuf,
    #[arg(long, value_name = "PROGRAM", default_value = "nvdisasm")]
    nvdisasm: PathBuf,
}

impl Source {
    fn load(&self) -> Result<Machine> {
        Machine::new(Arc::new(Artifact::open(&self.artifact)?), &self.nvdisasm)
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(cli: Cli) -> Result<()> {
    match cli {
        Cli::Residuals => {
            println!("{:#?}\n", [fit::thor::fit(), fit::spark::fit()]);
            for (title, rows) in [
                ("Fitted to, on Thor", fit::thor::residuals()),
                ("Held out: TensorRT Edge-LLM on Thor", edge_llm::held_out_on_thor()),
                ("If its heads were NVFP4", edge_llm::with_narrow_heads()),
                ("Fitted to, on Spark", fit::spark::residuals()),
                ("Held out: TensorRT Edge-LLM on Spark", edge_llm::held_out_on_spark()),
            ] {
                println!("{}", residual::table(title, &rows));
            }
            Ok(())
        }
        Cli::Steps { source } => profile::print_steps(&source.load()?, CONTEXT),
        Cli::Kernels { source, rows, context, draft } => profile::print_kernels(
            &source.load()?,
            if draft { Work::MtpAfterWait(Cut::BeforeHead) } else { Work::Model },
            rows.into(),
            context as usize,
        ),
        Cli::Tower { source } => {
            let size = ImageSize { height: 24, width: 32 };
            profile::print_kernels(&source.load()?, Work::Tower(size), size.patches(), 0)
        }
        Cli::Turn { source, dataset, template, tokenizer, all } => {
            let template =
                String::from_utf8(read(&template)?).map_err(|_| anyhow!("the template is not UTF-8"))?;
            let language = Language::new(&read(&tokenizer)?, template)?;
            let machine = Arc::new(source.load()?);
            let table = Arc::new(Table::new(machine.clone(), machine.gpu.fitted));
            let turns = language.turns(&dataset, &table)?;
            let study = Study::new(&language, &turns, &table);
            study.print_record();
            let outcome = study.print_turn()?;
            if all {
                study.print_table_error(&outcome)?;
                study.print_switches()?;
                study.print_curve()?;
                study.print_range()?;
            }
            Ok(())
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
