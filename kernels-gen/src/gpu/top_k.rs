//! The best tokens of each row, and the log-sum-exp of all, in two stages.
//!
//! The first stage, which may be a matmul's epilogue, sums up each strip of logits. In the second, a
//! block ranks a row's strips by their greatest logits, and then the logits of the k best strips.

use eitri_ir::Extent;
use eitri_ir::layout::STRIP;
use eitri_ir::number::BLOCK;

use super::frame::Frame;
use super::ptx::{self, WARP};
use super::{Bucket, Stage, Stages};
use crate::emit::{Float, Int, Ptr};
use crate::math::{exp, ln, reordered};

const THREADS: usize = 512;
const WARPS: usize = THREADS / WARP;
/// The warps of a block compare their results in this much shared memory.
const EXCHANGE_BYTES: usize = WARPS * size_of::<u64>();

pub fn stages(width: usize, k: usize, bucket: Bucket) -> Stages {
    let summaries = Summaries { width };
    let strips = summaries.strips();
    let summarise = Stage::of_items(bucket.rows(Extent::Picked) * strips, move |f| {
        f.each_item(f.step.count(Extent::Picked) * strips, |item| {
            let row = item / strips;
            let strip = item % strips;
            summaries.record(
                f,
                row,
                strip,
                [0, BLOCK].map(|half| f.input(0).load(row, strip * STRIP + half)),
            );
        });
    });
    (vec![summarise, summaries.select_stage(k, false, bucket)], summaries.bytes(bucket))
}

/// Each row and strip has its greatest logit, and its sum of `exp(logit - greatest)`.
#[derive(Clone, Copy)]
pub struct Summaries {
    pub width: usize,
}

impl Summaries {
    fn strips(self) -> usize {
        self.width.div_ceil(STRIP)
    }

    pub fn bytes(self, bucket: Bucket) -> usize {
        bucket.rows(Extent::Picked) * self.strips() * 2 * size_of::<f32>()
    }

    fn at<'k>(self, f: &Frame<'k>, row: Int<'k>, strip: Int<'k>) -> Ptr<'k> {
        f.temporary().words((row * self.strips() + strip) * 2)
    }

    pub fn record<'k>(self, f: &Frame<'k>, row: Int<'k>, strip: Int<'k>, halves: [Float<'k>; 2]) {
        let mut logits = Float::of_lanes(halves.into_iter().flat_map(Float::each_lane));
        if !self.width.is_multiple_of(STRIP) {
            let ids = f.k.ints(32, 0..STRIP as i64) + strip * STRIP;
            logits = ids.lt(self.width).select(logits, f32::NEG_INFINITY);
        }
        let max = logits.greatest();
        self.at(f, row, strip).store(Float::of_lanes([max, exp(logits - max).sum()]));
    }

    /// `is_fused` says that the logits are the op's first result rather than its input.
    pub fn select_stage(self, count: usize, is_fused: bool, bucket: Bucket) -> Stage {
        let best_strips = count.min(self.strips());
        let select = Stage::new(bucket.rows(Extent::Picked), THREADS, move |f| {
            let [logits, top] = if is_fused { [f.output(0), f.output(1)] } else { [f.input(0), f.output(0)] };
            let logits = logits.floats();
            let top = top.floats();
            let winners = f.shared + EXCHANGE_BYTES;
            f.each_task(f.step.count(Extent::Picked), |row| {
                let of_strip = |strip| Rank::of(self.at(f, row, strip).floats(1), strip);
                rank(f, best_strips, self.strips(), of_strip, |place, best| {
                    winners.words(place).store(best.id())
                });
                rank(
                    f,
                    count,
                    best_strips * STRIP,
                    |candidate| {
                        let id = winners.words(candidate / STRIP).index() * STRIP + candidate % STRIP;
                        Rank(
                            id.lt(self.width)
                                .select(Rank::of(logits.at(row, id).floats(1), id).0, Rank::lowest(f).0),
                        )
                    },
                    |place, best| {
                        top.at(row, place).store(best.id());
                        top.at(row, place + count).store(best.logit());
                    },
                );
                let log_sum_exp = self.log_sum_exp(f, row, self.at(f, row, winners.index()).floats(1));
                f.k.when(f.thread.eq(0), || top.at(row, 2 * count).store(log_sum_exp));
            });
        });
        select.with_shared(EXCHANGE_BYTES + best_strips * size_of::<u32>()).named("select")
    }

    fn log_sum_exp<'k>(self, f: &Frame<'k>, row: Int<'k>, max: Float<'k>) -> Float<'k> {
        let own = f.k.fold(f.thread..f.k.index(self.strips()), THREADS, &[f.k.float(0.0)], |strip, total| {
            let summary = self.at(f, row, strip).floats(2);
            vec![exp(summary.lane(0) - max).mul_add(summary.lane(1), total[0])]
        });
        let total = ptx::across(f.lane, WARP, own[0], |a, b| a + b);
        f.k.when(f.lane.eq(0), || f.shared.words(f.warp).store(total));
        f.sync();
        let total = f.shared.floats(WARPS).sum();
        f.sync();
        max + ln(total)
    }
}

/// A logit and an id as one integer, which is greater for the greater logit and then the lower id.
#[derive(Clone, Copy)]
pub struct Rank<'k>(pub Int<'k>);

impl<'k> Rank<'k> {
    pub fn of(logit: Float<'k>, id: Int<'k>) -> Self {
        Self(Int::of_lanes([id ^ u32::MAX as usize, reordered(logit.as_ints(32))]).as_ints(64))
    }

    pub fn logit(self) -> Float<'k> {
        reordered(self.0.as_ints(32).lane(1)).as_floats()
    }

    pub fn lowest(f: &Frame<'k>) -> Self {
        Self(f.k.int(64, i64::MIN))
    }

    pub fn id(self) -> Int<'k> {
        self.0.truncate(32) ^ u32::MAX as usize
    }

    pub fn greatest_in_warp(self) -> Self {
        Self((0..WARP.ilog2()).fold(self.0, |own, bit| {
            let halves =
                own.as_ints(32).each_lane().map(|half| ptx::exchange(half, 1 << bit, own.k.int(32, -1)));
            own.max(Int::of_lanes(halves).as_ints(64))
        }))
    }

    /// Returns the greatest rank of all the block's threads.
    fn greatest(self, f: &Frame<'k>) -> Self {
        let in_warp = self.greatest_in_warp().0;
        f.k.when(f.lane.eq(0), || (f.shared + f.warp * size_of::<u64>()).store(in_warp));
        f.sync();
        let greatest = f.shared.ints(64, WARPS).reduce(Int::max);
        f.sync();
        Self(greatest)
    }
}

/// Has one thread `put` the best `count` of some candidates, from the best down. Each thread keeps its share of
/// them in registers.
fn rank<'k>(
    f: &Frame<'k>,
    count: usize,
    candidates: usize,
    rank_of: impl Fn(Int<'k>) -> Rank<'k>,
    put: impl FnOnce(Int<'k>, Rank<'k>),
) {
    let k = f.k;
    let lowest = Rank::lowest(f).0;
    let load = |first: usize| {
        let candidate = f.thread + first;
        candidate.lt(candidates).select(rank_of(candidate.min(candidates - 1)).0, lowest)
    };
    let own: Vec<Int> = (0..candidates).step_by(THREADS).map(load).collect();
    k.fold(0..count, 1, &own, |place, own| {
        let best = Rank(own.iter().copied().fold(lowest, Int::max)).greatest(f);
        k.when(f.thread.eq(0), || put(place, best));
        own.iter().map(|&rank| rank.eq(best.0).select(lowest, rank)).collect()
    });
    f.sync();
}
