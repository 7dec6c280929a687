//! The prefix cache: which pages and snapshots hold which tokens, and what to give up for room.
//!
//! It only keeps the books. The engine does the copies that it asks for, before anything else.

mod budget;
mod pool;
mod tree;

pub use budget::StateSizes;
use eitri_chat::Mark;
use eitri_ir::step::{MAX_SNAPSHOTS, PAGE_TOKENS};
use pool::Pool;
use tree::{Node, NodeId, Role, Snapshot, Tree};

use eitri_device::{Capacity, Sequence};

/// A branch that is seen this far past a snapshot earns one of its own.
const MIN_BRANCH_TOKENS: usize = 32;
/// A snapshot keeps this share of its worth once its conversation has a later one.
const SUPERSEDED: f32 = 1.0 / 256.0;

/// The pages and slots that one running request holds.
pub struct Lease {
    /// The tokens that its state holds so far.
    pub tokens: Vec<u32>,
    pages: Vec<u32>,
    slot: u32,
    /// The snapshots for prefill to take, each after so many tokens.
    pub snapshots: Vec<(usize, Snapshot)>,
    /// The tree's nodes that it starts from, which are the last to be given up.
    path: Vec<NodeId>,
    /// The tokens that an older snapshot covers, if that one stays worth keeping. A new one saves only the rest.
    covered: usize,
}

impl Lease {
    pub fn sequence(&self) -> Sequence<'_> {
        Sequence { pages: &self.pages, slot: self.slot as usize }
    }
}

/// The copies that bring a new lease's state up to its cached tokens.
#[derive(Default)]
pub struct Restore {
    /// The snapshot's slot, or `None` for the state of no tokens.
    pub slot: Option<usize>,
    pub hidden: Vec<f32>,
    pub page_copy: Option<PageCopy>,
}

/// A lease that resumes inside a page writes to a copy of that page.
#[derive(Clone, Copy)]
pub struct PageCopy {
    pub from: u32,
    pub to: u32,
}

pub struct Cache {
    tree: Tree,
    slots: Pool,
    /// Whether a sequence can be resumed only where it has a snapshot.
    needs_snapshots: bool,
    /// This clock counts requests.
    now: u64,
}

impl Cache {
    /// There must be a slot, and a page more than the longest sequence needs.
    pub fn new(capacity: Capacity, needs_snapshots: bool) -> Self {
        Self { tree: Tree::new(capacity.pages), slots: Pool::new(capacity.slots), needs_snapshots, now: 0 }
    }

    pub fn emptied(&self) -> Self {
        Self::new(
            Capacity { pages: self.tree.pages.size(), slots: self.slots.size(), sequences: 1 },
            self.needs_snapshots,
        )
    }

    /// Resumes as much of `prompt` as it can, but for the last token, whose logits are needed.
    pub fn begin(&mut self, prompt: &[u32], marks: &[Mark]) -> (Lease, Restore) {
        self.now += 1;
        let mut path = self.tree.descend(&prompt[..prompt.len() - 1]);
        let matched = self.end_of(&path).end();
        if self.needs_snapshots {
            let last_snapshot = path.iter().rposition(|&id| self.tree.nodes[id].snapshot.is_some());
            path.truncate(1 + last_snapshot.unwrap_or(0));
        }
        let len = self.end_of(&path).end();
        let pages = self.tree.page_table(&path);
        for &page in &pages {
            self.tree.pages.retain(page);
        }

        let mut wanted = marks.to_vec();
        wanted.retain(|mark| len < mark.len && mark.len < prompt.len());
        if matched >= len + MIN_BRANCH_TOKENS && wanted.iter().all(|mark| mark.len != matched) {
            wanted.push(Mark { len: matched, is_shared: true });
        }
        let moves_on = wanted.iter().any(|mark| !mark.is_shared);
        self.note_use(&path, marks, moves_on);

        let mut restore = Restore::default();
        if let Some(snapshot) = &self.end_of(&path).snapshot {
            restore.slot = Some(snapshot.slot as usize);
            restore.hidden = snapshot.hidden.clone();
        }
        let slot = self.take_slot(f32::INFINITY).expect("no other lease holds a slot");
        let covered = if moves_on { 0 } else { len };
        let mut lease = Lease { tokens: prompt[..len].into(), pages, slot, snapshots: vec![], path, covered };
        if !len.is_multiple_of(PAGE_TOKENS) {
            restore.page_copy = Some(self.copy_last_page(&mut lease));
        }
        if self.needs_snapshots {
            self.plan_snapshots(&mut lease, wanted);
        }
        (lease, restore)
    }

    fn end_of(&self, path: &[NodeId]) -> &Node {
        &self.tree.nodes[path[path.len() - 1]]
    }

    fn copy_last_page(&mut self, lease: &mut Lease) -> PageCopy {
        let to = self.take_page(&lease.path);
        let from = std::mem::replace(&mut lease.pages[lease.tokens.len() / PAGE_TOKENS], to);
        self.tree.replace_page(&lease.path, from, to);
        self.tree.pages.release(from);
        PageCopy { from, to }
    }

    /// Gives the lease a slot for each wanted snapshot that is worth more than one which the cache has.
    fn plan_snapshots(&mut self, lease: &mut Lease, mut wanted: Vec<Mark>) {
        // The snapshot for the next turn comes first, in case slots are few.
        wanted.sort_by_key(|mark| mark.is_shared);
        for Mark { len, is_shared } in wanted.into_iter().take(MAX_SNAPSHOTS) {
            let worth = len as f32;
            if let Some(slot) = self.take_slot(worth) {
                let role = if is_shared { Role::Shared } else { Role::Latest };
                lease.snapshots.push((len, Snapshot { slot, hidden: vec![], worth, role }));
            }
        }
    }

    /// Updates the roles and the worth of the snapshots that a request passes or resumes from. It
    /// `moves_on` if it will leave a snapshot further along for its conversation's next turn.
    fn note_use(&mut self, path: &[NodeId], marks: &[Mark], moves_on: bool) {
        for (index, &id) in path.iter().enumerate() {
            let node = &mut self.tree.nodes[id];
            let len = node.end();
            node.last_used = self.now;
            let Some(snapshot) = &mut node.snapshot else { continue };

            // A conversation seldom returns to where it was. If one does, others may too.
            let is_resumed = index + 1 == path.len();
            let is_revisited = is_resumed && snapshot.role == Role::Superseded;
            if is_revisited || marks.contains(&Mark { len, is_shared: true }) {
                snapshot.role = Role::Shared;
            }
            if snapshot.role == Role::Shared || (is_resumed && !moves_on) {
                snapshot.worth = len as f32;
            } else if moves_on {
                snapshot.role = Role::Superseded;
                snapshot.worth = len as f32 * SUPERSEDED;
            }
        }
    }

    /// Gives the lease pages for `len` tokens.
    pub fn reserve(&mut self, lease: &mut Lease, len: usize) {
        while lease.pages.len() * PAGE_TOKENS < len {
            let page = self.take_page(&lease.path);
            lease.pages.push(page);
        }
    }

    /// Keeps the lease's tokens, the snapshots that were reached, and its own slot as one more.
    pub fn keep(&mut self, mut lease: Lease, hidden: Vec<f32>) {
        let len = lease.tokens.len();
        for id in self.tree.insert(&lease.tokens, &lease.pages) {
            self.tree.nodes[id].last_used = self.now;
        }
        if self.needs_snapshots && len > 0 {
            let reached = lease.snapshots.iter().map(|&(at, _)| at).filter(|&at| at <= len);
            let worth = (len - reached.max().unwrap_or(lease.covered)) as f32;
            self.slots.retain(lease.slot);
            lease.snapshots.push((len, Snapshot { slot: lease.slot, hidden, worth, role: Role::Latest }));
        }
        for (at, snapshot) in lease.snapshots.extract_if(.., |&mut (at, _)| at <= len) {
            let path = self.tree.descend(&lease.tokens[..at]);
            match &mut self.tree.nodes[path[path.len() - 1]].snapshot {
                Some(_) => self.slots.release(snapshot.slot),
                none => *none = Some(snapshot),
            }
        }
        self.discard(lease);
    }

    /// Ends a lease without keeping anything of it.
    pub fn discard(&mut self, lease: Lease) {
        for page in lease.pages {
            self.tree.pages.release(page);
        }
        for (_, snapshot) in lease.snapshots {
            self.slots.release(snapshot.slot);
        }
        self.slots.release(lease.slot);
    }

    /// Whether, between requests, every page and slot is either free or in the tree.
    pub fn is_balanced(&self) -> bool {
        let nodes = || self.tree.live().map(|(_, node)| node);
        self.tree.pages.is_held_by(nodes().flat_map(|node| node.pages.clone()))
            && self.slots.is_held_by(nodes().filter_map(|node| Some(node.snapshot.as_ref()?.slot)))
    }

    /// The work that a node saves, divided by the requests since it was last used.
    fn value(&self, node: &Node) -> f32 {
        let worth = match &node.snapshot {
            Some(snapshot) => snapshot.worth,
            None if self.needs_snapshots => 0.0,
            None => node.end() as f32,
        };
        worth / (1 + self.now - node.last_used) as f32
    }

    fn drop_snapshot(&mut self, id: NodeId) {
        if let Some(snapshot) = self.tree.nodes[id].snapshot.take() {
            self.slots.release(snapshot.slot);
        }
    }

    /// A free slot, or that of the least valuable snapshot if it is worth no more than `worth`.
    fn take_slot(&mut self, worth: f32) -> Option<u32> {
        if let Some(slot) = self.slots.take() {
            return Some(slot);
        }
        let holders = self.tree.live().filter(|(_, node)| node.snapshot.is_some());
        let values = holders.map(|(id, node)| (id, self.value(node)));
        let (least, value) = values.min_by(|a, b| a.1.total_cmp(&b.1))?;
        if value > worth {
            return None;
        }
        self.drop_snapshot(least);
        self.slots.take()
    }

    fn take_page(&mut self, in_use: &[NodeId]) -> u32 {
        loop {
            if let Some(page) = self.tree.pages.take() {
                return page;
            }
            let leaves = self.tree.live().filter(|(_, node)| node.is_leaf());
            let values = leaves
                .map(|(id, node)| (id, if in_use.contains(&id) { f32::INFINITY } else { self.value(node) }));
            let (least, _) =
                values.min_by(|a, b| a.1.total_cmp(&b.1)).expect("the pool holds more than one sequence");
            self.drop_snapshot(least);
            self.tree.trim(least);
        }
    }
}
