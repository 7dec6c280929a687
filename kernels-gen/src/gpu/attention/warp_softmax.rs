//! One warp's online softmax on tensor cores: 16 queries, over blocks of 32 keys, in f16.
//!
//! Where FP8 is staged as it is, each warp widens it in registers. Widening a word yields its even and its odd
//! columns, so queries are staged, and results are read back, in that order.

use std::f32::consts::LOG2_E;

use eitri_ir::number::BLOCK;
use eitri_ir::{Format, Scores};

use super::shares::{NO_SCORE, Partial, Shares, Task, inverse_of_total};
use crate::emit::{Float, Int, Ptr};
use crate::gpu::frame::Frame;
use crate::gpu::kv::{Entry, Pages};
use crate::gpu::ptx::{self, Half, Tile, VECTOR_BYTES, WARP};
use crate::gpu_math::exp2;
use crate::math::soft_cap;
use crate::shapes::with_score_scale;

pub const WARP_QUERIES: usize = 16;
pub const KEYS: usize = WARP;
const KEY_TILES: usize = KEYS / 8;
/// One `mma` takes the weights and values of this many keys.
const STEP_KEYS: usize = 16;
/// A lane has this many of a block's scores. Their weights come in pairs.
pub const SCORES: usize = WARP_QUERIES * KEYS / WARP;
const WEIGHT_WORDS: usize = SCORES / 2;

/// Rows in shared memory are padded, so that `ldmatrix` finds eight of them in different banks.
pub fn query_stride(pages: Pages) -> usize {
    Format::F16.element_bytes(pages.dim) + VECTOR_BYTES
}

pub fn entry_stride(pages: Pages) -> usize {
    pages.entry_bytes() + VECTOR_BYTES
}

/// Has the block stage a task's queries, from `queries` on.
pub fn stage_queries<'k>(f: &Frame<'k>, shares: Shares, task: Task<'k>, queries: Ptr<'k>) {
    let blocks = shares.pages.dim / BLOCK;
    f.spread(task.queries * blocks, |item| {
        let query = item / blocks;
        let column = item % blocks * BLOCK;
        let block =
            shares.query(f, task, query, column).shuffle((0..BLOCK).map(|index| shares.column_of(index)));
        (queries + (query * query_stride(shares.pages) + column * 2)).store(Half::F16.pack_all(block));
    });
}

/// Starts to copy one chunk of a key and of its value to `staged`, or to write zeros there unless `is_valid`.
pub fn stage_chunk<'k>(pages: Pages, staged: Ptr<'k>, entry: Entry<'k>, chunk: Int<'k>, is_valid: Int<'k>) {
    ptx::copy_async(staged + chunk * VECTOR_BYTES, entry.key_chunk(chunk), Some(is_valid));
    ptx::copy_async(
        staged + (chunk + pages.chunks()) * VECTOR_BYTES,
        entry.value_chunk(chunk),
        Some(is_valid),
    );
}

/// The state among what [`Softmax::weigh`] gives.
pub fn state_of<'a, 'k>(weighed: &'a [Float<'k>]) -> &'a [Float<'k>] {
    &weighed[..weighed.len() - WEIGHT_WORDS]
}

fn own_queries<'k>(f: &Frame<'k>) -> [Int<'k>; 2] {
    [0, 8].map(|half| f.warp * WARP_QUERIES + f.lane / 4 + half)
}

/// Says where each of a block's entries lies in shared memory: its key, and then its value.
pub type Entries<'a, 'k> = &'a dyn Fn(Int<'k>) -> Ptr<'k>;

/// A lane's state is the greatest scores of its two queries, its share of their sums of weights,
/// and then its tiles of weighted values.
pub struct Softmax<'f, 'k> {
    pub f: &'f Frame<'k>,
    pub scores: Scores,
    /// Keys and values come out of shared memory this much too small.
    pub reduction: f32,
    /// How the entries lie in shared memory. FP8 may have been widened on its way there.
    pub staged: Pages,
    /// The staged query that this lane names to `ldmatrix`: that of its number modulo 16.
    pub query: Ptr<'k>,
    /// For each of the lane's queries, the first visible KV index, and then the end of the visible ones.
    pub visible: ([Int<'k>; 2], [Int<'k>; 2]),
}

impl<'f, 'k> Softmax<'f, 'k> {
    /// The warps take a task's queries in order, from the start of shared memory.
    pub fn of_warp(f: &'f Frame<'k>, shares: Shares, task: Task<'k>, staged: Pages) -> Self {
        let starts = own_queries(f).map(|query| shares.visible_start(f, task, query));
        let ends = own_queries(f).map(|query| shares.visible_end(f, task, query));
        let named = (f.warp * WARP_QUERIES + f.lane % WARP_QUERIES).min(task.queries - 1);
        let query = f.shared + named * query_stride(staged);
        Self {
            f,
            scores: shares.scores,
            reduction: shares.reduction(f),
            staged,
            query,
            visible: (starts, ends),
        }
    }

    /// Stores the results of such a warp.
    pub fn store_of_warp(&self, shares: Shares, task: Task<'k>, state: &[Float<'k>]) {
        let partial =
            |query: Int<'k>| shares.partial(self.f, task.share, task.head, task.first_query + query);
        self.store(state, own_queries(self.f).map(|query| (query.lt(task.queries), partial(query))));
    }

    pub fn start(&self) -> Vec<Float<'k>> {
        let k = self.f.k;
        [vec![k.float(NO_SCORE); 2], vec![k.float(0.0); 2 + self.staged.dim / 2]].concat()
    }

    pub fn absorb(
        &self,
        state: &[Float<'k>],
        block_start: Int<'k>,
        entries: Entries<'_, 'k>,
    ) -> Vec<Float<'k>> {
        self.mix(&self.weigh(state, block_start, &self.products(entries)), entries)
    }

    /// A state in the form that [`Self::weigh`] gives.
    pub fn without_weights(&self, state: &[Float<'k>]) -> Vec<Float<'k>> {
        [state, &[self.f.k.float(0.0); WEIGHT_WORDS]].concat()
    }

    /// Turns a block's products into weights. It gives the faded state, and after that the weights.
    pub fn weigh(&self, state: &[Float<'k>], block_start: Int<'k>, products: &[Float<'k>]) -> Vec<Float<'k>> {
        let maxima = &state[..2];
        let totals = &state[2..4];
        let mixed = &state[4..];
        let scores = self.scores(block_start, products);
        let of_query = |tiles: &[Tile<'k>], query: usize| -> Vec<Float<'k>> {
            tiles.iter().flat_map(|tile| &tile[2 * query..][..2]).copied().collect()
        };

        let greatest = [0, 1].map(|query| {
            ptx::across_quad(of_query(&scores, query).into_iter().fold(maxima[query], ptx::max), ptx::max)
        });
        let fading = [0, 1].map(|query| exp2(maxima[query] - greatest[query]));
        let weights = scores.map(|tile| std::array::from_fn(|index| exp2(tile[index] - greatest[index / 2])));
        let totals = [0, 1].map(|query| {
            of_query(&weights, query)
                .into_iter()
                .fold(totals[query] * fading[query], |sum, weight| sum + weight)
        });

        let weights: Vec<Float> = weights.chunks(2).flat_map(ptx::as_operand).map(Int::as_floats).collect();
        // Once the greatest scores have settled, there is nothing to fade.
        let faded = self.f.k.update_when(fading[0].min(fading[1]).lt(1.0), mixed, || {
            mixed.iter().enumerate().map(|(index, &sum)| sum * fading[index / 2 % 2]).collect()
        });
        [&greatest, &totals, &faded[..], &weights].concat()
    }

    /// Adds a block's weighted values to the state.
    pub fn mix(&self, weighed: &[Float<'k>], entries: Entries<'_, 'k>) -> Vec<Float<'k>> {
        let (state, weights) = weighed.split_at(state_of(weighed).len());
        let (summaries, faded) = state.split_at(4);
        let mixed = weights.as_chunks().0.iter().enumerate().fold(faded.to_vec(), |mixed, (step, words)| {
            let a = words.map(|word| word.as_ints(32));
            let tiles = self.values(entries, step * STEP_KEYS).zip(mixed.as_chunks().0);
            tiles.flat_map(|(b, &tile)| ptx::mma(Half::F16, a, b, tile)).collect()
        });
        [summaries, &mixed].concat()
    }

    /// The lane's share of the products of its queries with a block's keys.
    pub fn products(&self, entries: Entries<'_, 'k>) -> Vec<Float<'k>> {
        let f = self.f;
        let queries = self.query + f.lane / WARP_QUERIES * VECTOR_BYTES;
        let key_rows = self.key_rows(entries);
        let mut tiles = [[f.k.float(0.0); 4]; KEY_TILES];
        for column in (0..self.staged.dim).step_by(BLOCK) {
            let a = ptx::load_matrices(queries, column * 2, false);
            let keys = self.keys(&key_rows, column);
            tiles = std::array::from_fn(|tile| ptx::mma(Half::F16, a, keys[tile], tiles[tile]));
        }
        tiles.concat()
    }

    /// The scores are scaled for `exp2`, and are minus infinity where the key is not visible.
    fn scores(&self, block_start: Int<'k>, products: &[Float<'k>]) -> [Tile<'k>; KEY_TILES] {
        let Self { f, visible: (starts, ends), .. } = *self;
        let scale = with_score_scale(LOG2_E * self.reduction, self.scores, self.staged.dim);
        let score = |&product: &Float<'k>| match self.scores.cap {
            Some(limit) => soft_cap(product * scale, LOG2_E * limit.0 as f32),
            None => product * scale,
        };
        let scores: Vec<Float> = products.iter().map(score).collect();
        let mask = |(index, &score): (usize, &Float<'k>)| {
            let query = index / 2 % 2;
            let kv_index = block_start + f.lane % 4 * 2 + (index / 4 * 8 + index % 2);
            (kv_index.ge(starts[query]) & kv_index.lt(ends[query])).select(score, f32::NEG_INFINITY)
        };
        // Most blocks are wholly visible.
        let is_cut = block_start.lt(starts[0].max(starts[1])) | (block_start + KEYS).gt(ends[0].min(ends[1]));
        let masked = f
            .k
            .update_when(ptx::in_any_lane(is_cut), &scores, || scores.iter().enumerate().map(mask).collect());
        std::array::from_fn(|tile| masked.as_chunks().0[tile])
    }

    /// What the lane names to `ldmatrix` for the keys. A block of f16 takes two loads.
    fn key_rows(&self, entries: Entries<'_, 'k>) -> Vec<Ptr<'k>> {
        let lane = self.f.lane;
        if self.staged.format == Format::E4m3 {
            return vec![entries(lane)];
        }
        [0, 16].map(|first| entries(lane / 16 * 8 + lane % 8 + first) + lane / 8 % 2 * VECTOR_BYTES).into()
    }

    /// Loads the block at `column` of each group of eight keys.
    fn keys(&self, rows: &[Ptr<'k>], column: usize) -> [[Int<'k>; 2]; KEY_TILES] {
        let format = self.staged.format;
        let words: Vec<[Int; 4]> =
            rows.iter().map(|&row| ptx::load_matrices(row, format.element_bytes(column), false)).collect();
        if format == Format::E4m3 {
            return words[0].map(|codes| ptx::widen_e4m3(self.f.bucket.gpu, codes));
        }
        std::array::from_fn(|tile| words.as_flattened().as_chunks().0[tile])
    }

    /// Loads the 16 values from `first`, eight columns at a time, as the iterator is advanced.
    fn values(&self, entries: Entries<'_, 'k>, first: usize) -> impl Iterator<Item = [Int<'k>; 2]> {
        let lane = self.f.lane;
        let entry = entries(lane % STEP_KEYS + first);
        let bytes = self.staged.entry_bytes() / 2;
        (0..bytes).step_by(2 * VECTOR_BYTES).flat_map(move |offset| {
            let vectors = (bytes - offset).min(2 * VECTOR_BYTES) / VECTOR_BYTES;
            let row = entry + lane / STEP_KEYS % vectors * VECTOR_BYTES;
            let words = ptx::load_matrices(row, bytes + offset, true);
            let pairs = words.as_chunks::<2>().0[..vectors].iter().copied();
            if self.staged.format != Format::E4m3 {
                return pairs.collect::<Vec<_>>();
            }
            let widened = pairs.map(|pair| pair.map(|codes| ptx::widen_e4m3(self.f.bucket.gpu, codes)));
            widened.flat_map(|[low, high]| [0, 1].map(|parity| [low[parity], high[parity]])).collect()
        })
    }

    /// For one of the lane's queries, the sum of its weights, and the lane's two columns of each eight of its result.
    pub fn means(
        &self,
        state: &[Float<'k>],
        query: usize,
    ) -> (Float<'k>, impl Iterator<Item = [Float<'k>; 2]>) {
        let total = ptx::across_quad(state[2 + query], |a, b| a + b);
        let factor = inverse_of_total(total) * self.reduction;
        (
            total,
            state[4..].chunks(4).map(move |tile| [tile[2 * query] * factor, tile[2 * query + 1] * factor]),
        )
    }

    /// `partials` says for each of the lane's queries whether it exists, and where its result goes.
    pub fn store(&self, state: &[Float<'k>], partials: [(Int<'k>, Partial<'k>); 2]) {
        let f = self.f;
        for (query, (exists, partial)) in partials.into_iter().enumerate() {
            let (total, pairs) = self.means(state, query);
            f.k.when(exists, || {
                for (index, [low, high]) in pairs.enumerate() {
                    let pair = Half::F16.pack(low, high);
                    (partial.means(8 * index) + index % 2 * VECTOR_BYTES).words(f.lane % 4).store(pair);
                }
                f.k.when((f.lane % 4).eq(0), || {
                    partial.summary.store(Float::of_lanes([state[query], total]))
                });
            });
        }
    }
}
