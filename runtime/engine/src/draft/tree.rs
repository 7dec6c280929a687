//! The tokens that the drafters have guessed for one request in one round.

use eitri_ir::step::{Row, Step};

use super::acceptance::{AcceptanceModel, Evidence, Guess};
use super::lookup::MAX_MATCH;

pub const ROOT: usize = 0;

#[derive(Clone, Copy)]
pub enum Source {
    Mtp,
    Lookup,
}

#[derive(Clone, Copy, Default)]
pub struct Node {
    pub token: u32,
    pub parent: Option<usize>,
    pub depth: usize,
    evidence: Evidence,
    /// The probability that it comes next, given that its parent does.
    chance: f32,
    /// The probability of the whole path to it. It is set when the node is offered for choice.
    pub reach: f32,
    pub is_looked_up: bool,
    /// Where the MTP layer's hidden vector for it is kept, once that layer has guessed its children.
    pub hidden: Option<usize>,
}

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub nodes: usize,
    pub depth: usize,
    /// The most children that one drafter gives a node.
    pub branches: usize,
}

#[derive(Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
    pub limits: Limits,
    /// The nodes to verify, each after its parent.
    pub chosen: Vec<usize>,
    /// The nodes that the MTP layer's next pass should guess children for.
    pub frontier: Vec<usize>,
    /// The children of chosen nodes that are not chosen themselves.
    offered: Vec<usize>,
    /// The tokens before the root, newest first, as far back as a lookup compares.
    history: Vec<u32>,
}

impl Tree {
    /// `tokens` end with the root.
    pub fn reset(&mut self, tokens: &[u32], limits: Limits) {
        let (&root, history) = tokens.split_last().expect("a tree has a root");
        self.nodes.clear();
        self.nodes.push(Node { token: root, chance: 1.0, reach: 1.0, ..Node::default() });
        self.limits = limits;
        self.history.clear();
        self.history.extend(history.iter().rev().take(MAX_MATCH));
    }

    fn children(&self, parent: usize) -> impl Iterator<Item = usize> {
        (parent..self.nodes.len()).filter(move |&index| self.nodes[index].parent == Some(parent))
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

    /// Gives a node all the children that one drafter guesses for it.
    pub(super) fn add(
        &mut self,
        parent: usize,
        source: Source,
        guesses: impl Iterator<Item = (u32, Guess)>,
        acceptance: &AcceptanceModel,
    ) {
        for (token, guess) in guesses.take(self.limits.branches) {
            let known = self.children(parent).find(|&child| self.nodes[child].token == token);
            let child = known.unwrap_or_else(|| {
                self.nodes.push(Node {
                    token,
                    parent: Some(parent),
                    depth: self.nodes[parent].depth + 1,
                    ..Node::default()
                });
                self.nodes.len() - 1
            });
            let evidence = &mut self.nodes[child].evidence;
            match source {
                Source::Mtp => evidence.mtp = Some(guess),
                Source::Lookup => evidence.lookup = Some(guess),
            }
        }
        let mtp_has_run = self.has_run(parent);
        for child in self.nodes[parent..].iter_mut().filter(|node| node.parent == Some(parent)) {
            child.evidence.mtp_has_run = mtp_has_run;
            child.chance = acceptance.chance(child.evidence);
        }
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

    /// Adds the root or an offered node to the chosen ones, and offers its children.
    pub(super) fn choose(&mut self, parent: usize) {
        self.chosen.push(parent);
        self.offered.retain(|&node| node != parent);
        if self.nodes[parent].depth >= self.limits.depth {
            return;
        }
        let total: f32 = self.children(parent).map(|child| self.nodes[child].chance).sum();
        let scale = self.nodes[parent].reach / total.max(1.0);
        for (index, node) in self.nodes.iter_mut().enumerate().filter(|(_, node)| node.parent == Some(parent))
        {
            node.reach = node.chance * scale;
            self.offered.push(index);
        }
    }

    /// The likeliest node that could be chosen next, with its reach.
    pub(super) fn best_offer(&self) -> Option<(usize, f32)> {
        if self.is_full() {
            return None;
        }
        self.offered.iter().map(|&node| (node, self.nodes[node].reach)).max_by(|a, b| a.1.total_cmp(&b.1))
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
            for node in self.nodes.iter().filter(|node| node.parent == Some(parent)) {
                acceptance.record(node.evidence, node.token == token);
            }
            let Some(child) = self.children(parent).find(|&child| self.nodes[child].token == token) else {
                return;
            };
            parent = child;
        }
    }
}
