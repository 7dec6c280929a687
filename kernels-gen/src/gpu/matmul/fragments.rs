//! The matmul on `mma.sync`: weights are decoded in registers, exactly, and meet bf16 activations.
//!
//! The weights are operand A, whose M is fixed, so few rows cost little.
//! A warp takes one strip through a tile of rows. With few rows there would be too few warps to
//! keep memory busy, so four share a strip, each taking every fourth fragment.
//!
//! For experts, a tile is a group of the rows that chose one of them. Those are gathered as they are staged.

use eitri_ir::layout::fragments::{DEPTH, PIECE, code_bytes, fragment_bytes, strip_bytes};
use eitri_ir::layout::slabs::CHUNK;
use eitri_ir::layout::{STRIP, WeightLayout};
use eitri_ir::number::BLOCK;
use eitri_ir::step::MAX_TREE_ROWS;
use eitri_ir::{Extent, Format, Type};
use half::bf16;

use super::{Finish, STAGED_ROW_BYTES, WEIGHTS, X, staged};
use crate::emit::{Float, Int, Ptr};
use crate::gpu::frame::Frame;
use crate::gpu::pipeline::Pipeline;
use crate::gpu::ptx::{self, Half, Tile, WARP};
use crate::gpu::{Bucket, Stage};
use crate::routes::{Choice, Routes, Routing};

const WARPS: usize = 8;
const FEW_ROW_PARTS: usize = 4;
/// One `mma` takes this many rows, and a lane holds as many of their sums.
const GROUP_ROWS: usize = 8;
const GROUP_SUMS: usize = STRIP * GROUP_ROWS / WARP;
/// One fragment meets this many chunks of a row of activations.
const FRAGMENT_CHUNKS: usize = DEPTH * size_of::<bf16>() / CHUNK;
/// This leaves room for a second block where an SM has 164 KiB or more, so not on sm_86, sm_89 or sm_120.
const PIPELINE_BYTES: usize = 72 << 10;
/// Decoded NVFP4 weights are this much too small, which keeps their scales within bf16's range.
const NVFP4_REDUCTION: f32 = 256.0;

pub fn stage(finish: Finish, routing: Option<Routing>, x: &Type, bucket: Bucket) -> Stage {
    let max_rows = bucket.rows(x.extent());
    let parts = if max_rows > MAX_TREE_ROWS { 1 } else { FEW_ROW_PARTS };
    let mut tiling = Tiling { finish, routing, extent: x.extent(), parts, rows: max_rows.min(MAX_TREE_ROWS) };
    if let Some(routing) = routing {
        // Even one row brings enough experts to keep memory busy.
        tiling.parts = 1;
        tiling.rows = routing.layout.gpu_group_rows();
    }
    while routing.is_none() && tiling.pipeline().bytes() > bucket.gpu.shared_bytes {
        tiling.rows /= 2;
    }
    let shared_bytes = tiling.pipeline().bytes().max(WARPS * tiling.rows * STAGED_ROW_BYTES);
    let row_tiles =
        routing.map_or(max_rows.div_ceil(tiling.rows), |routing| routing.layout.max_groups(tiling.rows));
    let max_tiles = tiling.column_tiles() * row_tiles;
    // Where a second block fits, it covers the start and the end of the first one's tasks.
    let resident_blocks = if shared_bytes <= PIPELINE_BYTES { 2 } else { 1 };
    let stage =
        Stage::new(max_tiles, WARPS * WARP, move |f| tiling.run(f)).with_resident_blocks(resident_blocks);
    stage.with_shared(shared_bytes).on_tensor_cores(bucket.gpu.product.mma_sync_teraflops)
}

/// A stage holds a fragment for each warp, then the activations of each part, chunk by chunk.
struct Tiling {
    finish: Finish,
    routing: Option<Routing>,
    extent: Extent,
    /// This many warps share a strip.
    parts: usize,
    rows: usize,
}

#[derive(Clone, Copy)]
struct Place<'k> {
    matrix: Ptr<'k>,
    first_strip: Int<'k>,
    rows: Int<'k>,
    /// A thread stages and finishes one of the tile's rows. In a dense matmul, its rank is 0.
    own: Choice<'k>,
}

impl Tiling {
    fn format(&self) -> Format {
        self.finish.strips.format
    }

    fn tile_strips(&self) -> usize {
        WARPS / self.parts
    }

    fn column_tiles(&self) -> usize {
        self.finish.strips.count().div_ceil(self.tile_strips())
    }

    fn fragments(&self) -> usize {
        self.finish.strips.depth.div_ceil(DEPTH)
    }

    /// A spare row puts the chunks that a quad reads in different banks.
    fn chunk_stride(&self) -> usize {
        (self.rows + 1) * CHUNK
    }

    fn pipeline(&self) -> Pipeline {
        let x_bytes = self.parts * FRAGMENT_CHUNKS * self.chunk_stride();
        Pipeline::within(PIPELINE_BYTES, WARPS * fragment_bytes(self.format()) + x_bytes)
    }

    fn staged_x<'k>(&self, stage: Ptr<'k>, chunk: Int<'k>, row: Int<'k>) -> Ptr<'k> {
        stage + (chunk * self.chunk_stride() + row * CHUNK + WARPS * fragment_bytes(self.format()))
    }

    /// This warp's strip and fragment in a round, and whether they exist.
    fn share<'k>(&self, f: &Frame<'k>, place: Place<'k>, round: Int<'k>) -> [Int<'k>; 3] {
        let strip = place.first_strip + f.warp / self.parts;
        let fragment = round * self.parts + f.warp % self.parts;
        [strip, fragment, strip.lt(self.finish.strips.count()) & fragment.lt(self.fragments())]
    }

    /// Neighbouring blocks take the same weights through different rows, so memory sends them once.
    fn each_place<'k>(&self, f: &Frame<'k>, body: impl FnOnce(Place<'k>)) {
        let within = f.thread % self.rows;
        let Some(routing) = self.routing else {
            let rows = f.step.count(self.extent);
            let row_tiles = rows.div_ceil(self.rows);
            return f.each_task(row_tiles * self.column_tiles(), |task| {
                let first_row = task % row_tiles * self.rows;
                body(Place {
                    matrix: f.pointer(WEIGHTS),
                    first_strip: task / row_tiles * self.tile_strips(),
                    rows: (rows - first_row).min(self.rows),
                    own: Choice { row: first_row + within, rank: f.k.index(0) },
                });
            });
        };
        let routes = Routes::at(f.pointer(routing.operand), routing.layout);
        let matrix_bytes = WeightLayout::Fragments(self.finish.strips.clone()).bytes();
        f.each_task(routes.group_count().index() * self.column_tiles(), |task| {
            let group = routes.group(task / self.column_tiles());
            body(Place {
                matrix: f.pointer(WEIGHTS).nth(group.expert, matrix_bytes),
                first_strip: task % self.column_tiles() * self.tile_strips(),
                rows: group.rows,
                own: routes.sorted(group.first + within.min(group.rows - 1)),
            });
        });
    }

    fn run(&self, f: &Frame) {
        let k = f.k;
        self.each_place(f, |place| {
            let sums = self.pipeline().run(
                f,
                (f.shared, k.index(self.fragments().div_ceil(self.parts))),
                &vec![k.float(0.0); self.rows / GROUP_ROWS * GROUP_SUMS],
                |round, stage| self.fill(f, place, round, stage),
                |round, stage, sums| {
                    let [.., exists] = self.share(f, place, round);
                    k.update_when(exists, sums, || self.multiply(f, place, stage, sums))
                },
            );
            self.finish(f, place, &sums);
        });
    }

    fn fill<'k>(&self, f: &Frame<'k>, place: Place<'k>, round: Int<'k>, stage: Ptr<'k>) {
        let strips = &self.finish.strips;
        let bytes = fragment_bytes(self.format());
        let [strip, fragment, exists] = self.share(f, place, round);
        let from = (place.matrix + strips.factor_bytes()).nth(strip, strip_bytes(strips)) + fragment * bytes;
        for first in (0..bytes).step_by(WARP * PIECE) {
            let offset = f.lane * PIECE + first;
            f.k.when(exists & offset.lt(bytes), || {
                ptx::copy_async(stage + f.warp * bytes + offset, from + offset, None)
            });
        }

        let chunks = self.parts * FRAGMENT_CHUNKS;
        let rank_bytes = self.routing.map_or(0, |routing| routing.input_stride) * size_of::<bf16>();
        for first in (0..chunks * self.rows).step_by(f.threads) {
            let chunk = (f.thread + first) / self.rows;
            let row = f.thread % self.rows;
            let source = round * chunks + chunk;
            let is_read = row.lt(place.rows.div_ceil(GROUP_ROWS) * GROUP_ROWS)
                & source.lt(self.fragments() * FRAGMENT_CHUNKS)
                & (f.k.truth(first + f.threads <= chunks * self.rows) | chunk.lt(chunks));
            f.k.when(is_read, || {
                let from = f.input(X).byte(place.own.row, place.own.rank * rank_bytes + source * CHUNK);
                ptx::copy_async(self.staged_x(stage, chunk, row), from, Some(row.lt(place.rows)));
            });
        }
    }

    /// Lane `4g + t` brings block t of both operands. An `mma` pairs inputs by lane and register,
    /// so their order does not matter as long as it is the same on both sides.
    fn multiply<'k>(
        &self,
        f: &Frame<'k>,
        place: Place<'k>,
        stage: Ptr<'k>,
        sums: &[Float<'k>],
    ) -> Vec<Float<'k>> {
        let fragment = stage + f.warp * fragment_bytes(self.format());
        let weights = decode(self.format(), fragment, f.lane);
        let square_scales =
            (self.format() == Format::BlockFp8).then(|| (fragment + code_bytes(self.format())).floats(2));
        let first_chunk = f.warp % self.parts * FRAGMENT_CHUNKS + f.lane % 4 * 2;
        let multiply_group = |(group, sums): (usize, &[Float<'k>])| {
            f.k.update_when(place.rows.gt(group * GROUP_ROWS), sums, || {
                let chunk = |half| {
                    self.staged_x(stage, first_chunk + half, f.lane / 4 + group * GROUP_ROWS).ints(32, 4)
                };
                let x: Vec<Int> = (0..2).flat_map(|half: usize| chunk(half).each_lane()).collect();
                let multiply_half = |(half, &tile): (usize, &Tile<'k>)| {
                    let scale = square_scales.map(|scales| scales.lane(half));
                    accumulate(tile, &weights[2 * half..], &x, scale)
                };
                sums.as_chunks().0.iter().enumerate().flat_map(multiply_half).collect()
            })
        };
        sums.chunks(GROUP_SUMS).enumerate().flat_map(multiply_group).collect()
    }

    /// The sums go through the idle ring, where a thread finds a row of a strip and adds its parts.
    fn finish<'k>(&self, f: &Frame<'k>, place: Place<'k>, sums: &[Float<'k>]) {
        let of_warp = |warp: Int<'k>| staged(f.shared + warp * (self.rows * STAGED_ROW_BYTES));
        for (index, &sum) in sums.iter().enumerate() {
            let row = f.lane % 4 * 2 + (index / GROUP_SUMS * GROUP_ROWS + index % 2);
            of_warp(f.warp).at(row, f.lane / 4 + index % GROUP_SUMS / 2 * 8).store(sum);
        }
        f.sync();
        let reduction = if self.format() == Format::Nvfp4 { NVFP4_REDUCTION } else { 1.0 };
        f.spread(self.tile_strips() * self.rows, |item| {
            let within = item / self.rows;
            let row = item % self.rows;
            let strip = place.first_strip + within;
            f.k.when(row.lt(place.rows) & strip.lt(self.finish.strips.count()), || {
                let factor = f.input(X).tensor_scale() * reduction;
                let part = |part: usize, half: usize| of_warp(within * self.parts + part).load(row, half);
                let sums = [0, BLOCK].map(|half| {
                    let sum = (1..self.parts).fold(part(0, half), |sum, next| sum + part(next, half));
                    sum * (Finish::weight_scale(place.matrix, strip, half).floats(BLOCK) * factor)
                });
                let first_column = place.own.rank * self.routing.map_or(0, |routing| routing.result_stride);
                self.finish.run(f, strip, [place.own.row, first_column], sums);
            });
        });
    }
}

/// Adds the products of the lane's first two columns to the sums of half a strip. A scale has more bits than bf16,
/// so it multiplies the products and not the weights.
fn accumulate<'k>(
    sums: Tile<'k>,
    columns: &[Vec<Int<'k>>],
    x: &[Int<'k>],
    scale: Option<Float<'k>>,
) -> Tile<'k> {
    let add_products = |start: Tile<'k>| {
        (0..x.len()).step_by(2).fold(start, |tile, pair| {
            let a = [columns[0][pair], columns[1][pair], columns[0][pair + 1], columns[1][pair + 1]];
            ptx::mma(Half::Bf16, a, [x[pair], x[pair + 1]], tile)
        })
    };
    let Some(scale) = scale else { return add_products(sums) };
    let products = add_products([scale.k.float(0.0); 4]);
    std::array::from_fn(|index| products[index].mul_add(scale, sums[index]))
}

/// A lane's block of each of its four columns, as eight pairs of bf16.
///
/// A code's bits are laid over a bf16's sign and the low end of its exponent. That gives the right
/// number times a power of two, subnormals included, and one multiplication mends it.
fn decode<'k>(format: Format, fragment: Ptr<'k>, lane: Int<'k>) -> Vec<Vec<Int<'k>>> {
    let k = lane.k;
    let pieces = (0..code_bytes(format))
        .step_by(WARP * PIECE)
        .map(|first| (fragment + lane * PIECE + first).ints(32, 4));
    let words: Vec<Int> = pieces.flat_map(Int::each_lane).collect();

    let power_of_two =
        |exponent: i32| k.index(usize::from(bf16::from_f32(2f32.powi(exponent)).to_bits()) * 0x1_0001);
    let overlay = |top: Int<'k>, shift: usize, magnitude: usize| {
        top & 0x8000_8000 | top >> shift & (magnitude * 0x1_0001)
    };
    let e4m3 = |top: Int<'k>| ptx::multiply_bf16(overlay(top, 4, 0x07f0), power_of_two(120));
    let decode_column = |(column, words): (usize, &[Int<'k>])| match format {
        Format::Nvfp4 => {
            let code = (fragment + code_bytes(format)).words(lane).ints(32, 1) >> (8 * column) & 0xff;
            let scale = ptx::multiply_bf16(
                e4m3(code * 0x0100_0100),
                power_of_two(126 - NVFP4_REDUCTION.log2() as i32),
            );
            let tops = words.iter().flat_map(|&word| [12, 8, 4, 0].map(|shift| word << shift));
            tops.map(|top| ptx::multiply_bf16(overlay(top, 6, 0x01c0), scale)).collect()
        }
        Format::Fp8 | Format::BlockFp8 => {
            words.iter().flat_map(|&word| [word << 8, word].map(e4m3)).collect()
        }
        _ => words.to_vec(),
    };
    words.chunks(words.len() / 4).enumerate().map(decode_column).collect()
}
