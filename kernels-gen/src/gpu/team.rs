//! Teams of threads that normalise a run of columns together, with a few of them in each thread.

use eitri_ir::number::BLOCK;
use eitri_ir::{L2Norm, RmsNorm};

use super::frame::Frame;
use super::ptx::{self, VECTOR_FLOATS, WARP};
use crate::emit::{Float, Int, Integer, Operand, Ptr};
use crate::gpu_math::inverse_sqrt;
use crate::{Checked, whole_blocks};

const MAX_THREADS: usize = 1024;

/// A team is a power of two of a warp's lanes, or else a whole thread block.
#[derive(Clone, Copy)]
pub struct Teams {
    pub len: usize,
    pub size: usize,
    /// Each member has this many columns.
    span: usize,
}

impl Teams {
    pub fn of(len: usize) -> Checked<Self> {
        Self::within(len, BLOCK, MAX_THREADS)
    }

    /// Sizes the teams for one head each, so that several work side by side in a block.
    pub fn of_head(len: usize) -> Checked<Self> {
        Self::within(len, BLOCK, WARP)
    }

    /// The same with one vector in each thread, so that neighbouring lanes read neighbouring bytes.
    pub fn of_head_in_vectors(len: usize) -> Checked<Self> {
        Self::within(len, VECTOR_FLOATS, WARP)
    }

    fn within(len: usize, span: usize, threads: usize) -> Checked<Self> {
        whole_blocks("the length that is normalised", &[len])?;
        match len / span {
            members if members > threads => {
                Err(format!("it takes at most {} columns together, not {len}", threads * span))
            }
            members @ ..=WARP => Ok(Self { len, size: members.next_power_of_two(), span }),
            members => Ok(Self { len, size: members.next_multiple_of(WARP), span }),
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

    /// A thread is the same member in all its runs.
    pub fn member<'f, 'k>(self, f: &'f Frame<'k>) -> Member<'f, 'k> {
        let column = f.thread % self.size * self.span;
        Member { f, teams: self, column: column.min(self.len - self.span), has_block: column.lt(self.len) }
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

    pub fn mean(self, block: Float<'k>) -> Float<'k> {
        self.sum(block) * (self.teams.len as f32).recip()
    }

    fn sum_of_squares(self, block: Float<'k>) -> Float<'k> {
        self.sum(block * block)
    }

    fn sum(self, block: Float<'k>) -> Float<'k> {
        let f = self.f;
        let size = self.teams.size;
        let own = self.has_block.select(block.sum(), 0.0);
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
        inverse_sqrt(self.sum_of_squares(block).mul_add((self.teams.len as f32).recip(), norm.eps.0 as f32))
    }

    /// The member's share of a norm's weight, with the offset.
    pub fn gain(self, weight: Ptr<'k>, norm: RmsNorm) -> Float<'k> {
        weight.words(self.column).floats(self.teams.span) + norm.offset.0 as f32
    }

    pub fn rms_norm(self, block: Float<'k>, gain: Float<'k>, norm: RmsNorm) -> Float<'k> {
        block * self.rms_factor(block, norm) * gain
    }

    pub fn l2_norm(self, block: Float<'k>, norm: L2Norm) -> Float<'k> {
        block * inverse_sqrt(self.sum_of_squares(block) + norm.eps.0 as f32)
    }
}
