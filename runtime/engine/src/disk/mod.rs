//! The cache on disk, through which a conversation outlives a restart or an eviction.
//!
//! This module keeps the books: what the folder holds, and what has yet to be copied out of the device.
//! `transfer` moves the bytes. No fault of the disk fails a request; it only costs the reuse.

mod entry;
mod folder;
mod index;
mod transfer;
mod unsaved;

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use eitri_chat::Mark;
use eitri_ir::human_bytes;
use entry::{HEADER_BYTES, Key, Label, Unusable};
use folder::{Folder, Written};
use index::{Index, Known};
pub use transfer::Load;
use unsaved::Unsaved;

use crate::cache::{SUPERSEDED, Symbol};

/// A full folder is emptied by this share of its size, so that the choice of entries is seldom made.
const HEADROOM_SHARE: usize = 16;

#[derive(Clone, Debug)]
pub struct DiskOptions {
    pub folder: PathBuf,
    pub max_bytes: usize,
}

#[derive(Clone, Copy, Default)]
pub struct DiskUse {
    pub bytes: usize,
    /// The entries that a kill would lose.
    pub unsaved: usize,
    /// The files that could not be read or written.
    pub faults: usize,
}

/// What one artifact's entries are like.
#[derive(Clone, Copy)]
struct Shape {
    root: Key,
    page_bytes: usize,
    /// The most that a tail holds: a page, a slot and a hidden vector.
    tail_bytes: usize,
    hidden_bytes: usize,
}

impl Shape {
    /// A tail has a page unless it has no tokens, and a hidden vector if an MTP layer needs one.
    fn admits(self, label: &Label, payload_bytes: usize) -> bool {
        if !label.is_tail() {
            return payload_bytes == self.page_bytes;
        }
        let most = self.tail_bytes - if label.tokens.is_empty() { self.page_bytes } else { 0 };
        [most, most - self.hidden_bytes].contains(&payload_bytes)
    }
}

pub struct Disk {
    shape: Shape,
    max_bytes: usize,
    folder: Folder,
    index: Index,
    /// These have yet to be copied out of the device. Each comes after its parent.
    unsaved: VecDeque<Unsaved>,
    faults: usize,
    // A disk that fails once will fail again, so each kind of fault is logged once.
    read_warning: Once,
    write_warning: Once,
}

impl Disk {
    fn open(DiskOptions { folder: path, max_bytes }: &DiskOptions, shape: Shape) -> Result<Self> {
        let least = shape.tail_bytes + HEADER_BYTES;
        ensure!(
            least <= *max_bytes,
            "--cache-disk is {}, and one entry of this model takes {}; raise it",
            human_bytes(*max_bytes),
            human_bytes(least)
        );
        let (folder, contents) = Folder::open(path).with_context(|| {
            format!("cannot use {} for the cache; choose another --cache-dir", path.display())
        })?;
        let mut disk = Self {
            shape,
            max_bytes: *max_bytes,
            folder,
            index: Index::default(),
            unsaved: VecDeque::new(),
            faults: 0,
            read_warning: Once::new(),
            write_warning: Once::new(),
        };
        let mut foreign = 0;
        for (key, mut known) in contents.entries {
            if known.label.root != shape.root {
                known.label.worth = 0.0;
                foreign += 1;
            } else if !shape.admits(&known.label, known.file_bytes - known.label.header_bytes()) {
                disk.give_up(key, Unusable::Damaged);
                continue;
            }
            disk.index.insert(key, known);
        }
        if foreign > 0 {
            log::warn!(
                "{} has {foreign} files of another artifact, another --draft or a newer Eitri, which are deleted as room is needed; give each model its own --cache-dir",
                path.display()
            );
        }
        for (key, reason) in contents.unusable {
            disk.give_up(key, reason);
        }
        disk.make_room(0, shape.root);
        Ok(disk)
    }

    pub fn usage(&self) -> DiskUse {
        DiskUse {
            bytes: self.index.used_bytes,
            unsaved: self.unsaved.len() + self.folder.unreported,
            faults: self.faults,
        }
    }

    /// Makes the tails that a conversation has moved past the first to go. `tokens` are those that its turn ran.
    pub fn supersede(&mut self, tokens: &[Symbol], marks: &[Mark]) {
        let next_turn = marks.iter().filter(|mark| !mark.is_shared && mark.len <= tokens.len());
        let Some(passed) = next_turn.map(|mark| mark.len.saturating_sub(1)).max() else { return };
        for (key, len) in self.index.tails_along(self.shape.root, &tokens[..passed]) {
            let Some(Known { label, last_used, .. }) = self.index.get_mut(key) else { continue };
            if label.is_shared {
                // It is in use, even while memory serves it.
                *last_used = SystemTime::now();
            } else {
                label.worth = label.worth.min(len as f32 * SUPERSEDED);
            }
        }
    }

    fn read(&mut self, key: Key) -> Option<Arc<Vec<u8>>> {
        let known = self.index.get_mut(key)?;
        known.last_used = SystemTime::now();
        if let Some(payload) = known.unwritten.upgrade() {
            return Some(payload);
        }
        self.folder.read(key).map(Arc::new).map_err(|reason| self.give_up(key, reason)).ok()
    }

    fn give_up(&mut self, key: Key, reason: Unusable) {
        self.faults += 1;
        self.read_warning.call_once(|| {
            log::warn!(
                "cannot use the cache's file {}: {reason}; such files are deleted, and their tokens are computed again",
                self.folder.path.join(key.file_name()).display()
            );
        });
        self.delete(key);
    }

    fn delete(&mut self, key: Key) {
        self.index.remove(key);
        self.folder.delete(key);
    }

    fn write(&mut self, label: Label, payload: Vec<u8>) {
        let file_bytes = label.header_bytes() + payload.len();
        if self.make_room(file_bytes, label.parent) {
            let payload = Arc::new(payload);
            let unwritten = Arc::downgrade(&payload);
            let known = Known { label: label.clone(), file_bytes, last_used: SystemTime::now(), unwritten };
            self.index.insert(label.key(), known);
            self.folder.write(label, payload);
        }
    }

    /// Says whether a file of `bytes` now fits. It keeps that file's `parent`, and all that unsaved entries follow.
    fn make_room(&mut self, bytes: usize, parent: Key) -> bool {
        let fits = |disk: &Self| disk.index.used_bytes + bytes <= disk.max_bytes;
        if !fits(self) {
            let needed: HashSet<Key> =
                self.unsaved.iter().map(|one| one.label.parent).chain([parent]).collect();
            let goal = (self.max_bytes - self.max_bytes / HEADROOM_SHARE).saturating_sub(bytes);
            for key in self.index.shrink(goal, &needed) {
                self.folder.delete(key);
            }
        }
        fits(self)
    }

    /// Takes note of the writes that have ended, after waiting up to `patience` for the first.
    fn collect_writes(&mut self, mut patience: Duration) {
        while let Some(Written { key, result, .. }) = self.folder.next_written(std::mem::take(&mut patience))
        {
            let Err(error) = result else { continue };
            self.index.remove(key);
            self.faults += 1;
            self.write_warning.call_once(|| {
                log::warn!(
                    "cannot write the cache to {}: {error}; serving goes on, and what is not saved is computed again; make room there, lower --cache-disk, or choose another --cache-dir",
                    self.folder.path.display()
                );
            });
        }
    }
}
