//! What a tree leaves of its updates, for whatever applies the accepted ones.
//!
//! For each head and row, a half of the log has room for the key, the corrections, and the decay with the head whose
//! key that is. Heads that share a key log it once.

use eitri_ir::step::MAX_TREE_ROWS;

use super::state::Matrices;
use crate::emit::{Float, Int, Ptr};
use crate::gpu::activations::Floats;
use crate::gpu::frame::Frame;

const NOTE_WORDS: usize = 2;

/// Each row's update of one head: the state becomes `decay S + key correctionsᵀ`.
#[derive(Clone, Copy)]
pub struct Updates<'k> {
    pub keys: Floats<'k>,
    pub decays: Floats<'k>,
    pub corrections: Floats<'k>,
}

/// One half of a state's log.
#[derive(Clone, Copy)]
pub struct Log<'k> {
    shape: Matrices,
    start: Ptr<'k>,
}

pub fn half_bytes(shape: Matrices) -> usize {
    shape.heads * MAX_TREE_ROWS * (shape.key_dim + shape.value_dim + NOTE_WORDS) * size_of::<f32>()
}

impl<'k> Log<'k> {
    /// The half that this step writes, of the state at argument `arg`.
    pub fn of_step(f: &Frame<'k>, arg: usize, shape: Matrices) -> Self {
        Self { shape, start: f.log(arg, shape.layout(), f.step.log_half()) }
    }

    pub fn of_step_before(f: &Frame<'k>, arg: usize, shape: Matrices) -> Self {
        Self { shape, start: f.log(arg, shape.layout(), f.step.log_half() ^ 1) }
    }

    /// One head's rows in the table that follows tables of `words_before` words a row.
    fn table(self, words_before: usize, words: usize, head: Int<'k>) -> Floats<'k> {
        let table = self.start.words(words_before * self.shape.heads * MAX_TREE_ROWS);
        Floats { base: table.words(head * (MAX_TREE_ROWS * words)), stride: words * size_of::<f32>() }
    }

    fn notes(self, head: Int<'k>) -> Floats<'k> {
        self.table(self.shape.key_dim + self.shape.value_dim, NOTE_WORDS, head)
    }

    /// The head's keys are those of `key_owner`.
    pub fn updates(self, head: Int<'k>, key_owner: Int<'k>) -> Updates<'k> {
        let Matrices { key_dim, value_dim, .. } = self.shape;
        Updates {
            keys: self.table(0, key_dim, key_owner),
            decays: self.notes(head),
            corrections: self.table(key_dim, value_dim, head),
        }
    }

    pub fn note(self, head: Int<'k>, row: Int<'k>, decay: Float<'k>, key_owner: Int<'k>) {
        self.notes(head).at(row, 0).store(Int::of_lanes([decay.as_ints(32), key_owner]));
    }

    pub fn key_owner(self, head: Int<'k>, row: Int<'k>) -> Int<'k> {
        self.notes(head).at(row, 1).index()
    }
}
