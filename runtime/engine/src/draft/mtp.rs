//! The model's MTP layer: keeping its KV cache abreast of the model's, and running it on guesses.
//!
//! The layer's row for token s takes the hidden vector of token s - 1, and has position s - 1. It lies
//! at KV index s, in the same page as the model's. Rows for guesses lie beyond the sequence, and are overwritten. Hidden vectors
//! wait in a relay: those of a prompt's chunk, or those of a round's nodes.

use anyhow::Result;
use eitri_device::{Capacity, Device, KeptOutput, Links, Part, Program, Relay, RowLink, Sequence};
use eitri_ir::DRAFT;
use eitri_ir::step::{MAX_PICKED, MAX_TREE_ROWS, Output, Top};

use super::acceptance::AcceptanceModel;
use super::heads::{Heads, Scope, ranking};
use super::pass::{NodeId, Pass};
use super::round::{Backlog, Round};
use super::tree::{ROOT, Tree};

pub struct Mtp {
    pub program: Program,
    pub(super) pass: Pass,
    /// Without these, each pass runs the whole head.
    heads: Option<Heads>,
    relay: Relay,
    /// How many of the relay's vectors this round's nodes have.
    vectors: usize,
    /// The nodes whose children only the shortlist has guessed.
    unchecked: Vec<NodeId>,
    // These three are kept between passes, so that their storage is used again.
    kept: Vec<KeptOutput>,
    guessing: Vec<NodeId>,
    head_inputs: Vec<RowLink>,
}

impl Mtp {
    pub fn load(device: &Device, capacity: Capacity, defers_head: bool) -> Result<Self> {
        let mut program = device.program(DRAFT, capacity)?;
        let width = program.width(Output::Hidden);
        let shortlist = device.artifact.manifest.shortlist.as_ref().filter(|_| defers_head);
        let mut heads = shortlist.map(|shortlist| Heads::load(device, shortlist)).transpose()?;
        // Most waits for guesses are followed by another pass.
        let first_weights = program.first_weights();
        heads
            .as_mut()
            .map_or(&mut program, |heads| &mut heads.short.program)
            .read_during_waits(first_weights)?;
        Ok(Self {
            pass: Pass::new(width),
            heads,
            relay: device.relay(program.max_rows() * width * size_of::<f32>())?,
            program,
            vectors: 0,
            unchecked: vec![],
            kept: vec![],
            guessing: vec![],
            head_inputs: vec![],
        })
    }

    pub fn defers_head(&self) -> bool {
        self.heads.is_some()
    }

    /// Lets the shortlist guess these tokens.
    pub fn list(&mut self, tokens: &[u32]) {
        if let Some(heads) = &mut self.heads {
            heads.list(tokens);
        }
    }

    /// Has a step of the model leave the hidden vectors of its first rows on the device, for [`Mtp::catch_up`].
    pub fn take_over(&mut self, rows: usize) -> Links<'_> {
        self.kept.clear();
        self.kept.extend(
            (0..rows).map(|row| KeptOutput { output: Output::Hidden, link: self.pass.link(row, row) }),
        );
        Links { kept: &self.kept, first_fetched_row: rows, ..Links::to(&mut self.relay) }
    }

    /// Gives all of `tokens` their keys and values, and waits for nothing.
    pub fn catch_up(&mut self, sequence: Sequence, tokens: &[u32], backlog: &mut Backlog) -> Result<()> {
        self.program.want(&[]);
        while backlog.rows(tokens) > 0 {
            let end = tokens.len().min(backlog.done + self.program.max_rows());
            self.pass.clear(1);
            self.pass.add_backlog(0, &tokens[..end], backlog, false);
            let links = Links { inputs: &self.pass.relayed, ..Links::to(&mut self.relay) };
            self.program.run(
                &[Part { sequence, step: &self.pass.steps[0] }],
                &[&self.pass.inputs],
                Some(links),
            )?;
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
        loop {
            let backlogs = (0..rounds.len()).filter(|&index| takes_part(index));
            let backlogs = backlogs.map(|index| (rounds[index].backlog_rows(), index));
            let rows = backlogs.clone().map(|(rows, _)| rows).sum();
            let Some((_, longest)) = backlogs.max().filter(|_| rows > MAX_TREE_ROWS) else { return Ok(rows) };
            let Round { sequence, tokens, backlog, .. } = &mut rounds[longest];
            self.catch_up(*sequence, &tokens[..tokens.len() - 1], backlog)?;
        }
    }

    pub(super) fn forget_guesses(&mut self) {
        self.vectors = 0;
        self.unchecked.clear();
    }

    /// Whether the relay can hold the nodes of another pass.
    pub(super) fn has_room(&self) -> bool {
        self.vectors + MAX_PICKED <= self.program.max_rows()
    }

    pub(super) fn owes_a_check(&self) -> bool {
        !self.unchecked.is_empty()
    }

    /// Guesses children for the frontiers of all trees, in one pass. Nodes that do not fit are skipped.
    pub(super) fn guess(
        &mut self,
        rounds: &mut [Round],
        trees: &mut [Tree],
        acceptance: &AcceptanceModel,
    ) -> Result<()> {
        self.gather(rounds, trees)?;
        self.kept.clear();
        self.guessing.clear();
        for (row, id) in self.pass.picked() {
            trees[id.tree].nodes[id.node].hidden = Some(self.vectors);
            self.kept.push(KeptOutput { output: Output::Hidden, link: self.pass.link(row, self.vectors) });
            self.guessing.push(id);
            self.vectors += 1;
        }
        if self.defers_head() {
            self.pass
                .steps
                .iter_mut()
                .flat_map(|step| &mut step.rows)
                .for_each(|row| row.wants_logits = false);
        }
        self.program.want(if self.heads.is_some() { &[] } else { &[Output::Top] });
        let links = Links { inputs: &self.pass.relayed, kept: &self.kept, ..Links::to(&mut self.relay) };
        self.program.run(&self.pass.parts(rounds), &[&self.pass.inputs], Some(links))?;

        if self.defers_head() {
            self.unchecked.extend(&self.guessing);
            return self.rank(Scope::Shortlist, trees, acceptance);
        }
        for (id, top) in self.guessing.iter().zip(self.program.output(Output::Top.index())) {
            trees[id.tree].set_mtp_guesses(id.node, ranking(Top::from_words(top)), acceptance);
        }
        Ok(())
    }

    fn gather(&mut self, rounds: &mut [Round], trees: &mut [Tree]) -> Result<()> {
        let backlog_rows = self.shorten_backlogs(rounds, |index| trees[index].frontier == [ROOT])?;
        let mut spare_rows = MAX_TREE_ROWS - backlog_rows;
        self.pass.clear(rounds.len());
        for (index, (round, tree)) in rounds.iter_mut().zip(trees).enumerate() {
            if tree.frontier == [ROOT] {
                self.pass.add_backlog(index, round.tokens, round.backlog, true);
            } else {
                self.pass.add_frontier(index, tree, round.backlog, spare_rows.min(round.room - 1));
                spare_rows -= self.pass.steps[index].rows.len();
            }
        }
        Ok(())
    }

    /// Replaces the shortlist's guesses with the whole head's, in one pass. Chosen nodes always fit in that, and
    /// any others that do not lose their guesses.
    pub(super) fn check(&mut self, trees: &mut [Tree], acceptance: &AcceptanceModel) -> Result<()> {
        if self.unchecked.len() > MAX_PICKED {
            self.unchecked.sort_by_key(|id| !trees[id.tree].chosen.contains(&id.node));
            for id in self.unchecked.drain(MAX_PICKED..) {
                trees[id.tree].nodes[id.node].hidden = None;
                trees[id.tree].set_mtp_guesses(id.node, std::iter::empty(), acceptance);
            }
            self.unchecked.sort_by_key(|id| trees[id.tree].nodes[id.node].hidden);
        }
        self.guessing.clear();
        self.guessing.append(&mut self.unchecked);
        self.rank(Scope::Whole, trees, acceptance)
    }

    /// Gives the nodes of `guessing` the children that a head ranks for their hidden vectors.
    fn rank(&mut self, scope: Scope, trees: &mut [Tree], acceptance: &AcceptanceModel) -> Result<()> {
        let heads = self.heads.as_mut().expect("the head is deferred");
        self.head_inputs.clear();
        for (row, id) in self.guessing.iter().enumerate() {
            let vector = trees[id.tree].nodes[id.node].hidden.expect("the node has run");
            self.head_inputs.push(self.pass.link(row, vector));
        }
        for (id, ranked) in self.guessing.iter().zip(heads.rank(scope, &mut self.relay, &self.head_inputs)?) {
            trees[id.tree].set_mtp_guesses(id.node, ranked.iter().copied(), acceptance);
        }
        Ok(())
    }

    /// How many tokens a pass ranks.
    pub fn ranks(&self) -> usize {
        self.program.width(Output::Top) / 2
    }
}
