//! Asks the MTP layer how it would rank a known reply, from ever further back.
//!
//! The layer runs along the reply's own tokens and on its own hidden vectors, as it does on the true path of a tree.

use anyhow::{Context, Result};
use eitri_ir::step::{MAX_TREE_ROWS, Output, Step, Top};

use super::MAX_DEPTH;
use super::heads::ranking;
use crate::cache::symbols;
use crate::engine::{Engine, State};

/// Every so many tokens of a reply is a root.
const ROOT_STRIDE: usize = 4;

/// What the whole head says of one token of a reply.
#[derive(Clone, Copy, Debug)]
pub struct Opinion {
    /// The token's place in the reply, from 0.
    pub index: usize,
    /// How many tokens it lies after the root, from 1.
    pub depth: usize,
    /// How many tokens the head prefers to it.
    pub rank: usize,
    pub probability: f32,
    /// The probability of the head's best guess.
    pub confidence: f32,
}

impl Engine {
    /// `tokens` are a prompt of `prompt_len` tokens, and then its reply. No request may be running.
    pub fn survey_head(&mut self, tokens: &[u32], prompt_len: usize) -> Result<Vec<Opinion>> {
        let begun = self.cache.begin(&symbols(&tokens[..prompt_len], &[]), &[], tokens.len());
        let (lease, restore) = begun.context("the cache has no room for the turn")?;
        let mut state = self.restore(lease, restore, &[])?;
        let opinions = self.survey_roots(&mut state, tokens, prompt_len);
        self.cache.release(state.lease);
        opinions
    }

    fn survey_roots(&mut self, state: &mut State, tokens: &[u32], prompt_len: usize) -> Result<Vec<Opinion>> {
        let mut opinions = vec![];
        self.choose_outputs(false);
        for root in (prompt_len..tokens.len() - 1).step_by(ROOT_STRIDE) {
            while state.lease.len < root {
                let rows = (root - state.lease.len).min(self.program.max_rows());
                self.run_chain(state, tokens, rows, false)?;
            }
            self.catch_up(state, tokens)?;
            self.reserve(&mut state.lease, tokens.len().min(root + MAX_TREE_ROWS));
            let program = &mut self.drafter.mtp.as_mut().context("the model has no MTP layer")?.program;
            program.want(&[Output::Hidden, Output::Logits, Output::Top]);
            let mut hidden = state.backlog.hidden.clone();
            for (depth, guessed) in (1..=usize::from(MAX_DEPTH)).zip(root + 1..tokens.len()) {
                // Token s has the layer's row s - 1.
                let step = Step::chain(guessed - 2, &tokens[guessed - 1..guessed], true);
                program.step(state.lease.sequence(), &step, &[&hidden])?;
                program.row(Output::Hidden, 0).clone_into(&mut hidden);
                let top = Top::from_words(program.row(Output::Top, 0));
                let logits = program.row(Output::Logits, 0);
                let own = logits[tokens[guessed] as usize];
                opinions.push(Opinion {
                    index: guessed - prompt_len,
                    depth,
                    rank: logits.iter().filter(|&&other| other > own).count(),
                    probability: (own - top.log_sum_exp).exp(),
                    confidence: ranking(top).next().map_or(0.0, |best| best.probability),
                });
            }
        }
        Ok(opinions)
    }
}
