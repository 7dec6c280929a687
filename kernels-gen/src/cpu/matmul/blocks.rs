//! Multiplies activations that are floats, or have a scale for each block, and sums each block's product as a float.
//!
//! The rows of a register tile share the work of decoding each block of weights. With more rows than that, a run of
//! NVFP4 blocks is unpacked once, into the nearest cache, for all of them.

use std::ops::Range;

use eitri_ir::Format;
use eitri_ir::layout::STRIP;
use eitri_ir::layout::lanes::INT8_OFFSET;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::matmul::X;

use super::batch::Batch;
use super::weights::{Strip, UNPACKED_BLOCK_BYTES, WeightBlock};
use super::widened;
use crate::cpu::activations::{CARRIER, ELEMENT_OFFSET, IntBlock};
use crate::cpu::isa::{Isa, Tile};
use crate::emit::{Float, Int, Ptr};

/// This many blocks are unpacked at a time.
const RUN_BLOCKS: usize = 20;
pub const BUFFER_BYTES: usize = RUN_BLOCKS * UNPACKED_BLOCK_BYTES;

/// How a block of these formats is multiplied, if it can be.
pub fn accumulator(weights: Format, activations: Format) -> Option<Accumulate> {
    match (weights, activations) {
        (Format::Nvfp4, Format::Int8 | Format::Nvfp4) => Some(nibble_block),
        (Format::Int8, Format::Int8) => Some(byte_block),
        (_, format) if format.has_blocks() => None,
        (Format::Nvfp4 | Format::Int8 | Format::Fp8 | Format::BlockFp8 | Format::Bf16, _) => {
            Some(float_block)
        }
        _ => None,
    }
}

/// Adds the products of a whole strip to each member's sums. Weights are unpacked into `buffer`.
pub fn multiply_strip<'k>(
    batch: &Batch<'_, 'k>,
    weights: Strip<'k>,
    buffer: Ptr<'k>,
    accumulate: Accumulate,
) {
    let f = batch.f;
    let k = f.k;
    let blocks = weights.depth / BLOCK;
    let tiles = f.isa.matmul_tiles();
    let directly = || multiply(batch, weights, k.index(0)..k.index(blocks), accumulate);
    let rows = batch.members.end - batch.members.start;
    if weights.format == Format::Int8 && f.input(X).has_blocks() && f.isa == Isa::Avx2 {
        k.when(rows.lt(widened::MIN_ROWS), directly);
        return k.when(rows.ge(widened::MIN_ROWS), || widened::multiply(batch, weights, blocks, buffer));
    }
    if weights.format != Format::Nvfp4 || !f.input(X).has_blocks() {
        return directly();
    }
    k.when(rows.lt(tiles[0].rows + 1), directly);
    k.when(rows.gt(tiles[0].rows), || {
        k.each_by(0..blocks, RUN_BLOCKS, |first| {
            let run = first..(first + RUN_BLOCKS).min(blocks);
            multiply(batch, weights.unpack(run.clone(), buffer), run, accumulate);
        });
    });
}

/// Adds the products of some blocks to each member's sums, a register tile at a time.
fn multiply<'k>(batch: &Batch<'_, 'k>, weights: Strip<'k>, blocks: Range<Int<'k>>, accumulate: Accumulate) {
    let f = batch.f;
    let k = f.k;
    let block_bytes = f.input(X).block_bytes();
    let lanes = f.isa.lanes();
    let tiles = f.isa.matmul_tiles();
    let heights: Vec<usize> = tiles.iter().map(|tile| tile.rows).collect();
    k.each_tile(batch.members.clone(), &heights, |first, height| {
        let Tile { rows, vectors } =
            *tiles.iter().find(|tile| tile.rows == height).expect("a tile of this height");
        let starts = batch.inputs(first, rows);
        k.each_by(0..STRIP, vectors * lanes, |first_column| {
            let columns: Vec<Int> = (0..vectors).map(|vector| first_column + vector * lanes).collect();
            let place = |index: usize| batch.sums(first + index / vectors).words(columns[index % vectors]);
            let earlier: Vec<Float> = (0..rows * vectors).map(|index| place(index).floats(lanes)).collect();
            let sums = k.fold(blocks.clone(), 1, &earlier, |block, sums| {
                weights.prefetch(block);
                let weights: Vec<WeightBlock> =
                    columns.iter().map(|&column| weights.block(block, column)).collect();
                let inputs: Vec<Ptr> = starts.iter().map(|&start| start + block * block_bytes).collect();
                accumulate(&weights, &inputs, sums)
            });
            for (index, sum) in sums.into_iter().enumerate() {
                place(index).store(sum);
            }
        });
    });
}

/// Adds one block's products to sums that are indexed by row, then by vector of columns.
pub type Accumulate = for<'k> fn(&[WeightBlock<'k>], &[Ptr<'k>], &[Float<'k>]) -> Vec<Float<'k>>;

/// A block's product and its scaling by the weights' scale are exact; only adding it rounds.
fn nibble_block<'k>(weights: &[WeightBlock<'k>], inputs: &[Ptr<'k>], sums: &[Float<'k>]) -> Vec<Float<'k>> {
    let decoded: Vec<_> = weights.iter().map(|block| (block.isa(), block.bytes(), block.scales())).collect();
    let mut next = vec![];
    for (&input, sums) in inputs.iter().zip(sums.chunks(weights.len())) {
        let x = IntBlock(input);
        for (&(isa, bytes, scales), &sum) in decoded.iter().zip(sums) {
            let dot = isa.dot(x.start(), bytes, input);
            next.push(dot.as_floats().mul_add(scales, scales * -CARRIER).mul_add(x.unit(), sum));
        }
    }
    next
}

fn byte_block<'k>(weights: &[WeightBlock<'k>], inputs: &[Ptr<'k>], sums: &[Float<'k>]) -> Vec<Float<'k>> {
    let decoded: Vec<_> = weights.iter().map(|block| (block.isa(), block.bytes())).collect();
    let mut next = vec![];
    for (&input, sums) in inputs.iter().zip(sums.chunks(weights.len())) {
        let x = IntBlock(input);
        let correction = x.correction() * (usize::from(INT8_OFFSET) / ELEMENT_OFFSET as usize);
        for (&(isa, bytes), &sum) in decoded.iter().zip(sums) {
            let dot = isa.wide_dot(correction, bytes, input);
            next.push(dot.to_float().mul_add(x.unit(), sum));
        }
    }
    next
}

fn float_block<'k>(weights: &[WeightBlock<'k>], inputs: &[Ptr<'k>], sums: &[Float<'k>]) -> Vec<Float<'k>> {
    let mut sums = sums.to_vec();
    for element in 0..BLOCK {
        let decoded: Vec<Float> = weights.iter().map(|block| block.floats(element)).collect();
        for (input, sums) in inputs.iter().zip(sums.chunks_mut(weights.len())) {
            let x = input.words(element).floats(1);
            for (sum, weight) in sums.iter_mut().zip(&decoded) {
                *sum = weight.mul_add(x, *sum);
            }
        }
    }
    sums
}
