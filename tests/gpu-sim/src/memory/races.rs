//! Races in global memory between the blocks of one launch.
//!
//! Every weak access is logged, and the log is judged when the launch ends, so the verdict does not depend on
//! which block ran first. Two writes race even if their bytes are equal.

use std::collections::HashMap;
use std::ops::Range;

use super::Global;
use crate::fault::{FaultKind, Problem};

#[derive(Clone, Copy, PartialEq)]
pub struct Accessor {
    pub block: u64,
    pub thread: u32,
    pub line: u32,
}

/// A run of bytes that one instruction's neighbouring lanes read or wrote.
struct Entry {
    bytes: Range<u64>,
    by: Accessor,
    /// How many strong accesses the launch had made before it.
    time: u64,
    is_write: bool,
}

/// The times of a block's strong accesses, in rising order.
#[derive(Default)]
struct Signals {
    writes: Vec<u64>,
    reads: Vec<u64>,
}

#[derive(Default)]
pub struct AccessLog {
    entries: Vec<Entry>,
    time: u64,
    signals: HashMap<u64, Signals>,
}

impl AccessLog {
    #[inline]
    pub fn note(&mut self, by: Accessor, address: u64, len: usize, is_write: bool) {
        let end = address.saturating_add(len as u64);
        if let Some(last) = self.entries.last_mut()
            && (last.by.block, last.by.line) == (by.block, by.line)
            && (last.time, last.is_write) == (self.time, is_write)
            && (last.bytes.start..=last.bytes.end).contains(&address)
        {
            last.bytes.end = last.bytes.end.max(end);
            return;
        }
        self.entries.push(Entry { bytes: address..end, by, time: self.time, is_write });
    }

    /// Strong accesses never race, and may order the weak ones around them.
    pub fn note_strong(&mut self, block: u64, is_write: bool) {
        self.time += 1;
        let signals = self.signals.entry(block).or_default();
        if is_write { signals.writes.push(self.time) } else { signals.reads.push(self.time) }
    }

    /// Whether the earlier block made a strong write after its access, and the later one then made a strong read
    /// before its own. The addresses of those two are not compared.
    fn is_ordered(&self, earlier: &Entry, later: &Entry) -> bool {
        let first_after =
            |times: &[u64], time: u64| times.get(times.partition_point(|&t| t <= time)).copied();
        let signals = |entry: &Entry| self.signals.get(&entry.by.block);
        let released = signals(earlier).and_then(|own| first_after(&own.writes, earlier.time));
        let acquired = signals(later).zip(released).and_then(|(own, time)| first_after(&own.reads, time));
        acquired.is_some_and(|time| time <= later.time)
    }

    /// A problem comes with the block that wrote.
    pub fn judge(mut self, global: &mut Global) -> Result<(), (u64, Box<Problem>)> {
        let mut entries = std::mem::take(&mut self.entries);
        entries.retain(|entry| entry.is_write || global.was_stored_in_this_launch(entry.bytes.clone()));
        entries.sort_unstable_by_key(|entry| entry.bytes.start);
        let mut open_writes: Vec<&Entry> = vec![];
        let mut open_reads: Vec<&Entry> = vec![];
        for entry in &entries {
            let overlaps = |other: &&Entry| other.bytes.end > entry.bytes.start;
            open_writes.retain(overlaps);
            for write in &open_writes {
                self.check(write, entry)?;
            }
            if entry.is_write {
                open_reads.retain(overlaps);
                for read in &open_reads {
                    self.check(entry, read)?;
                }
                open_writes.push(entry);
            } else {
                open_reads.push(entry);
            }
        }
        Ok(())
    }

    fn check(&self, write: &Entry, other: &Entry) -> Result<(), (u64, Box<Problem>)> {
        if write.by.block == other.by.block || self.is_ordered(write, other) || self.is_ordered(other, write)
        {
            return Ok(());
        }
        let detail = format!(
            "it writes global address {:#x}, which block {} {} at line {} in the same launch",
            write.bytes.start.max(other.bytes.start),
            other.by.block,
            if other.is_write { "also writes" } else { "reads" },
            other.by.line
        );
        let problem = FaultKind::Race.because(detail).by(write.by.thread as usize).at(write.by.line);
        Err((write.by.block, problem))
    }
}
