//! Applies the accepted paths of trees to the states.
//!
//! On a GPU, recurrent states are left behind: the next step applies the pending rows as it loads them. Anything
//! else that touches a slot settles them first, with kernels of their own.

use std::mem::offset_of;
use std::ops::Range;

use anyhow::{Result, ensure};
use eitri_ir::step::{Descriptor, MAX_PENDING_ROWS, MAX_TREE_ROWS, Segment};

use super::describe::descriptor_bytes;
use super::{Part, Program};
use crate::backend::DescriptorWord;

/// One sequence's rows in the last step.
struct Uncommitted {
    rows: Range<usize>,
    is_tree: bool,
    slot: usize,
}

/// The accepted rows that a slot lacks.
struct Pending {
    slot: usize,
    rows: u64,
}

#[derive(Default)]
pub(super) struct Commits {
    /// The parts of the last step, until it is committed.
    uncommitted: Vec<Uncommitted>,
    pending: Vec<Pending>,
    /// The half of the log that the last step wrote.
    log_half: u32,
    accepted: Vec<DescriptorWord>,
}

impl Commits {
    pub fn forget_step(&mut self) {
        self.uncommitted.clear();
    }

    pub fn can_fold_into(&self, parts: &[Part], plan_rows: usize) -> bool {
        let takes_part = |pending: &Pending| parts.iter().any(|part| part.sequence.slot == pending.slot);
        let is_short = |pending: &Pending| pending.rows.count_ones() as usize <= MAX_PENDING_ROWS;
        let can_apply =
            |pending: &Pending| plan_rows <= MAX_TREE_ROWS && takes_part(pending) && is_short(pending);
        self.pending.iter().all(can_apply)
    }

    pub fn pending_rows(&self, slot: usize) -> u64 {
        self.pending.iter().find(|pending| pending.slot == slot).map_or(0, |pending| pending.rows)
    }

    pub fn next_log_half(&self) -> u32 {
        self.log_half ^ 1
    }

    /// Notes a step that has started, and has thereby applied all pending rows.
    pub fn begin(&mut self, parts: &[Part]) {
        self.pending.clear();
        self.log_half = self.next_log_half();
        let mut first = 0;
        for Part { sequence, step } in parts {
            let rows = first..first + step.rows.len();
            first = rows.end;
            self.uncommitted.push(Uncommitted { rows, is_tree: step.is_tree, slot: sequence.slot });
        }
    }
}

impl Program {
    /// Commits a path of each tree in the last step. For each part, `accepted` has the row of its own at which
    /// the path ends. Chains have committed themselves, so their rows are ignored.
    pub fn commit(&mut self, accepted: &[usize]) -> Result<()> {
        let parts = &self.commits.uncommitted;
        ensure!(accepted.len() == parts.len(), "no step of {} parts awaits its commit", accepted.len());
        for (part, &row) in parts.iter().zip(accepted) {
            ensure!(
                !part.is_tree || row < part.rows.len(),
                "row {row} is not in the tree that awaits its commit"
            );
        }
        self.commits.accepted.clear();
        for (segment, &row) in accepted.iter().enumerate() {
            let Uncommitted { ref rows, is_tree: true, slot } = self.commits.uncommitted[segment] else {
                continue;
            };
            let last_row = rows.start + row;
            let offset = self.accepted_offset(segment);
            self.commits.accepted.push(DescriptorWord { offset, value: last_row as u32 });
            if !self.entry.deferred_commit.is_empty() {
                let rows = self.header().lineages[last_row];
                self.commits.pending.push(Pending { slot, rows });
            }
        }
        self.commits.forget_step();
        if self.commits.accepted.is_empty() { Ok(()) } else { self.executor.commit(&self.commits.accepted) }
    }

    /// Applies any pending rows now, while the device still has their step's descriptor.
    pub(super) fn finish_commit(&mut self) -> Result<()> {
        if self.commits.pending.is_empty() {
            return Ok(());
        }
        self.commits.pending.clear();
        self.executor.finish_commit()
    }

    /// Where in the descriptor the kernels of `commit` look for a segment's accepted row.
    fn accepted_offset(&self, segment: usize) -> usize {
        match self.kernel_segments {
            1 => offset_of!(Descriptor, accepted),
            _ => descriptor_bytes(segment, 0, 0) + offset_of!(Segment, accepted),
        }
    }
}
