//! Runs a check of the vision tower. Its rows are the patches of one image, so it has no script.

use std::time::Instant;

use anyhow::Result;
use eitri_ir::Function;
use eitri_ir::artifact::Check;
use eitri_ir::cost::{KernelOp, StepSize};
use eitri_ir::image::{GROUP_PATCHES, ImageSize};
use eitri_ir::interp::Interpreter;
use eitri_ir::tensor::RandomWeights;
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::player::{Results, have_same_bits};
use super::{Finding, Options, REPEAT_BUDGET, difference, script};
use crate::check_weights::CheckWeights;
use crate::device::Device;
use crate::encoder::Encoder;

/// With an odd width and more rows than the smallest tile, every kernel meets a ragged end.
const WIDTH: usize = 7;
const LEAST_HEIGHT: usize = 5;

pub fn run(
    device: &Device,
    check: &Check,
    function: &Function,
    mut interpreter: Interpreter,
    options: Options,
) -> Result<Vec<Finding>> {
    let wanted_rows = options.prefill_rows.min(check.entry.plans[0].max_rows);
    let size = ImageSize { height: (wanted_rows / (GROUP_PATCHES * WIDTH)).max(LEAST_HEIGHT), width: WIDTH };
    let rows = size.patches();
    let inputs = script::inputs(function, rows, 0, &mut StdRng::seed_from_u64(options.seed));
    let weights = CheckWeights::pack(check, &RandomWeights(options.seed))?;
    let mut encoder = device.check_encoder(check, weights, rows)?;
    let start = |encoder: &mut Encoder| {
        encoder.start(size, |input, row, numbers| numbers.copy_from_slice(&inputs[input][row]))
    };
    let play = |encoder: &mut Encoder| -> Result<Results> {
        start(encoder)?;
        encoder.finish()?;
        Ok((0..function.results.len()).map(|index| encoder.output(index).map(Vec::from).collect()).collect())
    };

    encoder.watch(true);
    let results = play(&mut encoder)?;
    encoder.watch(false);
    let difference = difference(function, &results, &interpreter.encode(size, &inputs));

    let started = Instant::now();
    let mut repeats = 0;
    let mut varies = false;
    while repeats < options.repeats && started.elapsed() < REPEAT_BUDGET {
        varies |= !have_same_bits(&play(&mut encoder)?, &results);
        repeats += 1;
    }

    let mut times = vec![];
    if options.takes_times {
        start(&mut encoder)?;
        times = encoder.time_launches()?;
    }
    let kernels = KernelOp::all(&device.artifact.manifest.kernels)?;
    let finding = |(index, kernel): (usize, usize)| Finding {
        kernel,
        rows,
        bytes: kernels[kernel].work(StepSize::chain(rows, 0)).bytes,
        difference,
        is_inexact: false,
        varies,
        repeats,
        time: times.get(index).copied(),
    };
    Ok(encoder.plan().launches.iter().map(|launch| launch.kernel).enumerate().map(finding).collect())
}
