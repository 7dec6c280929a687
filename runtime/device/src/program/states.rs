//! Copies pages and state slots: within the device, and to and from the host.

use std::ops::Range;

use anyhow::{Result, ensure};
use eitri_ir::artifact::StateLayout;

use super::{Part, Program};

/// A page or a slot, each of which has a part in every state of its kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Page(u32),
    Slot(u32),
}

impl Place {
    /// Its bytes in a state, if that is of its kind.
    fn within(self, layout: StateLayout) -> Option<Range<usize>> {
        let (start, len) = match (self, layout) {
            (Self::Page(page), StateLayout::Paged { page_bytes }) => (page as usize * page_bytes, page_bytes),
            (Self::Slot(slot), StateLayout::Slotted { log_bytes, slot_bytes }) => {
                (log_bytes + slot as usize * slot_bytes, slot_bytes)
            }
            _ => return None,
        };
        Some(start..start + len)
    }
}

/// A copy between slots that has been put off. A chain that starts from the source makes it needless.
#[derive(Clone, Copy)]
pub(super) struct Restore {
    pub slot: usize,
    pub source: usize,
}

impl Restore {
    /// Whether a step fills the slot, and leaves the source alone.
    pub fn can_fold_into(self, parts: &[Part]) -> bool {
        let writes_source = |Part { sequence, step }: &Part| {
            sequence.slot == self.source
                || step.snapshots.iter().any(|snapshot| snapshot.slot as usize == self.source)
        };
        let fills_slot = |Part { sequence, step }: &Part| sequence.slot == self.slot && !step.is_tree;
        parts.iter().any(fills_slot) && !parts.iter().any(writes_source)
    }
}

impl Program {
    /// Whether there is state that, unlike a KV cache, cannot be cut back to an earlier position.
    pub fn has_slots(&self) -> bool {
        self.entry.states.iter().any(|layout| matches!(layout, StateLayout::Slotted { .. }))
    }

    /// Fills a slot from another, or with the state of an empty sequence.
    pub fn set_slot(&mut self, slot: usize, source: Option<usize>) -> Result<()> {
        self.check_slot(slot.max(source.unwrap_or(0)))?;
        if source == Some(slot) {
            return Ok(());
        }
        self.settle()?;
        match source {
            // Kernels that defer commits also read a segment's source slot.
            Some(source) if !self.entry.deferred_commit.is_empty() => {
                self.restore = Some(Restore { slot, source });
                Ok(())
            }
            _ => self.fill(Place::Slot(slot as u32), source.map(|source| Place::Slot(source as u32))),
        }
    }

    /// Starts all that has been put off, so that each slot holds its state.
    pub fn settle(&mut self) -> Result<()> {
        if let Some(Restore { slot, source }) = self.restore.take() {
            self.fill(Place::Slot(slot as u32), Some(Place::Slot(source as u32)))?;
        }
        self.finish_commit()
    }

    pub fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        self.check_place(Place::Page(from.max(to)))?;
        self.fill(Place::Page(to), Some(Place::Page(from)))
    }

    /// Appends the bytes of a page or a slot to `out`. On a GPU it waits for them.
    pub fn read(&mut self, place: Place, out: &mut Vec<u8>) -> Result<()> {
        self.prepare(place)?;
        for (state, &layout) in self.entry.states.iter().enumerate() {
            if let Some(range) = place.within(layout) {
                self.executor.read_state(state, range, out)?;
            }
        }
        Ok(())
    }

    /// Fills a page or a slot with what [`Program::read`] gave, which it takes from the front of `bytes`.
    pub fn write(&mut self, place: Place, bytes: &mut &[u8]) -> Result<()> {
        self.prepare(place)?;
        for (state, &layout) in self.entry.states.iter().enumerate() {
            let Some(range) = place.within(layout) else { continue };
            ensure!(range.len() <= bytes.len(), "there are too few bytes for {place:?}");
            let (own, rest) = bytes.split_at(range.len());
            self.executor.write_state(state, range.start, own)?;
            *bytes = rest;
        }
        Ok(())
    }

    fn fill(&mut self, place: Place, source: Option<Place>) -> Result<()> {
        for (state, &layout) in self.entry.states.iter().enumerate() {
            let Some(range) = place.within(layout) else { continue };
            let source = source.and_then(|source| source.within(layout));
            self.executor.fill_state(state, range, source.map(|source| source.start))?;
        }
        Ok(())
    }

    /// Writes part of a state that all sequences share.
    pub(crate) fn write_shared(&mut self, state: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        let fits = matches!(self.entry.states.get(state), Some(&StateLayout::Shared { bytes: len }) if offset + bytes.len() <= len);
        ensure!(fits, "the artifact's state {state} cannot take {} bytes at {offset}", bytes.len());
        self.executor.write_state(state, offset, bytes)
    }

    pub(crate) fn note_listed(&mut self, place: usize, token: u32) {
        self.executor.note_listed(place, token);
    }

    pub(super) fn check_slot(&self, slot: usize) -> Result<()> {
        ensure!(slot < self.capacity.slots, "there is no state slot {slot}");
        Ok(())
    }

    /// Checks a place, and brings it up to date.
    fn prepare(&mut self, place: Place) -> Result<()> {
        self.check_place(place)?;
        if let Place::Slot(_) = place { self.settle() } else { Ok(()) }
    }

    fn check_place(&self, place: Place) -> Result<()> {
        match place {
            Place::Page(page) => ensure!((page as usize) < self.capacity.pages, "there is no page {page}"),
            Place::Slot(slot) => self.check_slot(slot as usize)?,
        }
        Ok(())
    }
}
