//! A ring of stages in shared memory that a whole block fills by `cp.async`, ahead of their use.

use super::frame::Frame;
use super::ptx::{self, VECTOR_BYTES};
use crate::emit::{Float, Int, Ptr};

const MAX_STAGES: usize = 4;

#[derive(Clone, Copy)]
pub struct Pipeline {
    stages: usize,
    stage_bytes: usize,
}

impl Pipeline {
    /// Makes the ring as deep as fits in `room`, but never less than two stages.
    pub fn within(room: usize, stage_bytes: usize) -> Self {
        Self { stages: (room / stage_bytes).clamp(2, MAX_STAGES), stage_bytes }
    }

    pub fn bytes(self) -> usize {
        self.stages * self.stage_bytes
    }

    /// Threads `state` through `rounds` calls of `consume`, each on the stage that `fill` started
    /// for that round. The block meets before the first call, between calls and after the last.
    pub fn run<'k>(
        self,
        f: &Frame<'k>,
        (ring, rounds): (Ptr<'k>, Int<'k>),
        state: &[Float<'k>],
        fill: impl FnOnce(Int<'k>, Ptr<'k>),
        consume: impl FnOnce(Int<'k>, Ptr<'k>, &[Float<'k>]) -> Vec<Float<'k>>,
    ) -> Vec<Float<'k>> {
        let k = f.k;
        let lead = self.stages - 1;
        let stage = |round: Int<'k>| ring + round % self.stages * self.stage_bytes;
        let state = k.fold(k.index(0)..rounds + lead, 1, state, |ahead, state| {
            ptx::wait_for_copies(k, lead - 1);
            f.sync();
            k.when(ahead.lt(rounds), || fill(ahead, stage(ahead)));
            ptx::commit_copies(k);
            k.update_when(ahead.ge(lead), state, || consume(ahead - lead, stage(ahead - lead), state))
        });
        f.sync();
        state
    }
}

/// Has the block start to copy a run of bytes into a stage.
pub fn copy_run<'k>(f: &Frame<'k>, to: Ptr<'k>, from: Ptr<'k>, bytes: usize) {
    let own = f.thread * VECTOR_BYTES;
    for first in (0..bytes).step_by(f.threads * VECTOR_BYTES) {
        let is_whole = first + f.threads * VECTOR_BYTES <= bytes;
        f.k.when(f.k.truth(is_whole) | own.lt(bytes - first), || {
            ptx::copy_async(to + own + first, from + own + first, None)
        });
    }
}
