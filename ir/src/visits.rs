//! The order in which a recurrent kernel goes through a tree, with room for two copies of its state.
//!
//! A row's result follows from the state after its parent. So a visit moves the state on to one row, and then takes
//! several of that row's children at once. Leaves never change the state.
//!
//! Visits go depth first, with each row's largest subtree last. The path that this leaves for the end is the trunk.
//! The spare copy holds the state at the trunk's latest fork, so a branch replays only rows that are off the trunk.

use bytemuck::{Pod, Zeroable};

use crate::step::{MAX_SEGMENTS, MAX_TREE_ROWS, Step};

/// One product on tensor cores serves this many rows.
pub const SIBLINGS: usize = 4;
/// A segment has at most one visit more than it has rows.
pub const MAX_VISITS: usize = MAX_TREE_ROWS + MAX_SEGMENTS;

/// What a kernel does at one stop, in the order of the flags. At first both copies are the committed state.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Visit {
    /// The last row stands in for any that are missing.
    pub taken: [u8; SIBLINGS],
    pub applied: u16,
    pub flags: u16,
    pub replayed: u64,
}

impl Visit {
    /// The spare copy replaces the state, and gets the updates of the `replayed` rows.
    pub const RESTORES: u16 = 1;
    /// The state gets the update of the `applied` row.
    pub const APPLIES: u16 = 2;
    /// The state replaces the spare copy.
    pub const SAVES: u16 = 4;
    /// The `taken` rows get their results and their updates.
    pub const TAKES: u16 = 8;
}

/// Fills the start of `visits` for a step of no more rows than a tree has, and counts them. Its rows are numbered
/// from `first_row`.
pub fn plan(step: &Step, first_row: usize, visits: &mut [Visit]) -> usize {
    let mut sizes = [1; MAX_TREE_ROWS];
    for (index, row) in step.rows.iter().enumerate().rev() {
        if let Some(parent) = row.parent {
            sizes[parent] += sizes[index];
        }
    }
    let mut planner = Planner { step, first_row, sizes, visits, count: 0 };
    planner.take_children(None, Visit::default());
    planner.descend(None, 0);
    planner.count
}

struct Planner<'a> {
    step: &'a Step,
    first_row: usize,
    /// The rows of each row's subtree.
    sizes: [usize; MAX_TREE_ROWS],
    visits: &'a mut [Visit],
    count: usize,
}

impl<'a> Planner<'a> {
    fn children(&self, parent: Option<usize>) -> impl Iterator<Item = usize> + use<'a> {
        let rows = &self.step.rows;
        (0..rows.len()).filter(move |&row| rows[row].parent == parent)
    }

    /// The children whose updates the state must get, as bits. A chain also applies its last row.
    fn applied_children(&self, parent: Option<usize>) -> u64 {
        let applied = self.children(parent).filter(|&row| self.sizes[row] > 1 || !self.step.is_tree);
        applied.fold(0, |all, row| all | 1 << row)
    }

    /// Adds a visit that has brought the state to `parent`, and any more that its children need.
    fn take_children(&mut self, parent: Option<usize>, mut visit: Visit) {
        for (index, row) in self.children(parent).enumerate() {
            if index > 0 && index % SIBLINGS == 0 {
                self.push(std::mem::take(&mut visit));
            }
            visit.taken[index % SIBLINGS..].fill((self.first_row + row) as u8);
            visit.flags |= Visit::TAKES;
        }
        self.push(visit);
    }

    fn push(&mut self, visit: Visit) {
        self.visits[self.count] = visit;
        self.count += 1;
    }

    /// `off_trunk` has the rows from the trunk to the parent, and none if that is on the trunk.
    fn descend(&mut self, parent: Option<usize>, off_trunk: u64) {
        let mut waiting = self.applied_children(parent);
        let mut is_first = true;
        while let Some(row) = self.smallest_of(waiting) {
            waiting &= !(1 << row);
            let is_on_trunk = off_trunk == 0 && waiting == 0;
            let mut visit =
                Visit { applied: (self.first_row + row) as u16, flags: Visit::APPLIES, ..Visit::default() };
            if !std::mem::take(&mut is_first) {
                visit.flags |= Visit::RESTORES;
                visit.replayed = off_trunk << self.first_row;
            }
            if is_on_trunk && self.applied_children(Some(row)).count_ones() > 1 {
                visit.flags |= Visit::SAVES;
            }
            self.take_children(Some(row), visit);
            self.descend(Some(row), if is_on_trunk { 0 } else { off_trunk | 1 << row });
        }
    }

    fn smallest_of(&self, rows: u64) -> Option<usize> {
        (0..self.step.rows.len()).filter(|row| rows >> row & 1 == 1).min_by_key(|&row| self.sizes[row])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::step::Row;

    const FIRST_ROW: usize = 3;

    /// Each row follows one of the rows before it, or the committed state.
    fn tree(choices: &[usize]) -> Step {
        let row = |(index, choice): (usize, &usize)| Row {
            token: 0,
            parent: (index - choice % (index + 1)).checked_sub(1),
            wants_logits: true,
        };
        Step { rows: choices.iter().enumerate().map(row).collect(), is_tree: true, ..Step::default() }
    }

    /// Follows the visits with a list of rows for a state. It returns the last state, and counts the updates.
    fn follow(step: &Step) -> (Vec<usize>, usize) {
        let mut visits = [Visit::default(); MAX_VISITS];
        let count = plan(step, FIRST_ROW, &mut visits);
        assert!(count <= step.rows.len() + 1);
        let (mut state, mut spare, mut updates) = (vec![], vec![], 0);
        let mut is_taken = vec![false; step.rows.len()];
        for visit in &visits[..count] {
            let mut applied = vec![];
            if visit.flags & Visit::RESTORES != 0 {
                state.clone_from(&spare);
                applied
                    .extend((0..step.rows.len()).filter(|row| visit.replayed >> (FIRST_ROW + row) & 1 == 1));
            }
            if visit.flags & Visit::APPLIES != 0 {
                applied.push(usize::from(visit.applied) - FIRST_ROW);
            }
            assert!(applied.iter().all(|&row| is_taken[row]), "a row's update is used before it is made");
            updates += applied.len();
            state.extend(applied);
            if visit.flags & Visit::SAVES != 0 {
                spare.clone_from(&state);
            }
            if visit.flags & Visit::TAKES != 0 {
                let mut taken = visit.taken.map(|row| usize::from(row) - FIRST_ROW).to_vec();
                taken.dedup();
                for row in taken {
                    assert!(step.lineage(row).skip(1).eq(state.iter().rev().copied()));
                    assert!(!std::mem::replace(&mut is_taken[row], true), "row {row} is taken twice");
                }
            }
        }
        assert!(is_taken.iter().all(|&is_taken| is_taken));
        (state, updates)
    }

    #[test]
    fn a_chain_ends_with_the_state_after_its_last_row() {
        assert_eq!(follow(&Step::chain(0, &[0; 5], true)), (vec![0, 1, 2, 3, 4], 5));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_row_is_taken_once_from_the_state_after_its_parent(
            choices in prop::collection::vec(prop_oneof![Just(0), 0..4usize, 0..64usize], 1..=MAX_TREE_ROWS - FIRST_ROW)
        ) {
            follow(&tree(&choices));
        }

        #[test]
        fn trees_need_about_as_many_updates_as_chains(
            all in prop::collection::vec(prop::collection::vec(prop_oneof![Just(0), 0..4usize, 0..64usize], 48), 20)
        ) {
            let updates: usize = all.iter().map(|choices| follow(&tree(choices)).1).sum();
            prop_assert!(updates * 100 <= 115 * 48 * all.len(), "{updates}");
        }
    }
}
