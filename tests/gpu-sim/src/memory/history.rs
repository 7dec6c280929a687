//! The accesses to one piece of shared or tensor memory that a later access could conflict with.
//!
//! A conflict is judged by what is ordered before what, never by what happened to run first, so
//! one schedule finds the races of all.

use std::fmt::Display;

use smallvec::SmallVec;

use crate::fault::{Checked, FaultKind, Problem};
use crate::order::{Agent, Order, Stamp};

/// An access that `thread` makes, or starts.
#[derive(Clone, Copy)]
pub struct Access<'o> {
    pub order: &'o Order,
    pub thread: usize,
    pub stamp: Stamp,
}

impl Access<'_> {
    #[inline(always)]
    fn follows(&self, earlier: Stamp) -> bool {
        self.order.knows(self.thread, earlier) || self.is_pipelined_after(earlier)
    }

    fn is_pipelined_after(&self, earlier: Stamp) -> bool {
        // The ISA orders only a copy before a product, but Triton also overwrites scales with no wait.
        let is_pipelined = matches!(
            (earlier.agent, self.stamp.agent),
            (Agent::TensorCopy, Agent::Mma | Agent::TensorCopy) | (Agent::Mma, Agent::TensorCopy)
        );
        is_pipelined && self.follows_issue_of(earlier)
    }

    fn follows_issue_of(&self, earlier: Stamp) -> bool {
        self.order.knows(self.thread, Stamp { agent: Agent::Thread, ..earlier })
    }

    #[inline(always)]
    fn check_read_of(&self, write: Stamp, place: impl Display) -> Checked<()> {
        if !self.follows(write) {
            return Err(self.conflict("reads", place, write, "write"));
        }
        if self.stamp.agent.is_async_proxy() && !self.order.has_fenced(self.thread, write) {
            return Err(missing_fence(place, write));
        }
        Ok(())
    }

    #[cold]
    fn conflict(&self, verb: &str, place: impl Display, earlier: Stamp, earlier_verb: &str) -> Box<Problem> {
        match earlier.agent.remedy() {
            Some(remedy) => FaultKind::NotWaitedFor
                .because(format!("it {verb} {place}, which {earlier} may still {earlier_verb}; {remedy}")),
            None => FaultKind::Race.because(format!(
                "it {verb} {place}, and no barrier orders that with the {earlier_verb} by {earlier}"
            )),
        }
    }
}

#[cold]
fn missing_fence(place: impl Display, write: Stamp) -> Box<Problem> {
    FaultKind::MissingProxyFence.because(format!(
        "it reads {place} through the async proxy; put fence.proxy.async after the write by {write}"
    ))
}

#[derive(Clone, Default)]
pub struct History {
    write: Option<Stamp>,
    /// The reads and strong writes since then that no later one implies.
    since: SmallVec<[Stamp; 1]>,
}

impl History {
    /// Returns a copy without the reads that nothing can conflict with any more.
    #[inline]
    pub fn pruned(&self, order: &Order) -> Self {
        let mut since = SmallVec::new();
        for &earlier in self.since.as_slice() {
            if !order.is_settled(earlier) {
                since.push(earlier);
            }
        }
        Self { write: self.write, since }
    }

    #[inline(always)]
    pub fn read(&mut self, access: &Access, place: impl Display + Copy) -> Checked<()> {
        let mut is_written = false;
        if let Some(write) = self.write {
            access.check_read_of(write, place)?;
            is_written = true;
        }
        for &earlier in self.since.as_slice() {
            if earlier.agent == Agent::Atomic {
                if access.stamp.agent != Agent::AtomicRead {
                    access.check_read_of(earlier, place)?;
                }
                is_written = true;
            }
        }
        if !is_written {
            return Err(FaultKind::Unwritten.because(format!("it reads {place}")));
        }
        self.record(access.stamp);
        Ok(())
    }

    /// A strong write conflicts with every access but other strong ones.
    pub fn write_strongly(&mut self, access: &Access, place: impl Display + Copy) -> Checked<()> {
        let mut weak = self
            .write
            .iter()
            .chain(&self.since)
            .filter(|earlier| !matches!(earlier.agent, Agent::Atomic | Agent::AtomicRead));
        if let Some(&earlier) = weak.find(|&&earlier| !access.follows(earlier)) {
            return Err(access.conflict("updates", place, earlier, "access"));
        }
        self.record(access.stamp);
        Ok(())
    }

    /// A thread's later read implies its earlier ones, which bounds the list.
    #[inline(always)]
    fn record(&mut self, new: Stamp) {
        let mut is_merged = false;
        let mut has_emptied = false;
        for earlier in self.since.as_mut_slice() {
            if earlier.first != new.first || earlier.agent != new.agent {
                continue;
            }
            if earlier.epoch == new.epoch {
                earlier.lanes |= new.lanes;
                is_merged = true;
            } else {
                earlier.lanes &= !new.lanes;
                has_emptied |= earlier.lanes == 0;
            }
        }
        if has_emptied {
            self.since.retain(|earlier| earlier.lanes != 0);
        }
        if !is_merged {
            self.since.push(new);
        }
    }

    /// `may_overlap` excuses an unordered earlier write, where the result is the same either way.
    #[inline(always)]
    pub fn write(
        &mut self,
        access: &Access,
        place: impl Display + Copy,
        may_overlap: impl FnOnce(Stamp) -> bool,
    ) -> Checked<()> {
        if let Some(write) = self.write.filter(|&write| !access.follows(write) && !may_overlap(write)) {
            return Err(access.conflict("writes", place, write, "write"));
        }
        if let Some(&read) = self.since.iter().find(|&&read| !access.follows(read)) {
            return Err(access.conflict(
                "writes",
                place,
                read,
                if read.agent == Agent::Atomic { "write" } else { "read" },
            ));
        }
        self.write = Some(access.stamp);
        if !self.since.is_empty() {
            self.since.clear();
        }
        Ok(())
    }

    /// Products into one accumulator run in the order they were issued.
    pub fn accumulate(&mut self, access: &Access, place: impl Display + Copy, reads: bool) -> Checked<()> {
        if reads && self.write.is_none() {
            return Err(FaultKind::Unwritten.because(format!("it accumulates into {place}")));
        }
        self.write(access, place, |earlier| earlier.agent == Agent::Mma && access.follows_issue_of(earlier))
    }
}
