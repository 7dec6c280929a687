//! How a `routes` value lies in memory, on every target.
//!
//! Each row's choices come first. Then come the same choices sorted by expert, and a table of groups: runs of those
//! that share an expert. A matmul takes a group as it would a tile of rows, so it reads each chosen expert once.

use crate::step::MAX_TREE_ROWS;

/// A sorted choice is one word: its row times this, plus its rank.
pub const MAX_CHOSEN: usize = 32;
/// A group has its expert, its first sorted choice, its number of rows and a spare word.
pub const GROUP_WORDS: usize = 4;
pub const GROUP_BYTES: usize = GROUP_WORDS * WORD;
const WORD: usize = size_of::<u32>();

#[derive(Clone, Copy)]
pub struct RouteLayout {
    pub experts: usize,
    pub chosen: usize,
    pub max_rows: usize,
}

impl RouteLayout {
    pub fn row_bytes(self) -> usize {
        2 * self.chosen * WORD
    }

    /// On a GPU, an expert takes at most this many rows at a time.
    pub fn gpu_group_rows(self) -> usize {
        self.max_rows.min(MAX_TREE_ROWS)
    }

    /// The most groups, if one has at most `group_rows` rows.
    pub fn max_groups(self, group_rows: usize) -> usize {
        let choices = self.max_rows * self.chosen;
        let further = if group_rows < self.max_rows { choices / group_rows } else { 0 };
        choices.min(self.experts + further)
    }

    pub fn sorted_offset(self) -> usize {
        self.max_rows * self.row_bytes()
    }

    /// The table starts with a record that has only the number of groups.
    pub fn table_offset(self) -> usize {
        (self.sorted_offset() + self.max_rows * self.chosen * WORD).next_multiple_of(GROUP_BYTES)
    }

    pub fn bytes(self) -> usize {
        self.table_offset() + (1 + self.max_groups(1)) * GROUP_BYTES
    }
}
