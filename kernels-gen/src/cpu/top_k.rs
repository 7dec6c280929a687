//! The best tokens of each row, and the log-sum-exp of all, in two stages.
//!
//! The first stage, which may be a matmul's epilogue, sums up each strip of logits. The second
//! reads those summaries and only the strips that hold a winner.

use eitri_ir::Extent;
use eitri_ir::artifact::Grid;
use eitri_ir::layout::STRIP;
use eitri_ir::number::BLOCK;

use super::Stage;
use super::frame::Frame;
use crate::emit::{Emitter, Float, Int, Ptr, Value};
use crate::math::{exp, ln};

const GRID: Grid = Grid { extent: Extent::Picked, tile_rows: 1, tasks_per_tile: 1 };

pub fn stages(width: usize, k: usize, max_rows: usize) -> (Vec<Stage>, usize) {
    let summaries = Summaries { width };
    let summarise = Stage::new(GRID, move |f| {
        let logits = f.input(0);
        let row = f.rows.start;
        f.k.each(0..summaries.strips(), |strip| {
            summaries.record(f, row, strip, logits.at(row, strip * STRIP))
        });
    });
    (vec![summarise, summaries.select_stage(k, false)], summaries.bytes(max_rows))
}

/// Each row has every strip's greatest logit, and then every strip's sum of `exp(logit - greatest)`.
#[derive(Clone, Copy)]
pub struct Summaries {
    pub width: usize,
}

impl Summaries {
    fn strips(self) -> usize {
        self.width.div_ceil(STRIP)
    }

    fn padded(self) -> usize {
        self.strips().next_multiple_of(BLOCK)
    }

    pub fn bytes(self, max_rows: usize) -> usize {
        Extent::Picked.most_rows(max_rows) * 2 * self.padded() * size_of::<f32>()
    }

    fn of_row<'k>(self, f: &Frame<'k>, row: Int<'k>) -> (Ptr<'k>, Ptr<'k>) {
        let maxima = f.temporary().words(row * (2 * self.padded()));
        (maxima, maxima.words(self.padded()))
    }

    pub fn record<'k>(self, f: &Frame<'k>, row: Int<'k>, strip: Int<'k>, logits: Ptr<'k>) {
        let (maxima, sums) = self.of_row(f, row);
        let logits =
            numbered(strip * STRIP, STRIP).lt(self.width).select(logits.floats(STRIP), f32::NEG_INFINITY);
        let max = logits.greatest();
        maxima.words(strip).store(max);
        sums.words(strip).store(exp(logits - max).sum());
    }

    /// `is_fused` says that the logits are the op's first result rather than its input.
    pub fn select_stage(self, count: usize, is_fused: bool) -> Stage {
        let select = Stage::new(GRID, move |f| {
            let (logits, top) = if is_fused { (f.output(0), f.output(1)) } else { (f.input(0), f.output(0)) };
            let row = f.rows.start;
            let (maxima, sums) = self.of_row(f, f.rows.start);
            for padding in self.strips()..self.padded() {
                maxima.words(padding).store(f.k.float(f32::NEG_INFINITY));
                sums.words(padding).store(f.k.float(0.0));
            }
            top.at(row, 2 * count).store(self.log_sum_exp(maxima, sums));
            f.k.each(0..count, |rank| {
                let strip = self.best_strip(maxima);
                let ids = numbered(strip * STRIP, STRIP);
                let mut left =
                    ids.lt(self.width).select(logits.at(row, strip * STRIP).floats(STRIP), f32::NEG_INFINITY);
                left = f.k.fold(f.k.index(0)..rank, 1, &[left], |earlier, left| {
                    vec![ids.ne(top.at(row, earlier).ints(32, 1)).select(left[0], f32::NEG_INFINITY)]
                })[0];
                let best = left.greatest();
                let id = first_where(left.eq(best), ids, self.width - 1);
                top.at(row, rank).store(id);
                top.at(row, rank + count).store(best);
                maxima.words(strip).store(ids.ne(id).select(left, f32::NEG_INFINITY).greatest());
            });
        });
        select.named("select")
    }

    fn scan<'k, K>(
        self,
        k: Emitter<'k>,
        start: Value<'k, K>,
        body: impl FnOnce(Int<'k>, Value<'k, K>) -> Value<'k, K>,
    ) -> Value<'k, K> {
        k.fold(0..self.padded(), BLOCK, &[start.splat(BLOCK)], |first, so_far| vec![body(first, so_far[0])])
            [0]
    }

    fn greatest(self, maxima: Ptr<'_>) -> Float<'_> {
        let lowest = maxima.k.float(f32::NEG_INFINITY);
        self.scan(maxima.k, lowest, |first, max| maxima.words(first).floats(BLOCK).max(max)).greatest()
    }

    fn log_sum_exp<'k>(self, maxima: Ptr<'k>, sums: Ptr<'k>) -> Float<'k> {
        let max = self.greatest(maxima);
        let total = self.scan(maxima.k, maxima.k.float(0.0), |first, total| {
            exp(maxima.words(first).floats(BLOCK) - max).mul_add(sums.words(first).floats(BLOCK), total)
        });
        max + ln(total.sum())
    }

    /// The first strip that holds the greatest remaining logit.
    fn best_strip(self, maxima: Ptr<'_>) -> Int<'_> {
        let max = self.greatest(maxima);
        let last = maxima.k.int(32, self.strips() as i64 - 1);
        let firsts = self.scan(maxima.k, last, |first, best| {
            maxima.words(first).floats(BLOCK).eq(max).select(numbered(first, BLOCK), best).min(best)
        });
        firsts.reduce(Int::min).sign_extend(64)
    }
}

/// The numbers from `first` on, as 32-bit lanes.
pub fn numbered(first: Int<'_>, lanes: usize) -> Int<'_> {
    first.k.ints(32, 0..lanes as i64) + first.truncate(32)
}

/// The least id for which `condition` holds. It is at most `last` even if NaN makes none hold.
pub fn first_where<'k>(condition: Int<'k>, ids: Int<'k>, last: usize) -> Int<'k> {
    condition.select(ids, last).reduce(Int::min).min(last)
}
