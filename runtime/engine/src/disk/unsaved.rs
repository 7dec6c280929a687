//! Lists the entries that a lease's work adds to the disk, with where their bytes lie on the device.
//!
//! They hold no page or slot. One that the cache gives to another use is copied out first, or else is lost.

use std::collections::HashSet;

use eitri_device::Place;
use eitri_ir::step::PAGE_TOKENS;

use super::Disk;
use super::entry::{HEADER_BYTES, Key, Label};
use crate::cache::{Cache, Lease, Role, Symbol};

pub struct Unsaved {
    pub key: Key,
    pub label: Label,
    /// Its page and its slot, as far as it has them, each with the generation in which it holds these tokens.
    pub places: Vec<(Place, u32)>,
    pub hidden: Vec<f32>,
}

impl Unsaved {
    /// Whether the next write to the device may overwrite it.
    pub fn is_evicted(&self, cache: &Cache) -> bool {
        self.places.iter().any(|&(place, generation)| cache.generation(place) != generation)
    }
}

impl Disk {
    /// Plans to save all that a later request could resume from `tokens`, which the lease is about to publish.
    pub fn plan_saving(&mut self, cache: &Cache, lease: &Lease, tokens: &[Symbol]) {
        // What the folder cannot hold together with all that comes before it would be of no use.
        let spare_bytes = self.max_bytes - (self.shape.tail_bytes + HEADER_BYTES);
        let most_pages = spare_bytes / (self.shape.page_bytes + HEADER_BYTES);
        let tokens =
            &tokens[..tokens.len().min(most_pages.saturating_add(1).saturating_mul(PAGE_TOKENS) - 1)];
        let snapshots: Vec<_> = lease.snapshots.iter().filter(|&&(at, _)| at <= tokens.len()).collect();
        let end = if cache.needs_snapshots {
            snapshots.iter().map(|&&(at, _)| at).max().unwrap_or(0)
        } else {
            tokens.len()
        };

        let root = self.shape.root;
        let mut parents = vec![root];
        for page in tokens[..end].chunks_exact(PAGE_TOKENS) {
            parents.push(parents[parents.len() - 1].followed_by(page));
        }
        let placed = |place: Place| (place, cache.generation(place));
        // This makes the entry for the tokens of one page, up to `len`.
        let entry = |page: usize, len: usize| {
            let own = &tokens[page * PAGE_TOKENS..len];
            let label = Label {
                root,
                parent: parents[page],
                tokens: own.into(),
                is_shared: false,
                worth: len as f32,
            };
            let places =
                if own.is_empty() { vec![] } else { vec![placed(Place::Page(lease.sequence().pages[page]))] };
            Unsaved { key: label.key(), label, places, hidden: vec![] }
        };

        let mut entries: Vec<Unsaved> =
            (0..end / PAGE_TOKENS).map(|page| entry(page, (page + 1) * PAGE_TOKENS)).collect();
        for &(at, ref snapshot) in snapshots {
            let mut tail = entry(at / PAGE_TOKENS, at);
            tail.label.is_shared = snapshot.role == Role::Shared;
            tail.label.worth = snapshot.worth;
            tail.places.push(placed(Place::Slot(snapshot.slot)));
            tail.hidden = snapshot.hidden.clone();
            entries.push(tail);
        }
        if !cache.needs_snapshots && !end.is_multiple_of(PAGE_TOKENS) {
            entries.push(entry(end / PAGE_TOKENS, end));
        }
        let mut planned: HashSet<Key> = self.unsaved.iter().map(|one| one.key).collect();
        entries.retain(|one| !self.index.contains(one.key) && planned.insert(one.key));
        self.unsaved.extend(entries);
    }

    pub fn forget_unsaved(&mut self) {
        self.unsaved.clear();
    }
}
