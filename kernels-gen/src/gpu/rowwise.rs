//! The ops that look at one row and no state: elementwise ones, and the norms.

use eitri_ir::Signature;
use eitri_ir::layout::WeightLayout;
use eitri_ir::number::BLOCK;

use super::team::Teams;
use super::{Bucket, Stage, prefetch};
use crate::Checked;
use crate::elementwise::{Elementwise, Operands};
use crate::norm::Norm;

/// More rows than this do not fit in the L2 cache, so a norm keeps memory busy by itself.
const MAX_PREFETCHING_ROWS: usize = 448;
/// Memory reads this much while a norm runs and the next matmul starts.
const PREFETCH_BYTES: usize = 5 << 19;

pub fn elementwise_stage(
    signature: &Signature,
    bucket: Bucket,
    tied: Option<&WeightLayout>,
) -> Checked<Stage> {
    let op = Elementwise::of(signature, tied)?;
    let result = &signature.outputs[0];
    let extent = result.extent();
    let blocks = result.width().div_ceil(BLOCK);
    Ok(Stage::of_items(bucket.rows(extent) * blocks, move |f| {
        let operands = Operands {
            step: f.step,
            load: &|input, row, column| f.input(input).load(row, column),
            pointer: &|input| f.pointer(input),
        };
        f.each_item(f.step.count(extent) * blocks, |item| {
            let row = item / blocks;
            let column = item % blocks * BLOCK;
            f.output(0).store(row, column, operands.block(&op, row, column));
        });
    }))
}

pub fn norm_stage(signature: &Signature, bucket: Bucket) -> Checked<Stage> {
    let x = &signature.inputs[0];
    let norm = Norm::of(&signature.op)?;
    let teams = Teams::of(norm.run_len(signature))?;
    let extent = x.extent();
    let runs = x.width() / teams.len;
    let (threads, shared_bytes) = teams.block();

    let stage = Stage::new((bucket.rows(extent) * runs * teams.size).div_ceil(threads), threads, move |f| {
        let gain = match norm {
            Norm::L2(_) => f.k.float(1.0),
            Norm::Rms(norm) | Norm::Layer { norm, .. } => {
                teams.member(f).gain(f.pointer(Norm::RMS_WEIGHT), norm)
            }
            Norm::AddRms(norm) => teams.member(f).gain(f.pointer(Norm::ADD_RMS_WEIGHT), norm),
        };
        f.k.when(f.rows.lt(MAX_PREFETCHING_ROWS + 1), || prefetch::all_stripes(f));
        teams.each_in_grid(f, f.step.count(extent) * runs, |run, member| {
            let row = run / runs;
            let column = run % runs * teams.len + member.column;
            let x = f.input(0).load(row, column);
            let (result, normed) = match norm {
                Norm::L2(norm) => (0, member.l2_norm(x, norm)),
                Norm::Rms(norm) => (0, member.rms_norm(x, gain, norm)),
                Norm::Layer { norm, has_bias } => {
                    let normed = member.rms_norm(x - member.mean(x), gain, norm);
                    let bias = || f.pointer(Norm::LAYER_BIAS).words(column).floats(BLOCK);
                    (0, if has_bias { normed + bias() } else { normed })
                }
                Norm::AddRms(norm) => {
                    let sum = x + f.input(1).load(row, column);
                    member.write(|| f.output(0).store(row, column, sum));
                    (1, member.rms_norm(sum, gain, norm))
                }
            };
            member.write(|| f.output(result).store(row, column, normed));
        });
    });
    Ok(stage.with_shared(shared_bytes).prefetching(prefetch::stripes(PREFETCH_BYTES), bucket))
}
