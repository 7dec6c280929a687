//! The model's MTP layer: keeping its KV cache abreast of the model's, and running it on guesses.
//!
//! The layer's row for token s takes the hidden vector of token s - 1, and lies at position s of the
//! same page as the model's. Rows for guesses lie beyond the sequence, and are overwritten.

use anyhow::Result;
use eitri_device::{Program, Sequence};
use eitri_ir::step::{MAX_TREE_ROWS, Output, Top};

use super::acceptance::{AcceptanceModel, Guess};
use super::pass::Pass;
use super::round::{Backlog, Round};
use super::tree::{ROOT, Source, Tree};

pub struct Mtp {
    pub program: Program,
    pub(super) pass: Pass,
    /// The layer's own hidden vectors for the nodes of this round's trees.
    guessed: Vec<f32>,
}

impl Mtp {
    pub fn new(mut program: Program) -> Self {
        program.want(&[Output::Hidden, Output::Top]);
        Self { pass: Pass::new(program.width(Output::Hidden)), program, guessed: vec![] }
    }

    /// Gives all of `tokens` their rows.
    pub fn catch_up(&mut self, sequence: Sequence, tokens: &[u32], backlog: &mut Backlog) -> Result<()> {
        while backlog.rows(tokens) > 0 {
            let end = tokens.len().min(backlog.done + self.program.max_rows());
            self.pass.clear(1);
            self.pass.add_backlog(0, &tokens[..end], backlog, false);
            self.program.step(sequence, &self.pass.steps[0], &[&self.pass.inputs])?;
        }
        Ok(())
    }

    /// Runs the longest backlogs by themselves, but for their roots, until all fit in one pass. `takes_part`
    /// says which rounds count. It returns their rows.
    pub(super) fn shorten_backlogs(
        &mut self,
        rounds: &mut [Round],
        takes_part: impl Fn(usize) -> bool,
    ) -> Result<usize> {
        let most_rows = if rounds.len() == 1 { self.program.max_rows() } else { MAX_TREE_ROWS };
        loop {
            let backlogs = (0..rounds.len()).filter(|&index| takes_part(index));
            let backlogs = backlogs.map(|index| (rounds[index].backlog_rows(), index));
            let rows = backlogs.clone().map(|(rows, _)| rows).sum();
            let Some((_, longest)) = backlogs.max().filter(|_| rows > most_rows) else { return Ok(rows) };
            let Round { sequence, tokens, backlog, .. } = &mut rounds[longest];
            self.catch_up(*sequence, &tokens[..tokens.len() - 1], backlog)?;
        }
    }

    pub(super) fn forget_guesses(&mut self) {
        self.guessed.clear();
    }

    /// Guesses children for the frontiers of all trees, in one pass. Nodes that do not fit are skipped.
    pub(super) fn guess(
        &mut self,
        rounds: &mut [Round],
        trees: &mut [Tree],
        acceptance: &AcceptanceModel,
    ) -> Result<()> {
        let backlog_rows = self.shorten_backlogs(rounds, |index| trees[index].frontier == [ROOT])?;
        let mut spare_rows = MAX_TREE_ROWS.saturating_sub(backlog_rows);
        self.pass.clear(rounds.len());
        for (index, (round, tree)) in rounds.iter_mut().zip(&*trees).enumerate() {
            if tree.frontier == [ROOT] {
                self.pass.add_backlog(index, round.tokens, round.backlog, true);
            } else {
                self.pass.add_frontier(
                    index,
                    tree,
                    round.backlog,
                    spare_rows.min(round.room - 1),
                    &self.guessed,
                );
                spare_rows -= self.pass.steps[index].rows.len();
            }
        }
        self.program.run(&self.pass.parts(rounds), &[&self.pass.inputs], None)?;

        let mut first_row = 0;
        let mut tops = self.program.output(Output::Top.index()).map(Top::from_words);
        for (tree, step) in trees.iter_mut().zip(&self.pass.steps) {
            for (row, top) in step.picked().map(|row| first_row + row).zip(&mut tops) {
                let node = self.pass.nodes[row];
                tree.nodes[node].hidden = Some(self.guessed.len());
                self.guessed.extend(self.program.row(Output::Hidden, row));
                tree.add(node, Source::Mtp, guesses(top), acceptance);
            }
            first_row += step.rows.len();
        }
        Ok(())
    }

    /// How many tokens a pass ranks.
    pub fn ranks(&self) -> usize {
        self.program.width(Output::Top) / 2
    }
}

fn guesses(top: Top<'_>) -> impl Iterator<Item = (u32, Guess)> {
    top.tokens.iter().enumerate().map(move |(rank, &token)| {
        // `max` turns NaN into a probability of zero.
        let probability = (top.logits[rank] - top.log_sum_exp).exp().max(0.0);
        (token, Guess::by_mtp(rank, probability))
    })
}
