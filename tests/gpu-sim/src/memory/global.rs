//! Device memory.
//!
//! Each allocation has a vast window of addresses to itself, which is never reused, so an overrun
//! or a use after free cannot land in another. No address is a valid host pointer.

use std::ops::{AddAssign, Range};

use serde::{Deserialize, Serialize};

use super::Plain;
use super::bits::Marks;
use crate::fault::{Checked, FaultKind};

const FIRST_ADDRESS: u64 = 1 << 62;
const WINDOW_BITS: u32 = 38;
/// Allocations are aligned no better than the driver promises, and start just below 4 GiB to catch 32-bit
/// arithmetic.
const START_IN_WINDOW: u64 = (1 << 32) - 256;

/// The global memory that one launch moved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    #[serde(flatten)]
    pub all: Traffic,
    /// The size of each allocation that it touched, and that one's share.
    pub allocations: Vec<(usize, Traffic)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub distinct_bytes_read: usize,
    pub distinct_bytes_written: usize,
    /// Every load by every thread and copy, repeats included.
    pub total_bytes_loaded: usize,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.distinct_bytes_read += other.distinct_bytes_read;
        self.distinct_bytes_written += other.distinct_bytes_written;
        self.total_bytes_loaded += other.total_bytes_loaded;
    }
}

struct Allocation {
    memory: Plain,
    /// These mark the bytes that the current launch has read and written.
    read: Marks,
    written: Marks,
    bytes_loaded: usize,
    is_touched: bool,
}

pub struct Global {
    allocations: Vec<Option<Allocation>>,
    free_bytes: usize,
    touched: Vec<usize>,
}

fn split(address: u64) -> (usize, u64) {
    let relative = address.wrapping_sub(FIRST_ADDRESS);
    ((relative >> WINDOW_BITS) as usize, (relative & ((1 << WINDOW_BITS) - 1)).wrapping_sub(START_IN_WINDOW))
}

impl Global {
    pub(crate) fn new(bytes: usize) -> Self {
        Self { allocations: vec![], free_bytes: bytes, touched: vec![] }
    }

    pub fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    /// Returns `None` if the device, or the host that stands in for it, lacks the room.
    pub fn allocate(&mut self, bytes: usize) -> Option<u64> {
        let left = self.free_bytes.checked_sub(bytes)?;
        Vec::<u8>::new().try_reserve_exact(bytes).ok()?;
        self.free_bytes = left;
        self.allocations.push(Some(Allocation {
            memory: Plain::new("a global allocation", bytes),
            read: Marks::new(bytes),
            written: Marks::new(bytes),
            bytes_loaded: 0,
            is_touched: false,
        }));
        Some(FIRST_ADDRESS + ((self.allocations.len() as u64 - 1) << WINDOW_BITS) + START_IN_WINDOW)
    }

    pub fn upload(&mut self, bytes: &[u8]) -> Option<u64> {
        self.allocate(bytes.len()).filter(|&address| self.write(address, bytes).is_ok())
    }

    /// Whether `address` was the start of an allocation.
    pub fn free(&mut self, address: u64) -> bool {
        let (index, offset) = split(address);
        let freed = self.allocations.get_mut(index).filter(|_| offset == 0).and_then(Option::take);
        freed.map(|allocation| self.free_bytes += allocation.memory.len()).is_some()
    }

    #[inline]
    fn find(&mut self, address: u64) -> Checked<(&mut Allocation, u64)> {
        let (index, offset) = split(address);
        match self.allocations.get_mut(index) {
            Some(Some(allocation)) => Ok((allocation, offset)),
            Some(None) => {
                Err(FaultKind::OutOfBounds.because(format!("global address {address:#x} was freed")))
            }
            None => {
                Err(FaultKind::OutOfBounds
                    .because(format!("global address {address:#x} is in no allocation")))
            }
        }
    }

    pub(crate) fn check(&mut self, address: u64, len: usize) -> Checked<()> {
        self.find(address).and_then(|(allocation, offset)| allocation.memory.range(offset, len)).map(drop)
    }

    /// Reads bytes for the host. They must all have been written.
    pub fn read(&mut self, address: u64, len: usize) -> Checked<&[u8]> {
        self.find(address).and_then(|(allocation, offset)| allocation.memory.read(offset, len))
    }

    /// Writes bytes for the host.
    pub fn write(&mut self, address: u64, data: &[u8]) -> Checked<()> {
        self.find(address).and_then(|(allocation, offset)| allocation.memory.write(offset, data))
    }

    /// A copy for the host, which may rightly include padding that nothing wrote.
    pub(crate) fn download(&mut self, address: u64, len: usize) -> Checked<Vec<u8>> {
        self.find(address).and_then(|(allocation, offset)| Ok(allocation.memory.snapshot(offset, len)?.0))
    }

    /// What was unwritten in the source is unwritten in the copy.
    pub(crate) fn copy(&mut self, to: u64, from: u64, len: usize) -> Checked<()> {
        // A large copy goes in pieces, so that it needs no second copy of the whole.
        const PIECE_BYTES: usize = 64 << 10;
        for done in (0..len).step_by(PIECE_BYTES) {
            let (source, offset) = self.find(from + done as u64)?;
            let (bytes, gaps) = source.memory.snapshot(offset, PIECE_BYTES.min(len - done))?;
            let (target, offset) = self.find(to + done as u64)?;
            target.memory.write(offset, &bytes)?;
            for gap in gaps {
                target.memory.forget(offset as usize + gap);
            }
        }
        Ok(())
    }

    /// Reads bytes for a kernel, and counts them.
    pub(crate) fn load(&mut self, address: u64, len: usize) -> Checked<&[u8]> {
        let (allocation, offset) = self.touch(address)?;
        allocation.read.set(allocation.memory.range(offset, len)?);
        allocation.bytes_loaded += len;
        allocation.memory.read(offset, len)
    }

    /// Writes bytes for a kernel, and counts them.
    pub(crate) fn store(&mut self, address: u64, data: &[u8]) -> Checked<()> {
        let (allocation, offset) = self.touch(address)?;
        allocation.written.set(allocation.memory.range(offset, data.len())?);
        allocation.memory.write(offset, data)
    }

    /// Finds an allocation, and notes that the current launch uses it.
    #[inline]
    fn touch(&mut self, address: u64) -> Checked<(&mut Allocation, u64)> {
        let (allocation, _) = self.find(address)?;
        if !allocation.is_touched {
            allocation.is_touched = true;
            self.touched.push(split(address).0);
        }
        self.find(address)
    }

    /// Whether any of these bytes was.
    pub(crate) fn was_stored_in_this_launch(&mut self, bytes: Range<u64>) -> bool {
        let len = (bytes.end - bytes.start) as usize;
        self.find(bytes.start).is_ok_and(|(allocation, offset)| {
            allocation.memory.range(offset, len).is_ok_and(|range| allocation.written.bits.has_any(range))
        })
    }

    /// Ends a launch.
    pub(crate) fn take_counters(&mut self) -> Counters {
        self.touched.sort_unstable();
        let mut counters = Counters::default();
        for index in self.touched.drain(..) {
            let Some(Allocation { memory, read, written, bytes_loaded, is_touched }) =
                &mut self.allocations[index]
            else {
                continue;
            };
            let distinct_bytes_read = read.clear();
            let distinct_bytes_written = written.clear();
            let traffic = Traffic {
                distinct_bytes_read,
                distinct_bytes_written,
                total_bytes_loaded: std::mem::take(bytes_loaded),
            };
            *is_touched = false;
            counters.all += traffic;
            counters.allocations.push((memory.len(), traffic));
        }
        counters
    }
}
