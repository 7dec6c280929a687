//! Speculation: drafters guess a tree of next tokens, which the model then verifies in one step.
//!
//! Nothing here can change an answer. The engine draws each token from the model's own logits, and
//! a guess only decides whether the logits after it are there already.

mod fixed;
pub mod lookup;
mod mtp;
mod odds;
mod options;
mod pace;
pub mod tree;

use std::time::Instant;

use anyhow::Result;
use eitri_ir::DRAFT;
use eitri_ir::step::{MAX_TREE_ROWS, Step};
use lookup::Lookup;
pub use mtp::Mtp;
pub use options::{DraftOptions, Strategy};
use pace::{Costs, Pace};
use tree::{Limits, ROOT, Tree};

use crate::device::{Capacity, Device, Links, Program, Relay, Sequence};

/// What a further row is taken to cost, in steps, until that has been measured.
const CPU_ROW_COST: f32 = 0.2;
const GPU_ROW_COST: f32 = 0.01;
/// The most nodes that one pass of the head guesses children for.
const FRONTIER: usize = 4;
/// A head that has not been worth running is tried again after this many rounds.
const RETRY_ROUNDS: usize = 32;

/// What a round works on. `tokens` end with one that the model has not seen.
#[derive(Clone, Copy)]
pub struct Round<'a> {
    pub sequence: Sequence<'a>,
    pub tokens: &'a [u32],
    /// The most rows that the context has room for, and the most tokens that the reply may still get.
    pub room: usize,
    pub wanted: usize,
}

pub struct Drafter {
    pub mtp: Option<Mtp>,
    pub lookup: Option<Lookup>,
    limits: Limits,
    fixed: Option<(Vec<fixed::Place>, Relay)>,
    tree: Tree,
    pace: Pace,
    max_costs: Costs,
    /// How likely the head's best guess has been of late.
    mtp_chance: f32,
    rounds_without_mtp: usize,
    frontier: Vec<usize>,
    relayed: Vec<(usize, usize)>,
}

impl Drafter {
    pub fn new(device: &Device, capacity: Capacity, strategy: Strategy) -> Result<Self> {
        let mtp = strategy.uses_mtp.then(|| device.program(DRAFT, capacity)).transpose()?.map(Mtp::new);
        let mut fixed = None;
        if let Some(mtp) = mtp.as_ref().filter(|_| strategy.is_fixed) {
            let limits = Limits { branches: strategy.limits.branches.min(mtp.ranks()), ..strategy.limits };
            fixed = Some((fixed::shape(limits), device.relay(mtp.relayed(limits.depth + 1, 0))?));
        }
        Ok(Self {
            mtp,
            lookup: strategy.uses_lookup.then(Lookup::default),
            limits: strategy.limits,
            fixed,
            tree: Tree::default(),
            pace: Pace::new(if device.artifact.manifest.roofline.is_some() {
                GPU_ROW_COST
            } else {
                CPU_ROW_COST
            }),
            max_costs: strategy.max_costs,
            mtp_chance: 1.0,
            rounds_without_mtp: 0,
            frontier: vec![],
            relayed: vec![],
        })
    }

    /// Drafts a tree into `step` and has the model run it. A tree of the root alone runs as a chain.
    pub fn verify(&mut self, model: &mut Program, round: Round, step: &mut Step) -> Result<()> {
        let root = &round.tokens[round.tokens.len() - 1..];
        let limits = Limits {
            nodes: self.limits.nodes.min(round.room),
            depth: self.limits.depth.min(round.wanted - 1),
            ..self.limits
        };
        self.tree.reset(root[0]);
        step.set_chain(round.tokens.len() - 1, root, true);
        if self.fixed.is_some() {
            return self.verify_fixed(model, round, limits, step);
        }
        self.grow(round, limits)?;
        self.tree.fill(&self.tree.chosen, step);
        step.is_tree = step.rows.len() > 1;
        let started = Instant::now();
        model.step(round.sequence, step, &[])?;
        self.pace.record_step(step.rows.len(), started.elapsed());
        Ok(())
    }

    /// Learns from the tokens that the round gave.
    pub fn learn(&mut self, tokens: &[u32]) {
        self.tree.learn(tokens);
        if let Some(lookup) = &mut self.lookup {
            tokens.iter().for_each(|&token| lookup.push(token));
        }
    }

    /// The tokens go from pass to pass on the device, and the host waits only for the model's step.
    fn verify_fixed(
        &mut self,
        model: &mut Program,
        round: Round,
        limits: Limits,
        step: &mut Step,
    ) -> Result<()> {
        let (Some(mtp), Some((places, relay))) = (&mut self.mtp, &mut self.fixed) else {
            unreachable!("a fixed tree has a head")
        };
        // The chain comes first, so a cut there keeps it as deep as the reply can use.
        let rows = if limits.depth < self.limits.depth { limits.depth + 1 } else { limits.nodes };
        let places = &places[1..places.len().min(rows).min(limits.nodes)];
        let Some(steps) = places.iter().map(|place| place.depth).max() else {
            return model.step(round.sequence, step, &[]);
        };
        mtp.start_chain(round.sequence, round.tokens, steps, relay)?;
        step.rows.extend(places.iter().map(|place| place.row));
        step.is_tree = true;
        self.relayed.clear();
        self.relayed
            .extend((1..).zip(places).map(|(row, place)| (row, mtp.relayed(place.depth, place.rank))));
        model.linked_step(round.sequence, step, &[], Some(Links::new(relay).taking(&self.relayed, None)))?;
        step.rows.iter_mut().zip(model.tokens()).for_each(|(row, &token)| row.token = token);
        Ok(())
    }

    /// Runs the head for as long as a pass is expected to bring more tokens than its time would
    /// bring otherwise, and chooses the nodes to verify.
    fn grow(&mut self, round: Round, limits: Limits) -> Result<()> {
        let (Costs { row, pass }, mut spent) = (self.pace.costs().min(self.max_costs), 0.0);
        loop {
            let lookup = self.lookup.as_mut().map(|lookup| (lookup, round.tokens));
            let rate = self.tree.choose(lookup, limits, spent, row);
            let gain = self.find_frontier(limits, rate * row);
            let Some(mtp) = &mut self.mtp else { return Ok(()) };
            let is_first = self.tree.nodes[ROOT].hidden.is_none();
            let is_due = is_first && self.rounds_without_mtp >= RETRY_ROUNDS;
            if gain <= rate * pass && !is_due {
                self.rounds_without_mtp += usize::from(is_first);
                return Ok(());
            }
            let (started, backlog) = (Instant::now(), mtp.backlog(round.tokens.len()));
            if is_first {
                mtp.guess_first(round.sequence, round.tokens, &mut self.tree, limits.branches)?;
                self.rounds_without_mtp = 0;
                self.mtp_chance += (self.tree.best_chance(ROOT) - self.mtp_chance) / 4.0;
            } else {
                mtp.guess_further(
                    round.sequence,
                    &mut self.tree,
                    &self.frontier,
                    (round.room - 1).min(MAX_TREE_ROWS),
                    limits.branches,
                )?;
            }
            if backlog <= limits.depth + 1 {
                self.pace.record_pass(started.elapsed());
            }
            spent += pass;
        }
    }

    /// Finds the chosen nodes that most need the head's guesses, and returns the tokens that those
    /// should add, less `row_price` for each.
    fn find_frontier(&mut self, limits: Limits, row_price: f32) -> f32 {
        let tree = &self.tree;
        let is_ready = |&node: &usize| {
            let tree::Node { parent, depth, hidden, .. } = tree.nodes[node];
            hidden.is_none()
                && depth < limits.depth.min(limits.nodes - 1)
                && parent.is_none_or(|parent| tree.nodes[parent].hidden.is_some())
        };
        // In a full tree, a new node must push the least likely out.
        let floor = if tree.chosen.len() < limits.nodes {
            row_price
        } else {
            tree.nodes[tree.chosen[limits.nodes - 1]].reach
        };
        let gain =
            |&node: &usize| tree.nodes[node].reach * self.mtp_chance * (1.0 - tree.best_chance(node)) - floor;
        self.frontier.clear();
        self.frontier.extend(tree.chosen.iter().copied().filter(|node| is_ready(node) && gain(node) > 0.0));
        self.frontier.sort_unstable_by(|a, b| gain(b).total_cmp(&gain(a)));
        self.frontier.truncate(FRONTIER);
        self.frontier.iter().map(gain).sum()
    }
}
