//! A matmul's epilogue: what follows from the order in which its weights are merged, and what its op adds.

use eitri_ir::Epilogue;
use eitri_ir::layout::{STRIP, Strips};
use eitri_ir::number::BLOCK;

use crate::emit::{Float, Int, Ptr};
use crate::math::{gelu, gelu_by_tanh, silu};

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

/// Adds any bias to the block of products at `column`, and applies any GELU. `pointer` gives the op's inputs.
pub fn activate<'k>(
    epilogue: Epilogue,
    block: Float<'k>,
    column: Int<'k>,
    pointer: impl FnOnce(usize) -> Ptr<'k>,
) -> Float<'k> {
    let Some(bias) = epilogue.bias() else { return block };
    let biased = block + pointer(bias).words(column).floats(BLOCK);
    match epilogue {
        Epilogue::BiasGelu { tanh: true } => gelu_by_tanh(biased),
        Epilogue::BiasGelu { tanh: false } => gelu(biased),
        _ => biased,
    }
}
