//! Counts the work that a schema causes. A step is about a microsecond at most.
//!
//! Steps are counted and not timed, so that a schema means the same on every machine and under any load.

use std::cell::Cell;

/// The most steps for one reading of one schema.
pub const MAX_STEPS: usize = 200_000;

pub struct Work {
    steps: Cell<usize>,
    most: usize,
}

impl Work {
    pub fn up_to(most: usize) -> Self {
        Self { steps: Cell::new(0), most }
    }

    pub fn count(&self, steps: usize) {
        self.steps.set(self.steps.get().saturating_add(steps));
    }

    /// Counts steps that are about to be taken, and says whether they may be.
    #[must_use]
    pub fn allows(&self, steps: usize) -> bool {
        self.count(steps);
        !self.is_spent()
    }

    pub fn is_spent(&self) -> bool {
        self.steps.get() > self.most
    }

    /// Steps that were refused were not taken.
    pub fn steps(&self) -> usize {
        self.steps.get().min(self.most)
    }
}
