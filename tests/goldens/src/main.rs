//! Compares an artifact of tiny-hybrid with the golden logits. Unlike the tests it needs no LLVM, so it can go to
//! a device in the trial pack.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use eitri_device::{Capacity, Device, Program, Sequence};
use eitri_goldens::compare::{max_error, mean_divergence};
use eitri_goldens::files::{Variants, rows};
use eitri_goldens::{DIVERGENCE_FACTOR, LOGIT_TOLERANCE};
use eitri_ir::STEP;
use eitri_ir::artifact::Artifact;
use eitri_ir::interp::Rows;
use eitri_ir::step::{Output, PAGE_TOKENS, Step};
use safetensors::SafeTensors;
use serde::Deserialize;

const CHUNK: usize = 256;

#[derive(Parser)]
struct Cli {
    /// An artifact of tiny-hybrid
    artifact: PathBuf,
    /// The folder that has expected.json and logits.safetensors
    golden: PathBuf,
    /// The artifact has NVFP4 weights and activations, so it need only be about as near as ModelOpt's
    #[arg(long)]
    four_bits: bool,
    /// Leave out the prompts that are longer
    #[arg(long, value_name = "N", default_value_t = usize::MAX, hide_default_value = true)]
    max_tokens: usize,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    ids: Vec<u32>,
    greedy: Variants,
    logit_positions: Vec<usize>,
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    let read = |name: &str| {
        fs::read(cli.golden.join(name))
            .with_context(|| format!("cannot read {name} in {}", cli.golden.display()))
    };
    let mut cases: Vec<Case> = serde_json::from_slice(&read("expected.json")?)?;
    cases.retain(|case| case.ids.len() <= cli.max_tokens);
    ensure!(!cases.is_empty(), "every prompt is longer; raise --max-tokens");
    let file = read("logits.safetensors")?;
    let golden = SafeTensors::deserialize(&file)?;
    let device = Device::open(Artifact::open(&cli.artifact)?, None)?;

    let (mut ours, mut unquantized, mut modelopt): (Rows, Rows, Rows) = Default::default();
    for case in &cases {
        ours.extend(logits(&device, case)?);
        unquantized.extend(rows(&golden, &format!("{}.logits.bf16", case.name))?);
        modelopt.extend(rows(&golden, &format!("{}.logits.nvfp4_w4a4_kv8", case.name))?);
    }
    ensure!(
        ours.iter().map(Vec::len).eq(unquantized.iter().map(Vec::len)),
        "the artifact is not of tiny-hybrid"
    );
    print!("{} rows of logits from {} prompts on {}: ", ours.len(), cases.len(), device.name());
    let is_near = if cli.four_bits {
        let [ours, theirs] = [ours, modelopt].map(|logits| mean_divergence(&unquantized, &logits));
        println!("the mean KL from the unquantized model is {ours:.4}, and ModelOpt's is {theirs:.4}");
        ours <= DIVERGENCE_FACTOR * theirs
    } else {
        let worst = max_error(&ours, &unquantized);
        println!("they are off by at most {worst:.4}, and may be by {LOGIT_TOLERANCE}");
        worst <= LOGIT_TOLERANCE
    };
    ensure!(is_near, "the logits are wrong on this device");
    Ok(())
}

/// It prefills the prompt, and decodes the golden reply row by row.
fn logits(device: &Device, case: &Case) -> Result<Rows> {
    let reply = &case.greedy.first.ids;
    let pages: Vec<u32> = (0..(case.ids.len() + reply.len()).div_ceil(PAGE_TOKENS) as u32).collect();
    let mut program: Program =
        device.program(STEP, Capacity { pages: pages.len(), slots: 1, sequences: 1 })?;
    let mut logits = vec![];
    let mut done = 0;
    for tokens in case.ids.chunks(CHUNK).chain(reply.chunks(1)) {
        let mut step = Step::chain(done, tokens, false);
        for (position, row) in (done..).zip(&mut step.rows) {
            row.wants_logits = case.logit_positions.contains(&position);
        }
        program.step(Sequence::new(&pages, 0), &step, &[])?;
        logits.extend(program.output(Output::Logits.index()).map(<[f32]>::to_vec));
        done += tokens.len();
    }
    Ok(logits)
}
