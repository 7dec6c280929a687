//! Matrix multiplication: a task takes a few strips of weights through a tile of rows.
//!
//! A lane holds one output column, and sums its blocks or its groups in order.

mod batch;
mod blocks;
mod groups;
mod weights;
mod widened;

use batch::{Batch, Tasks};
use blocks::Accumulate;
use eitri_ir::layout::{STRIP, Strips};
use eitri_ir::number::{BLOCK, GROUP};
use eitri_ir::operands::matmul::{RESIDUAL, X};
use eitri_ir::{Epilogue, Format, Matmul, Signature};
use weights::Strip;

use super::activations::{Grouping, STASH_BYTES};
use super::top_k::Summaries;
use super::{Checked, Stage, whole_blocks, whole_groups};
use crate::emit::{Float, Int, Ptr};
use crate::rounding::E4M3_OVER_F16;
use crate::routes::Routing;
use crate::{epilogue, not_lowerable};

pub fn stages(signature: &Signature, max_rows: usize) -> Checked<(Vec<Stage>, usize)> {
    let Some((op, strips)) = Strips::of(signature) else { return not_lowerable() };
    let x = &signature.inputs[X];
    let method = Method::of(&strips, x.format())?;
    let routing = Routing::of(signature, &strips, max_rows)?;
    whole_groups(signature, routing.map_or(GROUP, |routing| routing.result_stride))?;

    let has_groups = op.to == Format::Int8x64;
    let strips_together = if has_groups { GROUP / if strips.swiglu { BLOCK } else { STRIP } } else { 1 };
    let tasks = Tasks { routing, strips: strips.clone(), strips_together };
    // Scratch holds the sums, a buffer for the weights, and any stash of each row.
    let buffer_start = tasks.max_members() * STRIP * size_of::<f32>();
    let stash_start =
        buffer_start + groups::BUFFER_BYTES.max(blocks::BUFFER_BYTES).max(widened::BUFFER_BYTES);
    let scratch_bytes = stash_start + if has_groups { tasks.max_members() * STASH_BYTES } else { 0 };
    let top = match op.epilogue {
        Epilogue::TopK(k) => Some((Summaries { width: signature.outputs[0].width() }, k)),
        _ => None,
    };

    let product = Stage::new(tasks.grid(x.extent()), move |f| {
        tasks.each_strip(f, |batch, strip, start| {
            let weights = Strip::new(f.isa, &strips, start);
            batch.each_member(|member| batch.sums(member).store(f.k.zeros(STRIP)));
            method.multiply(batch, weights, f.scratch + buffer_start);
            let factors = method.factors(weights);
            batch.each_member(|member| {
                let sums = batch.sums(member);
                sums.store(sums.floats(STRIP) * factors);
                let stash = f.scratch + stash_start + (member - batch.members.start) * STASH_BYTES;
                finish(batch, member, (op, &strips), strip, stash);
                if let Some((summaries, _)) = top {
                    summaries.record(f, batch.destination(member).0, strip, sums);
                }
            });
        });
    });
    let product = product.with_scratch(scratch_bytes);
    Ok(match top {
        Some((summaries, k)) => (vec![product, summaries.select_stage(k, true)], summaries.bytes(max_rows)),
        None => (vec![product], 0),
    })
}

#[derive(Clone, Copy)]
enum Method {
    Groups,
    Blocks(Accumulate),
}

impl Method {
    fn of(strips: &Strips, activations: Format) -> Checked<Self> {
        whole_blocks("the number of inputs", &[strips.depth])?;
        match (strips.format, activations) {
            (Format::Nvfp4 | Format::Int8, Format::Int8x64) if strips.depth.is_multiple_of(GROUP) => {
                Ok(Self::Groups)
            }
            (Format::Nvfp4 | Format::Int8, Format::Int8x64) => {
                Err(format!("with int8x64, the number of inputs must be a multiple of {GROUP}"))
            }
            (weights, _) => blocks::accumulator(weights, activations).map(Self::Blocks).ok_or_else(|| {
                "weights must be nvfp4 or int8, or fp8 or bf16 with activations of a float format".into()
            }),
        }
    }

    /// Adds the strip's products, before the columns' factors, to each member's sums.
    fn multiply<'k>(self, batch: &Batch<'_, 'k>, weights: Strip<'k>, buffer: Ptr<'k>) {
        match self {
            Self::Groups => groups::multiply(batch, weights, buffer),
            Self::Blocks(accumulate) => blocks::multiply_strip(batch, weights, buffer, accumulate),
        }
    }

    /// Each column's factor. It also makes up for the inner loop's doubled E2M1 codes, and its scaled E4M3 codes.
    fn factors(self, weights: Strip<'_>) -> Float<'_> {
        let amends = match (weights.format, self) {
            (Format::Nvfp4, Self::Groups) => 0.5 / groups::SCALE_STEPS,
            (Format::Nvfp4, Self::Blocks(_)) => 0.5 * E4M3_OVER_F16,
            (Format::Fp8 | Format::BlockFp8, _) => E4M3_OVER_F16,
            _ => 1.0,
        };
        weights.factors() * amends
    }
}

/// Applies the epilogue to a member's sums over one strip, and stores the results.
fn finish<'k>(
    batch: &Batch<'_, 'k>,
    member: Int<'k>,
    (op, strips): (Matmul, &Strips),
    strip: Int<'k>,
    stash: Ptr<'k>,
) {
    let f = batch.f;
    let (row, first_column) = batch.destination(member);
    let sums = [0, BLOCK].map(|column| batch.sums(member).words(column).floats(BLOCK));
    epilogue::finish(strips, strip, sums, |result, column, block| {
        let mut block = epilogue::activate(op.epilogue, block, column, |input| f.pointer(input));
        if op.epilogue.has_residual() {
            block = f.input(RESIDUAL).load(row, column) + block;
        }
        let out = f.output(result).with_grouping(Grouping { isa: f.isa, stash });
        out.store(row, first_column + column, block);
    });
}
