//! The model's MTP head: keeping its KV cache abreast of the model's, and running it on guesses.
//!
//! The head's row for token s takes the hidden vector of token s - 1, and lies in slot s of the
//! same page as the model's. Rows for guesses lie beyond the sequence, and are overwritten.

use anyhow::Result;
use eitri_ir::step::{Step, Top};

use super::odds::Guess;
use super::tree::{ROOT, Source, Tree};
use crate::device::{Links, Program, Relay, Sequence};
use crate::engine::{HIDDEN, TOP};

const WORD: usize = size_of::<u32>();

pub struct Mtp {
    pub program: Program,
    width: usize,
    /// The tokens before this one have their rows. The first token needs none.
    done: usize,
    /// The model's hidden vectors from token `done - 1` on.
    pending: Vec<f32>,
    /// The head's own hidden vectors for this round's nodes.
    guessed: Vec<f32>,
    step: Step,
    rows: Vec<usize>,
    inputs: Vec<f32>,
}

impl Mtp {
    pub fn new(mut program: Program) -> Self {
        program.want(&[HIDDEN, TOP]);
        let width = program.plan().outputs[HIDDEN].words;
        Self {
            program,
            width,
            done: 1,
            pending: vec![],
            guessed: vec![],
            step: Step::default(),
            rows: vec![],
            inputs: vec![],
        }
    }

    /// Goes on from `len` tokens, the last of which has this hidden vector.
    pub fn resume(&mut self, len: usize, hidden: Vec<f32>) {
        (self.done, self.pending) = (len.max(1), hidden);
    }

    /// Takes the model's hidden vector for the sequence's next token.
    pub fn note(&mut self, hidden: &[f32]) {
        self.pending.extend(hidden);
    }

    /// How many of `len` tokens lack their rows.
    pub fn backlog(&self, len: usize) -> usize {
        len.saturating_sub(self.done)
    }

    /// Gives all of `tokens` their rows, and returns the hidden vectors that are left.
    pub fn catch_up(&mut self, sequence: Sequence, tokens: &[u32]) -> Result<&[f32]> {
        self.absorb(sequence, tokens, None)?;
        Ok(&self.pending)
    }

    /// With `links`, the last row asks for logits, and its step takes them.
    fn absorb(&mut self, sequence: Sequence, tokens: &[u32], mut links: Option<Option<Links>>) -> Result<()> {
        while self.done < tokens.len() {
            let end = tokens.len().min(self.done + self.program.max_rows());
            let (links, len) = (links.take_if(|_| end == tokens.len()), (end - self.done) * self.width);
            self.step.set_chain(self.done - 1, &tokens[self.done..end], links.is_some());
            self.program.linked_step(sequence, &self.step, &[&self.pending[..len]], links.flatten())?;
            self.pending.drain(..len);
            self.done = end;
        }
        Ok(())
    }

    /// Guesses the root's children. `tokens` end with the root.
    pub fn guess_first(
        &mut self,
        sequence: Sequence,
        tokens: &[u32],
        tree: &mut Tree,
        branches: usize,
    ) -> Result<()> {
        self.absorb(sequence, tokens, Some(None))?;
        self.guessed.clear();
        self.harvest(tree, ROOT, [self.step.rows.len() - 1, 0], branches);
        Ok(())
    }

    /// Guesses the children of `frontier`, whose parents' have been guessed. Each is conditioned on
    /// its own ancestors, which run again beside it. Those that would pass `room` rows are left.
    pub fn guess_further(
        &mut self,
        sequence: Sequence,
        tree: &mut Tree,
        frontier: &[usize],
        room: usize,
        branches: usize,
    ) -> Result<()> {
        self.rows.clear();
        for &node in frontier {
            let (before, ancestors) = (self.rows.len(), tree.lineage(node).filter(|&node| node != ROOT));
            ancestors.for_each(|node| self.rows.extend((!self.rows.contains(&node)).then_some(node)));
            self.rows.truncate(if self.rows.len() > room { before } else { room });
        }
        self.rows.sort_unstable();
        tree.fill(&self.rows, &mut self.step);
        (self.step.committed, self.step.is_tree) = (self.done - 1, true);
        self.inputs.clear();
        for (row, &node) in self.step.rows.iter_mut().zip(&self.rows) {
            let kept = tree.nodes[node]
                .parent
                .and_then(|parent| tree.nodes[parent].hidden)
                .expect("its parent was run");
            self.inputs.extend(&self.guessed[kept..][..self.width]);
            row.wants_logits = tree.nodes[node].hidden.is_none();
        }
        self.program.step(sequence, &self.step, &[&self.inputs])?;
        let mut picked = 0;
        for row in 0..self.rows.len() {
            if self.step.rows[row].wants_logits {
                self.harvest(tree, self.rows[row], [row, picked], branches);
                picked += 1;
            }
        }
        Ok(())
    }

    fn harvest(&mut self, tree: &mut Tree, node: usize, [row, picked]: [usize; 2], branches: usize) {
        tree.nodes[node].hidden = Some(self.guessed.len());
        self.guessed.extend(self.program.row(HIDDEN, row));
        let top = Top::from_words(self.program.row(TOP, picked));
        // `max` turns NaN into no chance.
        let guess = |rank: usize| Guess::by_mtp(rank, (top.logits[rank] - top.log_sum_exp).exp().max(0.0));
        let ranked = top.tokens.iter().enumerate().take(branches);
        tree.add(node, Source::Mtp, ranked.map(|(rank, &token)| (token, guess(rank))));
    }

    /// Starts `steps` passes along the likeliest tokens, and waits for none. The relay gets the
    /// head's last hidden vector, then each pass's best tokens.
    pub fn start_chain(
        &mut self,
        sequence: Sequence,
        tokens: &[u32],
        steps: usize,
        relay: &mut Relay,
    ) -> Result<()> {
        let kept = [(HIDDEN, 0), (TOP, self.relayed(1, 0))];
        self.absorb(sequence, tokens, Some(Some(Links::new(relay).keeping(&kept))))?;
        for depth in 2..=steps {
            let (token, kept) =
                ([(0, self.relayed(depth - 1, 0))], [(HIDDEN, 0), (TOP, self.relayed(depth, 0))]);
            self.step.set_chain(self.done + depth - 3, &[0], true);
            self.program.linked_step(
                sequence,
                &self.step,
                &[],
                Some(Links::new(relay).taking(&token, Some(0)).keeping(&kept)),
            )?;
        }
        Ok(())
    }

    /// Where the relay holds the token of some rank that was guessed for `depth`.
    pub fn relayed(&self, depth: usize, rank: usize) -> usize {
        (self.width + (depth - 1) * self.program.plan().outputs[TOP].words + rank) * WORD
    }

    /// How many tokens the head ranks.
    pub fn ranks(&self) -> usize {
        self.program.plan().outputs[TOP].words / 2
    }
}
