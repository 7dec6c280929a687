//! What the drafters know of one request.

use eitri_device::Sequence;

/// One request's share of a round of drafting and verifying.
pub struct Round<'a> {
    pub sequence: Sequence<'a>,
    /// They end with the root of the tree, which the model has not seen.
    pub tokens: &'a [u32],
    /// The most rows that the context has room for.
    pub room: usize,
    /// The most tokens that the reply may still get.
    pub wanted: usize,
    pub stop_tokens: &'a [u32],
    pub backlog: &'a mut Backlog,
}

/// The tokens of one sequence that the model has run, and the MTP layer has not.
pub struct Backlog {
    /// The tokens before this one have their rows. The first token needs none.
    pub(super) done: usize,
    /// The model's hidden vectors from token `done - 1` on.
    pub hidden: Vec<f32>,
}

impl Backlog {
    /// Goes on from `len` tokens, the last of which has this hidden vector.
    pub fn after(len: usize, hidden: Vec<f32>) -> Self {
        Self { done: len.max(1), hidden }
    }

    /// How many of `tokens` lack their rows.
    pub(super) fn rows(&self, tokens: &[u32]) -> usize {
        tokens.len().saturating_sub(self.done)
    }
}

impl Round<'_> {
    /// The rows that the MTP layer must run before it can guess the root's children.
    pub(super) fn backlog_rows(&self) -> usize {
        self.backlog.rows(self.tokens)
    }
}
