//! Ops whose result is made block by block, with no reduction and no state.

use eitri_ir::number::BLOCK;
use eitri_ir::{Op, Slice};

use super::activations::each_block;
use super::frame::{Frame, by_rows};
use super::{Checked, Stage, whole_blocks};
use crate::Signature;
use crate::emit::{Float, Int};
use crate::math::{decay, sigmoid, silu};
use crate::rounding::decode_bf16;

pub fn stage(signature: &Signature) -> Checked<Stage> {
    let result = &signature.outputs[0];
    let (op, width, first_width) = (signature.op.clone(), result.width(), signature.inputs[0].width());
    match op {
        Op::Slice(slice) => check_slice(slice)?,
        Op::Concat => whole_blocks("each part's width", &[first_width, width])?,
        _ => {}
    }
    Ok(Stage::new(by_rows(result.extent()), move |f| {
        let out = f.output(0);
        f.each_row(|row| {
            each_block(f.k, width, |column| {
                out.store(row, column, block(f, &op, first_width, width, row, column))
            });
        });
    }))
}

fn block<'k>(
    f: &Frame<'k>,
    op: &Op,
    first_width: usize,
    width: usize,
    row: Int<'k>,
    column: Int<'k>,
) -> Float<'k> {
    let x = |input: usize| f.input(input).load(row, column);
    let weight = |input: usize| f.pointer(input).words(column).floats(BLOCK);
    match *op {
        Op::Add => x(0) + x(1),
        Op::Mul => x(0) * x(1),
        Op::Silu => silu(x(0)),
        Op::Sigmoid => sigmoid(x(0)),
        Op::Decay => decay(x(0), weight(1), weight(2)),
        Op::Quantize { .. } => x(0),
        Op::Slice(slice) => f.input(0).load(row, source_column(slice, column)),
        Op::Pick => f.input(0).load(f.step.picked(row), column),
        Op::Embed => decode_bf16((f.pointer(1) + (f.step.token(row) * width + column) * 2).ints(16, BLOCK)),
        Op::Concat => {
            let (first, second) = (f.input(0).at(row, column), f.input(1).at(row, column - first_width));
            column.lt(first_width).select(first, second).floats(BLOCK)
        }
        _ => unreachable!("`{}` is not elementwise", op.name()),
    }
}

pub fn check_slice(slice: Slice) -> Checked<()> {
    whole_blocks("each bound of a slice", &[slice.start, slice.len, slice.period])
}

pub fn source_column(slice: Slice, column: Int<'_>) -> Int<'_> {
    column / slice.len * slice.period + slice.start + column % slice.len
}
