//! Speculative decoding: drafters guess a tree of next tokens for each request, and the model then verifies
//! all the trees in one step.
//!
//! Nothing here can change an answer. The engine draws each token from the model's own logits, and
//! a guess only decides whether the logits after it are there already.

mod acceptance;
mod chains;
pub mod chooser;
mod fixed;
mod heads;
mod lookup;
mod mtp;
mod options;
mod pass;
mod round;
mod row_load;
mod shortlist;
mod survey;
mod timer;
pub mod tree;

use std::time::Duration;

use anyhow::Result;
use chooser::Chooser;
use eitri_device::{Capacity, Clock, Device, Links};
use eitri_ir::step::Step;
use fixed::FixedTree;
pub use lookup::Cursor;
use mtp::Mtp;
pub use options::{DraftHead, DraftMode, DraftOptions, MAX_BRANCHES, MAX_DEPTH, Strategy};
pub use round::{Backlog, Round};
pub use row_load::RowLoad;
pub use survey::Opinion;
use timer::{Costs, StepTimer};
use tree::{Limits, ROOT, Tree};

/// The most nodes of one tree that an MTP pass guesses children for.
const FRONTIER: usize = 16;
/// A node that should add fewer tokens than this is not worth its ancestors' rows in a pass.
const LEAST_GAIN: f32 = 0.005;
/// Growing a tree again after its check brings about this many passes, which share the cost of the next check.
const PASSES_A_CHECK: f32 = 4.0;
/// An MTP layer that has not been worth running is tried again after this many rounds.
const RETRY_ROUNDS: usize = 32;

/// Where the tokens of the proposed trees are.
pub enum Proposal<'a> {
    InSteps,
    /// They go from pass to pass on the device, so the host waits only for the model's step.
    OnDevice(Links<'a>),
}

/// What the drafter has done since it was loaded. Trees of a fixed shape are not counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct DraftCounts {
    pub rounds: usize,
    pub passes: usize,
    /// How often the MTP layer's whole LM head has run.
    pub whole_heads: usize,
}

pub struct Drafter {
    pub mtp: Option<Mtp>,
    pub counts: DraftCounts,
    chooser: Chooser,
    limits: Limits,
    fixed: Option<FixedTree>,
    /// Each round of the last proposal has one.
    trees: Vec<Tree>,
    clock: Clock,
    timer: StepTimer,
    max_costs: Costs,
    /// How likely the MTP layer's best guess has been of late.
    mtp_chance: f32,
    rounds_without_mtp: usize,
}

impl Drafter {
    pub fn new(device: &Device, capacity: Capacity, strategy: Strategy) -> Result<Self> {
        let mtp = strategy.uses_mtp.then(|| Mtp::load(device, capacity, strategy.defers_head)).transpose()?;
        let fixed = match &mtp {
            Some(mtp) if strategy.is_fixed => Some(FixedTree::new(device, mtp, strategy.limits)?),
            _ => None,
        };
        let load = RowLoad::of(&device.artifact.manifest, device.row_prior())?;
        Ok(Self {
            mtp,
            counts: DraftCounts::default(),
            chooser: Chooser::new(strategy.uses_lookup).with_load(load),
            limits: strategy.limits,
            fixed,
            trees: vec![],
            clock: device.clock(),
            timer: StepTimer::new(load.first_cost()),
            max_costs: strategy.max_costs,
            mtp_chance: 1.0,
            rounds_without_mtp: 0,
        })
    }

    /// Makes each round's step the tree for the model to verify. A tree of the root alone is a chain.
    pub fn propose(&mut self, rounds: &mut [Round], steps: &mut [Step]) -> Result<Proposal<'_>> {
        self.trees.resize_with(rounds.len(), Tree::default);
        for ((round, tree), step) in rounds.iter().zip(&mut self.trees).zip(&mut *steps) {
            let limits = Limits {
                nodes: self.limits.nodes.min(round.room),
                depth: self.limits.depth.min(round.wanted - 1),
                ..self.limits
            };
            tree.reset(round.tokens, round.stop_tokens, limits);
            let committed = round.tokens.len() - 1;
            step.set_chain(committed, &round.tokens[committed..], true);
        }
        if self.fixed.is_none() {
            self.grow(rounds)?;
            for (tree, step) in self.trees.iter().zip(&mut *steps) {
                tree.fill(&tree.chosen, step);
                step.is_tree = step.rows.len() > 1;
            }
        }
        let (Some(fixed), Some(mtp)) = (&mut self.fixed, &mut self.mtp) else { return Ok(Proposal::InSteps) };
        let links = fixed.start(mtp, rounds, &self.trees, steps)?;
        Ok(links.map_or(Proposal::InSteps, Proposal::OnDevice))
    }

    /// Learns what rows cost from the time that the model took over a proposal.
    pub fn record_step(&mut self, rows: usize, time: Duration) {
        self.timer.record_step(self.chooser.load.of_rows(rows), time);
    }

    /// Learns from the tokens that one of the last proposal's rounds gave.
    pub fn learn(&mut self, round: usize, cursor: &mut Cursor, tokens: &[u32]) {
        self.chooser.learn(&self.trees[round], tokens);
        self.add_reply(cursor, tokens);
    }

    /// Lets later guesses draw on a prompt, and returns where its reply goes on.
    pub fn add_prompt(&mut self, prompt: &[u32]) -> Cursor {
        if let Some(mtp) = &mut self.mtp {
            mtp.list(prompt);
        }
        self.chooser.add_prompt(prompt)
    }

    pub fn add_reply(&mut self, cursor: &mut Cursor, tokens: &[u32]) {
        if let Some(mtp) = &mut self.mtp {
            mtp.list(tokens);
        }
        self.chooser.add_reply(cursor, tokens);
    }

    /// Runs the MTP layer for as long as a pass is expected to bring more tokens than its time would
    /// bring otherwise, and chooses the nodes to verify. A deferred head checks the guesses whenever that ends.
    /// Where it finds a likely token that the shortlist lacked, growth may then go on from there.
    fn grow(&mut self, rounds: &mut [Round]) -> Result<()> {
        let costs = self.timer.costs().min(self.max_costs);
        let mut choice = self.chooser.choose(&mut self.trees, 0.0, costs.row);
        self.counts.rounds += 1;
        let Some(mtp) = &mut self.mtp else { return Ok(()) };
        mtp.forget_guesses();
        self.rounds_without_mtp += 1;
        let mut spent = 0.0;
        loop {
            let gains =
                self.trees.iter_mut().map(|tree| find_frontier(tree, self.mtp_chance, choice.least_reach));
            let gain: f32 = gains.sum();
            let check = if mtp.defers_head() && !mtp.owes_a_check() { costs.check } else { 0.0 };
            let mut is_worth_a_pass =
                gain > choice.rate * (costs.pass + check / PASSES_A_CHECK) && mtp.has_room();
            if self.rounds_without_mtp > RETRY_ROUNDS {
                self.trees.iter_mut().for_each(|tree| tree.frontier = vec![ROOT]);
                is_worth_a_pass = true;
            }

            let started = self.clock.now();
            if is_worth_a_pass {
                // A pass that also catches up on a prompt says nothing about the usual one.
                let is_usual = rounds.iter().all(|round| round.backlog_rows() <= self.limits.depth + 1);
                mtp.guess(rounds, &mut self.trees, &self.chooser.acceptance)?;
                if is_usual {
                    self.timer.passes.record(self.clock.since(started));
                }
                self.rounds_without_mtp = 0;
                self.counts.passes += 1;
                self.counts.whole_heads += usize::from(!mtp.defers_head());
                for tree in self.trees.iter().filter(|tree| tree.frontier == [ROOT]) {
                    self.mtp_chance += (tree.best_chance(ROOT) - self.mtp_chance) / 4.0;
                }
                spent += costs.pass + check;
            } else if mtp.owes_a_check() {
                mtp.check(&mut self.trees, &self.chooser.acceptance)?;
                self.timer.checks.record(self.clock.since(started));
                self.counts.whole_heads += 1;
            } else {
                return Ok(());
            }
            choice = self.chooser.choose(&mut self.trees, spent, costs.row);
        }
    }
}

/// Finds the chosen nodes that most need the MTP layer's guesses, and returns the tokens that those
/// should add, less `least_reach` for each.
fn find_frontier(tree: &mut Tree, mtp_chance: f32, least_reach: f32) -> f32 {
    let mut frontier = std::mem::take(&mut tree.frontier);
    let limits = tree.limits;
    let is_ready = |&node: &usize| {
        let tree::Node { parent, depth, .. } = tree.nodes[node];
        !tree.has_run(node)
            && depth < limits.depth.min(limits.nodes - 1)
            && parent.is_none_or(|parent| tree.has_run(parent))
    };
    // In a full tree, a new node must push the least likely out.
    let floor = if tree.is_full() { tree.nodes[tree.chosen[limits.nodes - 1]].reach } else { least_reach };
    let gain = |&node: &usize| tree.nodes[node].reach * mtp_chance * (1.0 - tree.best_chance(node)) - floor;
    frontier.clear();
    frontier.extend(tree.chosen.iter().copied().filter(|node| is_ready(node) && gain(node) > LEAST_GAIN));
    frontier.sort_unstable_by(|a, b| gain(b).total_cmp(&gain(a)));
    frontier.truncate(FRONTIER);
    let total = frontier.iter().map(gain).sum();
    tree.frontier = frontier;
    total
}
