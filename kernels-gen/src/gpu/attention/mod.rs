//! Attention over the paged cache, in two stages: partial softmaxes, and their merging.
//!
//! A task takes the queries of one KV head, for many rows of one sequence and all their heads, through
//! a share of the keys. Prefill has one share. With few rows, a row's keys are cut by its own position alone:
//! the last 64 are its window, and the rest are dealt out to splits in blocks. A tree's rows differ
//! only within their windows, which are gathered row by row. So they share every other read, and
//! still sum exactly what plain decoding would, in the same order.

mod softmax;

use eitri_ir::Signature;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::attention::{CACHE, GATE, QUERIES};
use eitri_ir::step::MAX_TREE_ROWS;
use softmax::{KEYS, Softmax, WARP_QUERIES};

use super::frame::Frame;
use super::kv::Pages;
use super::pipeline::Pipeline;
use super::ptx::{self, VECTOR_BYTES, WARP};
use super::{Bucket, Stage, Stages};
use crate::elementwise::source_column;
use crate::emit::{Int, Ptr};
use crate::math::sigmoid;
use crate::step::SegmentView;
use crate::{Checked, shapes};

const WINDOW: usize = MAX_TREE_ROWS;
const MAX_WARPS: usize = 8;
const MIN_WARPS: usize = 4;
/// A larger head's sums would not fit a thread's registers.
const MAX_DIM: usize = 256;

pub fn stages(signature: &Signature, bucket: Bucket) -> Checked<Stages> {
    let gate = shapes::attention_gate(signature)?;
    let tiling =
        Tiling::new(Pages::of(&signature.inputs[CACHE])?, signature.inputs[QUERIES].width(), bucket)?;

    let max_tiles = (bucket.max_rows * tiling.group).div_ceil(tiling.queries()) + bucket.max_segments() - 1;
    let max_tasks = max_tiles * tiling.splits + tiling.windows_per_row() * bucket.max_rows;
    let partial = Stage::new(max_tasks * tiling.pages.heads, tiling.warps * WARP, move |f| tiling.attend(f))
        .with_shared(tiling.shared_bytes(bucket))
        .on_tensor_cores(bucket.gpu.rates.mma_sync_teraflops);

    let blocks = tiling.heads() * tiling.pages.dim / BLOCK;
    let merge = Stage::of_items(bucket.max_rows * blocks, move |f| {
        f.each_item(f.rows * blocks, |item| {
            let row = item / blocks;
            let column = item % blocks * BLOCK;
            let partial = |share| tiling.partial(f, row, column / tiling.pages.dim, share);
            let mixed = softmax::merge(f, tiling.pages, tiling.shares(), column % tiling.pages.dim, partial);
            let gate = gate.map(|slice| sigmoid(f.input(GATE).load(row, source_column(slice, column))));
            f.output(0).store(row, column, gate.map_or(mixed, |gate| mixed * gate));
        });
    });
    let partials = bucket.max_rows * tiling.heads() * tiling.shares();
    Ok((vec![partial, merge.named("merge")], partials * softmax::partial_bytes(tiling.pages)))
}

#[derive(Clone, Copy)]
struct Tiling {
    pages: Pages,
    /// One KV head serves this many query heads.
    group: usize,
    warps: usize,
    splits: usize,
    /// Prefill has no trees, so its rows need no windows.
    has_windows: bool,
}

/// Some queries of one KV head, counted row by row, and the KV indices that they go through.
#[derive(Clone, Copy)]
struct Task<'k> {
    segment: SegmentView<'k>,
    head: Int<'k>,
    first_query: Int<'k>,
    /// A short segment has none left for its later tiles.
    queries: Int<'k>,
    share: Int<'k>,
    /// Blocks of keys start at this KV index, which may be negative, and then `stride` apart.
    start: Int<'k>,
    stride: Int<'k>,
    end: Int<'k>,
    /// A query sees the entries up to this many before its own.
    lag: Int<'k>,
}

impl Tiling {
    fn new(pages: Pages, query_width: usize, bucket: Bucket) -> Checked<Self> {
        let group = query_width / (pages.heads * pages.dim);
        let has_windows = !bucket.is_prefill();
        let splits = if bucket.is_prefill() { 1 } else { bucket.gpu.nominal_sm_count.div_ceil(pages.heads) };
        let wanted = (bucket.max_rows * group).div_ceil(WARP_QUERIES).clamp(MIN_WARPS, MAX_WARPS);
        let tilings = (MIN_WARPS..=wanted).map(|warps| Self { pages, group, warps, splits, has_windows });
        let fits = |tiling: &Self| tiling.shared_bytes(bucket) <= bucket.gpu.shared_bytes;
        let tiling =
            tilings.rev().find(fits).filter(|_| pages.dim <= MAX_DIM && group <= MIN_WARPS * WARP_QUERIES);
        tiling.ok_or_else(|| {
            format!(
                "heads have at most {MAX_DIM} columns, and at most {} share a KV head",
                MIN_WARPS * WARP_QUERIES
            )
        })
    }

    fn heads(self) -> usize {
        self.pages.heads * self.group
    }

    fn queries(self) -> usize {
        self.warps * WARP_QUERIES
    }

    fn windows_per_row(self) -> usize {
        usize::from(self.has_windows)
    }

    fn shares(self) -> usize {
        self.splits + self.windows_per_row()
    }

    /// Shared memory holds the task's queries, then the ring of keys and values.
    fn query_bytes(self) -> usize {
        self.queries() * softmax::query_stride(self.pages)
    }

    fn pipeline(self, bucket: Bucket) -> Pipeline {
        let room = bucket.gpu.shared_bytes.saturating_sub(self.query_bytes());
        Pipeline::within(room, KEYS * softmax::entry_stride(self.pages))
    }

    fn shared_bytes(self, bucket: Bucket) -> usize {
        self.query_bytes() + self.pipeline(bucket).bytes()
    }

    fn partial<'k>(self, f: &Frame<'k>, row: Int<'k>, head: Int<'k>, share: Int<'k>) -> Ptr<'k> {
        f.temporary()
            .nth((row * self.heads() + head) * self.shares() + share, softmax::partial_bytes(self.pages))
    }

    /// The splits come first, tile by tile and within a tile segment by segment. Then come the windows,
    /// which are short.
    fn task<'k>(self, f: &Frame<'k>, index: Int<'k>, split_tasks: Int<'k>) -> Task<'k> {
        let k = f.k;
        let head = index % self.pages.heads;
        let index = index / self.pages.heads;
        let share = index % self.splits;
        let tile = index / self.splits / f.segment_count();
        let is_window = index.ge(split_tasks);
        let window_row = (index - split_tasks).max(0);
        let segment = f.segment(
            is_window.select(f.step.segment_index(window_row), index / self.splits % f.segment_count()),
        );

        let first_query = segment.first_row * self.group + tile * self.queries();
        let queries = (segment.rows().end * self.group - first_query).min(self.queries());
        let last_row = (first_query + queries - 1) / self.group;
        let lag = k.index(self.windows_per_row() * WINDOW);
        // No row lies deeper in a tree than its place among the tree's rows.
        let end = segment.kv_index(last_row) + 1 - lag;
        let split = Task {
            segment,
            head,
            first_query,
            queries,
            share,
            start: share * KEYS,
            stride: k.index(self.splits * KEYS),
            end,
            lag,
        };
        if !self.has_windows {
            return split;
        }
        let end = segment.first_kv_index + f.step.position(window_row) + 1;
        Task {
            segment,
            head,
            first_query: is_window.select(window_row * self.group, split.first_query),
            queries: is_window.select(k.index(self.group), split.queries),
            share: is_window.select(k.index(self.splits), split.share),
            start: is_window.select(end - WINDOW, split.start),
            stride: is_window.select(k.index(KEYS), split.stride),
            end: is_window.select(end, split.end),
            lag: is_window.select(k.index(0), split.lag),
        }
    }

    /// The row and the head of a task's query. Spare queries repeat the last.
    fn locate<'k>(self, task: Task<'k>, query: Int<'k>) -> (Int<'k>, Int<'k>) {
        let query = task.first_query + query.min(task.queries - 1);
        (query / self.group, task.head * self.group + query % self.group)
    }

    fn attend(self, f: &Frame) {
        // A segment has the most rows if each of the others has one.
        let most_rows = f.rows + 1 - f.segment_count();
        let split_tasks = (most_rows * self.group).div_ceil(self.queries()) * f.segment_count() * self.splits;
        f.each_task((split_tasks + f.rows * self.windows_per_row()) * self.pages.heads, |index| {
            let task = self.task(f, index, split_tasks);
            f.k.when(task.queries.gt(0), || self.run(f, task));
        });
    }

    fn run<'k>(self, f: &Frame<'k>, task: Task<'k>) {
        let k = f.k;
        let dim = self.pages.dim;
        let first_kv_index = task.segment.first_kv_index;
        f.spread(task.queries.div_ceil(WARP_QUERIES) * (WARP_QUERIES * dim / BLOCK), |item| {
            let query = item / (dim / BLOCK);
            let column = item % (dim / BLOCK) * BLOCK;
            let (row, head) = self.locate(task, query);
            softmax::stage_query(
                self.pages,
                f.shared,
                query,
                column,
                f.input(QUERIES).load(row, head * dim + column),
            );
        });

        let own = [0, 8].map(|half| f.warp * WARP_QUERIES + f.lane / 4 + half);
        let ends =
            own.map(|query| first_kv_index + f.step.position(self.locate(task, query).0) + 1 - task.lag);
        let softmax = Softmax { f, pages: self.pages, queries: f.shared, visible: (first_kv_index, ends) };
        let has_queries = (f.warp * WARP_QUERIES).lt(task.queries);
        let block_start = |round| task.start + task.stride * round;
        let state = self.pipeline(f.bucket).run(
            f,
            (f.shared + self.query_bytes(), (task.end - task.start).max(0).div_ceil(task.stride)),
            &softmax.start(),
            |round, stage| self.gather(f, task, block_start(round), stage),
            |round, stage, state| {
                k.update_when(has_queries, state, || softmax.absorb(state, block_start(round), stage))
            },
        );
        softmax.store(
            &state,
            own.map(|query| {
                let (row, head) = self.locate(task, query);
                (query.lt(task.queries), self.partial(f, row, head, task.share))
            }),
        );
    }

    /// Starts to copy a block of entries, as a chain would hold them. Those out of range are zeros.
    /// Each lane of a warp finds one entry, and tells the lanes that copy it.
    fn gather<'k>(self, f: &Frame<'k>, task: Task<'k>, block_start: Int<'k>, stage: Ptr<'k>) {
        let k = f.k;
        let segment = task.segment;
        let entry_bytes = self.pages.entry_bytes();
        let is_valid =
            |key: Int<'k>| (block_start + key).ge(segment.first_kv_index) & (block_start + key).lt(task.end);
        let mut kv_index = is_valid(f.lane).select(block_start + f.lane, segment.first_kv_index);
        if self.has_windows {
            let row = task.first_query / self.group;
            let depth = kv_index - segment.next_kv_index;
            kv_index = k.update_when(segment.is_tree() & depth.ge(0), &[kv_index], || {
                vec![segment.kv_index(f.step.ancestor(row, depth))]
            })[0];
        }
        let found = self.pages.entry_number(segment, task.head, kv_index);
        f.spread(KEYS * entry_bytes / VECTOR_BYTES, |vector| {
            let key = vector * VECTOR_BYTES / entry_bytes;
            let offset = vector * VECTOR_BYTES % entry_bytes;
            let from = f.pointer(CACHE).nth(ptx::of_lane(found, key), entry_bytes) + offset;
            ptx::copy_async(
                stage + (key * softmax::entry_stride(self.pages) + offset),
                from,
                Some(is_valid(key)),
            );
        });
    }
}
