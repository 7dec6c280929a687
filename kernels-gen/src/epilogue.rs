//! The epilogue that goes with the order in which a matmul's weights are merged.

use eitri_ir::layout::{STRIP, Strips};
use eitri_ir::number::BLOCK;

use crate::emit::{Float, Int};
use crate::math::silu;

/// Finishes one row of `strip`, calling `put(result, first column, block)` for what it yields.
pub fn finish<'k>(
    strips: &Strips,
    strip: Int<'k>,
    sums: [Float<'k>; 2],
    put: impl Fn(usize, Int<'k>, Float<'k>),
) {
    for (result, own) in strips.results().into_iter().enumerate() {
        strip.k.when(strip.ge(own.start) & strip.lt(own.end), || match sums {
            [gate, up] if strips.swiglu => put(result, strip * BLOCK, silu(gate) * up),
            [low, high] => {
                let column = (strip - own.start) * STRIP;
                put(result, column, low);
                put(result, column + BLOCK, high);
            }
        });
    }
}
