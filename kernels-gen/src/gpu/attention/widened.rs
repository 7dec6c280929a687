//! Attention on `mma.sync` over an FP8 cache, which a block widens once for all of its warps.
//!
//! Beside the queries, shared memory has room for one block of entries in f16, so keys and values take turns. While
//! the warps read a block's keys, the values of the block before are stored. While they read those, further keys are.
//!
//! Two warps share each tensor core, and run half a round apart. So one multiplies while the other makes its weights
//! and widens its share of the entries. The first brings the values, and the second the keys.

use eitri_ir::Format;
use eitri_ir::operands::attention::CACHE;
use eitri_ir::step::PAGE_TOKENS;

use super::shares::{Shares, Task, Tile};
use super::warp_softmax::{self, KEYS, SCORES, Softmax, WARP_QUERIES};
use crate::emit::{Float, Int, Ptr};
use crate::gpu::frame::Frame;
use crate::gpu::kv::Pages;
use crate::gpu::ptx::{self, VECTOR_BYTES, VECTOR_FLOATS, WARP};
use crate::gpu::{Bucket, Stage, prefetch};

/// An SM has this many tensor cores, which its warps get in turn.
const SIDE_WARPS: usize = 4;
const WARPS: usize = 2 * SIDE_WARPS;
const TILE: Tile = Tile { queries: WARPS * WARP_QUERIES, keys: KEYS };
/// The L2 cache holds this much beside the partial results, and what the later stages ask for.
const PREFETCH_BYTES: usize = 4 << 20;

pub fn stage(shares: Shares, bucket: Bucket) -> Stage {
    let staged = Pages { format: Format::F16, ..shares.pages };
    let query_bytes = TILE.queries * warp_softmax::query_stride(staged);
    let stage = Stage::new(shares.max_split_tasks(TILE, bucket), WARPS * WARP, move |f| {
        let tasks = shares.split_tasks(f, TILE);
        f.each_task(tasks, |index| {
            let task = shares.split_task(f, TILE, index);
            f.k.when(task.queries.gt(0), || {
                let softmax = Softmax::of_warp(f, shares, task, staged);
                warp_softmax::stage_queries(f, shares, task, f.shared);
                let is_last_task = (index + f.blocks).ge(tasks);
                let run = |side: Side| {
                    let stage = f.shared + query_bytes;
                    let rounds =
                        Rounds { f, pages: shares.pages, softmax: &softmax, task, side, stage, is_last_task };
                    softmax.store_of_warp(shares, task, &rounds.run());
                };
                f.k.when(f.warp.lt(SIDE_WARPS), || run(Side::Values));
                f.k.when(f.warp.ge(SIDE_WARPS), || run(Side::Keys));
            });
        });
    });
    stage
        .with_shared(query_bytes + KEYS * warp_softmax::entry_stride(staged))
        .on_tensor_cores(bucket.gpu.product.mma_sync_teraflops)
        .prefetching(prefetch::stripes(PREFETCH_BYTES), bucket)
}

/// What a warp brings.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Keys,
    Values,
}

/// One task's way through its blocks of entries. Each lane brings one entry, and a side's warps share its chunks.
struct Rounds<'a, 'k> {
    f: &'a Frame<'k>,
    /// How the entries lie in the cache.
    pages: Pages,
    softmax: &'a Softmax<'a, 'k>,
    task: Task<'k>,
    side: Side,
    stage: Ptr<'k>,
    is_last_task: Int<'k>,
}

impl<'k> Rounds<'_, 'k> {
    /// Returns the softmax's last state. A round makes the weights of its block, so the first two rounds only prepare,
    /// and the last one only mixes.
    fn run(&self) -> Vec<Float<'k>> {
        let Self { f, softmax, side, .. } = *self;
        let k = f.k;
        // Keys are stored two blocks ahead of the weights.
        let lead = if side == Side::Keys { 2 } else { 0 };
        let first = k.int(32, -2);
        let state = softmax.start();
        let start = [
            &[self.page(first + lead).as_floats()],
            &[k.float(0.0); SCORES][..],
            &softmax.without_weights(&state),
        ];

        if side == Side::Keys {
            ptx::sync_roles(k);
        }
        let end = k.fold(first..self.task.blocks() + 1, 1, &start.concat(), |block, carried| {
            let (products, weighed) = carried[1..].split_at(SCORES);
            let codes = self.load(block + lead, carried[0].as_ints(32));
            let next_page = self.page(block + lead + 1);
            let (products, weighed) = self.round(block, products, weighed);
            self.widen(&codes);
            [vec![next_page.as_floats()], products, weighed].concat()
        });
        if side == Side::Values {
            ptx::sync_roles(k);
        }
        end[1 + SCORES..][..state.len()].to_vec()
    }

    /// Mixes the block before and weighs this one. Those that bring keys are a block ahead with their products.
    fn round(
        &self,
        block: Int<'k>,
        products: &[Float<'k>],
        weighed: &[Float<'k>],
    ) -> (Vec<Float<'k>>, Vec<Float<'k>>) {
        let k = self.f.k;
        match self.side {
            Side::Values => {
                let products = self.products(block);
                ptx::sync_roles(k);
                let state = self.mix(block - 1, weighed);
                ptx::sync_roles(k);
                (products.clone(), self.weigh(block, &state, &products))
            }
            Side::Keys => {
                let state = self.mix(block - 1, weighed);
                ptx::sync_roles(k);
                let next_products = self.products(block + 1);
                ptx::sync_roles(k);
                self.prefetch(block);
                (next_products, self.weigh(block, &state, products))
            }
        }
    }

    /// A warp without queries only brings entries.
    fn has_work_in(&self, block: Int<'k>) -> Int<'k> {
        (self.f.warp * WARP_QUERIES).lt(self.task.queries) & block.ge(0) & block.lt(self.task.blocks())
    }

    fn products(&self, block: Int<'k>) -> Vec<Float<'k>> {
        let k = self.f.k;
        k.update_when(self.has_work_in(block), &[k.float(0.0); SCORES], || {
            self.softmax.products(&|key| self.staged(key))
        })
    }

    fn weigh(&self, block: Int<'k>, state: &[Float<'k>], products: &[Float<'k>]) -> Vec<Float<'k>> {
        self.f.k.update_when(self.has_work_in(block), &self.softmax.without_weights(state), || {
            self.softmax.weigh(state, self.task.block_start(block), products)
        })
    }

    fn mix(&self, block: Int<'k>, weighed: &[Float<'k>]) -> Vec<Float<'k>> {
        self.f.k.update_when(self.has_work_in(block), warp_softmax::state_of(weighed), || {
            self.softmax.mix(weighed, &|key| self.staged(key))
        })
    }

    /// The last rounds ask, so that the entries which stream past do not push the weights out again.
    fn prefetch(&self, block: Int<'k>) {
        let f = self.f;
        let rounds_left = self.task.blocks() - block;
        prefetch::in_one_thread(f, WARPS - 1, || {
            f.k.when(self.is_last_task, || prefetch::stripe(f, rounds_left * f.blocks + f.block))
        });
    }

    fn staged(&self, key: Int<'k>) -> Ptr<'k> {
        self.stage + key * warp_softmax::entry_stride(self.softmax.staged)
    }

    /// The chunks that this warp brings, and whether each exists.
    fn chunks(&self) -> impl Iterator<Item = (Int<'k>, Int<'k>)> {
        let f = self.f;
        let count = self.pages.chunks();
        (0..count).step_by(SIDE_WARPS).map(move |first| {
            let chunk = f.warp % SIDE_WARPS + first;
            (chunk, f.k.truth(first + SIDE_WARPS <= count) | chunk.lt(count))
        })
    }

    fn page(&self, block: Int<'k>) -> Int<'k> {
        let (kv_index, _) = self.task.clamp(self.task.block_start(block) + self.f.lane);
        self.task.segment.page(kv_index / PAGE_TOKENS)
    }

    /// Starts to load the thread's share of a block. Entries out of range are zeros.
    fn load(&self, block: Int<'k>, page: Int<'k>) -> Vec<Float<'k>> {
        let Self { f, task, .. } = *self;
        let (kv_index, is_valid) = task.clamp(task.block_start(block) + f.lane);
        let entry = self.pages.entry_in_page(f.pointer(CACHE), page, task.head, kv_index);
        let load_chunk = |(chunk, exists): (Int<'k>, Int<'k>)| {
            let place =
                if self.side == Side::Keys { entry.key_chunk(chunk) } else { entry.value_chunk(chunk) };
            f.k.update_when(is_valid & exists, &[f.k.zeros(VECTOR_FLOATS)], || {
                vec![place.floats(VECTOR_FLOATS)]
            })
        };
        self.chunks().flat_map(load_chunk).collect()
    }

    /// Stores such a share in f16, with each chunk's even columns first.
    fn widen(&self, share: &[Float<'k>]) {
        let f = self.f;
        let offset = if self.side == Side::Keys { 0 } else { self.softmax.staged.entry_bytes() / 2 };
        let own = self.staged(f.lane) + offset;
        for (&codes, (chunk, exists)) in share.iter().zip(self.chunks()) {
            let widened: Vec<[Int; 2]> =
                codes.as_ints(32).each_lane().map(|word| ptx::widen_e4m3(f.bucket.gpu, word)).collect();
            let words = [0, 1].into_iter().flat_map(|parity| widened.iter().map(move |pairs| pairs[parity]));
            f.k.when(exists, || (own + chunk * (2 * VECTOR_BYTES)).store(Int::of_lanes(words)));
        }
    }
}
