//! Matrix multiplication: a task takes a few strips of weights through a tile of rows.
//!
//! A lane holds one output column, and sums its blocks in order. The rows of a register tile share
//! the work of decoding each block of weights. With more rows than that, a run of NVFP4 blocks is
//! unpacked once, into the nearest cache, for all of them.

mod weights;

use std::ops::Range;

use eitri_ir::artifact::Grid;
use eitri_ir::layout::lanes::{INT8_OFFSET, strip_bytes};
use eitri_ir::layout::{STRIP, Strips};
use eitri_ir::number::BLOCK;
use eitri_ir::operands::matmul::{RESIDUAL, WEIGHTS, X};
use eitri_ir::{Epilogue, Format, Signature};
use weights::{Strip, UNPACKED_BLOCK_BYTES, WeightBlock};

use super::activations::{CARRIER, ELEMENT_OFFSET, IntBlock, Rows};
use super::frame::Frame;
use super::isa::Tile;
use super::top_k::Summaries;
use super::{Checked, Stage, whole_blocks};
use crate::emit::{Float, Int, Ptr};
use crate::{epilogue, not_lowerable};

const TILE_ROWS: usize = 128;
const SUMS_BYTES: usize = TILE_ROWS * STRIP * size_of::<f32>();
/// A task gets at least this many bytes of weights, so that taking it costs little beside doing it.
const TASK_BYTES: usize = 16 << 10;
/// This many blocks are unpacked at a time.
const RUN_BLOCKS: usize = 20;

pub fn stages(signature: &Signature, max_rows: usize) -> Checked<(Vec<Stage>, usize)> {
    let Some((op, strips)) = Strips::of(signature) else { return not_lowerable() };
    let x = &signature.inputs[X];
    whole_blocks("the number of inputs", &[strips.depth])?;

    let accumulate: Accumulate = match (strips.format, x.format()) {
        (Format::Nvfp4, Format::Int8 | Format::Nvfp4) => nibble_block,
        (Format::Int8, Format::Int8) => byte_block,
        (Format::Nvfp4 | Format::Int8 | Format::Fp8 | Format::BlockFp8 | Format::Bf16, format)
            if !format.has_blocks() =>
        {
            float_block
        }
        _ => {
            return Err(
                "weights must be nvfp4 or int8, or fp8 or bf16 with activations of a float format".into()
            );
        }
    };

    let strips_per_task = TASK_BYTES.div_ceil(strip_bytes(&strips));
    let tasks_per_tile = strips.count().div_ceil(strips_per_task);
    let grid = Grid { extent: x.extent(), tile_rows: TILE_ROWS, tasks_per_tile };
    let top = match op.epilogue {
        Epilogue::TopK(k) => Some((Summaries { width: signature.outputs[0].width() }, k)),
        _ => None,
    };
    let results = signature.outputs.len();
    let product = Stage::new(grid, move |f| {
        let first = f.part * strips_per_task;
        let outputs: Vec<Rows> = (0..results).map(|result| f.output(result)).collect();
        let residual = (op.epilogue == Epilogue::Add).then(|| f.input(RESIDUAL));
        f.k.each(first..(first + strips_per_task).min(strips.count()), |strip| {
            let weights = Strip::new(f.isa, &strips, f.pointer(WEIGHTS) + strip * strip_bytes(&strips));
            multiply_strip(f, &strips, weights, accumulate);
            let factors = weights.factors();
            f.each_row(|row| {
                staged_sums(f, row).store(staged_sums(f, row).floats(STRIP) * factors);
                let sums = [0, BLOCK].map(|column| staged_sums(f, row).words(column).floats(BLOCK));
                epilogue::finish(&strips, strip, sums, |result, column, block| {
                    let block =
                        residual.as_ref().map_or(block, |residual| residual.load(row, column) + block);
                    outputs[result].store(row, column, block)
                });
                if let Some((summaries, _)) = top {
                    summaries.record(f, row, strip, staged_sums(f, row));
                }
            });
        });
    });
    let product = product.with_scratch(SUMS_BYTES + RUN_BLOCKS * UNPACKED_BLOCK_BYTES);
    Ok(match top {
        Some((summaries, k)) => (vec![product, summaries.select_stage(k, true)], summaries.bytes(max_rows)),
        None => (vec![product], 0),
    })
}

/// Where a row's sums over the current strip wait for the epilogue.
fn staged_sums<'k>(f: &Frame<'k>, row: Int<'k>) -> Ptr<'k> {
    f.scratch.words((row - f.rows.start) * STRIP)
}

/// Leaves each row's sums, before the columns' factors, at [`staged_sums`].
fn multiply_strip<'k>(f: &Frame<'k>, strips: &Strips, weights: Strip<'k>, accumulate: Accumulate) {
    let k = f.k;
    let blocks = strips.depth / BLOCK;
    let tiles = f.isa.matmul_tiles();
    f.each_row(|row| staged_sums(f, row).store(k.zeros(STRIP)));
    let directly = || multiply(f, weights, k.index(0)..k.index(blocks), accumulate);
    if strips.format != Format::Nvfp4 || !f.input(X).has_blocks() {
        return directly();
    }
    let rows = f.rows.end - f.rows.start;
    k.when(rows.lt(tiles[0].rows + 1), directly);
    k.when(rows.gt(tiles[0].rows), || {
        k.each_by(0..blocks, RUN_BLOCKS, |first| {
            let run = first..(first + RUN_BLOCKS).min(blocks);
            multiply(f, weights.unpack(run.clone(), f.scratch + SUMS_BYTES), run, accumulate);
        });
    });
}

/// Adds the products of some blocks to each row's sums, a register tile at a time.
fn multiply<'k>(f: &Frame<'k>, weights: Strip<'k>, blocks: Range<Int<'k>>, accumulate: Accumulate) {
    let k = f.k;
    let x = f.input(X);
    let lanes = f.isa.lanes();
    let tiles = f.isa.matmul_tiles();
    let heights: Vec<usize> = tiles.iter().map(|tile| tile.rows).collect();
    k.each_tile(f.rows.clone(), &heights, |first_row, height| {
        let Tile { rows, vectors } =
            *tiles.iter().find(|tile| tile.rows == height).expect("a tile of this height");
        k.each_by(0..STRIP, vectors * lanes, |first_column| {
            let columns: Vec<Int> = (0..vectors).map(|vector| first_column + vector * lanes).collect();
            let place =
                |index: usize| staged_sums(f, first_row + index / vectors).words(columns[index % vectors]);
            let earlier: Vec<Float> = (0..rows * vectors).map(|index| place(index).floats(lanes)).collect();
            let sums = k.fold(blocks.clone(), 1, &earlier, |block, sums| {
                weights.prefetch(block);
                let weights: Vec<WeightBlock> =
                    columns.iter().map(|&column| weights.block(block, column)).collect();
                let inputs: Vec<Ptr> =
                    (0..rows).map(|row| x.at(first_row, block * BLOCK) + row * x.stride).collect();
                accumulate(&weights, &inputs, sums)
            });
            for (index, sum) in sums.into_iter().enumerate() {
                place(index).store(sum);
            }
        });
    });
}

/// Adds one block's products to sums that are indexed by row, then by vector of columns.
type Accumulate = for<'k> fn(&[WeightBlock<'k>], &[Ptr<'k>], &[Float<'k>]) -> Vec<Float<'k>>;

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
