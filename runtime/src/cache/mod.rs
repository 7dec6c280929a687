//! The prefix cache: which pages and snapshots hold which tokens, and what to give up for room.
//!
//! It only keeps the books. The engine does the copies that it asks for, before anything else.

mod budget;
mod pool;
mod tree;

pub use budget::Prices;
use eitri_ir::step::{MAX_SNAPSHOTS, PAGE_TOKENS};
use pool::Pool;
pub use tree::common_prefix;
use tree::{Node, NodeId, Snapshot, Tree};

use crate::device::{Capacity, Sequence};

/// A branch that is seen this far past a snapshot earns one of its own.
const MIN_BRANCH_TOKENS: usize = 32;
/// What is left of a snapshot's worth once its conversation has a later one.
const SUPERSEDED: f32 = 1.0 / 256.0;

/// A place in a prompt where later requests are expected to part from it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark {
    pub len: usize,
    /// Whether several are, as after a system prompt, rather than the next turn alone.
    pub is_shared: bool,
}

/// The pages and slots that one running request holds.
pub struct Lease {
    /// Those that its state holds so far.
    pub tokens: Vec<u32>,
    pages: Vec<u32>,
    slot: u32,
    /// The snapshots for prefill to take, each after so many tokens.
    pub snapshots: Vec<(usize, Snapshot)>,
    /// The tree's nodes that it starts from, which are the last to be given up.
    path: Vec<NodeId>,
    /// How much of it a snapshot covers that is being kept for its own sake.
    fallback: usize,
}

impl Lease {
    pub fn sequence(&self) -> Sequence<'_> {
        Sequence { pages: &self.pages, slot: self.slot as usize }
    }
}

/// What makes a lease's state that of its tokens.
#[derive(Default)]
pub struct Restore {
    /// The snapshot's slot, or `None` for the state of no tokens.
    pub slot: Option<usize>,
    pub hidden: Vec<f32>,
    /// A partial page, and the copy of it that the lease writes to.
    pub page: Option<(u32, u32)>,
}

pub struct Cache {
    tree: Tree,
    slots: Pool,
    /// Whether a sequence can be resumed only where it has a snapshot.
    needs_snapshots: bool,
    /// Counts the requests.
    now: u64,
}

impl Cache {
    /// There must be a slot, and a page more than the longest sequence needs.
    pub fn new(capacity: Capacity, needs_snapshots: bool) -> Self {
        Self { tree: Tree::new(capacity.pages), slots: Pool::new(capacity.slots), needs_snapshots, now: 0 }
    }

    pub fn emptied(&self) -> Self {
        Self::new(Capacity { pages: self.tree.pages.size(), slots: self.slots.size() }, self.needs_snapshots)
    }

    /// Resumes as much of `prompt` as it can, but for the last token, whose logits are needed.
    pub fn begin(&mut self, prompt: &[u32], marks: &[Mark]) -> (Lease, Restore) {
        self.now += 1;
        let mut path = self.tree.descend(&prompt[..prompt.len() - 1]);
        let branch = Mark { len: self.tree.nodes[path[path.len() - 1]].end(), is_shared: true };
        if self.needs_snapshots {
            path.truncate(
                1 + path.iter().rposition(|&id| self.tree.nodes[id].snapshot.is_some()).unwrap_or(0),
            );
        }
        let (origin, pages) = (path[path.len() - 1], self.tree.page_table(&path));
        let len = self.tree.nodes[origin].end();
        pages.iter().for_each(|&page| self.tree.pages.retain(page));

        let mut wanted: Vec<Mark> =
            marks.iter().copied().filter(|mark| (len + 1..prompt.len()).contains(&mark.len)).collect();
        if branch.len >= len + MIN_BRANCH_TOKENS && wanted.iter().all(|mark| mark.len != branch.len) {
            wanted.push(branch);
        }
        let moves_on = wanted.iter().any(|mark| !mark.is_shared);
        self.note_use(&path, marks, moves_on);
        let from = self.tree.nodes[origin].snapshot.as_ref();
        let mut restore = from.map_or_else(Restore::default, |from| Restore {
            slot: Some(from.slot as usize),
            hidden: from.hidden.clone(),
            page: None,
        });

        let slot = self.take_slot(f32::INFINITY).expect("no other lease holds a slot");
        let mut lease = Lease {
            tokens: prompt[..len].into(),
            pages,
            slot,
            snapshots: vec![],
            path,
            fallback: if moves_on { 0 } else { len },
        };
        if !len.is_multiple_of(PAGE_TOKENS) {
            let copy = self.take_page(&lease.path);
            let page = std::mem::replace(&mut lease.pages[len / PAGE_TOKENS], copy);
            self.tree.replace_page(&lease.path, page, copy);
            self.tree.pages.release(page);
            restore.page = Some((page, copy));
        }
        // The next turn's comes first, in case slots are few.
        wanted.sort_by_key(|mark| mark.is_shared);
        for Mark { len, is_shared } in
            wanted.into_iter().take(if self.needs_snapshots { MAX_SNAPSHOTS } else { 0 })
        {
            let snapshot = |slot| (len, Snapshot { slot, hidden: vec![], worth: len as f32, is_shared });
            lease.snapshots.extend(self.take_slot(len as f32).map(snapshot));
        }
        (lease, restore)
    }

    /// A conversation that `moves_on` seldom returns to where it was. If one does, others may too.
    fn note_use(&mut self, path: &[NodeId], marks: &[Mark], moves_on: bool) {
        for (index, &id) in path.iter().enumerate() {
            let (node, is_origin) = (&mut self.tree.nodes[id], index + 1 == path.len());
            let len = node.end();
            node.last_used = self.now;
            let Some(snapshot) = &mut node.snapshot else { continue };
            let was_superseded = snapshot.worth == len as f32 * SUPERSEDED;
            snapshot.is_shared |=
                marks.contains(&Mark { len, is_shared: true }) || (is_origin && was_superseded);
            if snapshot.is_shared || (is_origin && !moves_on) {
                snapshot.worth = len as f32;
            } else if moves_on {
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
        self.tree
            .insert(&lease.tokens, &lease.pages)
            .into_iter()
            .for_each(|id| self.tree.nodes[id].last_used = self.now);
        if self.needs_snapshots && len > 0 {
            let saved = len
                - lease
                    .snapshots
                    .iter()
                    .map(|&(at, _)| at)
                    .filter(|&at| at <= len)
                    .max()
                    .unwrap_or(lease.fallback);
            self.slots.retain(lease.slot);
            lease
                .snapshots
                .push((len, Snapshot { slot: lease.slot, hidden, worth: saved as f32, is_shared: false }));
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
        lease.pages.into_iter().for_each(|page| self.tree.pages.release(page));
        lease
            .snapshots
            .iter()
            .map(|(_, snapshot)| snapshot.slot)
            .chain([lease.slot])
            .for_each(|slot| self.slots.release(slot));
    }

    /// Whether, between requests, every page and slot is either free or in the tree.
    pub fn is_balanced(&self) -> bool {
        let nodes = || self.tree.live().map(|(_, node)| node);
        self.tree.pages.is_held_by(nodes().flat_map(|node| node.pages.clone()))
            && self.slots.is_held_by(nodes().filter_map(|node| Some(node.snapshot.as_ref()?.slot)))
    }

    /// Work saved, over the requests since it was last used.
    fn value(&self, node: &Node) -> f32 {
        let unmarked = if self.needs_snapshots { 0.0 } else { node.end() as f32 };
        node.snapshot.as_ref().map_or(unmarked, |snapshot| snapshot.worth)
            / (1 + self.now - node.last_used) as f32
    }

    fn drop_snapshot(&mut self, id: NodeId) {
        self.tree.nodes[id]
            .snapshot
            .take()
            .into_iter()
            .for_each(|snapshot| self.slots.release(snapshot.slot));
    }

    /// A free slot, or that of the least valuable snapshot if it is worth no more than `worth`.
    fn take_slot(&mut self, worth: f32) -> Option<u32> {
        self.slots.take().or_else(|| {
            let values = self
                .tree
                .live()
                .filter(|(_, node)| node.snapshot.is_some())
                .map(|(id, node)| (id, self.value(node)));
            let (least, _) =
                values.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|&(_, value)| value <= worth)?;
            self.drop_snapshot(least);
            self.slots.take()
        })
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
