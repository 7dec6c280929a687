//! How attention is cut into tasks, and how their partial results become the op's.
//!
//! A task takes the queries of one KV head, for many rows of one sequence and all their heads, through a share
//! of the keys.

use eitri_ir::number::BLOCK;
use eitri_ir::operands::attention::{CACHE, GATE, QUERIES};
use eitri_ir::step::MAX_TREE_ROWS;
use eitri_ir::{Format, Signature, Slice};

use crate::elementwise::source_column;
use crate::emit::{Float, Int, Ptr};
use crate::gpu::frame::Frame;
use crate::gpu::kv::Pages;
use crate::gpu::ptx::{self, VECTOR_BYTES};
use crate::gpu::{Bucket, Stage};
use crate::gpu_math::exp2;
use crate::math::sigmoid;
use crate::step::SegmentView;
use crate::{Checked, shapes};

const WINDOW: usize = MAX_TREE_ROWS;
/// A larger head's sums would not fit a thread's registers, or tensor memory.
const MAX_DIM: usize = 256;
const MAX_GROUP: usize = 64;
/// This is finite, so that a block with no visible key changes nothing.
pub const NO_SCORE: f32 = -1e30;

#[derive(Clone, Copy)]
pub struct Shares {
    pub pages: Pages,
    /// One KV head serves this many query heads.
    pub group: usize,
    pub splits: usize,
    /// Prefill has no trees, so its rows need no windows.
    pub has_windows: bool,
    gate: Option<Slice>,
}

/// Some queries of one KV head, counted row by row, and the KV indices that they go through.
#[derive(Clone, Copy)]
pub struct Task<'k> {
    pub segment: SegmentView<'k>,
    pub head: Int<'k>,
    pub first_query: Int<'k>,
    /// A short segment has none left for its later tiles.
    pub queries: Int<'k>,
    pub share: Int<'k>,
    /// Blocks of keys start at this KV index, which may be negative, and then `stride` apart.
    pub start: Int<'k>,
    pub stride: Int<'k>,
    pub end: Int<'k>,
    /// A query sees the entries up to this many before its own.
    pub lag: Int<'k>,
}

/// The queries that a skeleton takes at once, and the keys.
#[derive(Clone, Copy)]
pub struct Tile {
    pub queries: usize,
    pub keys: usize,
}

impl<'k> Task<'k> {
    pub fn blocks(self) -> Int<'k> {
        (self.end - self.start).max(0).div_ceil(self.stride)
    }

    pub fn block_start(self, block: Int<'k>) -> Int<'k> {
        self.start + self.stride * block
    }

    /// This task if `condition` holds, and otherwise `other`.
    pub fn or_else(self, condition: Int<'k>, other: Self) -> Self {
        Self {
            segment: self.segment.or_else(condition, other.segment),
            head: condition.select(self.head, other.head),
            first_query: condition.select(self.first_query, other.first_query),
            queries: condition.select(self.queries, other.queries),
            share: condition.select(self.share, other.share),
            start: condition.select(self.start, other.start),
            stride: condition.select(self.stride, other.stride),
            end: condition.select(self.end, other.end),
            lag: condition.select(self.lag, other.lag),
        }
    }
}

impl Shares {
    pub fn of(signature: &Signature, bucket: Bucket) -> Checked<Self> {
        let gate = shapes::attention_gate(signature)?;
        let pages = Pages::of(&signature.inputs[CACHE])?;
        let group = signature.inputs[QUERIES].width() / (pages.heads * pages.dim);
        if pages.dim > MAX_DIM || group > MAX_GROUP {
            return Err(format!(
                "heads have at most {MAX_DIM} columns, and at most {MAX_GROUP} share a KV head"
            ));
        }
        let has_windows = !bucket.is_prefill();
        let splits = if has_windows { bucket.gpu.nominal_sm_count.div_ceil(pages.heads) } else { 1 };
        Ok(Self { pages, group, splits, has_windows, gate })
    }

    fn heads(self) -> usize {
        self.pages.heads * self.group
    }

    fn count(self) -> usize {
        self.splits + usize::from(self.has_windows)
    }

    pub fn max_split_tasks(self, tile: Tile, bucket: Bucket) -> usize {
        let tiles = (bucket.max_rows * self.group).div_ceil(tile.queries) + bucket.max_segments() - 1;
        tiles * self.splits * self.pages.heads
    }

    /// A segment has the most rows if each of the others has one.
    fn tiles<'k>(self, f: &Frame<'k>, tile: Tile) -> Int<'k> {
        ((f.rows + 1 - f.segment_count()) * self.group).div_ceil(tile.queries)
    }

    pub fn split_tasks<'k>(self, f: &Frame<'k>, tile: Tile) -> Int<'k> {
        self.tiles(f, tile) * f.segment_count() * (self.splits * self.pages.heads)
    }

    /// Neighbouring blocks take the same keys through different queries, so memory sends them once.
    pub fn split_task<'k>(self, f: &Frame<'k>, tile: Tile, index: Int<'k>) -> Task<'k> {
        let k = f.k;
        let tiles = self.tiles(f, tile);
        let keys = index / tiles;
        let share = keys % self.splits;
        let head = keys / self.splits % self.pages.heads;
        let segment = f.segment(keys / (self.splits * self.pages.heads));

        let first_query = segment.first_row * self.group + index % tiles * tile.queries;
        let queries = (segment.rows().end * self.group - first_query).min(tile.queries);
        let last_row = (first_query + queries - 1) / self.group;
        let lag = k.index(if self.has_windows { WINDOW } else { 0 });
        // No row lies deeper in a tree than its place among the tree's rows.
        let end = segment.kv_index(last_row) + 1 - lag;
        let stride = k.index(self.splits * tile.keys);
        Task { segment, head, first_query, queries, share, start: share * tile.keys, stride, end, lag }
    }

    /// Each row has a window for each KV head.
    pub fn window_task<'k>(self, f: &Frame<'k>, tile: Tile, index: Int<'k>) -> Task<'k> {
        let k = f.k;
        let row = index / self.pages.heads;
        let segment = f.step.segment_of(row);
        let end = segment.first_kv_index + f.step.position(row) + 1;
        Task {
            segment,
            head: index % self.pages.heads,
            first_query: row * self.group,
            queries: k.index(self.group),
            share: k.index(self.splits),
            start: end - WINDOW,
            stride: k.index(tile.keys),
            end,
            lag: k.index(0),
        }
    }

    /// The row and the head of a task's query. Spare queries repeat the last.
    pub fn locate<'k>(self, task: Task<'k>, query: Int<'k>) -> (Int<'k>, Int<'k>) {
        let query = task.first_query + query.min(task.queries - 1);
        (query / self.group, task.head * self.group + query % self.group)
    }

    /// A block of one of a task's queries.
    pub fn query<'k>(self, f: &Frame<'k>, task: Task<'k>, query: Int<'k>, column: Int<'k>) -> Float<'k> {
        let (row, head) = self.locate(task, query);
        f.input(QUERIES).load(row, head * self.pages.dim + column)
    }

    /// The end of the KV indices that one of a task's queries sees.
    pub fn visible_end<'k>(self, f: &Frame<'k>, task: Task<'k>, query: Int<'k>) -> Int<'k> {
        let (row, _) = self.locate(task, query);
        task.segment.first_kv_index + f.step.position(row) + 1 - task.lag
    }

    /// A partial result is the weighted sum of values, then the score of weight 1 and the sum of weights.
    fn partial_bytes(self) -> usize {
        self.pages.dim * size_of::<f32>() + VECTOR_BYTES
    }

    pub fn partials_bytes(self, bucket: Bucket) -> usize {
        bucket.max_rows * self.heads() * self.count() * self.partial_bytes()
    }

    fn partial<'k>(self, f: &Frame<'k>, row: Int<'k>, head: Int<'k>, share: Int<'k>) -> Ptr<'k> {
        f.temporary().nth((row * self.heads() + head) * self.count() + share, self.partial_bytes())
    }

    /// Where the partial result of one of a task's queries goes.
    pub fn partial_of<'k>(self, f: &Frame<'k>, task: Task<'k>, query: Int<'k>) -> Ptr<'k> {
        let (row, head) = self.locate(task, query);
        self.partial(f, row, head, task.share)
    }

    /// Which column of a block `mma.sync` sees as its `index`-th, and a partial result holds there. Widening a word
    /// of FP8 yields its even and its odd columns.
    pub fn column_of(self, index: usize) -> usize {
        if self.pages.format == Format::E4m3 { index % 8 * 2 + index / 8 } else { index }
    }

    /// What the tensor cores' keys and values must be multiplied by.
    pub fn reduction(self, f: &Frame) -> f32 {
        if self.pages.format == Format::E4m3 { ptx::e4m3_reduction(f.bucket.gpu) } else { 1.0 }
    }

    /// What a block of a row's result is gated by, before the sigmoid.
    pub fn gate<'k>(self, f: &Frame<'k>, row: Int<'k>, column: Int<'k>) -> Option<Float<'k>> {
        self.gate.map(|slice| f.input(GATE).load(row, source_column(slice, column)))
    }

    pub fn gated<'k>(mixed: Float<'k>, gate: Option<Float<'k>>) -> Float<'k> {
        gate.map_or(mixed, |gate| mixed * sigmoid(gate))
    }

    pub fn merge_stage(self, bucket: Bucket) -> Stage {
        let blocks = self.heads() * self.pages.dim / BLOCK;
        let stage = Stage::of_items(bucket.max_rows * blocks, move |f| {
            f.each_item(f.rows * blocks, |item| {
                let row = item / blocks;
                let column = item % blocks * BLOCK;
                let mixed = self.merge(f, row, column / self.pages.dim, column % self.pages.dim);
                f.output(0).store(row, column, Self::gated(mixed, self.gate(f, row, column)));
            });
        });
        stage.named("merge")
    }

    /// The block at `column` of a head's result, from its partial results in order.
    fn merge<'k>(self, f: &Frame<'k>, row: Int<'k>, head: Int<'k>, column: Int<'k>) -> Float<'k> {
        let k = f.k;
        let partial = |share| self.partial(f, row, head, share);
        let summary = |share| partial(share).words(self.pages.dim).floats(2);
        let greatest = k.fold(0..self.count(), 1, &[k.float(NO_SCORE)], |share, max| {
            vec![summary(share).lane(0).max(max[0])]
        })[0];
        let sums = k.fold(0..self.count(), 1, &[k.zeros(BLOCK), k.float(0.0)], |share, sums| {
            let weight = exp2(summary(share).lane(0) - greatest);
            let terms = [partial(share).words(column).floats(BLOCK), summary(share).lane(1)];
            terms.into_iter().zip(sums).map(|(term, &sum)| term.mul_add(weight, sum)).collect()
        });
        let stored_at = |column| (0..BLOCK).find(|&index| self.column_of(index) == column);
        (sums[0] * (k.float(self.reduction(f)) / sums[1])).shuffle((0..BLOCK).filter_map(stored_at))
    }
}
