//! Attention on `mma.sync`: a block gathers entries into a ring, and each warp takes 16 queries through them.

use eitri_ir::operands::attention::CACHE;

use super::shares::{Shares, Task, Tile};
use super::warp_softmax::{self, KEYS, Softmax, WARP_QUERIES};
use crate::Checked;
use crate::emit::{Int, Ptr};
use crate::gpu::frame::Frame;
use crate::gpu::pipeline::Pipeline;
use crate::gpu::ptx::WARP;
use crate::gpu::{Bucket, Stage};

const MAX_WARPS: usize = 8;
const MIN_WARPS: usize = 4;

/// The splits come first. Then come any windows, which are short.
pub fn stage(shares: Shares, bucket: Bucket) -> Checked<Stage> {
    let wanted = (bucket.max_rows * shares.group).div_ceil(WARP_QUERIES).clamp(MIN_WARPS, MAX_WARPS);
    let limit = bucket.gpu.shared_bytes;
    let mut tilings = (MIN_WARPS..=wanted).rev().map(|warps| Tiling::new(shares, warps, limit));
    let tiling =
        tilings.find(|tiling| tiling.shared_bytes() <= limit).ok_or("its heads do not fit shared memory")?;
    let tile = tiling.tile();
    let windows_per_row = if shares.has_windows { shares.pages.heads } else { 0 };
    let max_tasks = shares.max_split_tasks(tile, bucket) + bucket.max_rows * windows_per_row;
    let stage = Stage::new(max_tasks, tiling.warps * WARP, move |f| {
        let splits = shares.split_tasks(f, tile);
        f.each_task(splits + f.rows * windows_per_row, |index| {
            let mut task = shares.split_task(f, tile, index.min(splits - 1));
            if shares.has_windows {
                let window = shares.window_task(f, tile, (index - splits).max(0));
                task = window.or_else(index.ge(splits), task);
            }
            f.k.when(task.queries.gt(0), || tiling.run(f, task));
        });
    });
    Ok(stage.with_shared(tiling.shared_bytes()).on_tensor_cores(bucket.gpu.product.mma_sync_teraflops))
}

/// Shared memory holds the task's queries, then the ring of keys and values.
#[derive(Clone, Copy)]
struct Tiling {
    shares: Shares,
    warps: usize,
    query_bytes: usize,
    pipeline: Pipeline,
}

impl Tiling {
    fn new(shares: Shares, warps: usize, shared_bytes: usize) -> Self {
        let query_bytes = warps * WARP_QUERIES * warp_softmax::query_stride(shares.pages);
        let stage_bytes = KEYS * warp_softmax::entry_stride(shares.pages);
        let pipeline = Pipeline::within(shared_bytes.saturating_sub(query_bytes), stage_bytes);
        Self { shares, warps, query_bytes, pipeline }
    }

    fn tile(self) -> Tile {
        Tile { queries: self.warps * WARP_QUERIES, keys: KEYS }
    }

    fn shared_bytes(self) -> usize {
        self.query_bytes + self.pipeline.bytes()
    }

    fn run<'k>(self, f: &Frame<'k>, task: Task<'k>) {
        let k = f.k;
        let shares = self.shares;
        let softmax = Softmax::of_warp(f, shares, task, shares.pages);

        warp_softmax::stage_queries(f, shares, task, f.shared);
        let has_queries = (f.warp * WARP_QUERIES).lt(task.queries);
        let state = self.pipeline.run(
            f,
            (f.shared + self.query_bytes, task.blocks()),
            &softmax.start(),
            |block, stage| self.gather(f, task, task.block_start(block), stage),
            |block, stage, state| {
                let entries = |key: Int<'k>| stage + key * warp_softmax::entry_stride(shares.pages);
                k.update_when(has_queries, state, || softmax.absorb(state, task.block_start(block), &entries))
            },
        );
        softmax.store_of_warp(shares, task, &state);
    }

    /// Starts to copy a block of entries, as a chain would hold them. Those out of range are zeros.
    /// Each lane copies one entry, and the warps share its chunks.
    fn gather<'k>(self, f: &Frame<'k>, task: Task<'k>, block_start: Int<'k>, stage: Ptr<'k>) {
        let Shares { pages, group, has_windows, .. } = self.shares;
        let segment = task.segment;
        let (mut kv_index, is_valid) = task.clamp(block_start + f.lane);
        if has_windows {
            let depth = kv_index - segment.next_kv_index;
            kv_index = f.k.update_when(segment.is_tree() & depth.ge(0), &[kv_index], || {
                vec![segment.kv_index(f.step.ancestor(task.first_query / group, depth))]
            })[0];
        }
        let entry = pages.entry(f.pointer(CACHE), segment, task.head, kv_index);
        let staged = stage + f.lane * warp_softmax::entry_stride(pages);
        f.spread_warps(pages.chunks(), |chunk| {
            warp_softmax::stage_chunk(pages, staged, entry, chunk, is_valid)
        });
    }
}
