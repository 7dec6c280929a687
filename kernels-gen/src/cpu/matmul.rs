//! Matrix multiplication: a task takes a few strips of weights through a tile of rows.
//!
//! A lane holds one output column, and sums its blocks in order. The rows of a register tile share
//! the work of decoding each block of weights.

use eitri_ir::artifact::Grid;
use eitri_ir::number::{BLOCK, e2m1};
use eitri_ir::{Epilogue, Format};

use super::activations::{ELEMENT_OFFSET, IntBlock, Rows};
use super::frame::Frame;
use super::isa::{Isa, Tile};
use super::top_k::Summaries;
use super::{Checked, Stage, whole_blocks};
use crate::emit::{Float, Int, Ptr};
use crate::epilogue;
use crate::rounding::{E4M3_OVER_F16, decode_bf16, decode_e4m3_reduced};
use eitri_ir::Signature;
use eitri_ir::layout::lanes::{
    FACTOR_BYTES, GROUP_BLOCKS, GROUP_BYTES, GROUP_CODE_BYTES, HALF_BYTES, INT8_OFFSET, strip_bytes,
};
use eitri_ir::layout::{STRIP, Strips};

const TILE_ROWS: usize = 64;
/// The least weights for a task, so that taking it costs little beside doing it.
const TASK_BYTES: usize = 16 << 10;
/// How far ahead of the loop weights are requested; hardware prefetch stops at each page's end.
const PREFETCH_BYTES: usize = 4096;
const CACHE_LINE: usize = 64;

pub fn stages(signature: &Signature, max_rows: usize) -> Checked<(Vec<Stage>, usize)> {
    let (op, strips) = Strips::of(signature).expect("the op is a matmul");
    let x = &signature.inputs[0];
    whole_blocks("the number of inputs", &[strips.depth])?;

    let accumulate: Accumulate = match (strips.format, x.format()) {
        (Format::Nvfp4, Format::Int8 | Format::Nvfp4) => integer_block,
        (Format::Int8, Format::Int8) => byte_block,
        (Format::Nvfp4 | Format::Int8 | Format::Fp8 | Format::Bf16, format) if !format.has_blocks() => {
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
        f.k.each(first..(first + strips_per_task).min(strips.count()), |strip| {
            multiply_strip(f, &strips, f.pointer(1) + strip * strip_bytes(&strips), accumulate);
            f.each_row(|row| {
                let sums = [0, BLOCK].map(|column| staged_sums(f, row).words(column).floats(BLOCK));
                epilogue::finish(&strips, strip, sums, |result, column, block| {
                    outputs[result].store(row, column, block)
                });
                if let Some((summaries, _)) = top {
                    summaries.record(f, row, strip, staged_sums(f, row));
                }
            });
        });
    });
    let product = product.with_scratch(TILE_ROWS * STRIP * size_of::<f32>());
    Ok(match top {
        Some((summaries, k)) => (vec![product, summaries.select_stage(k, true)], summaries.bytes(max_rows)),
        None => (vec![product], 0),
    })
}

/// Where a row's sums over the current strip wait for the epilogue.
fn staged_sums<'k>(f: &Frame<'k>, row: Int<'k>) -> Ptr<'k> {
    f.scratch.words((row - f.rows.start) * STRIP)
}

/// Adds one block's products to sums that are indexed by row, then by vector of columns.
type Accumulate = for<'k> fn(&[WeightBlock<'k>], &[Ptr<'k>], &[Float<'k>]) -> Vec<Float<'k>>;

fn multiply_strip<'k>(f: &Frame<'k>, strips: &Strips, strip: Ptr<'k>, accumulate: Accumulate) {
    let (k, x, lanes, tiles) = (f.k, f.input(0), f.isa.lanes(), f.isa.matmul_tiles());
    let heights: Vec<usize> = tiles.iter().map(|tile| tile.rows).collect();
    k.each_tile(f.rows.clone(), &heights, |first_row, height| {
        let Tile { rows, vectors } =
            *tiles.iter().find(|tile| tile.rows == height).expect("a tile of this height");
        k.each_by(0..STRIP, vectors * lanes, |first_column| {
            let columns: Vec<Int> = (0..vectors).map(|vector| first_column + vector * lanes).collect();
            let sums =
                k.fold(0..strips.depth / BLOCK, 1, &vec![k.zeros(lanes); rows * vectors], |block, sums| {
                    let at = |&column: &Int<'k>| WeightBlock {
                        isa: f.isa,
                        format: strips.format,
                        strip,
                        block,
                        column,
                    };
                    let weights: Vec<WeightBlock> = columns.iter().map(at).collect();
                    let inputs: Vec<Ptr> =
                        (0..rows).map(|row| x.at(first_row + row, block * BLOCK)).collect();
                    weights[0].prefetch();
                    accumulate(&weights, &inputs, sums)
                });
            for (index, sum) in sums.into_iter().enumerate() {
                let (row, column) = (first_row + index / vectors, columns[index % vectors]);
                staged_sums(f, row)
                    .words(column)
                    .store(sum * (strip.words(column).floats(lanes) * reduction(strips.format)));
            }
        });
    });
}

/// How much too small the loop's weights are: it sees reduced E4M3 codes, and doubled E2M1 ones.
fn reduction(format: Format) -> f32 {
    match format {
        Format::Nvfp4 => E4M3_OVER_F16 / 2.0,
        Format::Fp8 => E4M3_OVER_F16,
        _ => 1.0,
    }
}

/// The products are exact integers; only applying the two scales rounds.
fn integer_block<'k>(weights: &[WeightBlock<'k>], inputs: &[Ptr<'k>], sums: &[Float<'k>]) -> Vec<Float<'k>> {
    let decoded: Vec<_> = weights.iter().map(|block| (block.isa, block.bytes(), block.scales())).collect();
    let mut next = vec![];
    for (&input, sums) in inputs.iter().zip(sums.chunks(weights.len())) {
        let x = IntBlock(input);
        for (&(isa, bytes, scales), &sum) in decoded.iter().zip(sums) {
            let dot = isa.dot(x.correction(), std::array::from_fn(|word| (bytes[word], x.word(word))));
            next.push(dot.to_float().mul_add(scales * x.unit(), sum));
        }
    }
    next
}

fn byte_block<'k>(weights: &[WeightBlock<'k>], inputs: &[Ptr<'k>], sums: &[Float<'k>]) -> Vec<Float<'k>> {
    let decoded: Vec<_> = weights.iter().map(|block| (block.isa, block.bytes())).collect();
    let mut next = vec![];
    for (&input, sums) in inputs.iter().zip(sums.chunks(weights.len())) {
        let x = IntBlock(input);
        let correction = x.correction() * (usize::from(INT8_OFFSET) / ELEMENT_OFFSET as usize);
        for (&(isa, bytes), &sum) in decoded.iter().zip(sums) {
            let dot = isa.wide_dot(correction, std::array::from_fn(|word| (bytes[word], x.word(word))));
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
            sums.iter_mut().zip(&decoded).for_each(|(sum, weight)| *sum = weight.mul_add(x, *sum));
        }
    }
    sums
}

/// One block of inputs by one register of columns, laid out as `layout::lanes` describes.
#[derive(Clone, Copy)]
struct WeightBlock<'k> {
    isa: Isa,
    format: Format,
    strip: Ptr<'k>,
    block: Int<'k>,
    column: Int<'k>,
}

impl<'k> WeightBlock<'k> {
    fn group(self) -> Ptr<'k> {
        self.strip + FACTOR_BYTES + self.block / GROUP_BLOCKS * GROUP_BYTES
    }

    /// Four registers of four inputs each, as offset bytes.
    fn bytes(self) -> [Int<'k>; 4] {
        if self.format == Format::Int8 {
            let words = (self.strip + FACTOR_BYTES + self.block * (BLOCK * STRIP)).words(self.column);
            return std::array::from_fn(|quarter| words.words(quarter * STRIP).ints(8, 4 * self.isa.lanes()));
        }
        let table = std::array::from_fn(|code| (2.0 * e2m1::decode(code as u8)) as i64 + ELEMENT_OFFSET);
        let codes = (self.group() + self.block % GROUP_BLOCKS * (2 * HALF_BYTES)).words(self.column);
        std::array::from_fn(|quarter| {
            let words = (codes + quarter / 2 * HALF_BYTES).ints(32, self.isa.lanes());
            self.isa.look_up(table, (words >> (quarter % 2 * 4) & 0x0f0f_0f0f).as_ints(8))
        })
    }

    fn scales(self) -> Float<'k> {
        let codes = self.group() + GROUP_CODE_BYTES + self.block % GROUP_BLOCKS * STRIP + self.column;
        decode_e4m3_reduced(codes.ints(8, self.isa.lanes()))
    }

    /// The weights of one input, before the columns' factors.
    fn floats(self, element: usize) -> Float<'k> {
        if !self.format.has_blocks() {
            let index = (self.block * BLOCK + element) * STRIP + self.column;
            let codes = (self.strip + FACTOR_BYTES + index * self.format.element_bytes(1))
                .ints(self.format.element_bits() as u32, self.isa.lanes());
            return if self.format == Format::Fp8 { decode_e4m3_reduced(codes) } else { decode_bf16(codes) };
        }
        let byte = self.bytes()[element / 4].as_ints(32) >> (element % 4 * 8) & 0xff;
        match self.format {
            Format::Int8 => byte.to_float() - f32::from(INT8_OFFSET),
            _ => (byte.to_float() - ELEMENT_OFFSET as f32) * self.scales(),
        }
    }

    /// Requests as many bytes as a block has, further along the strip or in the next one.
    fn prefetch(self) {
        let block_bytes = if self.format == Format::Nvfp4 {
            GROUP_BYTES / GROUP_BLOCKS
        } else {
            self.format.element_bytes(BLOCK * STRIP)
        };
        let ahead = self.strip + self.block * block_bytes + PREFETCH_BYTES;
        (0..block_bytes).step_by(CACHE_LINE).for_each(|line| (ahead + line).prefetch());
    }
}
