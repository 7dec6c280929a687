//! The ops that look at one row and no state: elementwise ones, and the norms.

use eitri_ir::number::BLOCK;
use eitri_ir::{FusedNorm, Op, Signature};

use super::team::Teams;
use super::{Bucket, Stage};
use crate::Checked;
use crate::elementwise::{self, Operands};

pub fn elementwise_stage(signature: &Signature, bucket: Bucket) -> Checked<Stage> {
    elementwise::check(signature)?;
    let (signature, result) = (signature.clone(), &signature.outputs[0]);
    let (extent, blocks) = (result.extent(), result.width().div_ceil(BLOCK));
    Ok(Stage::of_items(bucket.rows(extent) * blocks, move |f| {
        let operands = Operands {
            step: f.step,
            load: &|input, row, column| f.input(input).load(row, column),
            weight: &|input| f.pointer(input),
        };
        f.each_item(f.step.count(extent) * blocks, |item| {
            let (row, column) = (item / blocks, item % blocks * BLOCK);
            f.output(0).store(row, column, operands.block(&signature, row, column));
        });
    }))
}

pub fn norm_stage(signature: &Signature, bucket: Bucket) -> Checked<Stage> {
    let (x, op) = (&signature.inputs[0], signature.op.clone());
    let adds = usize::from(matches!(op, Op::FusedNorm(FusedNorm { add: true, .. })));
    let teams =
        Teams::of(if let Op::L2Norm(norm) = op { norm.dim } else { signature.inputs[1 + adds].width() })?;
    let (extent, runs, (threads, shared_bytes)) = (x.extent(), x.width() / teams.len, teams.block());

    let stage = Stage::new((bucket.rows(extent) * runs * teams.size).div_ceil(threads), threads, move |f| {
        teams.each_in_grid(f, f.step.count(extent) * runs, |run, member| {
            let (row, column) = (run / runs, run % runs * teams.len + member.column);
            let mut x = f.input(0).load(row, column);
            if adds > 0 {
                x = x + f.input(1).load(row, column);
                member.write(|| f.output(0).store(row, column, x));
            }
            let normed = match op {
                Op::L2Norm(norm) => member.l2_norm(x, norm),
                Op::RmsNorm(norm) | Op::FusedNorm(FusedNorm { norm, .. }) => {
                    member.rms_norm(x, f.pointer(1 + adds), norm)
                }
                _ => unreachable!("`{}` is not a norm", op.name()),
            };
            member.write(|| f.output(adds).store(row, column, normed));
        });
    });
    Ok(stage.with_shared(shared_bytes))
}
