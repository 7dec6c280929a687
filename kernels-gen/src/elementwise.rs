//! Ops whose result is made block by block, with no reduction and no state.

use eitri_ir::layout::lanes::{FACTOR_BYTES, INT8_OFFSET, strip_bytes};
use eitri_ir::layout::{STRIP, Strips};
use eitri_ir::number::BLOCK;
use eitri_ir::{Format, Op, Signature, Slice};

use crate::emit::{Float, Int, Ptr};
use crate::math::{decay, sigmoid, silu};
use crate::rounding::decode_bf16;
use crate::step::StepView;
use crate::{Checked, whole_blocks};

pub fn check(signature: &Signature) -> Checked<()> {
    match signature.op {
        Op::Slice(slice) => check_slice(slice),
        Op::Concat => whole_blocks("each part's width", &[0, 1].map(|input| signature.inputs[input].width())),
        _ => Ok(()),
    }
}

pub fn check_slice(slice: Slice) -> Checked<()> {
    whole_blocks("each bound of a slice", &[slice.start, slice.len, slice.period])
}

pub fn source_column(slice: Slice, column: Int<'_>) -> Int<'_> {
    column / slice.len * slice.period + slice.start + column % slice.len
}

/// How a target reaches an op's inputs, by their positions.
pub struct Operands<'a, 'k> {
    pub step: StepView<'k>,
    /// The block at a row and a column.
    pub load: &'a dyn Fn(usize, Int<'k>, Int<'k>) -> Float<'k>,
    pub weight: &'a dyn Fn(usize) -> Ptr<'k>,
}

impl<'k> Operands<'_, 'k> {
    pub fn block(&self, signature: &Signature, row: Int<'k>, column: Int<'k>) -> Float<'k> {
        let Self { step, load, weight } = self;
        let x = |input: usize| load(input, row, column);
        let vector = |input: usize| weight(input).words(column).floats(BLOCK);
        match signature.op {
            Op::Add => x(0) + x(1),
            Op::Bias => x(0) + vector(1),
            Op::Mul => x(0) * x(1),
            Op::Silu => silu(x(0)),
            Op::Sigmoid => sigmoid(x(0)),
            Op::Decay => decay(x(0), vector(1), vector(2)),
            Op::Quantize { .. } | Op::Widen => x(0),
            Op::Slice(slice) => load(0, row, source_column(slice, column)),
            Op::Pick => load(0, step.picked(row), column),
            Op::Embed if signature.inputs[1].format() == Format::Int8 => {
                let (token, strips) = (step.token(row), Strips::of_table(&signature.inputs[1]));
                let (strip, lane) = (weight(1).nth(token / STRIP, strip_bytes(&strips)), token % STRIP);
                let word =
                    |first: usize| (strip + FACTOR_BYTES + (column + first) * STRIP).words(lane).ints(32, 1);
                let bytes = Int::of_lanes((0..BLOCK).step_by(4).map(word)).as_ints(8);
                (bytes.zero_extend(32).to_float() - f32::from(INT8_OFFSET)) * strip.words(lane).floats(1)
            }
            Op::Embed => {
                let embedding =
                    weight(1).nth(step.token(row), Format::Bf16.element_bytes(signature.inputs[1].width()));
                decode_bf16((embedding + column * 2).ints(16, BLOCK))
            }
            Op::Concat => {
                let first = signature.inputs[0].width();
                column
                    .lt(first)
                    .select(load(0, row, column.min(first - BLOCK)), load(1, row, (column - first).max(0)))
            }
            _ => unreachable!("`{}` is not elementwise", signature.op.name()),
        }
    }
}
