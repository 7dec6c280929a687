//! Paged attention with an online softmax. The queries of a group share each read of the cache.
//!
//! Page `i` belongs to split `i % SPLITS`. Each split keeps a running softmax, and the splits are
//! merged at the end. With few rows the splits are separate tasks and merging is a second launch;
//! with many, one task does it all. The arithmetic is the same. Scores are in powers of two.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use eitri_ir::Signature;
use eitri_ir::artifact::Grid;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::attention::{CACHE, GATE, QUERIES};
use eitri_ir::step::PAGE_TOKENS;
use eitri_ir::{Extent, Scores, Slice};
use half::f16;

use super::activations::each_block;
use super::frame::Frame;
use super::kv::{Cache, HeadPage, Pages};
use super::{Checked, Stage, even_part, whole_groups};
use crate::elementwise::source_column;
use crate::emit::{Float, Int, Ptr};
use crate::math::{fading_exp2, sigmoid, soft_cap};
use crate::shapes;
use crate::step::SegmentView;

const SPLITS: usize = 4;
const TILE_ROWS: usize = 32;
/// How many queries are multiplied at a time.
const QUERY_TILES: [usize; 5] = [6, 4, 3, 2, 1];
/// The next page is prefetched in this many parts by turns, since one stream cannot saturate memory.
const STREAMS: usize = 4;
const WORD: usize = size_of::<f32>();

#[derive(Clone, Copy)]
struct Attention {
    pages: Pages,
    /// Each KV head serves this many query heads. A task numbers its queries row by row, then head by head.
    group: usize,
    gate: Option<Slice>,
    scores: Scores,
    tile_rows: usize,
}

pub fn stages(signature: &Signature, max_rows: usize) -> Checked<(Vec<Stage>, usize)> {
    let pages = Pages::of(&signature.inputs[CACHE])?;
    whole_groups(signature, pages.dim)?;
    let gate = shapes::attention_gate(signature)?;
    let group = signature.inputs[QUERIES].width() / (pages.heads * pages.dim);
    let scores = signature.op.scores().unwrap_or_default();
    let op = Attention { pages, group, gate, scores, tile_rows: max_rows.min(TILE_ROWS) };
    let grid = |tasks_per_tile| Grid { extent: Extent::Rows, tile_rows: op.tile_rows, tasks_per_tile };
    let head_bytes = SPLITS * op.split_bytes();

    if max_rows > TILE_ROWS {
        let whole = Stage::new(grid(pages.heads), move |f| {
            let task = Task::new(f, op, f.part);
            let splits = f.scratch + op.working_bytes();
            task.load_queries();
            f.k.each(0..SPLITS, |split| task.run_split(split, splits));
            task.merge(splits);
        });
        return Ok((vec![whole.with_scratch(op.working_bytes() + head_bytes)], 0));
    }
    let split = Stage::new(grid(pages.heads * SPLITS), move |f| {
        let task = Task::new(f, op, f.part / SPLITS);
        task.load_queries();
        task.run_split(f.part % SPLITS, f.temporary() + task.head * head_bytes);
    });
    let merge = Stage::new(grid(1), move |f| {
        f.k.each(0..pages.heads, |head| Task::new(f, op, head).merge(f.temporary() + head * head_bytes));
    });
    Ok((vec![split.with_scratch(op.working_bytes()), merge.named("merge")], pages.heads * head_bytes))
}

impl Attention {
    fn max_queries(self) -> usize {
        self.tile_rows * self.group
    }

    /// The distance between queries, and between [`Running`] records.
    fn record_bytes(self) -> usize {
        (self.pages.dim + 3 * BLOCK) * WORD
    }

    fn split_bytes(self) -> usize {
        self.max_queries() * self.record_bytes()
    }

    /// Scratch holds the scaled queries, their scores against one page, a gathered page, and half a widened
    /// page.
    fn working_bytes(self) -> usize {
        self.split_bytes()
            + self.max_queries() * PAGE_TOKENS * WORD
            + self.pages.head_bytes()
            + self.pages.widened_bytes()
    }
}

/// One query's softmax so far, within one split.
struct Running<'k> {
    /// The weighted sum of values.
    mixed: Ptr<'k>,
    /// The sum of weights, still spread over a block's lanes.
    total: Ptr<'k>,
    max: Ptr<'k>,
    /// The earlier terms must be multiplied by this, after the last page raised the maximum.
    rescale: Ptr<'k>,
}

/// A page's keys or values.
#[derive(Clone, Copy)]
struct Matrix<'k> {
    halves: Ptr<'k>,
    /// This half of the split's next page is prefetched while the matrix is multiplied.
    next: Ptr<'k>,
    depth: usize,
    width: usize,
}

/// The work on one KV head for one tile of rows.
struct Task<'f, 'k> {
    f: &'f Frame<'k>,
    op: Attention,
    head: Int<'k>,
    rows: Int<'k>,
    queries: Ptr<'k>,
    scores: Ptr<'k>,
    gathered: Ptr<'k>,
    widened: Ptr<'k>,
}

impl<'f, 'k> Task<'f, 'k> {
    fn new(f: &'f Frame<'k>, op: Attention, head: Int<'k>) -> Self {
        let scores = f.scratch + op.split_bytes();
        let gathered = scores.words(op.max_queries() * PAGE_TOKENS);
        let widened = gathered + op.pages.head_bytes();
        Self { f, op, head, rows: f.rows.end - f.rows.start, queries: f.scratch, scores, gathered, widened }
    }

    fn each_query(&self, body: impl FnOnce(Int<'k>)) {
        self.f.k.each(self.f.k.index(0)..self.rows * self.op.group, body);
    }

    /// A query's row in the step, and its first column.
    fn locate(&self, query: Int<'k>) -> (Int<'k>, Int<'k>) {
        let Attention { group, pages, .. } = self.op;
        (self.f.rows.start + query / group, (self.head * group + query % group) * pages.dim)
    }

    fn running(&self, split: Ptr<'k>, query: Int<'k>) -> Running<'k> {
        let mixed = split + query * self.op.record_bytes();
        let total = mixed.words(self.op.pages.dim);
        Running { mixed, total, max: total.words(BLOCK), rescale: total.words(BLOCK + 1) }
    }

    fn load_queries(&self) {
        let q = self.f.input(QUERIES);
        let pages = self.op.pages;
        let scale = shapes::with_score_scale(pages.reduction(), self.op.scores, pages.dim) * LOG2_E;
        self.each_query(|query| {
            let (row, first) = self.locate(query);
            let out = self.queries + query * self.op.record_bytes();
            each_block(self.f.k, pages.dim, |column| {
                out.words(column).store(q.load(row, first + column) * scale)
            });
        });
    }

    fn run_split(&self, split: Int<'k>, splits: Ptr<'k>) {
        let k = self.f.k;
        let pages = self.op.pages;
        let records = splits + split * self.op.split_bytes();
        self.each_query(|query| {
            let running = self.running(records, query);
            each_block(k, pages.dim + BLOCK, |column| running.mixed.words(column).store(k.zeros(BLOCK)));
            running.max.store(k.float(f32::NEG_INFINITY));
        });
        self.f.each_segment(|segment, rows| {
            self.run_pages(pages.at(self.f, CACHE, segment), rows, split, records);
        });
    }

    /// Takes some rows of one sequence through its pages in a split.
    fn run_pages(&self, cache: Cache<'k>, rows: Range<Int<'k>>, split: Int<'k>, records: Ptr<'k>) {
        let k = self.f.k;
        let segment = cache.segment;
        let Attention { pages, group, .. } = self.op;
        let first_query = |row: Int<'k>| (row - self.f.rows.start) * group;
        let last = segment.kv_index(rows.end - 1) / PAGE_TOKENS;
        let afterwards = self.page_after(rows.end, split);
        // No row lies before the step's first, so none sees a page before that row's window.
        let first = self.op.scores.window.map_or(split, |window| {
            let oldest_page = (segment.next_kv_index + 1 - window).max(0) / PAGE_TOKENS;
            oldest_page / SPLITS * SPLITS + split
        });
        k.each_by(first..last + 1, SPLITS, |index| {
            let own_next = cache.page(self.head, (index + SPLITS).min(last));
            let next =
                HeadPage { pages, keys: last.ge(index + SPLITS).select(own_next.keys, afterwards.keys) };
            // Where a page holds rows of a tree, each row gets a copy with its own ancestors in place.
            let stored = cache.page(self.head, index);
            let copy = HeadPage { pages, keys: self.gathered };
            let gathers = segment.is_tree() & index.ge(segment.next_kv_index / PAGE_TOKENS);
            k.when(gathers, || copy.keys.copy_words(stored.keys, pages.head_bytes() / WORD));
            let page = HeadPage { pages, keys: gathers.select(copy.keys, stored.keys) };
            let rows_per_pass = gathers.select(k.index(1), rows.end - rows.start);
            k.each_by(rows.clone(), rows_per_pass, |row| {
                k.when(gathers, || {
                    cache.each_ancestor(self.head, row, |kv_index, entry| {
                        k.when((kv_index / PAGE_TOKENS).eq(index), || copy.entry(kv_index).copy_from(entry));
                    });
                });
                let queries = first_query(row)..first_query(row + rows_per_pass);
                self.attend(segment, [page, next], index * PAGE_TOKENS, queries, records);
            });
        });
    }

    /// The page that is likely to be read next, once a split is done with the rows before `row`: the next
    /// sequence's first in this split, or else the tile's first in the next split.
    fn page_after(&self, row: Int<'k>, split: Int<'k>) -> HeadPage<'k> {
        let is_in_tile = row.lt(self.f.rows.end);
        let segment = self.f.step.segment_of(is_in_tile.select(row, self.f.rows.start));
        let index = is_in_tile.select(split, split + 1).min(segment.next_kv_index / PAGE_TOKENS);
        self.op.pages.at(self.f, CACHE, segment).page(self.head, index)
    }

    /// Folds one page into the running softmax of some queries.
    fn attend(
        &self,
        segment: SegmentView<'k>,
        [page, next]: [HeadPage<'k>; 2],
        page_start: Int<'k>,
        queries: Range<Int<'k>>,
        records: Ptr<'k>,
    ) {
        let k = self.f.k;
        let dim = self.op.pages.dim;
        let widest = self.f.isa.attention_columns();
        let scores = |query: Int<'k>| self.scores.words(query * PAGE_TOKENS);

        let keys = Matrix {
            halves: self.op.pages.as_halves(page.keys, self.widened),
            next: next.keys,
            depth: dim,
            width: PAGE_TOKENS,
        };
        k.each_tile(queries.clone(), &QUERY_TILES, |first, count| {
            let q: Vec<Ptr> =
                (0..count).map(|index| self.queries + (first + index) * self.op.record_bytes()).collect();
            k.each_by(0..PAGE_TOKENS, widest, |kv_index| {
                let sums = self.multiply(&q, keys, kv_index, &vec![k.zeros(widest); count]);
                for (index, &sum) in sums.iter().enumerate() {
                    scores(first + index).words(kv_index).store(sum);
                }
            });
        });

        k.each(queries.clone(), |query| {
            let oldest = segment.first_kv_index - page_start;
            let newest = oldest + self.f.step.position(self.locate(query).0);
            let oldest = self.op.scores.window.map_or(oldest, |window| oldest.max(newest + 1 - window));
            if let Some(limit) = self.op.scores.cap {
                scores(query).store(soft_cap(scores(query).floats(PAGE_TOKENS), limit.0 as f32 * LOG2_E));
            }
            self.survey(scores(query), [oldest, newest], &self.running(records, query))
        });
        // In a loop of its own, no query's weights wait for its maximum.
        k.each(queries.clone(), |query| self.weigh(scores(query), &self.running(records, query)));

        let lanes = even_part(dim, widest);
        let values = Matrix {
            halves: self.op.pages.as_halves(page.values(), self.widened),
            next: next.keys + self.op.pages.head_bytes() / STREAMS / 2,
            depth: PAGE_TOKENS,
            width: dim,
        };
        k.each_tile(queries, &QUERY_TILES, |first, count| {
            let weights: Vec<Ptr> = (0..count).map(|index| scores(first + index)).collect();
            let running: Vec<Running> =
                (0..count).map(|index| self.running(records, first + index)).collect();
            k.each_by(0..dim, lanes, |column| {
                let earlier = |running: &Running<'k>| {
                    running.mixed.words(column).floats(lanes) * running.rescale.floats(1)
                };
                let earlier: Vec<Float> = running.iter().map(earlier).collect();
                let sums = self.multiply(&weights, values, column, &earlier);
                for (running, sum) in running.iter().zip(sums) {
                    running.mixed.words(column).store(sum);
                }
            });
        });
    }

    /// Adds to each of `sums` the product of a vector with some columns of a matrix in the cache.
    fn multiply(
        &self,
        vectors: &[Ptr<'k>],
        Matrix { halves, next, depth, width }: Matrix<'k>,
        column: Int<'k>,
        sums: &[Float<'k>],
    ) -> Vec<Float<'k>> {
        let lanes = sums[0].lanes();
        let size = self.op.pages.element_bytes();
        let stream_bytes = self.op.pages.head_bytes() / STREAMS;
        // Each round takes one line for each stream, so that few instructions go to addresses.
        self.f.k.fold(0..depth, STREAMS, sums, |first, sums| {
            let ahead = next + (column / lanes * depth + first) / STREAMS * (lanes * size);
            let mut sums = sums.to_vec();
            for stream in 0..STREAMS {
                let index = first + stream;
                (ahead + stream * stream_bytes).prefetch(lanes * size);
                let line = (halves + (index * width + column) * size_of::<f16>()).ints(16, lanes);
                let line = line.as_floats().convert(32);
                for (vector, sum) in vectors.iter().zip(&mut sums) {
                    *sum = line.mul_add(vector.words(index).floats(1), *sum);
                }
            }
            sums
        })
    }

    /// Hides some of a query's scores, and raises its maximum. `visible` has the first and the last KV index that it
    /// sees, counted from the page's start.
    fn survey(&self, scores: Ptr<'k>, visible: [Int<'k>; 2], running: &Running<'k>) {
        let k = self.f.k;
        let [oldest, newest] = visible.map(|kv_index| kv_index.truncate(32));
        k.when(oldest.gt(0) | newest.lt(PAGE_TOKENS - 1), || {
            let kv_indices = k.ints(32, 0..PAGE_TOKENS as i64);
            let is_hidden = kv_indices.lt(oldest) | kv_indices.gt(newest);
            scores.store(is_hidden.select(k.float(f32::NEG_INFINITY), scores.floats(PAGE_TOKENS)));
        });
        let earlier_max = running.max.floats(1);
        let max = scores.floats(PAGE_TOKENS).greatest().max(earlier_max);
        running.max.store(max);
        running.rescale.store(fading_exp2(earlier_max - max));
    }

    /// Turns the scores into weights. A hidden one weighs exactly zero.
    fn weigh(&self, scores: Ptr<'k>, running: &Running<'k>) {
        let weights = fading_exp2(scores.floats(PAGE_TOKENS) - running.max.floats(1));
        scores.store(weights);
        let earlier = running.total.floats(BLOCK);
        running.total.store(earlier.mul_add(running.rescale.floats(1), weights.fold_to(BLOCK, |a, b| a + b)));
    }

    fn merge(&self, splits: Ptr<'k>) {
        let f = self.f;
        let pages = self.op.pages;
        let out = self.f.output(0);
        let gate = self.op.gate.map(|columns| (f.input(GATE), columns));
        self.each_query(|query| {
            let parts: [Running; SPLITS] =
                std::array::from_fn(|split| self.running(splits + split * self.op.split_bytes(), query));
            let maxima = parts.each_ref().map(|part| part.max.floats(1));
            let max = maxima.into_iter().fold(maxima[0], Float::max);
            let shares = maxima.map(|part_max| fading_exp2(part_max - max));
            let merged = |load: &dyn Fn(&Running<'k>) -> Float<'k>| {
                parts
                    .iter()
                    .zip(shares)
                    .fold(f.k.zeros(BLOCK), |sum, (part, share)| load(part).mul_add(share, sum))
            };
            let factor = f.k.float(pages.reduction()) / merged(&|part| part.total.floats(BLOCK)).sum();

            let (row, first) = self.locate(query);
            each_block(f.k, pages.dim, |column| {
                let mixed = merged(&|part| part.mixed.words(column).floats(BLOCK)) * factor;
                let gate = gate
                    .map(|(gate, columns)| sigmoid(gate.load(row, source_column(columns, first + column))));
                out.store(row, first + column, gate.map_or(mixed, |gate| mixed * gate));
            });
        });
    }
}
