//! How a matmul's weights are merged, and the epilogue that goes with that order.
//!
//! The merged columns are cut into strips of two blocks. Each weight starts a new strip, except
//! that SwiGLU pairs a block of gate with the same block of up. An epilogue therefore needs only
//! one strip of one row, on any target.

use std::ops::Range;

use eitri_ir::number::BLOCK;
use eitri_ir::{Epilogue, Format, Matmul, Op};

use crate::Signature;
use crate::emit::{Float, Int};
use crate::math::silu;

pub const STRIP: usize = 2 * BLOCK;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strips {
    /// The outputs of each weight.
    widths: Vec<usize>,
    swiglu: bool,
    /// The inputs of every weight.
    pub depth: usize,
    pub format: Format,
}

impl Strips {
    /// The op and the strips of a `linear` or `matmul`.
    pub fn of(signature: &Signature) -> Option<(Matmul, Self)> {
        let op = match signature.op {
            Op::Linear => Matmul { epilogue: Epilogue::Split, to: Format::F32 },
            Op::Matmul(op) => op,
            _ => return None,
        };
        let weights = &signature.inputs[1..signature.inputs.len() - usize::from(op.to.has_tensor_scale())];
        let widths = weights.iter().map(|weight| weight.shape()[0]).collect();
        Some((
            op,
            Self {
                widths,
                swiglu: op.epilogue == Epilogue::Swiglu,
                depth: weights[0].width(),
                format: weights[0].format(),
            },
        ))
    }

    /// Which of the op's inputs are the weights.
    pub fn inputs(&self) -> Range<usize> {
        1..1 + self.widths.len()
    }

    /// The strips that make each of the op's results.
    fn results(&self) -> Vec<Range<usize>> {
        let counts = if self.swiglu {
            vec![self.widths[0].div_ceil(BLOCK)]
        } else {
            self.widths.iter().map(|width| width.div_ceil(STRIP)).collect()
        };
        counts
            .into_iter()
            .scan(0, |start, count| Some(std::mem::replace(start, *start + count)..*start))
            .collect()
    }

    pub fn count(&self) -> usize {
        self.results().last().map_or(0, |strips| strips.end)
    }

    /// For each column of `strip`, its weight and that weight's row, or `None` if it is padding.
    pub fn sources(&self, strip: usize) -> [Option<(usize, usize)>; STRIP] {
        let results = self.results();
        let result = results.iter().position(|strips| strips.contains(&strip));
        std::array::from_fn(|column| {
            let result = result?;
            let (weight, row) = if self.swiglu {
                (column / BLOCK, strip * BLOCK + column % BLOCK)
            } else {
                (result, (strip - results[result].start) * STRIP + column)
            };
            (row < self.widths[weight]).then_some((weight, row))
        })
    }

    /// Finishes one row of `strip`, calling `put(result, first column, block)` for what it yields.
    pub fn finish<'k>(&self, strip: Int<'k>, sums: [Float<'k>; 2], put: impl Fn(usize, Int<'k>, Float<'k>)) {
        for (result, strips) in self.results().into_iter().enumerate() {
            strip.k.when(strip.ge(strips.start) & strip.lt(strips.end), || match sums {
                [gate, up] if self.swiglu => put(result, strip * BLOCK, silu(gate) * up),
                [low, high] => {
                    let column = (strip - strips.start) * STRIP;
                    put(result, column, low);
                    put(result, column + BLOCK, high);
                }
            });
        }
    }
}
