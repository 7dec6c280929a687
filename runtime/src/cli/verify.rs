//! `verify`: every kernel of an artifact, on this device, against the interpreter and against itself.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use eitri_device::Device;
use eitri_device::verify::Options;
use eitri_ir::artifact::Artifact;

use crate::verify;

#[derive(Args)]
pub struct Verify {
    /// The artifact whose kernels to check; its own weights are not used
    pub artifact: PathBuf,
    /// The rows of the step that tries the prefill kernels, as far as their plan allows
    #[arg(long, value_name = "N", default_value_t = 200)]
    prefill_rows: usize,
    /// Also try attention after this many tokens, as far as the model allows
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = clap::value_parser!(u32).range(..=65_536))]
    context: u32,
    /// Run each check again this often, or for three seconds, and demand the same bits
    #[arg(long, value_name = "N", default_value_t = 20)]
    repeats: usize,
    /// A GPU kernel that runs for longer than this has hung
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    deadline: NonZero<u32>,
    /// Decides the random weights, inputs and trees
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print one JSON object, which is the report to send us
    #[arg(long)]
    json: bool,
}

impl Verify {
    pub fn run(&self, path: &Path) -> Result<()> {
        let deadline = Duration::from_secs(self.deadline.get().into());
        let device = Device::open_with_deadline(Artifact::open(path)?, None, deadline)
            .with_context(|| format!("cannot run {}", path.display()))?;
        let options = Options {
            prefill_rows: self.prefill_rows,
            context: self.context as usize,
            seed: self.seed,
            compares_with_plain_decoding: true,
            repeats: self.repeats,
            takes_times: true,
        };
        if self.json {
            let report = verify::run(&device, options, &mut io::sink())?;
            writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
            report.judge()
        } else {
            verify::run(&device, options, &mut io::stdout())?.judge()
        }
    }
}
