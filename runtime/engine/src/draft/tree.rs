//! The tokens that the drafters have guessed for one request in one round.

use std::collections::BinaryHeap;

use eitri_ir::step::{Row, Step};

use super::acceptance::{AcceptanceModel, Evidence, Guess};
use super::heads::Ranked;
use super::lookup::{Continuation, MAX_MATCH};

pub const ROOT: usize = 0;

#[derive(Clone, Copy, Default)]
pub struct Node {
    pub token: u32,
    pub parent: Option<usize>,
    pub depth: usize,
    /// A node's children are a list, from the newest.
    newest_child: Option<usize>,
    older_sibling: Option<usize>,
    evidence: Evidence,
    /// The probability that it comes next, given that its parent does.
    chance: f32,
    /// The probability of the whole path to it. It is set when the node is offered for choice.
    pub reach: f32,
    pub is_looked_up: bool,
    /// Which of the relay's vectors is the MTP layer's for it, once that layer has guessed its children.
    pub hidden: Option<usize>,
}

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub nodes: usize,
    pub depth: usize,
    /// The most children that one drafter gives a node.
    pub branches: usize,
}

/// The likeliest comes first. A probability's bits have its order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    reach_bits: u32,
    node: usize,
}

#[derive(Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
    pub limits: Limits,
    /// The nodes to verify, each after its parent.
    pub chosen: Vec<usize>,
    /// The nodes that the MTP layer's next pass should guess children for.
    pub frontier: Vec<usize>,
    /// A path from a child of the root, whose keys and values the MTP layer has where a chain would put them.
    pub(super) cached_path: Vec<usize>,
    /// The children of chosen nodes that are not chosen themselves.
    offered: BinaryHeap<Offer>,
    /// A reply ends at these, so they need neither a row nor children.
    stop_tokens: Vec<u32>,
    /// The tokens before the root, newest first, as far back as a lookup compares.
    history: Vec<u32>,
}

impl Tree {
    /// `tokens` end with the root.
    pub fn reset(&mut self, tokens: &[u32], stop_tokens: &[u32], limits: Limits) {
        let (&root, history) = tokens.split_last().expect("a tree has a root");
        self.nodes.clear();
        self.nodes.push(Node { token: root, chance: 1.0, reach: 1.0, ..Node::default() });
        self.limits = limits;
        self.cached_path.clear();
        stop_tokens.clone_into(&mut self.stop_tokens);
        self.history.clear();
        self.history.extend(history.iter().rev().take(MAX_MATCH));
    }

    fn children(&self, parent: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.nodes[parent].newest_child, |&child| self.nodes[child].older_sibling)
    }

    /// `node` and its ancestors, nearest first.
    pub fn lineage(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent)
    }

    /// The token of `node` and those before it, newest first.
    pub fn recent_tokens(&self, node: usize) -> impl Iterator<Item = u32> {
        let drafted = self.lineage(node).map(|node| self.nodes[node].token);
        drafted.chain(self.history.iter().copied()).take(MAX_MATCH)
    }

    /// Whether the MTP layer has guessed the children of `node`.
    pub fn has_run(&self, node: usize) -> bool {
        self.nodes[node].hidden.is_some()
    }

    /// Replaces all that the MTP layer has said of a node's children.
    pub(super) fn set_mtp_guesses(
        &mut self,
        parent: usize,
        ranking: impl Iterator<Item = Ranked>,
        acceptance: &AcceptanceModel,
    ) {
        self.change_children(parent, |child| child.evidence.mtp = None);
        let depth = self.nodes[parent].depth;
        for (rank, Ranked { token, probability }) in ranking.take(self.limits.branches).enumerate() {
            self.child_with(parent, token).evidence.mtp = Some(Guess::by_mtp(depth, rank, probability));
        }
        self.weigh_children(parent, acceptance);
    }

    pub(super) fn add_lookups(
        &mut self,
        parent: usize,
        found: &[Continuation],
        acceptance: &AcceptanceModel,
    ) {
        for &continuation in found.iter().take(self.limits.branches) {
            self.child_with(parent, continuation.token).evidence.lookup =
                Some(Guess::by_lookup(continuation));
        }
        self.weigh_children(parent, acceptance);
    }

    /// The child is added if it is new.
    fn child_with(&mut self, parent: usize, token: u32) -> &mut Node {
        let known = self.children(parent).find(|&child| self.nodes[child].token == token);
        let child = known.unwrap_or_else(|| {
            let child = self.nodes.len();
            let older_sibling = self.nodes[parent].newest_child.replace(child);
            let depth = self.nodes[parent].depth + 1;
            self.nodes.push(Node { token, parent: Some(parent), depth, older_sibling, ..Node::default() });
            child
        });
        &mut self.nodes[child]
    }

    fn change_children(&mut self, parent: usize, mut change: impl FnMut(&mut Node)) {
        let mut next = self.nodes[parent].newest_child;
        while let Some(child) = next {
            change(&mut self.nodes[child]);
            next = self.nodes[child].older_sibling;
        }
    }

    /// A child that no drafter guesses any longer has no chance.
    fn weigh_children(&mut self, parent: usize, acceptance: &AcceptanceModel) {
        let mtp_has_run = self.has_run(parent);
        self.change_children(parent, |child| {
            child.evidence.mtp_has_run = mtp_has_run;
            child.chance = if child.evidence.is_guessed() { acceptance.chance(child.evidence) } else { 0.0 };
        });
    }

    /// The chance of a node's likeliest child.
    pub fn best_chance(&self, parent: usize) -> f32 {
        self.children(parent).map(|child| self.nodes[child].chance).fold(0.0, f32::max)
    }

    pub fn is_full(&self) -> bool {
        self.chosen.len() >= self.limits.nodes
    }

    pub(super) fn clear_choice(&mut self) {
        self.chosen.clear();
        self.offered.clear();
    }

    /// Adds the root or the best offer to the chosen ones, and offers its children.
    pub(super) fn choose(&mut self, parent: usize) {
        self.chosen.push(parent);
        self.offered.pop();
        if self.nodes[parent].depth >= self.limits.depth {
            return;
        }
        let total: f32 = self.children(parent).map(|child| self.nodes[child].chance).sum();
        let scale = self.nodes[parent].reach / total.max(1.0);
        self.change_children(parent, |child| child.reach = child.chance * scale);
        let mut offered = std::mem::take(&mut self.offered);
        let offer = |node: usize| {
            let Node { token, reach, .. } = self.nodes[node];
            (reach > 0.0 && !self.stop_tokens.contains(&token))
                .then_some(Offer { reach_bits: reach.to_bits(), node })
        };
        offered.extend(self.children(parent).filter_map(offer));
        self.offered = offered;
    }

    /// The likeliest node that could be chosen next, with its reach.
    pub(super) fn best_offer(&self) -> Option<(usize, f32)> {
        if self.is_full() {
            return None;
        }
        self.offered.peek().map(|offer| (offer.node, self.nodes[offer.node].reach))
    }

    /// Makes `nodes` the rows of a step. A node whose parent is not among them follows the sequence.
    pub fn fill(&self, nodes: &[usize], step: &mut Step) {
        step.rows.clear();
        step.rows.extend(nodes.iter().map(|&node| {
            let Node { token, parent, .. } = self.nodes[node];
            Row { token, parent: nodes.iter().position(|&other| Some(other) == parent), wants_logits: true }
        }));
    }

    /// Teaches `acceptance` the tokens that really followed the root, for guesses that were not verified too.
    pub(super) fn teach(&self, tokens: &[u32], acceptance: &mut AcceptanceModel) {
        let mut parent = ROOT;
        for &token in tokens {
            for node in self
                .children(parent)
                .map(|child| &self.nodes[child])
                .filter(|node| node.evidence.is_guessed())
            {
                acceptance.record(node.evidence, node.token == token);
            }
            let Some(child) = self.children(parent).find(|&child| self.nodes[child].token == token) else {
                return;
            };
            parent = child;
        }
    }
}
