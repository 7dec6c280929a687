//! Many rows of int8 through int8 weights, on AVX2.
//!
//! Its products of bytes saturate unless signs are moved first, which costs more than multiplying in 16 bits does.
//! So both sides are widened into the nearest cache, a run of blocks at a time. The sums are the same integers.

use std::ops::Range;

use eitri_ir::layout::STRIP;
use eitri_ir::layout::lanes::INT8_OFFSET;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::matmul::X;

use super::batch::Batch;
use super::weights::Strip;
use crate::cpu::activations::IntBlock;
use crate::emit::{Float, Int, Ptr};

/// Fewer rows do not repay the widening of the weights.
pub const MIN_ROWS: usize = 16;
const RUN_BLOCKS: usize = 16;
/// A row is prefetched this far ahead, since the hardware does not follow such strides.
const ROWS_AHEAD: usize = 2;
const LANES: usize = 8;
/// A word holds two inputs.
const PAIRS: usize = BLOCK / 2;
const WEIGHT_WORDS: usize = RUN_BLOCKS * PAIRS * STRIP;
pub const BUFFER_BYTES: usize = (WEIGHT_WORDS + RUN_BLOCKS * PAIRS) * size_of::<u32>();

/// Adds the products of all `blocks` to each member's sums.
pub fn multiply<'k>(batch: &Batch<'_, 'k>, weights: Strip<'k>, blocks: usize, buffer: Ptr<'k>) {
    let k = buffer.k;
    k.each_by(0..blocks, RUN_BLOCKS, |first| {
        let run = Run { batch, blocks: first..(first + RUN_BLOCKS).min(blocks), buffer };
        run.widen_weights(weights);
        batch.each_member(|member| run.multiply_row(member));
    });
}

/// The buffer holds the run's weights, and then the inputs of one row.
struct Run<'a, 'f, 'k> {
    batch: &'a Batch<'f, 'k>,
    blocks: Range<Int<'k>>,
    buffer: Ptr<'k>,
}

impl<'k> Run<'_, '_, 'k> {
    fn weights(&self, block: Int<'k>, pair: usize, column: Int<'k>) -> Ptr<'k> {
        self.buffer.words((block - self.blocks.start) * (PAIRS * STRIP) + column).words(pair * STRIP)
    }

    fn inputs(&self, block: Int<'k>) -> Ptr<'k> {
        self.buffer.words(WEIGHT_WORDS).words((block - self.blocks.start) * PAIRS)
    }

    fn widen_weights(&self, weights: Strip<'k>) {
        let k = self.buffer.k;
        k.each(self.blocks.clone(), |block| {
            weights.prefetch(block);
            k.each_by(0..STRIP, LANES, |column| {
                let words = weights.block(block, column).bytes();
                for pair in 0..PAIRS {
                    let bytes =
                        words[pair / 2].as_ints(16).shuffle((pair % 2..2 * LANES).step_by(2)).as_ints(8);
                    self.weights(block, pair, column).store(bytes.zero_extend(16) - usize::from(INT8_OFFSET));
                }
            });
        });
    }

    /// Taking several rows at a time saves loads, but needs more registers than there are.
    fn multiply_row(&self, member: Int<'k>) {
        let f = self.batch.f;
        let k = f.k;
        let x = f.input(X);
        let start = self.batch.inputs(member, 1)[0];
        let given = |block: Int<'k>| start + block * x.block_bytes();
        k.each(self.blocks.clone(), |block| {
            self.inputs(block).store(given(block).ints(8, BLOCK).sign_extend(16));
        });

        let columns: Vec<Int> = (0..STRIP).step_by(LANES).map(|column| k.index(column)).collect();
        let place = |column: Int<'k>| self.batch.sums(member).words(column);
        let earlier: Vec<Float> = columns.iter().map(|&column| place(column).floats(LANES)).collect();
        let sums = k.fold(self.blocks.clone(), 1, &earlier, |block, sums| {
            (given(block) + ROWS_AHEAD * x.stride).prefetch(BLOCK);
            let mut dots = vec![k.int(32, 0); columns.len()];
            for pair in 0..PAIRS {
                for (dot, &column) in dots.iter_mut().zip(&columns) {
                    *dot = *dot
                        + f.isa.pair_dot(self.weights(block, pair, column), self.inputs(block).words(pair));
                }
            }
            let unit = IntBlock(given(block)).unit();
            dots.into_iter().zip(sums).map(|(dot, &sum)| dot.to_float().mul_add(unit, sum)).collect()
        });
        for (column, sum) in columns.into_iter().zip(sums) {
            place(column).store(sum);
        }
    }
}
