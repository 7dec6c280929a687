//! Whose turn the next tick is.
//!
//! Prefills and replies share the device's time equally, and a prompt that ends in its next chunk goes ahead of
//! that share. Among prefills, the one that is nearest its end alternates with the oldest.

use std::time::Duration;

use eitri_ir::step::MAX_TREE_ROWS;

use super::task::Running;
use crate::request::Listener;

/// While others run, a chunk has a quarter of the most rows, but no fewer than these. A GPU needs more rows than a
/// tree has to use its prefill kernels.
const MIN_SHARED_ROWS: usize = 2 * MAX_TREE_ROWS;

pub enum Turn {
    /// The running request at `index` takes a chunk.
    Prefill {
        index: usize,
        most_rows: usize,
    },
    Decode,
}

pub struct Turns {
    lone_rows: usize,
    shared_rows: usize,
    /// The rows of prefill since the last decoding step.
    prefilled_rows: usize,
    /// How much more time prefills have had than the replies that waited for them.
    owed: Duration,
    /// Whether any request was decoding when the last turn was given.
    has_replies: bool,
    has_passed_the_oldest: bool,
    /// The time of the last chunk or decoding step.
    pub last_pass: Duration,
}

impl Turns {
    pub fn new(max_rows: usize) -> Self {
        Self {
            lone_rows: max_rows,
            shared_rows: (max_rows / 4).max(MIN_SHARED_ROWS),
            prefilled_rows: 0,
            owed: Duration::ZERO,
            has_replies: false,
            has_passed_the_oldest: false,
            last_pass: Duration::ZERO,
        }
    }

    pub fn next<L: Listener>(&mut self, running: &[Running<L>]) -> Option<Turn> {
        self.has_replies = running.iter().any(Running::is_decoding);
        let prefills = || (0..running.len()).filter(|&index| !running[index].is_decoding());
        let oldest = prefills().min_by_key(|&index| running[index].task.number);
        let nearest = prefills().min_by_key(|&index| distance(&running[index]));
        if !self.has_replies || oldest.is_none() {
            self.prefilled_rows = 0;
            self.owed = Duration::ZERO;
        }
        let Some(index) = (if self.has_passed_the_oldest { oldest } else { nearest }) else {
            return self.has_replies.then_some(Turn::Decode);
        };
        let is_short = |index: usize| running[index].lacking() <= self.shared_rows;
        let may_go_ahead = nearest.is_some_and(is_short) && self.prefilled_rows < self.shared_rows;
        if !self.owed.is_zero() && !may_go_ahead {
            return Some(Turn::Decode);
        }
        self.has_passed_the_oldest = Some(index) != oldest;
        let most_rows = if running.len() == 1 { self.lone_rows } else { self.shared_rows };
        Some(Turn::Prefill { index, most_rows })
    }

    pub fn count_prefill(&mut self, rows: usize, time: Duration) {
        self.last_pass = time;
        self.charge(rows, time);
    }

    /// It counts as a whole chunk, and so does not go ahead of its share again.
    pub fn count_encoding(&mut self, time: Duration) {
        self.charge(self.shared_rows, time);
    }

    fn charge(&mut self, rows: usize, time: Duration) {
        if self.has_replies {
            self.prefilled_rows += rows;
            self.owed += time;
        }
    }

    pub fn count_decode(&mut self, time: Duration) {
        self.last_pass = time;
        self.prefilled_rows = 0;
        self.owed = self.owed.saturating_sub(time);
    }
}

/// The tokens of prefill until a request can decode, or until another that waits for it can start. A patch
/// that has yet to be encoded counts as a token.
fn distance<L: Listener>(one: &Running<L>) -> usize {
    let end = one.awaited.unwrap_or(one.task.prefill_end());
    let patches: usize = one.state.unencoded(end).map(|image| image.size.patches()).sum();
    end - one.state.lease.len + patches
}
