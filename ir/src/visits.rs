//! The order in which a recurrent kernel goes through a tree, with room for two copies of its state.
//!
//! It goes depth first, with each node's largest subtree last. The path that this leaves for the end is the trunk.
//! The spare copy holds the state at the trunk's latest fork, so a branch replays only rows that are off the trunk.

use bytemuck::{Pod, Zeroable};

use crate::step::{MAX_TREE_ROWS, Step};

/// What a kernel does for one row, in the order of the fields. At first both copies are the committed state.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Visit {
    /// The rows whose updates follow [`Visit::RESTORES`].
    pub replayed: u64,
    pub row: u16,
    pub flags: u16,
    pub reserved: u32,
}

impl Visit {
    /// The spare copy replaces the state before the row.
    pub const RESTORES: u16 = 1;
    /// The row's update is applied. A tree's leaf needs none, since its result follows from the state before it.
    pub const UPDATES: u16 = 2;
    /// The updated state replaces the spare copy.
    pub const SAVES: u16 = 4;
}

/// Fills `visits` for a step of no more rows than a tree has. Its rows are numbered from `first_row`.
pub fn plan(step: &Step, first_row: usize, visits: &mut [Visit]) {
    let mut sizes = [1; MAX_TREE_ROWS];
    for (index, row) in step.rows.iter().enumerate().rev() {
        if let Some(parent) = row.parent {
            sizes[parent] += sizes[index];
        }
    }
    let mut planner = Planner { step, first_row, sizes, visits: visits.iter_mut() };
    planner.visit_children(None, 0);
}

struct Planner<'a> {
    step: &'a Step,
    first_row: usize,
    /// The rows of each row's subtree.
    sizes: [usize; MAX_TREE_ROWS],
    visits: std::slice::IterMut<'a, Visit>,
}

impl Planner<'_> {
    fn children(&self, parent: Option<usize>) -> impl Iterator<Item = usize> {
        (0..self.step.rows.len()).filter(move |&row| self.step.rows[row].parent == parent)
    }

    /// `off_trunk` has the rows from the trunk to the parent, and none if that is on the trunk.
    fn visit_children(&mut self, parent: Option<usize>, off_trunk: u64) {
        let mut waiting = self.children(parent).fold(0u64, |all, row| all | 1 << row);
        let mut is_state_lost = false;
        while let Some(row) = self.smallest_of(waiting) {
            waiting &= !(1 << row);
            let is_on_trunk = off_trunk == 0 && waiting == 0;
            let has_children = self.sizes[row] > 1;
            let is_fork = self.children(Some(row)).filter(|&child| self.sizes[child] > 1).count() > 1;
            let flags = [
                (Visit::RESTORES, is_state_lost),
                (Visit::UPDATES, has_children || !self.step.is_tree),
                (Visit::SAVES, is_on_trunk && is_fork),
            ];
            *self.visits.next().expect("each row has a visit") = Visit {
                replayed: if is_state_lost { off_trunk << self.first_row } else { 0 },
                row: (self.first_row + row) as u16,
                reserved: 0,
                flags: flags.into_iter().filter(|&(_, holds)| holds).map(|(flag, _)| flag).sum(),
            };
            self.visit_children(Some(row), if is_on_trunk { 0 } else { off_trunk | 1 << row });
            is_state_lost = has_children;
        }
    }

    fn smallest_of(&self, rows: u64) -> Option<usize> {
        (0..self.step.rows.len()).filter(|row| rows >> row & 1 == 1).min_by_key(|&row| self.sizes[row])
    }
}
