//! Buffers that one role of a block fills and another drains, on Thor's mbarriers.

use super::ptx::tcgen05::Barrier;
use crate::emit::{Int, Ptr};

/// Turns are numbered from 0, and take the buffers in a ring.
#[derive(Clone, Copy)]
pub struct Handover<'k> {
    pub barriers: Ptr<'k>,
    pub buffers: usize,
}

impl<'k> Handover<'k> {
    /// The first byte after its barriers.
    pub fn end(self) -> Ptr<'k> {
        self.barriers + 2 * self.buffers * Barrier::BYTES
    }

    /// Another handover, whose barriers lie after these.
    pub fn followed_by(self, buffers: usize) -> Self {
        Self { barriers: self.end(), buffers }
    }

    pub fn init(self, fillers: usize, drainers: usize) {
        self.barriers.k.each(0..self.buffers, |turn| {
            self.filled(turn).init(fillers);
            self.drained(turn).init(drainers);
        });
    }

    pub fn buffer(self, turn: Int<'k>) -> Int<'k> {
        turn % self.buffers
    }

    pub fn filled(self, turn: Int<'k>) -> Barrier<'k> {
        Barrier(self.barriers + self.buffer(turn) * (2 * Barrier::BYTES))
    }

    pub fn drained(self, turn: Int<'k>) -> Barrier<'k> {
        Barrier(self.filled(turn).0 + Barrier::BYTES)
    }

    pub fn wait_until_filled(self, turn: Int<'k>) {
        self.filled(turn).wait(turn / self.buffers);
    }

    pub fn wait_until_drained(self, turn: Int<'k>) {
        self.drained(turn).wait(turn / self.buffers);
    }

    /// Waits until the buffer's last turn was drained.
    pub fn wait_until_free(self, turn: Int<'k>) {
        self.drained(turn).wait(turn / self.buffers - 1);
    }
}
