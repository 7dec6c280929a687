//! Teams of threads that normalise a run of columns together, with one block in each thread.

use eitri_ir::number::BLOCK;
use eitri_ir::{L2Norm, RmsNorm};

use super::frame::Frame;
use super::ptx::{self, WARP};
use crate::emit::{Float, Int, Integer, Operand, Ptr};
use crate::{Checked, whole_blocks};

const MAX_THREADS: usize = 1024;

/// A team is a power of two of a warp's lanes, or else a whole thread block.
#[derive(Clone, Copy)]
pub struct Teams {
    pub len: usize,
    pub size: usize,
}

impl Teams {
    pub fn of(len: usize) -> Checked<Self> {
        Self::within(len, MAX_THREADS)
    }

    /// Sizes the teams for one head each, so that several work side by side in a block.
    pub fn of_head(len: usize) -> Checked<Self> {
        Self::within(len, WARP)
    }

    fn within(len: usize, threads: usize) -> Checked<Self> {
        whole_blocks("the length that is normalised", &[len])?;
        match len / BLOCK {
            blocks if blocks > threads => {
                Err(format!("it takes at most {} columns together, not {len}", threads * BLOCK))
            }
            blocks @ ..=WARP => Ok(Self { len, size: blocks.next_power_of_two() }),
            blocks => Ok(Self { len, size: blocks.next_multiple_of(WARP) }),
        }
    }

    /// The threads and the shared memory of a block that does nothing else.
    pub fn block(self) -> (usize, usize) {
        if self.size > WARP { (self.size, self.size / WARP * size_of::<f32>()) } else { (4 * WARP, 0) }
    }

    /// Shares runs among the teams of the grid.
    pub fn each_in_grid<'k>(self, f: &Frame<'k>, runs: Int<'k>, body: impl FnOnce(Int<'k>, Member<'_, 'k>)) {
        f.each_item(runs * self.size, |item| body(item / self.size, self.member(f)));
    }

    /// Shares runs among the teams of the block.
    pub fn each<'k>(
        self,
        f: &Frame<'k>,
        runs: impl Operand<'k, Integer>,
        body: impl FnOnce(Int<'k>, Member<'_, 'k>),
    ) {
        f.spread(runs.like(f.thread) * self.size, |item| body(item / self.size, self.member(f)));
    }

    fn member<'f, 'k>(self, f: &'f Frame<'k>) -> Member<'f, 'k> {
        let column = f.thread % self.size * BLOCK;
        Member { f, teams: self, column: column.min(self.len - BLOCK), has_block: column.lt(self.len) }
    }
}

/// One thread of a team. A spare one repeats the last block, and adds and writes nothing.
#[derive(Clone, Copy)]
pub struct Member<'f, 'k> {
    f: &'f Frame<'k>,
    teams: Teams,
    /// The member's block starts at this column of the run.
    pub column: Int<'k>,
    has_block: Int<'k>,
}

impl<'k> Member<'_, 'k> {
    pub fn write(self, body: impl FnOnce()) {
        self.f.k.when(self.has_block, body);
    }

    fn sum_of_squares(self, block: Float<'k>) -> Float<'k> {
        let f = self.f;
        let size = self.teams.size;
        let own = self.has_block.select((block * block).sum(), 0.0);
        let sum = ptx::across(f.lane, size.min(WARP), own, |a, b| a + b);
        if size <= WARP {
            return sum;
        }
        f.k.when(f.lane.eq(0), || f.shared.words(f.warp).store(sum));
        f.sync();
        let total =
            (1..size / WARP).fold(f.shared.floats(1), |total, warp| total + f.shared.words(warp).floats(1));
        f.sync();
        total
    }

    /// What `norm` multiplies the run by, before its weight.
    pub fn rms_factor(self, block: Float<'k>, norm: RmsNorm) -> Float<'k> {
        block.k.float(1.0) / (self.sum_of_squares(block) / self.teams.len as f32 + norm.eps.0 as f32).sqrt()
    }

    pub fn rms_norm(self, block: Float<'k>, weight: Ptr<'k>, norm: RmsNorm) -> Float<'k> {
        let weight = weight.words(self.column).floats(BLOCK);
        block * self.rms_factor(block, norm) * (weight + norm.offset.0 as f32)
    }

    pub fn l2_norm(self, block: Float<'k>, norm: L2Norm) -> Float<'k> {
        block * (block.k.float(1.0) / (self.sum_of_squares(block) + norm.eps.0 as f32).sqrt())
    }
}
