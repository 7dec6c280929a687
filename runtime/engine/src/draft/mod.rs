//! Speculative decoding: drafters guess a tree of next tokens, which the model then verifies in one step.
//!
//! Nothing here can change an answer. The engine draws each token from the model's own logits, and
//! a guess only decides whether the logits after it are there already.

mod acceptance;
mod fixed;
pub mod lookup;
mod mtp;
mod options;
mod timer;
pub mod tree;

use std::time::{Duration, Instant};

use anyhow::Result;
use eitri_device::{Capacity, Device, Links, Sequence};
use eitri_ir::DRAFT;
use eitri_ir::step::{MAX_TREE_ROWS, Step};
use fixed::FixedTree;
use lookup::Lookup;
use mtp::Mtp;
pub use options::{DraftMode, DraftOptions, MAX_BRANCHES, MAX_DEPTH, Strategy};
use timer::{Costs, StepTimer};
use tree::{Limits, ROOT, Tree};

/// The most nodes that one MTP pass guesses children for.
const FRONTIER: usize = 4;
/// An MTP layer that has not been worth running is tried again after this many rounds.
const RETRY_ROUNDS: usize = 32;

/// What one round of drafting and verifying works on.
#[derive(Clone, Copy)]
pub struct Round<'a> {
    pub sequence: Sequence<'a>,
    /// They end with the root of the tree, which the model has not seen.
    pub tokens: &'a [u32],
    /// The most rows that the context has room for.
    pub room: usize,
    /// The most tokens that the reply may still get.
    pub wanted: usize,
}

/// Where the tokens of a proposed tree are.
pub enum Proposal<'a> {
    InStep,
    /// They go from pass to pass on the device, so the host waits only for the model's step.
    OnDevice(Links<'a>),
}

pub struct Drafter {
    pub mtp: Option<Mtp>,
    pub lookup: Option<Lookup>,
    limits: Limits,
    fixed: Option<FixedTree>,
    tree: Tree,
    timer: StepTimer,
    max_costs: Costs,
    /// How likely the MTP layer's best guess has been of late.
    mtp_chance: f32,
    rounds_without_mtp: usize,
    frontier: Vec<usize>,
}

impl Drafter {
    pub fn new(device: &Device, capacity: Capacity, strategy: Strategy) -> Result<Self> {
        let mtp = if strategy.uses_mtp { Some(Mtp::new(device.program(DRAFT, capacity)?)) } else { None };
        let fixed = match &mtp {
            Some(mtp) if strategy.is_fixed => Some(FixedTree::new(device, mtp, strategy.limits)?),
            _ => None,
        };
        Ok(Self {
            mtp,
            lookup: strategy.uses_lookup.then(Lookup::default),
            limits: strategy.limits,
            fixed,
            tree: Tree::default(),
            timer: StepTimer::new(device.row_cost_prior()),
            max_costs: strategy.max_costs,
            mtp_chance: 1.0,
            rounds_without_mtp: 0,
            frontier: vec![],
        })
    }

    /// Makes `step` the tree for the model to verify. A tree of the root alone is a chain.
    pub fn propose(&mut self, round: Round, step: &mut Step) -> Result<Proposal<'_>> {
        let committed = round.tokens.len() - 1;
        let root = round.tokens[committed];
        let limits = Limits {
            nodes: self.limits.nodes.min(round.room),
            depth: self.limits.depth.min(round.wanted - 1),
            ..self.limits
        };
        self.tree.reset(root);
        step.set_chain(committed, &[root], true);
        if self.fixed.is_none() {
            self.grow(round, limits)?;
            self.tree.fill(&self.tree.chosen, step);
            step.is_tree = step.rows.len() > 1;
        }
        let (Some(fixed), Some(mtp)) = (&mut self.fixed, &mut self.mtp) else { return Ok(Proposal::InStep) };
        let links = fixed.start(mtp, round.sequence, round.tokens, limits, step)?;
        Ok(links.map_or(Proposal::InStep, Proposal::OnDevice))
    }

    /// Learns what rows cost from the time that the model took over a proposal.
    pub fn record_step(&mut self, rows: usize, time: Duration) {
        self.timer.record_step(rows, time);
    }

    /// Learns from the tokens that the round gave.
    pub fn learn(&mut self, tokens: &[u32]) {
        self.tree.learn(tokens);
        if let Some(lookup) = &mut self.lookup {
            for &token in tokens {
                lookup.push(token);
            }
        }
    }

    /// Runs the MTP layer for as long as a pass is expected to bring more tokens than its time would
    /// bring otherwise, and chooses the nodes to verify.
    fn grow(&mut self, round: Round, limits: Limits) -> Result<()> {
        let Costs { row, pass } = self.timer.costs().min(self.max_costs);
        let mut spent = 0.0;
        loop {
            let lookup = self.lookup.as_mut().map(|lookup| (lookup, round.tokens));
            let rate = self.tree.choose(lookup, limits, spent, row);
            let gain = self.find_frontier(limits, rate * row);
            let Some(mtp) = &mut self.mtp else { return Ok(()) };
            let is_first = self.tree.nodes[ROOT].hidden.is_none();
            let is_due = is_first && self.rounds_without_mtp >= RETRY_ROUNDS;
            if gain <= rate * pass && !is_due {
                if is_first {
                    self.rounds_without_mtp += 1;
                }
                return Ok(());
            }
            let started = Instant::now();
            let backlog = mtp.backlog(round.tokens.len());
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
            // A pass that also caught up on a prompt says nothing about the usual one.
            if backlog <= limits.depth + 1 {
                self.timer.record_pass(started.elapsed());
            }
            spent += pass;
        }
    }

    /// Finds the chosen nodes that most need the MTP layer's guesses, and returns the tokens that those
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
