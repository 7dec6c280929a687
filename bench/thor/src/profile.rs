//! The tables of single steps: their times, and what each kernel counts in them.

use std::collections::BTreeMap;

use anyhow::Result;
use eitri_ir::step::{MAX_TREE_ROWS, Step};
use eitri_ir::{DRAFT, STEP};
use rayon::prelude::*;

use crate::constants::{CLOCK_HERTZ, FITTED, SCHEDULERS, SMS};
use crate::replay::Counts;
use crate::steps::{Machine, StepReplay};

/// NVIDIA measured this for a chain of three guesses.
const TOKENS_A_ROUND: f64 = 2.82;

/// The last row asks for logits. Tokens differ, so that their embeddings do.
pub fn chain(rows: usize, committed: usize) -> Step {
    Step::chain(committed, &(0..rows as u32).collect::<Vec<_>>(), true)
}

/// A draft with no branch, in which every row asks for logits.
pub fn tree(rows: usize, committed: usize) -> Step {
    let mut step = Step { is_tree: true, ..chain(rows, committed) };
    step.rows.iter_mut().for_each(|row| row.wants_logits = true);
    step
}

pub fn print_steps(machine: &Machine, context: usize) -> Result<()> {
    let steps = [
        ("Decode one row", STEP, chain(1, context)),
        ("Verify and commit a chain of 16 rows", STEP, tree(16, context)),
        ("The same with 64 rows", STEP, tree(64, context)),
        ("One MTP pass", DRAFT, chain(1, context)),
        ("Prefill 512 rows", STEP, chain(512, context)),
        ("Prefill 2048 rows", STEP, chain(2048, context)),
        ("Prefill 2048 rows with no context", STEP, chain(2048, 0)),
    ];
    let time =
        |entry, step: &Step, agents| Ok(StepReplay::new(machine, step, agents, FITTED).times(entry)?.total());
    let times: Vec<f64> =
        steps.par_iter().map(|(_, entry, step)| time(entry, step, 1)).collect::<Result<_>>()?;
    println!("| Step, after {context} tokens | ms |\n|---|---|");
    for ((name, ..), seconds) in steps.iter().zip(times) {
        println!("| {name} | {:.1} |", seconds * 1e3);
    }

    println!(
        "\n| Agents | A step without drafts, ms | Tokens a second | A round with drafts, ms | Tokens a second |\n|---|---|---|---|---|"
    );
    for agents in [1, 4, 8] {
        let plain = time(STEP, &chain(1, context), agents)? + FITTED.host_wait;
        let drafting =
            time(DRAFT, &chain(3, context), agents)? + 2.0 * time(DRAFT, &chain(1, context), agents)?;
        let round = drafting + time(STEP, &tree(4, context), agents)? + FITTED.host_wait;
        let agents = agents as f64;
        println!(
            "| {agents} | {:.0} | {:.0} | {:.0} | {:.0} |",
            plain * 1e3,
            agents / plain,
            round * 1e3,
            agents * TOKENS_A_ROUND / round
        );
    }
    Ok(())
}

/// All the launches of one kernel in a step.
#[derive(Default)]
struct Total {
    launches: usize,
    seconds: f64,
    counts: Counts,
}

/// The last five columns say how busy each resource is while the kernel runs.
pub fn print_kernels(machine: &Machine, entry: &str, rows: usize, context: usize) -> Result<()> {
    let step = if (2..=MAX_TREE_ROWS).contains(&rows) { tree(rows, context) } else { chain(rows, context) };
    let mut kernels: BTreeMap<usize, Total> = BTreeMap::new();
    for launch in StepReplay::new(machine, &step, 1, FITTED).launches(entry)? {
        let total = kernels.entry(launch.kernel).or_default();
        total.launches += 1;
        total.seconds += launch.seconds;
        total.counts += launch.counts;
    }
    println!(
        "{:<26} launches        ms   us each  memory MB      L2 MB  memory     L2  issue  tensor  load-store",
        "kernel"
    );
    for (&kernel, &Total { launches, seconds, counts }) in &kernels {
        let sm_cycles = seconds * CLOCK_HERTZ * SMS as f64;
        let shares = [
            counts.memory_bytes as f64 / FITTED.read_bytes_per_second / seconds,
            counts.l2_bytes as f64 / FITTED.l2_bytes_per_cycle / sm_cycles,
            counts.instructions as f64 / SCHEDULERS as f64 / sm_cycles,
            counts.tensor_cycles / sm_cycles,
            counts.wavefronts as f64 / sm_cycles,
        ];
        println!(
            "{kernel:03} {:<22} {launches:>8} {:>9.3} {:>9.1} {:>10.1} {:>10.1} {}",
            machine.artifact.manifest.kernels[kernel].name,
            seconds * 1e3,
            seconds * 1e6 / launches as f64,
            counts.memory_bytes as f64 / 1e6,
            counts.l2_bytes as f64 / 1e6,
            shares.map(|share| format!("{:>6.0}%", share * 100.0)).concat()
        );
    }
    let launches: usize = kernels.values().map(|total| total.launches).sum();
    let seconds: f64 = kernels.values().map(|total| total.seconds).sum();
    let gaps = launches as f64 * FITTED.between_launches();
    println!(
        "{launches} launches take {:.2} ms, of which {:.2} lie between them",
        (seconds + gaps) * 1e3,
        gaps * 1e3
    );
    Ok(())
}
