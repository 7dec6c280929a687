//! The prefix cache: which pages and snapshots hold which tokens, and which of them running requests lease.
//!
//! It only keeps the books. The engine does the copies that it asks for, before anything else.

mod budget;
mod evict;
mod lease;
mod pool;
mod symbol;
mod tree;

pub use budget::StateSizes;
use eitri_chat::Mark;
use eitri_device::{Capacity, Place};
use eitri_ir::step::{MAX_SNAPSHOTS, PAGE_TOKENS};
pub use evict::SUPERSEDED;
use lease::{Claims, PageCopy};
pub use lease::{Lease, Restore};
use pool::Pool;
pub use symbol::{Symbol, symbols};
use tree::{Node, NodeId, Tree};
pub use tree::{Role, Snapshot};

/// Fewer tokens than these are not worth a snapshot of their own, nor waiting for another request.
pub const MIN_SAVING: usize = 32;

pub struct Cache {
    capacity: Capacity,
    tree: Tree,
    slots: Pool,
    claims: Claims,
    /// Whether a sequence can be resumed only where it has a snapshot.
    pub needs_snapshots: bool,
    /// This clock counts requests.
    now: u64,
}

impl Cache {
    /// There must be a slot for each sequence, and a page more than the longest one needs.
    pub fn new(capacity: Capacity, needs_snapshots: bool) -> Self {
        Self {
            capacity,
            tree: Tree::new(capacity.pages),
            slots: Pool::new(capacity.slots),
            claims: Claims::new(capacity.pages),
            needs_snapshots,
            now: 0,
        }
    }

    pub fn emptied(&self) -> Self {
        Self::new(self.capacity, self.needs_snapshots)
    }

    /// How many of `tokens` a lease could resume from.
    pub fn resumable(&mut self, tokens: &[Symbol]) -> usize {
        let (path, _) = self.resumable_path(tokens);
        self.end_of(&path).end()
    }

    /// The nodes up to where `tokens` can be resumed, and how many of them the tree knows at all.
    fn resumable_path(&mut self, tokens: &[Symbol]) -> (Vec<NodeId>, usize) {
        let mut path = self.tree.descend(tokens);
        let matched = self.end_of(&path).end();
        if self.needs_snapshots {
            let last_snapshot = path.iter().rposition(|&id| self.tree.nodes[id].snapshot.is_some());
            path.truncate(1 + last_snapshot.unwrap_or(0));
        }
        (path, matched)
    }

    fn end_of(&self, path: &[NodeId]) -> &Node {
        &self.tree.nodes[path[path.len() - 1]]
    }

    /// Whether a new lease could have a slot.
    pub fn has_slot(&self) -> bool {
        self.slots.has_free() || self.tree.live().any(|(_, node)| node.snapshot.is_some())
    }

    /// Resumes as much of `prompt` as it can, but for the last token, whose logits are needed. The lease is
    /// promised pages for `room` tokens. There is none while other leases leave too little for that.
    pub fn begin(&mut self, prompt: &[Symbol], marks: &[Mark], room: usize) -> Option<(Lease, Restore)> {
        let (path, matched) = self.resumable_path(&prompt[..prompt.len() - 1]);
        let len = self.end_of(&path).end();
        let pages = self.tree.page_table(&path);
        let promised = room.div_ceil(PAGE_TOKENS) - pages.len();
        let copies_a_page = !len.is_multiple_of(PAGE_TOKENS);
        let newly_held = pages.iter().filter(|&&page| !self.claims.is_held(page)).count();
        if newly_held + usize::from(copies_a_page) + promised > self.claims.unclaimed() || !self.has_slot() {
            return None;
        }
        self.now += 1;
        self.claims.promised += promised;
        for &page in &pages {
            self.tree.pages.retain(page);
            self.claims.hold(page);
        }

        let mut wanted = marks.to_vec();
        wanted.retain(|mark| len < mark.len && mark.len < prompt.len());
        if matched >= len + MIN_SAVING && wanted.iter().all(|mark| mark.len != matched) {
            wanted.push(Mark { len: matched, is_shared: true });
        }
        let moves_on = wanted.iter().any(|mark| !mark.is_shared);
        self.note_use(&path, marks, moves_on);

        let mut restore = Restore::default();
        if let Some(snapshot) = &self.end_of(&path).snapshot {
            restore.slot = Some(snapshot.slot as usize);
            restore.hidden = snapshot.hidden.clone();
        }
        let slot = self.take_slot(f32::INFINITY).expect("there was a slot");
        let covered = if moves_on { 0 } else { len };
        let mut lease = Lease { len, pages, promised, slot, snapshots: vec![], covered, images: vec![] };
        if copies_a_page {
            restore.page_copy = Some(self.copy_last_page(&mut lease, &path));
        }
        if self.needs_snapshots {
            // The snapshot for the next turn comes first, in case slots are few.
            wanted.sort_by_key(|mark| mark.is_shared);
            for mark in wanted {
                self.plan_snapshot(&mut lease, mark);
            }
        }
        Some((lease, restore))
    }

    fn copy_last_page(&mut self, lease: &mut Lease, path: &[NodeId]) -> PageCopy {
        let to = self.take_page();
        let from = std::mem::replace(&mut lease.pages[lease.len / PAGE_TOKENS], to);
        self.tree.replace_page(path, from, to);
        self.release_page(from);
        PageCopy { from, to }
    }

    /// Gives the lease a slot for a snapshot, if that is worth more than one which the cache has.
    fn plan_snapshot(&mut self, lease: &mut Lease, Mark { len, is_shared }: Mark) {
        let worth = len as f32;
        if lease.snapshots.len() < MAX_SNAPSHOTS
            && let Some(slot) = self.take_slot(worth)
        {
            let role = if is_shared { Role::Shared } else { Role::Latest };
            lease.snapshots.push((len, Snapshot { slot, hidden: vec![], worth, role }));
        }
    }

    /// How many of a lease's first `shared` tokens another request can resume from, once the lease has run and
    /// published them. If the lease has yet to get there, it plans a snapshot where one is lacking.
    pub fn offer(&mut self, lease: &mut Lease, shared: usize) -> usize {
        if !self.needs_snapshots {
            return shared;
        }
        let last_snapshot = |lease: &Lease| {
            let places = lease.snapshots.iter().map(|&(at, _)| at);
            places.filter(|&at| at <= shared).max().unwrap_or(0)
        };
        if lease.len < shared && last_snapshot(lease) + MIN_SAVING <= shared {
            self.plan_snapshot(lease, Mark { len: shared, is_shared: true });
        }
        last_snapshot(lease)
    }

    /// Frees the slots of those of a lease's snapshots that lie after so many tokens as `is_unwanted` accepts.
    pub fn cancel_snapshots(&mut self, lease: &mut Lease, is_unwanted: impl Fn(usize) -> bool) {
        for (_, snapshot) in lease.snapshots.extract_if(.., |&mut (at, _)| is_unwanted(at)) {
            self.slots.release(snapshot.slot);
        }
    }

    /// Whether the lease can have pages for `len` tokens. It always can for as many as it was promised.
    pub fn can_reserve(&self, lease: &Lease, len: usize) -> bool {
        len.div_ceil(PAGE_TOKENS) <= lease.pages.len() + lease.promised + self.claims.unclaimed()
    }

    pub fn reserve(&mut self, lease: &mut Lease, len: usize) {
        assert!(self.can_reserve(lease, len), "other leases have the pages");
        while lease.pages.len() * PAGE_TOKENS < len {
            if lease.promised > 0 {
                lease.promised -= 1;
                self.claims.promised -= 1;
            }
            lease.pages.push(self.take_page());
        }
    }

    /// Makes the lease's own slot one more of its snapshots. The lease must run no further.
    pub fn close(&mut self, lease: &mut Lease, hidden: Vec<f32>) {
        let len = lease.len;
        if self.needs_snapshots && len > 0 {
            let reached = lease.snapshots.iter().map(|&(at, _)| at).filter(|&at| at <= len);
            let worth = (len - reached.fold(lease.covered, usize::max)) as f32;
            self.slots.retain(lease.slot);
            lease.snapshots.push((len, Snapshot { slot: lease.slot, hidden, worth, role: Role::Latest }));
        }
    }

    /// Lets other requests resume from the lease's `tokens`, and from the snapshots that it has reached.
    pub fn publish(&mut self, lease: &mut Lease, tokens: &[Symbol]) {
        for id in self.tree.insert(tokens, &lease.pages) {
            self.tree.nodes[id].last_used = self.now;
        }
        for (at, snapshot) in lease.snapshots.extract_if(.., |&mut (at, _)| at <= tokens.len()) {
            lease.covered = lease.covered.max(at);
            let path = self.tree.descend(&tokens[..at]);
            match &mut self.tree.nodes[path[path.len() - 1]].snapshot {
                Some(_) => self.slots.release(snapshot.slot),
                none => *none = Some(snapshot),
            }
        }
    }

    /// Ends a lease. Only what it has published stays.
    pub fn release(&mut self, mut lease: Lease) {
        self.cancel_snapshots(&mut lease, |_| true);
        for page in lease.pages {
            self.release_page(page);
        }
        self.claims.promised -= lease.promised;
        self.slots.release(lease.slot);
    }

    fn release_page(&mut self, page: u32) {
        self.tree.pages.release(page);
        self.claims.release(page);
    }

    /// How often a page or a slot has been taken. While that stays the same, so do the tokens that it holds.
    pub fn generation(&self, place: Place) -> u32 {
        match place {
            Place::Page(page) => self.tree.pages.generation(page),
            Place::Slot(slot) => self.slots.generation(slot),
        }
    }

    /// Whether every page and slot is free, in the tree or in one of `leases`, and is counted so.
    pub fn is_balanced(&self, leases: &[&Lease]) -> bool {
        let nodes = || self.tree.live().map(|(_, node)| node);
        let leased_pages = || leases.iter().flat_map(|lease| lease.pages.iter().copied());
        let mut claims = Claims::new(self.capacity.pages);
        leased_pages().for_each(|page| claims.hold(page));
        claims.promised = leases.iter().map(|lease| lease.promised).sum();

        let planned = leases.iter().flat_map(|lease| &lease.snapshots).map(|(_, snapshot)| snapshot);
        let snapshots = nodes().filter_map(|node| node.snapshot.as_ref()).chain(planned);
        let slots = snapshots.map(|snapshot| snapshot.slot).chain(leases.iter().map(|lease| lease.slot));
        claims == self.claims
            && self.tree.pages.is_held_by(nodes().flat_map(|node| node.pages.clone()).chain(leased_pages()))
            && self.slots.is_held_by(slots)
    }
}
