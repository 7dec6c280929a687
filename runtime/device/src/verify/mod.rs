//! Runs an artifact's checks on a device: against the interpreter, against plain decoding, and again and again.

mod compare;
mod player;
mod script;
mod tower;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
pub use compare::Difference;
use eitri_ir::artifact::{Check, Launch, StateLayout};
use eitri_ir::cost::{KernelOp, StepSize};
use eitri_ir::interp::Interpreter;
use eitri_ir::tensor::RandomWeights;
use eitri_ir::{ENCODE, Function, Module, Op, Type};
use player::{Player, Results, have_same_bits};
use rand::SeedableRng;
use rand::rngs::StdRng;
use script::{Action, IMAGES, Outline, SEQUENCES, Share};

use crate::device::Device;

/// No further repeat of a check begins after this long.
const REPEAT_BUDGET: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub struct Options {
    pub prefill_rows: usize,
    /// The tokens after which attention is tried once more.
    pub context: usize,
    pub seed: u64,
    pub compares_with_plain_decoding: bool,
    /// How often each check is run again, as far as the time allows.
    pub repeats: usize,
    pub takes_times: bool,
}

/// The result of checking one kernel. It is judged by every step that ran it, so together with the other kernels
/// of those steps.
pub struct Finding {
    pub kernel: usize,
    /// The rows of the first step that ran it, and the bytes that its op moves in that step.
    pub rows: usize,
    pub bytes: usize,
    /// The worst difference from the interpreter.
    pub difference: Difference,
    /// Whether a row of a tree or a forest had other bits than plain decoding gave it.
    pub is_inexact: bool,
    /// Whether a repeat had other bits than the first run.
    pub varies: bool,
    pub repeats: usize,
    pub time: Option<Duration>,
}

/// What one action of the script gave in the first run, and what has been found wrong with it.
#[derive(Default)]
struct Record<'a> {
    results: Results,
    /// The launches whose work shows in the results, each with the step that it ran for.
    launches: Vec<(&'a Share, Launch)>,
    difference: Difference,
    is_inexact: bool,
    varies: bool,
}

/// Gives a finding for each kernel of the check. If one stops the device, the error has its
/// [`crate::FailedKernel`], unless that happened only in a later run.
pub fn run(device: &Device, check: &Check, options: Options) -> Result<Vec<Finding>> {
    let manifest = &device.artifact.manifest;
    let weights = RandomWeights(options.seed);
    let module: Module = check.ir.parse()?;
    module.verify()?;
    let function = module.functions.first().context("a check has no function")?;
    let mut interpreter = Interpreter::new(&module, function, &weights)?;
    if function.name == ENCODE {
        return tower::run(device, check, function, interpreter, options);
    }
    interpreter.images = IMAGES.into();
    let states = &check.entry.states;
    let has_pages = states.iter().any(|state| matches!(state, StateLayout::Paged { .. }));
    let outline = Outline {
        plans: &check.entry.plans,
        prefill_rows: options.prefill_rows,
        // Only kernels that touch state know of forests.
        has_forests: manifest.limits.max_segments > 1 && !states.is_empty(),
        context: if has_pages { options.context.min(manifest.model.max_context) } else { 0 },
        vocabulary: manifest.model.vocabulary,
    };
    let script = script::write(function, outline, &mut StdRng::seed_from_u64(options.seed));
    let kernels = KernelOp::all(&manifest.kernels)?;
    let mut player = Player::new(device, check, &kernels, &weights, &script)?;

    let mut records = compare_with_interpreter(&mut player, check, &script, function, interpreter)?;
    if options.compares_with_plain_decoding {
        compare_with_plain_decoding(&mut player, &script, &mut records, !states.is_empty())?;
    }
    let repeats = repeat(&mut player, &script, &mut records, options.repeats)?;

    let mut findings: BTreeMap<usize, Finding> = BTreeMap::new();
    for record in &records {
        for (share, launch) in &record.launches {
            let step = &share.step;
            let kernel = launch.kernel;
            let is_first = !findings.contains_key(&kernel);
            let finding = findings.entry(kernel).or_insert(Finding {
                kernel,
                rows: step.rows.len(),
                bytes: kernels[kernel].work(StepSize::of(step)).bytes,
                difference: Difference::default(),
                is_inexact: false,
                varies: false,
                repeats,
                time: None,
            });
            finding.difference = finding.difference.max(record.difference);
            finding.is_inexact |= record.is_inexact;
            finding.varies |= record.varies;
            if is_first && options.takes_times {
                finding.time = Some(player.time(share, launch)?);
            }
        }
    }
    Ok(findings.into_values().collect())
}

/// Each sequence has an interpreter of its own, which sees no other's rows.
fn compare_with_interpreter<'a>(
    player: &mut Player,
    check: &Check,
    script: &'a [Action],
    function: &Function,
    interpreter: Interpreter,
) -> Result<Vec<Record<'a>>> {
    let mut interpreters = vec![interpreter; SEQUENCES];
    let mut records = vec![];
    // A commit shows in the step after it.
    let mut unproven_commit: Option<&Share> = None;
    player.program.watch(true);
    for action in script {
        let results = player.play(action)?;
        let shares = match action {
            Action::Step(shares) => shares,
            Action::Fill(share) => {
                interpreters[share.sequence].advance(&share.step, &share.inputs);
                records.push(Record::default());
                continue;
            }
        };
        let mut expected: Results = vec![vec![]; results.len()];
        for share in shares {
            let interpreter = &mut interpreters[share.sequence];
            for (all, own) in expected.iter_mut().zip(interpreter.step(&share.step, &share.inputs)) {
                all.extend(own);
            }
            if share.step.is_tree {
                interpreter.commit(&share.step, share.step.rows.len() - 1);
            }
        }
        let step = &shares[0].step;
        let mut launches: Vec<_> =
            player.program.plan().launches.iter().map(|launch| (&shares[0], launch.clone())).collect();
        if let Some(tree) = unproven_commit {
            let deferred = check.entry.deferred_commit.iter().filter(|_| tree.settles);
            launches.extend(check.entry.commit.iter().chain(deferred).map(|launch| (tree, launch.clone())));
        }
        unproven_commit = step.is_tree.then_some(&shares[0]);
        records.push(Record {
            difference: difference(function, &results, &expected),
            results,
            launches,
            ..Record::default()
        });
    }
    player.program.watch(false);
    Ok(records)
}

fn difference(function: &Function, actual: &Results, expected: &Results) -> Difference {
    let tolerance = compare::tolerance(function);
    let mut worst = Difference::default();
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let actual: Vec<&[f32]> = actual.iter().map(Vec::as_slice).collect();
        worst = worst.max(Difference::between(&actual, expected, unwidened(function, index), tolerance));
    }
    worst
}

/// Runs the script again with no tree and no forest, but with their accepted rows one by one.
fn compare_with_plain_decoding(
    player: &mut Player,
    script: &[Action],
    records: &mut [Record],
    has_state: bool,
) -> Result<()> {
    player.rewind()?;
    for (action, record) in script.iter().zip(records) {
        let shares = action.shares();
        if shares.len() > 1 || shares[0].step.is_tree {
            record.is_inexact = !player.decodes_alike(shares, &record.results, has_state)?;
        } else if has_state {
            // A lone row shows whether the commits before it left the state that plain decoding leaves.
            let results = player.play(action)?;
            record.is_inexact = shares[0].step.rows.len() == 1 && !have_same_bits(&results, &record.results);
        }
    }
    Ok(())
}

/// Returns how many repeats there were. A race that depends on timing gets a chance in each.
fn repeat(player: &mut Player, script: &[Action], records: &mut [Record], most: usize) -> Result<usize> {
    let started = Instant::now();
    let mut repeats = 0;
    while repeats < most && started.elapsed() < REPEAT_BUDGET {
        player.rewind()?;
        for (action, record) in script.iter().zip(&mut *records) {
            record.varies |= !have_same_bits(&player.play(action)?, &record.results);
        }
        repeats += 1;
    }
    Ok(repeats)
}

/// The type that a result had when the kernel under test made it.
fn unwidened(function: &Function, result: usize) -> &Type {
    let value = function.results[result];
    let widen = function.nodes.iter().find(|node| node.op == Op::Widen && node.results == [value]);
    function.ty(widen.map_or(value, |node| node.inputs[0]))
}
