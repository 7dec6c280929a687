//! Tensor memory: 128 lanes of 512 words, allocated by columns.

use std::fmt;
use std::ops::Range;

use super::history::{Access, History};
use crate::fault::{Checked, FaultKind, require};

pub const TMEM_LANES: usize = 128;
const COLUMNS: usize = 512;
const MIN_COLUMNS: usize = 32;
/// No instruction tells these lanes apart, so they share each column's history.
pub const LANE_GROUP: usize = 16;

#[derive(Clone, Copy)]
struct Place {
    lane: usize,
    column: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tensor memory at lane {}, column {}", self.lane, self.column)
    }
}

struct Allocation {
    columns: Range<usize>,
    thread: usize,
    line: u32,
}

/// It takes no room until the first allocation.
#[derive(Default)]
pub struct TensorMemory {
    words: Vec<u32>,
    histories: Vec<History>,
    allocations: Vec<Allocation>,
    last_size: Option<usize>,
    pub is_relinquished: bool,
}

impl TensorMemory {
    /// Takes the highest free columns, so that a kernel cannot get by assuming column 0.
    pub fn allocate(&mut self, count: usize, thread: usize, line: u32) -> Checked<usize> {
        let is_valid = count.is_power_of_two() && (MIN_COLUMNS..=COLUMNS).contains(&count);
        require!(
            is_valid,
            Undefined,
            "{count} columns is not a power of two from {MIN_COLUMNS} to {COLUMNS}"
        );
        require!(!self.is_relinquished, Undefined, "the block gave up its permit to allocate");
        require!(
            self.last_size.is_none_or(|last| count <= last),
            Undefined,
            "an allocation may not be larger than the one before"
        );
        let is_free = |&start: &usize| {
            self.allocations
                .iter()
                .all(|other| other.columns.end <= start || start + count <= other.columns.start)
        };
        let start = (0..COLUMNS).step_by(count).rfind(is_free);
        let start = start.ok_or_else(|| {
            FaultKind::Deadlock.because(format!("it waits for {count} columns that its own block holds"))
        })?;
        self.words.resize(TMEM_LANES * COLUMNS, 0);
        self.histories.resize_with(TMEM_LANES / LANE_GROUP * COLUMNS, History::default);
        self.allocations.push(Allocation { columns: start..start + count, thread, line });
        self.last_size = Some(count);
        Ok(start)
    }

    pub fn free(&mut self, access: &Access, columns: Range<usize>) -> Checked<()> {
        let index = self.allocations.iter().position(|allocation| allocation.columns == columns);
        let index = index.ok_or_else(|| {
            FaultKind::Undefined.because(format!("columns {columns:?} are not an allocation"))
        })?;
        self.visit(0..TMEM_LANES, columns, |history, place| {
            std::mem::take(history).write(access, place, |_| false)
        })?;
        self.allocations.remove(index);
        Ok(())
    }

    pub fn check_all_freed(&self) -> Checked<()> {
        let Some(Allocation { columns, thread, line }) = self.allocations.first() else { return Ok(()) };
        let detail = format!("the block ended without tcgen05.dealloc of these {} columns", columns.len());
        Err(FaultKind::LeakedTensorMemory.because(detail).by(*thread).at(*line))
    }

    pub fn check_read(&mut self, access: &Access, lanes: Range<usize>, columns: Range<usize>) -> Checked<()> {
        self.visit(lanes, columns, |history, place| history.read(access, place))
    }

    /// `is_repeat` says that the write changes nothing, as when two warps store the same scales.
    pub fn check_write(
        &mut self,
        access: &Access,
        lanes: Range<usize>,
        columns: Range<usize>,
        is_repeat: bool,
    ) -> Checked<()> {
        self.visit(lanes, columns, |history, place| {
            history.write(access, place, |earlier| is_repeat && earlier.agent == access.stamp.agent)
        })
    }

    pub fn check_accumulate(
        &mut self,
        access: &Access,
        lanes: Range<usize>,
        columns: Range<usize>,
        reads: bool,
    ) -> Checked<()> {
        self.visit(lanes, columns, |history, place| history.accumulate(access, place, reads))
    }

    pub fn check_bounds(&self, lanes: &Range<usize>, columns: &Range<usize>) -> Checked<()> {
        let is_allocated =
            |column: usize| self.allocations.iter().any(|allocation| allocation.columns.contains(&column));
        let is_inside = lanes.end <= TMEM_LANES
            && columns.clone().step_by(MIN_COLUMNS).chain([columns.end - 1]).all(is_allocated);
        require!(
            is_inside,
            OutOfBounds,
            "lanes {lanes:?}, columns {columns:?} of tensor memory are not allocated"
        );
        require!(
            lanes.start.is_multiple_of(LANE_GROUP),
            Misaligned,
            "lane {} of tensor memory is not a multiple of {LANE_GROUP}",
            lanes.start
        );
        Ok(())
    }

    /// The words of one lane. The caller checks the access.
    pub fn lane(&mut self, lane: usize) -> &mut [u32] {
        &mut self.words[lane * COLUMNS..][..COLUMNS]
    }

    fn visit(
        &mut self,
        lanes: Range<usize>,
        columns: Range<usize>,
        mut check: impl FnMut(&mut History, Place) -> Checked<()>,
    ) -> Checked<()> {
        self.check_bounds(&lanes, &columns)?;
        for lane in lanes.step_by(LANE_GROUP) {
            for column in columns.clone() {
                check(&mut self.histories[lane / LANE_GROUP * COLUMNS + column], Place { lane, column })?;
            }
        }
        Ok(())
    }
}
