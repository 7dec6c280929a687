//! mbarriers, and the signals that asynchronous work sends them some time after it was started.

use std::collections::HashMap;

use crate::fault::{Checked, FaultKind, require};
use crate::memory::{Access, Shared, check_alignment};
use crate::order::{Agent, Clock, Stamp};

const BYTES: usize = 8;
/// What shared memory holds where an mbarrier lives, so that overwriting one is noticed.
const LIVE: [u8; BYTES] = *b"mbarrier";
const MAX_COUNT: i64 = (1 << 20) - 1;

#[derive(Default)]
pub struct Mbarrier {
    expected: i64,
    pending: i64,
    bytes_pending: i64,
    pub phase: u64,
    /// What this phase's arrivals have released.
    pub gathering: Clock,
    /// What a successful wait acquires.
    pub completed: Clock,
}

impl Mbarrier {
    /// Changes the counts of arrivals and bytes still awaited, and says whether that ended the phase.
    fn adjust(&mut self, arrivals: i64, bytes: i64) -> Checked<bool> {
        self.pending += arrivals;
        self.bytes_pending += bytes;
        require!(
            self.pending >= 0,
            Undefined,
            "more than the {} arrivals that the mbarrier expects came in one phase",
            self.expected
        );
        require!(
            self.bytes_pending.abs() <= MAX_COUNT,
            Undefined,
            "an mbarrier counts at most {MAX_COUNT} bytes"
        );
        let is_complete = self.pending == 0 && self.bytes_pending == 0;
        if is_complete {
            self.completed.join(&self.gathering);
            self.pending = self.expected;
            self.phase += 1;
        }
        Ok(is_complete)
    }
}

/// What asynchronous work does to an mbarrier when it finishes.
pub struct Signal {
    pub address: u64,
    pub arrivals: i64,
    pub bytes: i64,
    pub clock: Clock,
    pub thread: usize,
    pub line: u32,
}

#[derive(Default)]
pub struct Mbarriers {
    live: HashMap<u64, Mbarrier>,
    /// The last bulk copy to signal each address, and the thread that started it.
    pub bulk_loads: Vec<(u64, Stamp, usize)>,
    pub signals: Vec<Signal>,
    pub phases_ended: u64,
}

impl Mbarriers {
    pub fn init(&mut self, shared: &mut Shared, access: &Access, address: u64, count: i64) -> Checked<()> {
        check_alignment(address, BYTES)?;
        require!(
            (1..=MAX_COUNT).contains(&count),
            Undefined,
            "an mbarrier expects 1 to {MAX_COUNT} arrivals, not {count}"
        );
        shared.write(access, address, &LIVE)?;
        let old =
            self.live.insert(address, Mbarrier { expected: count, pending: count, ..Mbarrier::default() });
        require!(
            old.is_none(),
            Undefined,
            "an mbarrier already lives there; end it with mbarrier.inval first"
        );
        Ok(())
    }

    pub fn invalidate(&mut self, shared: &mut Shared, access: &Access, address: u64) -> Checked<()> {
        self.open(shared, access, address)?;
        // Triton ends an mbarrier whose last commit nobody waits for, so only copies count.
        self.signals.retain(|signal| signal.address != address || signal.bytes != 0);
        let signal = self.signals.iter().find(|signal| signal.address == address).map(|signal| signal.line);
        require!(
            signal.is_none(),
            NotWaitedFor,
            "the copy started at line {} has yet to signal this mbarrier",
            signal.unwrap_or(0)
        );
        self.live.remove(&address);
        shared.write(access, address, &[0; BYTES])
    }

    /// Any use must be ordered after the `init`, and before the `inval`.
    pub fn open(&mut self, shared: &mut Shared, access: &Access, address: u64) -> Checked<&mut Mbarrier> {
        check_alignment(address, BYTES)?;
        shared.read(access, address, BYTES)?;
        self.find(shared, address)
    }

    pub fn find(&mut self, shared: &Shared, address: u64) -> Checked<&mut Mbarrier> {
        let is_intact = shared.peek(address, BYTES)? == LIVE;
        let barrier = self.live.get_mut(&address).filter(|_| is_intact);
        barrier.ok_or_else(|| {
            FaultKind::Undefined.because(
                "no mbarrier lives there: it was never initialised, or was invalidated or overwritten",
            )
        })
    }

    pub fn adjust(&mut self, shared: &Shared, address: u64, arrivals: i64, bytes: i64) -> Checked<()> {
        self.phases_ended += u64::from(self.find(shared, address)?.adjust(arrivals, bytes)?);
        Ok(())
    }

    /// The stamp of a new bulk copy that will signal `address`.
    pub fn next_bulk_load(&mut self, address: u64, thread: usize, line: u32) -> Stamp {
        let index =
            self.bulk_loads.iter().position(|&(known, ..)| known == address).unwrap_or(self.bulk_loads.len());
        let epoch = self.bulk_loads.get(index).map_or(0, |(_, last, _)| last.epoch) + 1;
        let stamp = Stamp { agent: Agent::BulkLoad, first: index as u16, lanes: 1, epoch, line };
        self.bulk_loads.splice(index..self.bulk_loads.len().min(index + 1), [(address, stamp, thread)]);
        stamp
    }

    /// Delivers the oldest signal for the mbarrier that signal `choice` is for.
    pub fn deliver(&mut self, shared: &Shared, choice: usize) -> Checked<()> {
        let address = self.signals[choice].address;
        let signal = self
            .signals
            .remove(self.signals.iter().position(|signal| signal.address == address).unwrap_or(choice));
        let joined = self.find(shared, address).map(|barrier| barrier.gathering.join(&signal.clock));
        let delivered = joined.and_then(|()| self.adjust(shared, address, signal.arrivals, signal.bytes));
        delivered.map_err(|problem| problem.by(signal.thread).at(signal.line))
    }
}
