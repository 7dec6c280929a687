//! Runs an artifact's checks on a device and in the interpreter, with the same random numbers.

mod compare;
mod script;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
pub use compare::Difference;
use eitri_ir::artifact::{Check, Launch};
use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::step::{PAGE_TOKENS, Step};
use eitri_ir::tensor::RandomWeights;
use eitri_ir::{Function, Module, Op, Type};
use memmap2::MmapMut;
use rand::SeedableRng;
use rand::rngs::StdRng;
use script::{Forest, SEQUENCES};

use crate::device::Device;
use crate::program::{Capacity, Part, Program, Sequence};
use eitri_ir::cost::{KernelOp, StepSize};

#[derive(Clone, Copy)]
pub struct Options {
    pub prefill_rows: usize,
    pub seed: u64,
    pub takes_times: bool,
}

/// The result of checking one kernel.
pub struct Finding {
    pub kernel: usize,
    /// The rows of the first step that ran it, and the bytes that its op moves in that step.
    pub rows: usize,
    pub bytes: usize,
    /// This is the worst difference in any step that ran the kernel. Kernels that share a state are judged
    /// together.
    pub difference: Difference,
    pub time: Option<Duration>,
}

/// The first step and launch that ran a kernel, and the worst difference in any.
struct Sighting<'a> {
    step: &'a Step,
    launch: Launch,
    worst: Difference,
}

/// Gives a finding for each kernel of the check.
pub fn run(device: &Device, check: &Check, options: Options) -> Result<Vec<Finding>> {
    let manifest = &device.artifact.manifest;
    let kernels = KernelOp::all(&manifest.kernels)?;
    let weights = RandomWeights(options.seed);
    let module: Module = check.ir.parse()?;
    module.verify()?;
    let function = module.functions.first().context("a check has no function")?;
    let mut random = StdRng::seed_from_u64(options.seed);
    // Only kernels that touch state know of forests.
    let has_forests = manifest.limits.max_segments > 1 && !check.entry.states.is_empty();
    let vocabulary = manifest.model.vocabulary;
    let steps = script::steps(&check.entry.plans, options.prefill_rows, has_forests, vocabulary, &mut random);

    // Reversed pages and slots show whether kernels follow the descriptor.
    let positions: usize = steps.iter().flatten().map(|(_, step)| step.rows.len()).sum();
    let own_pages = positions.div_ceil(PAGE_TOKENS);
    let pages: Vec<u32> = (0..(SEQUENCES * own_pages) as u32).rev().collect();
    let sequences: [Sequence; SEQUENCES] = std::array::from_fn(|index| Sequence {
        pages: &pages[index * own_pages..][..own_pages],
        slot: SEQUENCES - 1 - index,
    });
    let capacity = Capacity { pages: pages.len(), slots: SEQUENCES, sequences: SEQUENCES };
    let mut program = device.program_with(&check.entry, Box::new(pack(check, &weights)?), capacity)?;
    let interpreters =
        (0..if has_forests { SEQUENCES } else { 1 }).map(|_| Interpreter::new(&module, function, &weights));
    let mut interpreters = interpreters.collect::<Result<Vec<_>, _>>()?;

    let mut seen: BTreeMap<usize, Sighting> = BTreeMap::new();
    let mut awaiting_proof: Option<&Step> = None;
    for forest in &steps {
        let difference =
            compare_step(function, &mut program, sequences, &mut interpreters, forest, &mut random)?;
        // A commit shows in the step after it.
        let mut judge = |step, launches: &[Launch]| {
            for launch in launches {
                let first = Sighting { step, launch: launch.clone(), worst: difference };
                let sighting = seen.entry(launch.kernel).or_insert(first);
                sighting.worst = sighting.worst.max(difference);
            }
        };
        let (_, step) = &forest[0];
        judge(step, &program.plan().launches);
        if let Some(tree) = awaiting_proof.take() {
            judge(tree, &check.entry.commit);
        }
        if step.is_tree {
            let accepted: Vec<usize> = forest.iter().map(|(_, tree)| tree.rows.len() - 1).collect();
            program.commit(&accepted)?;
            for ((sequence, tree), row) in forest.iter().zip(accepted) {
                interpreters[*sequence].commit(tree, row);
            }
            awaiting_proof = Some(step);
        }
    }
    let mut findings = vec![];
    for (kernel, Sighting { step, launch, worst }) in seen {
        let time = if options.takes_times { Some(program.time(sequences[0], step, &launch)?) } else { None };
        let bytes = kernels[kernel].work(StepSize::of(step)).bytes;
        findings.push(Finding { kernel, rows: step.rows.len(), bytes, difference: worst, time });
    }
    Ok(findings)
}

fn pack(check: &Check, weights: &RandomWeights) -> Result<MmapMut> {
    let len = check.weights.iter().map(|(span, _)| span.offset + span.len).max().unwrap_or(1);
    let mut bytes = MmapMut::map_anon(len).context("there is too little memory for the check's weights")?;
    for (span, packed) in &check.weights {
        packed.layout.write(&packed.tensors(weights)?, &mut &mut bytes[span.offset..][..span.len])?;
    }
    Ok(bytes)
}

/// Runs a step on random inputs. Each sequence has an interpreter of its own, which sees no other's rows.
fn compare_step(
    function: &Function,
    program: &mut Program,
    sequences: [Sequence; SEQUENCES],
    interpreters: &mut [Interpreter],
    forest: &Forest,
    random: &mut StdRng,
) -> Result<Difference> {
    let mut parts = vec![];
    let mut inputs = vec![];
    let mut results = vec![];
    for &(sequence, ref step) in forest {
        let own = script::inputs(function, step, random);
        parts.push(Part { sequence: sequences[sequence], step });
        append_rows(&mut results, interpreters[sequence].step(step, &own));
        append_rows(&mut inputs, own);
    }
    let flat: Vec<Vec<f32>> = inputs.iter().map(|rows| rows.concat()).collect();
    program.run(&parts, &flat.iter().map(Vec::as_slice).collect::<Vec<_>>(), None)?;
    let mut worst = Difference::default();
    let tolerance = compare::tolerance(function);
    for (index, expected) in results.iter().enumerate() {
        let ty = unwidened(function, index);
        worst = worst.max(Difference::between(
            &program.output(index).collect::<Vec<_>>(),
            expected,
            ty,
            tolerance,
        ));
    }
    Ok(worst)
}

/// Puts one part's rows of each value after those of the earlier parts.
fn append_rows(values: &mut Vec<Rows>, part: Vec<Rows>) {
    values.resize(part.len(), vec![]);
    for (value, rows) in values.iter_mut().zip(part) {
        value.extend(rows);
    }
}

/// The type that a result had when the kernel under test made it.
fn unwidened(function: &Function, result: usize) -> &Type {
    let value = function.results[result];
    let widen = function.nodes.iter().find(|node| node.op == Op::Widen && node.results == [value]);
    function.ty(widen.map_or(value, |node| node.inputs[0]))
}
