//! NVFP4 x NVFP4 on block-scaled tcgen05, with an epilogue that rounds to NVFP4.
//!
//! The instruction's M is fixed at 128, so weights are operand A and tokens are B. One thread feeds
//! a ring of stages by bulk copies while another multiplies them; then all four warps finish.

use std::mem::offset_of;

use eitri_ir::number::BLOCK;
use eitri_ir::step::Descriptor;
use eitri_ir::{Format, Type};

use super::ptx::{self, Barrier, Tmem, WARP};
use super::slabs::{MAX_TILE_ROWS, SLAB_DEPTH, Slabs};
use crate::Signature;
use crate::emit::{Emitter, Int, Ptr};
use crate::strips::{STRIP, Strips};

/// The output columns of a block. Each has a lane of tensor memory, and a thread.
pub const THREADS: usize = 128;
const STAGES: usize = 4;
const MAX_STAGE_SLABS: usize = 4;
/// The columns of tensor memory that one operand's scales take for one slab.
const SCALE_COLUMNS: usize = 4;
const CONTROL_BYTES: usize = 128;
/// Odd, so that the epilogue's rows fall in different banks.
const STAGED_ROW_WORDS: usize = THREADS + 1;

pub struct Schedule {
    strips: Strips,
    weights: Slabs,
    x: Slabs,
    result: Slabs,
    stage_slabs: usize,
    max_rows: usize,
}

impl Schedule {
    pub fn of(signature: &Signature, max_rows: usize) -> Result<Self, String> {
        let (Some((_, strips)), [result]) = (Strips::of(signature), &signature.outputs[..]) else {
            return Err("it has only the matmul with one result".into());
        };
        let mut matrices = signature.inputs[..strips.inputs().end].iter().chain([result]);
        if !matrices.all(|ty: &Type| ty.format() == Format::Nvfp4 && ty.width().is_multiple_of(SLAB_DEPTH)) {
            return Err(format!(
                "its operands and result must be nvfp4, with widths in multiples of {SLAB_DEPTH}"
            ));
        }
        let x = Slabs {
            tile_rows: max_rows.next_multiple_of(16).min(MAX_TILE_ROWS),
            depth: strips.depth,
            tensor_scales: 1,
        };
        let columns = (strips.count() * STRIP).next_multiple_of(THREADS);
        let slabs = strips.depth / SLAB_DEPTH;
        Ok(Self {
            weights: Slabs { tile_rows: THREADS, tensor_scales: columns, ..x },
            result: Slabs { depth: result.width(), ..x },
            stage_slabs: (1..=MAX_STAGE_SLABS).rfind(|&count| slabs.is_multiple_of(count)).unwrap_or(1),
            strips,
            x,
            max_rows,
        })
    }

    pub fn grid(&self) -> [usize; 2] {
        [(self.strips.count() * STRIP).div_ceil(THREADS), self.max_rows.div_ceil(self.x.tile_rows)]
    }

    pub fn shared_bytes(&self) -> usize {
        let staged_sums = self.x.tile_rows * STAGED_ROW_WORDS * size_of::<f32>();
        CONTROL_BYTES + (STAGES * self.stage_bytes()).max(staged_sums)
    }

    fn stage_bytes(&self) -> usize {
        self.stage_slabs * (self.weights.slab_bytes() + self.x.slab_bytes())
    }

    fn rounds(&self) -> usize {
        self.strips.depth / SLAB_DEPTH / self.stage_slabs
    }

    fn tmem_columns(&self) -> usize {
        (self.x.tile_rows + STAGES * self.stage_slabs * 2 * SCALE_COLUMNS).next_power_of_two()
    }

    pub fn emit(&self, k: Emitter<'_>) {
        let block = Block::enter(k, self);
        let is_first_warp = block.thread.lt(WARP);
        k.when(block.rows.gt(0), || {
            k.when(is_first_warp, || Tmem::allocate(block.mailbox(), self.tmem_columns()));
            k.when(block.thread.eq(0), || {
                (0..=2 * STAGES).for_each(|index| block.barrier(k.index(index)).init());
                ptx::fence_async(k);
            });
            ptx::sync_block(k);
            let sums = Tmem::received(block.mailbox());

            k.when(block.thread.eq(0), || block.feed());
            k.when(block.thread.eq(WARP), || block.multiply(sums));
            block.all_multiplied().wait(0);
            ptx::sync_block(k);

            block.stage_sums(sums);
            ptx::sync_block(k);
            k.when(is_first_warp, || sums.free(self.tmem_columns()));
            block.finish();
        });
    }
}

/// One thread block's view of its tile.
struct Block<'s, 'k> {
    k: Emitter<'k>,
    schedule: &'s Schedule,
    thread: Int<'k>,
    column_tile: Int<'k>,
    row_tile: Int<'k>,
    /// How many of the tile's rows the step has.
    rows: Int<'k>,
    x: Ptr<'k>,
    weights: Ptr<'k>,
    shared: Ptr<'k>,
}

/// One place in the ring.
struct Stage<'k> {
    /// How many times the ring has gone round.
    lap: Int<'k>,
    index: Int<'k>,
    weights: Ptr<'k>,
    x: Ptr<'k>,
    full: Barrier<'k>,
    empty: Barrier<'k>,
}

impl<'s, 'k> Block<'s, 'k> {
    fn enter(k: Emitter<'k>, schedule: &'s Schedule) -> Self {
        let ([column_tile, row_tile], tile_rows) = (ptx::block_index(k), schedule.x.tile_rows);
        let descriptor: Ptr = k.param(0);
        let rows =
            ((descriptor + offset_of!(Descriptor, row_count)).index() - row_tile * tile_rows).min(tile_rows);
        let (thread, shared) = (ptx::thread_index(k), ptx::shared_memory(k));
        Self { k, schedule, thread, column_tile, row_tile, rows, x: k.param(1), weights: k.param(2), shared }
    }

    fn barrier(&self, index: Int<'k>) -> Barrier<'k> {
        Barrier(self.shared + index * Barrier::BYTES)
    }

    fn all_multiplied(&self) -> Barrier<'k> {
        self.barrier(self.k.index(2 * STAGES))
    }

    fn mailbox(&self) -> Ptr<'k> {
        self.shared + (2 * STAGES + 1) * Barrier::BYTES
    }

    fn stage(&self, round: Int<'k>) -> Stage<'k> {
        let (s, index) = (self.schedule, round % STAGES);
        let weights = self.shared + CONTROL_BYTES + index * s.stage_bytes();
        let x = weights + s.stage_slabs * s.weights.slab_bytes();
        Stage {
            lap: round / STAGES,
            index,
            weights,
            x,
            full: self.barrier(index),
            empty: self.barrier(index + STAGES),
        }
    }

    /// The epilogue reuses the ring, which is idle by then.
    fn staged(&self, row: Int<'k>, column: Int<'k>) -> Ptr<'k> {
        (self.shared + CONTROL_BYTES).words(row * STAGED_ROW_WORDS + column)
    }

    fn feed(&self) {
        let s = self.schedule;
        self.k.each(0..s.rounds(), |round| {
            let (stage, slab) = (self.stage(round), round * s.stage_slabs);
            self.k.when(stage.lap.gt(0), || stage.empty.wait(stage.lap - 1));
            stage.full.arrive_expecting(s.stage_bytes());
            let weights = s.weights.slab(self.weights, self.column_tile, slab);
            stage.full.bulk_copy(stage.weights, weights, s.stage_slabs * s.weights.slab_bytes());
            stage.full.bulk_copy(
                stage.x,
                s.x.slab(self.x, self.row_tile, slab),
                s.stage_slabs * s.x.slab_bytes(),
            );
        });
    }

    fn multiply(&self, sums: Tmem<'k>) {
        let s = self.schedule;
        self.k.each(0..s.rounds(), |round| {
            let stage = self.stage(round);
            stage.full.wait(stage.lap);
            for slab in 0..s.stage_slabs {
                // Each stage has its own scales, so a copy never overtakes a product that reads them.
                let scales =
                    sums.column((stage.index * s.stage_slabs + slab) * (2 * SCALE_COLUMNS) + s.x.tile_rows);
                let scales = [scales, scales.column(SCALE_COLUMNS)];
                let (a, b) =
                    (stage.weights + slab * s.weights.slab_bytes(), stage.x + slab * s.x.slab_bytes());
                scales[0].copy_scales(s.weights.block_scales(a));
                scales[1].copy_scales(s.x.block_scales(b));
                sums.mma_nvfp4(
                    [s.weights.elements(a), s.x.elements(b)],
                    scales,
                    s.x.tile_rows,
                    (round + slab).gt(0),
                );
            }
            stage.empty.arrive_after_mma();
        });
        self.all_multiplied().arrive_after_mma();
    }

    /// A thread holds a column, and a block to round lies along a row: transposes through shared memory.
    fn stage_sums(&self, sums: Tmem<'k>) {
        const ROWS_PER_LOAD: usize = 16;
        let factor =
            self.weights.words(self.column_tile * THREADS + self.thread).floats(1) * self.x.floats(1);
        let own_lanes = sums.lane(self.thread / WARP * WARP);
        self.k.each_by(self.k.index(0)..self.rows, ROWS_PER_LOAD, |first| {
            for (row, sum) in own_lanes.column(first).load(ROWS_PER_LOAD).into_iter().enumerate() {
                self.staged(first + row, self.thread).store(sum * factor);
            }
        });
    }

    /// Each warp takes a strip, and each of its threads every 32nd row.
    fn finish(&self) {
        let (k, s, result) = (self.k, self.schedule, self.k.param(3));
        let tensor_scale: Ptr = k.param(4);
        let tensor_scale = tensor_scale.floats(1);
        let within = self.thread / WARP;
        k.each_by(self.thread % WARP..self.rows, WARP, |row| {
            let sums = [0, BLOCK].map(|half| self.staged(row, within * STRIP + half).floats(BLOCK));
            s.strips.finish(self.column_tile * (THREADS / STRIP) + within, sums, |_, column, block| {
                s.result.store(result, self.row_tile * s.x.tile_rows + row, column, block, tensor_scale);
            });
        });
        k.when((self.thread | self.column_tile | self.row_tile).eq(0), || result.store(tensor_scale));
    }
}
