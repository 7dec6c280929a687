//! How a warp takes one strip's sums from tensor memory, where each lane has a column, to the epilogue.

use std::ops::Range;

use eitri_ir::layout::STRIP;
use eitri_ir::number::BLOCK;

use super::{Finish, STAGED_ROW_BYTES, X, staged};
use crate::emit::{Float, Int, Ptr};
use crate::gpu::activations::ROW_STEP;
use crate::gpu::frame::Frame;
use crate::gpu::ptx::tcgen05::Tmem;
use crate::gpu::ptx::{self, WARP};

/// The shared memory that each finishing warp needs.
pub fn staging_bytes(finish: &Finish) -> usize {
    if finish.is_plain() { 0 } else { WARP * STAGED_ROW_BYTES }
}

pub struct Sums<'a, 'k> {
    f: &'a Frame<'k>,
    finish: &'a Finish,
    strip: Int<'k>,
    /// The lane's column is multiplied by this.
    factor: Float<'k>,
}

impl<'a, 'k> Sums<'a, 'k> {
    /// It loads the scales, so it should come before the wait for the sums. The strip may lie beyond the last.
    pub fn new(f: &'a Frame<'k>, finish: &'a Finish, strip: Int<'k>) -> Self {
        let weight_scale = Finish::weight_scale(f, strip.min(finish.strips.count() - 1), f.lane).floats(1);
        Self { f, finish, strip, factor: weight_scale * f.input(X).tensor_scale() }
    }

    /// `sums` has a column for each of `rows`.
    pub fn finish(&self, sums: Tmem<'k>, rows: Range<Int<'k>>, staging: Ptr<'k>) {
        if self.finish.is_plain() { self.store(sums, rows) } else { self.transpose(sums, rows, staging) }
    }

    fn scaled(&self, sums: Tmem<'k>) -> impl Iterator<Item = (usize, Float<'k>)> {
        sums.load(ROW_STEP).into_iter().map(|sum| sum * self.factor).enumerate()
    }

    /// The lanes store one row's columns side by side.
    fn store(&self, sums: Tmem<'k>, rows: Range<Int<'k>>) {
        let f = self.f;
        for (result, own) in self.finish.strips.results().into_iter().enumerate() {
            let column = (self.strip - own.start) * STRIP + f.lane;
            f.k.when(self.strip.ge(own.start) & self.strip.lt(own.end), || {
                f.k.each_by(rows.clone(), ROW_STEP, |first| {
                    let out = f.output(result).floats;
                    let place = out.at(first, column);
                    for (index, sum) in self.scaled(sums.column(first - rows.start)) {
                        f.k.when((rows.end - first).gt(index), || (place + index * out.stride).store(sum));
                    }
                });
            });
        }
    }

    /// Any other epilogue takes a row in each lane, so the sums go through shared memory.
    fn transpose(&self, sums: Tmem<'k>, rows: Range<Int<'k>>, staging: Ptr<'k>) {
        let f = self.f;
        let k = f.k;
        let staged = staged(staging);
        k.each_by(rows.clone(), WARP, |first| {
            k.each_by(first..rows.end.min(first + WARP), ROW_STEP, |group| {
                for (index, sum) in self.scaled(sums.column(group - rows.start)) {
                    staged.at(group - first + index, f.lane).store(sum);
                }
            });
            ptx::sync_warp(k);
            k.when((first + f.lane).lt(rows.end) & self.strip.lt(self.finish.strips.count()), || {
                self.finish.run(
                    f,
                    self.strip,
                    first + f.lane,
                    [0, BLOCK].map(|half| staged.load(f.lane, half)),
                );
            });
            ptx::sync_warp(k);
        });
    }
}
