//! The model's MTP layer: keeping its KV cache abreast of the model's, and running it on guesses.
//!
//! The layer's row for token s takes the hidden vector of token s - 1, and lies at position s of the
//! same page as the model's. Rows for guesses lie beyond the sequence, and are overwritten.

use anyhow::Result;
use eitri_device::{KeptOutput, Links, Part, Program, Relay, RelayOffset, RowLink, Sequence};
use eitri_ir::step::{Output, Step, Top};

use super::acceptance::Guess;
use super::tree::{ROOT, Source, Tree};

/// What becomes of the results of the last row that is caught up on.
enum LastRow<'a> {
    /// The row asks for no logits.
    Silent,
    ToHost,
    ToRelay(Links<'a>),
}

/// A relay holds the layer's last hidden vector, and then the ranked tokens of each pass.
#[derive(Clone, Copy)]
pub struct RelayLayout {
    hidden_words: usize,
    top_words: usize,
}

impl RelayLayout {
    const HIDDEN: RelayOffset = RelayOffset(0);

    /// The bytes that a chain of so many passes needs.
    pub fn bytes(self, passes: usize) -> usize {
        (self.hidden_words + passes * self.top_words) * size_of::<u32>()
    }

    /// Where the token of some rank lies that was guessed for `depth`, which counts from 1.
    pub fn token(self, depth: usize, rank: usize) -> RelayOffset {
        RelayOffset(self.bytes(depth - 1) + rank * size_of::<u32>())
    }

    /// What the pass that guesses for `depth` leaves in the relay.
    fn kept(self, depth: usize, row: usize) -> [KeptOutput; 2] {
        [
            KeptOutput { output: Output::Hidden, link: RowLink { row, offset: Self::HIDDEN } },
            KeptOutput { output: Output::Top, link: RowLink { row: 0, offset: self.token(depth, 0) } },
        ]
    }
}

pub struct Mtp {
    pub program: Program,
    hidden_width: usize,
    /// The tokens before this one have their rows. The first token needs none.
    done: usize,
    /// The model's hidden vectors from token `done - 1` on.
    pending: Vec<f32>,
    /// The layer's own hidden vectors for this round's nodes.
    guessed: Vec<f32>,
    // These three are kept between passes, so that a pass does not allocate.
    step: Step,
    nodes: Vec<usize>,
    inputs: Vec<f32>,
}

impl Mtp {
    pub fn new(mut program: Program) -> Self {
        program.want(&[Output::Hidden, Output::Top]);
        Self {
            hidden_width: program.width(Output::Hidden),
            program,
            done: 1,
            pending: vec![],
            guessed: vec![],
            step: Step::default(),
            nodes: vec![],
            inputs: vec![],
        }
    }

    /// Goes on from `len` tokens, the last of which has this hidden vector.
    pub fn resume(&mut self, len: usize, hidden: Vec<f32>) {
        self.done = len.max(1);
        self.pending = hidden;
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
        self.run_backlog(sequence, tokens, LastRow::Silent)?;
        Ok(&self.pending)
    }

    fn run_backlog(&mut self, sequence: Sequence, tokens: &[u32], last_row: LastRow) -> Result<()> {
        let max_rows = self.program.max_rows();
        while self.backlog(tokens.len()) > max_rows {
            self.run_chunk(sequence, &tokens[self.done..][..max_rows], LastRow::Silent)?;
        }
        if self.backlog(tokens.len()) > 0 {
            self.run_chunk(sequence, &tokens[self.done..], last_row)?;
        }
        Ok(())
    }

    fn run_chunk(&mut self, sequence: Sequence, chunk: &[u32], last_row: LastRow) -> Result<()> {
        let (wants_logits, links) = match last_row {
            LastRow::Silent => (false, None),
            LastRow::ToHost => (true, None),
            LastRow::ToRelay(links) => (true, Some(links)),
        };
        let words = chunk.len() * self.hidden_width;
        self.step.set_chain(self.done - 1, chunk, wants_logits);
        self.program.run(&[Part { sequence, step: &self.step }], &[&self.pending[..words]], links)?;
        self.pending.drain(..words);
        self.done += chunk.len();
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
        self.run_backlog(sequence, tokens, LastRow::ToHost)?;
        self.guessed.clear();
        self.add_children(tree, ROOT, self.step.rows.len() - 1, 0, branches);
        Ok(())
    }

    /// Guesses the children of the nodes in `frontier`. Each node is conditioned on its own ancestors, which
    /// run again beside it. Nodes that do not fit in `room` rows are skipped.
    pub fn guess_further(
        &mut self,
        sequence: Sequence,
        tree: &mut Tree,
        frontier: &[usize],
        room: usize,
        branches: usize,
    ) -> Result<()> {
        self.collect_nodes(tree, frontier, room);
        tree.fill(&self.nodes, &mut self.step);
        self.step.committed = self.done - 1;
        self.step.is_tree = true;
        self.inputs.clear();
        for (row, &node) in self.step.rows.iter_mut().zip(&self.nodes) {
            let parent = tree.nodes[node].parent.expect("the root is not among the rows");
            let start = tree.nodes[parent].hidden.expect("its parent was run");
            self.inputs.extend(&self.guessed[start..][..self.hidden_width]);
            row.wants_logits = tree.nodes[node].hidden.is_none();
        }
        self.program.step(sequence, &self.step, &[&self.inputs])?;

        let mut picked = 0;
        for row in 0..self.nodes.len() {
            if self.step.rows[row].wants_logits {
                self.add_children(tree, self.nodes[row], row, picked, branches);
                picked += 1;
            }
        }
        Ok(())
    }

    /// Lists the nodes of `frontier` that fit in `room` rows together with their ancestors, parents first.
    fn collect_nodes(&mut self, tree: &Tree, frontier: &[usize], room: usize) {
        self.nodes.clear();
        for &leaf in frontier {
            let before = self.nodes.len();
            for node in tree.lineage(leaf) {
                if node != ROOT && !self.nodes.contains(&node) {
                    self.nodes.push(node);
                }
            }
            if self.nodes.len() > room {
                self.nodes.truncate(before);
            }
        }
        self.nodes.sort_unstable();
    }

    /// `node` ran as `row` of the last pass, and was number `picked` of those that asked for logits.
    fn add_children(&mut self, tree: &mut Tree, node: usize, row: usize, picked: usize, branches: usize) {
        tree.nodes[node].hidden = Some(self.guessed.len());
        self.guessed.extend(self.program.row(Output::Hidden, row));
        let top = Top::from_words(self.program.row(Output::Top, picked));
        // `max` turns NaN into a probability of zero.
        let guess = |rank: usize| Guess::by_mtp(rank, (top.logits[rank] - top.log_sum_exp).exp().max(0.0));
        let ranked = top.tokens.iter().enumerate().take(branches);
        tree.add(node, Source::Mtp, ranked.map(|(rank, &token)| (token, guess(rank))));
    }

    /// Starts `passes` passes along the likeliest tokens, and waits for none. `tokens` end with the root.
    pub fn start_chain(
        &mut self,
        sequence: Sequence,
        tokens: &[u32],
        passes: usize,
        relay: &mut Relay,
    ) -> Result<()> {
        let layout = self.relay_layout();
        let last_row = (self.backlog(tokens.len()) - 1) % self.program.max_rows();
        let links = Links { relay, tokens: &[], inputs: &[], kept: &layout.kept(1, last_row) };
        self.run_backlog(sequence, tokens, LastRow::ToRelay(links))?;

        // Token s has the layer's row s - 1, and the root is token `done - 1`.
        let root_row = self.done - 2;
        for depth in 1..passes {
            let links = Links {
                relay,
                tokens: &[RowLink { row: 0, offset: layout.token(depth, 0) }],
                inputs: &[RowLink { row: 0, offset: RelayLayout::HIDDEN }],
                kept: &layout.kept(depth + 1, 0),
            };
            // The relay's token replaces this placeholder on the device.
            self.step.set_chain(root_row + depth, &[0], true);
            self.program.run(&[Part { sequence, step: &self.step }], &[], Some(links))?;
        }
        Ok(())
    }

    pub fn relay_layout(&self) -> RelayLayout {
        RelayLayout { hidden_words: self.hidden_width, top_words: self.program.width(Output::Top) }
    }

    /// How many tokens a pass ranks.
    pub fn ranks(&self) -> usize {
        self.program.width(Output::Top) / 2
    }
}
