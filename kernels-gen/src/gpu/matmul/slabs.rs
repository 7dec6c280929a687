//! The matmul on tcgen05, for NVFP4, FP8 and bf16.
//!
//! A block stays on its SM and takes tiles of 128 columns in turn, with three roles running apart.
//! One thread feeds a ring of stages by bulk copies, and never pauses between tiles. One thread
//! multiplies into two accumulators by turns. Four warps finish one while the other fills.

use eitri_ir::layout::STRIP;
use eitri_ir::layout::slabs::{SHEET_BYTES, Slabs, WEIGHT_TILE_ROWS};
use eitri_ir::number::BLOCK;
use eitri_ir::{Extent, Format, Type};

use super::{Finish, STAGED_ROW_BYTES, WEIGHTS, X, staged};
use crate::emit::{Int, Ptr};
use crate::gpu::activations::{self, slab};
use crate::gpu::frame::Frame;
use crate::gpu::handover::Handover;
use crate::gpu::ptx::tcgen05::{self, Element, MatrixDescriptor, Product, Source, Tmem};
use crate::gpu::ptx::{self, WARP};
use crate::gpu::{Bucket, Stage};

/// Each of these warps finishes one strip, whose columns are its lanes of tensor memory.
const FINISHING_WARPS: usize = WEIGHT_TILE_ROWS / STRIP;
const FEEDER: usize = FINISHING_WARPS * WARP;
const MULTIPLIER: usize = FEEDER + WARP;
const THREADS: usize = MULTIPLIER + WARP;

const STAGE_SLABS: usize = 4;
const MAX_STAGES: usize = 8;
const ACCUMULATORS: usize = 2;
/// Tensor memory holds the block scales of this many stages.
const SCALE_SETS: usize = 2;
const SHEET_COLUMNS: usize = 4;
/// An instruction's N must be a multiple of this.
const ROW_STEP: usize = 16;

/// The ISA asks only for 16, but with this every slab and sheet lies at a multiple of 512, as CUTLASS's do.
const CONTROL_BYTES: usize = 512;
/// An SM takes in at most 64 bytes a cycle, and Thor has 20 of them at 1.575 GHz.
const L2_TERABYTES_PER_SECOND: f64 = 64.0 * 20.0 * 1.575e-3;
const STAGING_BYTES: usize = FINISHING_WARPS * WARP * STAGED_ROW_BYTES;

pub fn stage(finish: Finish, x: &Type, bucket: Bucket) -> Stage {
    let weights = Slabs::of_weights(&finish.strips);
    let extent = x.extent();
    let tiling = Tiling::new(finish, weights, activations::slabs(x, bucket), extent, bucket);
    let max_tiles = tiling.column_tiles() * bucket.rows(extent).div_ceil(tiling.x.tile_rows);
    let shared_bytes = CONTROL_BYTES + STAGING_BYTES + tiling.stages * tiling.stage_bytes();
    let teraflops = tiling.teraflops();
    Stage::new(max_tiles, THREADS, move |f| Block::enter(f, &tiling).run())
        .with_shared(shared_bytes)
        .on_tensor_cores(teraflops)
}

struct Tiling {
    finish: Finish,
    weights: Slabs,
    x: Slabs,
    extent: Extent,
    stages: usize,
}

impl Tiling {
    fn new(finish: Finish, weights: Slabs, x: Slabs, extent: Extent, bucket: Bucket) -> Self {
        let tiling = Self { finish, weights, x, extent, stages: 0 };
        let room = bucket.gpu.shared_bytes - CONTROL_BYTES - STAGING_BYTES;
        Self { stages: (room / tiling.stage_bytes()).min(MAX_STAGES), ..tiling }
    }

    fn column_tiles(&self) -> usize {
        self.finish.strips.count().div_ceil(FINISHING_WARPS)
    }

    fn stage_bytes(&self) -> usize {
        STAGE_SLABS * (self.weights.slab_bytes() + self.x.slab_bytes())
    }

    /// The rate is what others have measured for the format, or what the L2 cache can feed a tile, if that is less.
    fn teraflops(&self) -> u32 {
        let measured = match self.weights.format {
            Format::Nvfp4 => 878,
            Format::Fp8 => 439,
            _ => 130,
        };
        let operations = 2 * WEIGHT_TILE_ROWS * self.x.tile_rows * self.weights.depth;
        let bytes = self.weights.tile_bytes() + self.x.tile_bytes();
        measured.min((operations as f64 / bytes as f64 * L2_TERABYTES_PER_SECOND) as u32)
    }

    fn scale_columns(&self) -> usize {
        (self.weights.sheets() + self.x.sheets()) * SHEET_COLUMNS
    }

    fn tmem_columns(&self) -> usize {
        (ACCUMULATORS * self.x.tile_rows + SCALE_SETS * STAGE_SLABS * self.scale_columns())
            .next_power_of_two()
    }
}

#[derive(Clone, Copy)]
struct Tile<'k> {
    /// How many tiles the block has taken before.
    turn: Int<'k>,
    column_tile: Int<'k>,
    row_tile: Int<'k>,
    rows: Int<'k>,
}

/// The slabs of a tile that one stage carries.
struct Round<'k> {
    turn: Int<'k>,
    first_slab: Int<'k>,
    slabs: Int<'k>,
    weights: Ptr<'k>,
    x: Ptr<'k>,
}

struct Block<'a, 'k> {
    f: &'a Frame<'k>,
    tiling: &'a Tiling,
    rows: Int<'k>,
    ring: Handover<'k>,
    accumulators: Handover<'k>,
}

impl<'a, 'k> Block<'a, 'k> {
    fn enter(f: &'a Frame<'k>, tiling: &'a Tiling) -> Self {
        let ring = Handover { barriers: f.shared, buffers: tiling.stages };
        let accumulators = ring.followed_by(ACCUMULATORS);
        Self { f, tiling, rows: f.step.count(tiling.extent), ring, accumulators }
    }

    fn run(&self) {
        let f = self.f;
        let k = self.f.k;
        let columns = self.tiling.tmem_columns();
        let mailbox = self.accumulators.end();
        k.when(f.warp.eq(0), || Tmem::allocate(mailbox, columns));
        k.when(f.thread.eq(FEEDER), || {
            self.ring.init(1, 1);
            self.accumulators.init(1, FINISHING_WARPS);
            tcgen05::fence_async(k);
        });
        tcgen05::sync_block(k);
        let tmem = Tmem::received(mailbox);

        k.when(f.thread.eq(FEEDER), || self.each_tile(|tile| self.feed(tile)));
        k.when(f.thread.eq(MULTIPLIER), || self.each_tile(|tile| self.multiply(tile, tmem)));
        k.when(f.warp.lt(FINISHING_WARPS), || self.each_tile(|tile| self.finish(tile, tmem)));

        ptx::sync_warp(k);
        tcgen05::sync_block(k);
        k.when(f.warp.eq(0), || tmem.free(columns));
    }

    /// Neighbouring blocks take the same weights through different rows, so memory sends them once.
    fn each_tile(&self, body: impl FnOnce(Tile<'k>)) {
        let tile_rows = self.tiling.x.tile_rows;
        let row_tiles = self.rows.div_ceil(tile_rows);
        self.f.each_task(row_tiles * self.tiling.column_tiles(), |task| {
            let column_tile = task / row_tiles;
            let row_tile = task % row_tiles;
            let rows = (self.rows - row_tile * tile_rows).min(tile_rows);
            body(Tile { turn: task / self.f.blocks, column_tile, row_tile, rows });
        });
    }

    fn each_round(&self, tile: Tile<'k>, body: impl FnOnce(Round<'k>)) {
        let k = self.f.k;
        let t = self.tiling;
        let rounds = t.weights.count().div_ceil(STAGE_SLABS);
        k.each(0..rounds, |round| {
            let turn = tile.turn * rounds + round;
            let first_slab = round * STAGE_SLABS;
            let weights = self.f.shared + (CONTROL_BYTES + STAGING_BYTES) + turn % t.stages * t.stage_bytes();
            let slabs = (k.index(t.weights.count()) - first_slab).min(STAGE_SLABS);
            body(Round {
                turn,
                first_slab,
                slabs,
                weights,
                x: weights + STAGE_SLABS * t.weights.slab_bytes(),
            });
        });
    }

    fn accumulator(&self, tile: Tile<'k>, tmem: Tmem<'k>) -> Tmem<'k> {
        tmem.column(tile.turn % ACCUMULATORS * self.tiling.x.tile_rows)
    }

    fn feed(&self, tile: Tile<'k>) {
        let f = self.f;
        let &Tiling { weights, x, extent, .. } = self.tiling;
        let has_one_row_tile = f.bucket.rows(extent) <= x.tile_rows;
        self.each_round(tile, |round| {
            self.ring.wait_until_free(round.turn);
            let filled = self.ring.filled(round.turn);
            filled.arrive_expecting(round.slabs * (weights.slab_bytes() + x.slab_bytes()));
            let from = slab(weights, f.pointer(WEIGHTS), tile.column_tile, round.first_slab);
            filled.bulk_copy(round.weights, from, round.slabs * weights.slab_bytes(), has_one_row_tile);
            let from = slab(x, f.pointer(X), tile.row_tile, round.first_slab);
            filled.bulk_copy(round.x, from, round.slabs * x.slab_bytes(), false);
        });
    }

    fn multiply(&self, tile: Tile<'k>, tmem: Tmem<'k>) {
        let k = self.f.k;
        let t = self.tiling;
        self.accumulators.wait_until_free(tile.turn);
        self.each_round(tile, |round| {
            self.ring.wait_until_filled(round.turn);
            if t.scale_columns() > 0 {
                // The ISA lets a copy overtake the products that still read this set of scales.
                self.ring.wait_until_free(round.turn + (t.stages - SCALE_SETS));
            }
            k.each(k.index(0)..round.slabs, |index| {
                let set = round.turn % SCALE_SETS * STAGE_SLABS + index;
                let scales = tmem.column(set * t.scale_columns() + ACCUMULATORS * t.x.tile_rows);
                let scales = [scales, scales.column(k.index(SHEET_COLUMNS))];
                let a = operand(t.weights, round.weights + index * t.weights.slab_bytes(), scales[0]);
                let b = operand(t.x, round.x + index * t.x.slab_bytes(), scales[1]);
                let n = tile.rows.div_ceil(ROW_STEP) * ROW_STEP;
                let accumulates = (round.first_slab + index).gt(0);
                self.accumulator(tile, tmem).multiply(Product {
                    elements: [Element::of(t.x.format); 2],
                    transposes_b: false,
                    a: Source::Shared(a),
                    b,
                    n,
                    scales: (t.scale_columns() > 0).then_some(scales),
                    accumulates,
                });
            });
            self.ring.drained(round.turn).arrive_after_mma();
        });
        self.accumulators.filled(tile.turn).arrive_after_mma();
    }

    /// A lane receives a column, but the epilogue takes a row. So each warp transposes its sums in shared
    /// memory.
    fn finish(&self, tile: Tile<'k>, tmem: Tmem<'k>) {
        let f = self.f;
        let k = self.f.k;
        let t = self.tiling;
        let strip = tile.column_tile * FINISHING_WARPS + f.warp;
        let factor = f.input(X).tensor_scale();
        let staged = staged(f.shared + CONTROL_BYTES + f.warp * (WARP * STAGED_ROW_BYTES));
        let sums = self.accumulator(tile, tmem).lane(f.warp * WARP);

        self.accumulators.wait_until_filled(tile.turn);
        ptx::sync_warp(k);
        k.each_by(k.index(0)..tile.rows, WARP, |first| {
            k.each_by(first..tile.rows.min(first + WARP), ROW_STEP, |group| {
                for (row, sum) in sums.column(group).load(ROW_STEP).into_iter().enumerate() {
                    staged.at(group - first + row, f.lane).store(sum);
                }
            });
            ptx::sync_warp(k);
            k.when((first + f.lane).lt(tile.rows) & strip.lt(t.finish.strips.count()), || {
                let row = tile.row_tile * t.x.tile_rows + first + f.lane;
                t.finish.run(f, strip, row, factor, [0, BLOCK].map(|half| staged.load(f.lane, half)));
            });
            ptx::sync_warp(k);
        });
        k.when(f.lane.eq(0), || self.accumulators.drained(tile.turn).arrive());
    }
}

/// Describes a slab in shared memory, after sending its block scales, if any, to `scales`.
fn operand<'k>(slabs: Slabs, slab: Ptr<'k>, scales: Tmem<'k>) -> MatrixDescriptor<'k> {
    for sheet in 0..slabs.sheets() {
        let place = scales.column(slab.k.index(sheet * SHEET_COLUMNS));
        place.copy_scales(
            MatrixDescriptor::new(slab, 0, ptx::CORE_BYTES)
                .after(2 * slabs.half_bytes() + sheet * SHEET_BYTES),
        );
    }
    MatrixDescriptor::new(slab, slabs.half_bytes(), ptx::CORE_BYTES)
}
