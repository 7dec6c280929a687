//! The windows of a tree's rows, on `mma.sync`, where another kernel takes the splits.
//!
//! All of a sequence's windows lie among its own rows' entries and the 64 before them. A block stages those once
//! for several rows. Each warp then takes one row, and gathers its window through the addresses of `ldmatrix`.

use eitri_ir::operands::attention::CACHE;
use eitri_ir::step::MAX_TREE_ROWS;

use super::shares::{Shares, Task, Tile, WINDOW};
use super::warp_softmax::{self, KEYS, Softmax, WARP_QUERIES};
use crate::emit::{Int, Ptr};
use crate::gpu::frame::Frame;
use crate::gpu::ptx::{self, WARP};
use crate::gpu::{Bucket, Stage, prefetch};

const WARPS: usize = 8;
const PREFETCH_BYTES: usize = 3 << 20;

pub fn stage(shares: Shares, bucket: Bucket) -> Stage {
    let row_warps = shares.group.div_ceil(WARP_QUERIES);
    let tile = Tile { queries: WARPS / row_warps * shares.group, keys: KEYS };
    // One share stands for all the splits, so that each tile of queries is one task.
    let tasks = Shares { splits: 1, ..shares };
    let query_bytes = tile.queries * warp_softmax::query_stride(shares.pages);
    let entry_bytes = (WINDOW + MAX_TREE_ROWS) * warp_softmax::entry_stride(shares.pages);

    let stage = Stage::new(tasks.max_split_tasks(tile, bucket), WARPS * WARP, move |f| {
        f.each_task(tasks.split_tasks(f, tile), |index| {
            let task = tasks.split_task(f, tile, index);
            let windows =
                Windows { f, shares, task, row_warps, queries: f.shared, entries: f.shared + query_bytes };
            f.k.when(task.queries.gt(0), || windows.stage());
            f.k.when(index.eq(f.block), || prefetch::all_stripes(f));
            ptx::wait_for_copies(f.k, 0);
            f.sync();
            f.k.when((f.warp / row_warps * shares.group).lt(task.queries), || windows.attend());
            f.sync();
        });
    });
    let stage = stage.with_shared(query_bytes + entry_bytes).named("windows");
    stage.prefetching(prefetch::stripes(PREFETCH_BYTES), bucket)
}

/// The windows of a task's rows, which are whole.
struct Windows<'f, 'k> {
    f: &'f Frame<'k>,
    shares: Shares,
    task: Task<'k>,
    /// This many warps share a row's queries.
    row_warps: usize,
    queries: Ptr<'k>,
    entries: Ptr<'k>,
}

impl<'k> Windows<'_, 'k> {
    /// The KV index of the first staged entry. It may be negative.
    fn first_staged(&self) -> Int<'k> {
        self.task.segment.next_kv_index - WINDOW
    }

    fn staged(&self, kv_index: Int<'k>) -> Ptr<'k> {
        self.entries + (kv_index - self.first_staged()) * warp_softmax::entry_stride(self.shares.pages)
    }

    fn stage(&self) {
        let Self { f, shares, task, .. } = *self;
        let segment = task.segment;
        let end = segment.kv_index((task.first_query + task.queries) / shares.group);
        f.k.each_by(self.first_staged() + f.lane..end, WARP, |kv_index| {
            let is_valid = kv_index.ge(segment.first_kv_index);
            let entry = shares.pages.entry(f.pointer(CACHE), segment, task.head, kv_index.max(0));
            f.spread_warps(shares.pages.chunks(), |chunk| {
                warp_softmax::stage_chunk(shares.pages, self.staged(kv_index), entry, chunk, is_valid)
            });
        });
        ptx::commit_copies(f.k);
        warp_softmax::stage_queries(f, shares, task, self.queries);
    }

    fn attend(&self) {
        let Self { f, shares, task, row_warps, .. } = *self;
        let segment = task.segment;
        let row_query = f.warp / row_warps * shares.group;
        let first_member = f.warp % row_warps * WARP_QUERIES;
        let row = (task.first_query + row_query) / shares.group;
        let end = segment.first_kv_index + f.step.position(row) + 1;
        let named = row_query + (first_member + f.lane % WARP_QUERIES).min(shares.group - 1);
        let query = self.queries + named * warp_softmax::query_stride(shares.pages);
        let softmax = Softmax {
            f,
            scores: shares.scores,
            reduction: shares.reduction(f),
            staged: shares.pages,
            query,
            visible: ([segment.first_kv_index; 2], [end; 2]),
        };

        let state = f.k.fold(end - WINDOW..end, KEYS, &softmax.start(), |block_start, state| {
            // Each lane finds one entry, and tells the lanes that need it.
            let depth = block_start + f.lane - segment.next_kv_index;
            let kv_index = f.k.update_when(segment.is_tree() & depth.ge(0), &[block_start + f.lane], || {
                vec![segment.kv_index(f.step.ancestor(row, depth))]
            })[0];
            softmax.absorb(state, block_start, &|key| self.staged(ptx::of_lane(kv_index, key)))
        });
        let partial = |half: usize| {
            let member = first_member + f.lane / 4 + half;
            let query = task.first_query + row_query + member;
            (member.lt(shares.group), shares.partial(f, f.k.index(shares.splits), task.head, query))
        };
        softmax.store(&state, [0, 8].map(partial));
    }
}
