//! What the cache gives up for room: whatever saves the least work for its age.

use eitri_chat::Mark;

use super::Cache;
use super::tree::{Node, NodeId, Role};

/// A snapshot keeps this share of its worth once its conversation has a later one.
pub const SUPERSEDED: f32 = 1.0 / 256.0;

impl Cache {
    /// Updates the roles and the worth of the snapshots that a request passes or resumes from. It
    /// `moves_on` if it will leave a snapshot further along for its conversation's next turn.
    pub(super) fn note_use(&mut self, path: &[NodeId], marks: &[Mark], moves_on: bool) {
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
    pub(super) fn take_slot(&mut self, worth: f32) -> Option<u32> {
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

    /// Empties the tree. Leases keep what they hold.
    pub fn evict_all(&mut self) {
        loop {
            let Some((leaf, _)) = self.tree.live().find(|(_, node)| node.is_leaf()) else { return };
            self.drop_snapshot(leaf);
            self.tree.trim(leaf);
        }
    }

    /// Takes a page for a lease. Leases must not hold all the pages.
    pub(super) fn take_page(&mut self) -> u32 {
        loop {
            if let Some(page) = self.tree.pages.take() {
                self.claims.hold(page);
                return page;
            }
            // A leaf that a lease runs from frees nothing at first, so it goes last.
            let is_in_use = |node: &Node| node.pages.last().is_some_and(|&page| self.claims.is_held(page));
            let leaves = self.tree.live().filter(|(_, node)| node.is_leaf());
            let values =
                leaves.map(|(id, node)| (id, if is_in_use(node) { f32::INFINITY } else { self.value(node) }));
            let (least, _) = values
                .min_by(|a, b| a.1.total_cmp(&b.1))
                .expect("the tree holds each page that no lease does");
            self.drop_snapshot(least);
            self.tree.trim(least);
        }
    }
}
