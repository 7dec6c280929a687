//! Moves entries between the device and the disk cache, a little at a time.
//!
//! A payload is a page of the model and then of any MTP layer. A tail's has a page only if it has tokens, and
//! goes on with the state slot and the last hidden vector if the model needs snapshots.

use std::time::{Duration, Instant};

use anyhow::Result;
use eitri_device::Place;
use eitri_ir::step::{Output, PAGE_TOKENS};

use super::entry::Key;
use super::index::Found;
use super::unsaved::Unsaved;
use super::{Disk, DiskOptions, Shape};
use crate::cache::Symbol;
use crate::draft::Backlog;
use crate::engine::{Engine, State};
use crate::sizing::Sizing;

/// Saving pauses while this much waits in the host's memory to be written.
const BUFFER_BYTES: usize = 64 << 20;
/// Entries that are about to be overwritten may raise that to this much. Beyond it they are lost.
const RESCUE_BYTES: usize = 512 << 20;
/// An idle engine waits this long for the disk, before it looks for requests again.
const IDLE_PATIENCE: Duration = Duration::from_millis(2);
/// A tick of loading takes about as long as a small prefill chunk.
const LOADING_TIME: Duration = Duration::from_millis(50);
/// It is quicker to compute this many tokens than to read a tail.
const FEW_TOKENS: usize = 8;

/// The way from what memory had of a sequence to what the disk has.
pub struct Load {
    pub len: usize,
    keys: Vec<Key>,
    /// The page that is read next, which is also its entry's place in `keys`.
    next: usize,
}

impl Engine {
    pub(crate) fn open_disk(&mut self, options: &DiskOptions, sizing: &Sizing) -> Result<()> {
        let hidden_bytes = self.program.width(Output::Hidden) * size_of::<f32>();
        let shape = Shape {
            root: Key::root(self.device.artifact.checksum(), self.drafter.mtp.is_some()),
            page_bytes: sizing.states.page,
            tail_bytes: sizing.states.page + sizing.states.slot + hidden_bytes,
            hidden_bytes,
        };
        self.disk = Some(Disk::open(options, shape)?);
        Ok(())
    }

    /// Copies entries out for about `time`, and at least one if the disk is ready for it.
    pub(crate) fn save_for(&mut self, time: Duration) {
        let started = Instant::now();
        while self.save_next(BUFFER_BYTES, Duration::ZERO) && started.elapsed() < time {}
    }

    /// Says whether anything was left to copy out or to write.
    pub(crate) fn save_a_little(&mut self) -> bool {
        let is_left = self.disk.as_ref().is_some_and(|disk| disk.usage().unsaved > 0);
        if is_left && !self.save_next(BUFFER_BYTES, Duration::ZERO) {
            self.save_next(BUFFER_BYTES, IDLE_PATIENCE);
        }
        is_left
    }

    /// Says whether it copied an entry out, after waiting up to `patience` for a write to end.
    fn save_next(&mut self, buffer_bytes: usize, patience: Duration) -> bool {
        let Some(disk) = &mut self.disk else { return false };
        disk.collect_writes(patience);
        let has_room = disk.folder.buffered_bytes < buffer_bytes;
        let Some(next) = disk.unsaved.pop_front_if(|_| has_room) else { return false };
        self.save(next);
        true
    }

    /// Copies out the unsaved entries whose page or slot the cache has just given to another use. Those before
    /// them go too, since an entry is of no use without the ones that it follows.
    pub(crate) fn rescue_unsaved(&mut self) {
        let Some(disk) = &self.disk else { return };
        let Some(last) = disk.unsaved.iter().rposition(|one| one.is_evicted(&self.cache)) else { return };
        let has_saved_all = (0..=last).all(|_| self.save_next(RESCUE_BYTES, Duration::ZERO));
        if !has_saved_all && let Some(disk) = &mut self.disk {
            disk.unsaved.retain(|one| !one.is_evicted(&self.cache));
        }
    }

    fn save(&mut self, Unsaved { label, places, hidden, .. }: Unsaved) {
        let mut payload = vec![];
        let copied = places.iter().try_for_each(|&(place, _)| {
            self.programs().try_for_each(|program| program.read(place, &mut payload))
        });
        payload.extend(bytemuck::cast_slice::<f32, u8>(&hidden));
        // A device that fails here fails the next step too, which reports it.
        if let (Ok(()), Some(disk)) = (copied, &mut self.disk) {
            disk.write(label, payload);
        }
    }

    /// There is nothing to load unless the disk has more of `tokens` than the `in_memory` that were restored.
    pub(crate) fn plan_loading(&self, tokens: &[Symbol], in_memory: usize) -> Option<Load> {
        let disk = self.disk.as_ref()?;
        let Found { len, keys } = disk.index.find(disk.shape.root, tokens, self.cache.needs_snapshots);
        (len > in_memory + FEW_TOKENS).then_some(Load { len, keys, next: in_memory / PAGE_TOKENS })
    }

    /// Reads some entries into a lease, and returns what is left to do. Only the last one advances the lease,
    /// so after a bad file the sequence can still go on from what memory had.
    pub(crate) fn load_some(
        &mut self,
        mut load: Load,
        state: &mut State,
        tokens: &[Symbol],
    ) -> Result<Option<Load>> {
        let started = Instant::now();
        self.reserve(&mut state.lease, load.len);
        let sequence = state.lease.sequence();
        while let Some(disk) = &mut self.disk
            && started.elapsed() < LOADING_TIME
        {
            let Some(payload) = disk.read(load.keys[load.next]) else {
                // The later files are written anew, or else further damage would come to light one file a turn.
                for &key in &load.keys[load.next..] {
                    disk.delete(key);
                }
                return Ok(self.plan_loading(tokens, state.lease.len));
            };
            let mut bytes = &payload[..];
            if load.next * PAGE_TOKENS < load.len {
                self.write(Place::Page(sequence.pages[load.next]), &mut bytes)?;
            }
            load.next += 1;
            if load.next == load.keys.len() {
                self.write(Place::Slot(sequence.slot as u32), &mut bytes)?;
                state.backlog = Backlog::after(load.len, bytemuck::pod_collect_to_vec(bytes));
                state.lease.len = load.len;
                self.cache.cancel_snapshots(&mut state.lease, |at| at <= load.len);
                return Ok(None);
            }
        }
        Ok(Some(load))
    }

    fn write(&mut self, place: Place, bytes: &mut &[u8]) -> Result<()> {
        self.programs().try_for_each(|program| program.write(place, bytes))
    }
}
