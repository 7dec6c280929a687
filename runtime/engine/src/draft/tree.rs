//! The tokens that the drafters have guessed for one round, and the choice among them.

use eitri_ir::step::{Row, Step};

use super::acceptance::{AcceptanceModel, Evidence, Guess};
use super::lookup::{Continuation, Lookup, MAX_MATCH};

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
    is_looked_up: bool,
    /// Where the MTP layer's hidden vector for it is kept, once that layer has guessed its children.
    pub hidden: Option<usize>,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub nodes: usize,
    pub depth: usize,
    /// The most children that one drafter gives a node.
    pub branches: usize,
}

#[derive(Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
    /// The nodes to verify, each after its parent.
    pub chosen: Vec<usize>,
    acceptance: AcceptanceModel,
    /// The children of chosen nodes that are not chosen themselves.
    offered: Vec<usize>,
    // These two are kept between lookups, so that a lookup does not allocate.
    recent: Vec<u32>,
    found: Vec<Continuation>,
}

impl Tree {
    pub fn reset(&mut self, root: u32) {
        self.nodes.clear();
        self.nodes.push(Node { token: root, chance: 1.0, reach: 1.0, ..Node::default() });
    }

    fn children(&self, parent: usize) -> impl Iterator<Item = usize> {
        (parent..self.nodes.len()).filter(move |&index| self.nodes[index].parent == Some(parent))
    }

    /// `node` and its ancestors, nearest first.
    pub fn lineage(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent)
    }

    /// Gives a node all the children that one drafter guesses for it.
    pub fn add(&mut self, parent: usize, source: Source, guesses: impl Iterator<Item = (u32, Guess)>) {
        for (token, guess) in guesses {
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
        let mtp_has_run = self.nodes[parent].hidden.is_some();
        for child in self.nodes[parent..].iter_mut().filter(|node| node.parent == Some(parent)) {
            child.evidence.mtp_has_run = mtp_has_run;
            child.chance = self.acceptance.chance(child.evidence);
        }
    }

    /// The chance of a node's likeliest child.
    pub fn best_chance(&self, parent: usize) -> f32 {
        self.children(parent).map(|child| self.nodes[child].chance).fold(0.0, f32::max)
    }

    /// Takes the likeliest nodes, for as long as each raises the tokens expected for the time: a
    /// step, `spent` steps of drafting, and `row_cost` for each further row. It returns that rate.
    pub fn choose(
        &mut self,
        mut lookup: Option<(&mut Lookup, &[u32])>,
        limits: Limits,
        spent: f32,
        row_cost: f32,
    ) -> f32 {
        self.chosen.clear();
        self.offered.clear();
        let mut next = ROOT;
        let mut tokens = 1.0;
        let mut time = 1.0 + spent;
        loop {
            self.chosen.push(next);
            if let Some((lookup, history)) = &mut lookup {
                self.look_up(lookup, history, next, limits.branches);
            }
            if self.nodes[next].depth < limits.depth {
                self.offer_children(next);
            }
            let reach = |&index: &usize| self.nodes[self.offered[index]].reach;
            let best = (0..self.offered.len()).max_by(|a, b| reach(a).total_cmp(&reach(b)));
            let pays =
                |best: &usize| self.chosen.len() < limits.nodes && reach(best) > row_cost * tokens / time;
            let Some(best) = best.filter(pays) else { return tokens / time };
            next = self.offered.swap_remove(best);
            tokens += self.nodes[next].reach;
            time += row_cost;
        }
    }

    fn offer_children(&mut self, parent: usize) {
        let total: f32 = self.children(parent).map(|child| self.nodes[child].chance).sum();
        let scale = self.nodes[parent].reach / total.max(1.0);
        for (index, node) in self.nodes.iter_mut().enumerate().filter(|(_, node)| node.parent == Some(parent))
        {
            node.reach = node.chance * scale;
            self.offered.push(index);
        }
    }

    /// `history` ends with the root.
    fn look_up(&mut self, lookup: &mut Lookup, history: &[u32], node: usize, branches: usize) {
        if self.nodes[node].is_looked_up {
            return;
        }
        self.nodes[node].is_looked_up = true;
        let mut recent = std::mem::take(&mut self.recent);
        let mut found = std::mem::take(&mut self.found);
        recent.clear();
        let drafted = self.lineage(node).map(|node| self.nodes[node].token);
        recent.extend(drafted.chain(history.iter().rev().skip(1).copied()).take(MAX_MATCH));
        lookup.continuations(&recent, &mut found);
        self.add(
            node,
            Source::Lookup,
            found.iter().take(branches).map(|&one| (one.token, Guess::by_lookup(one))),
        );
        self.recent = recent;
        self.found = found;
    }

    /// Makes `nodes` the rows of a step. A node whose parent is not among them follows the sequence.
    pub fn fill(&self, nodes: &[usize], step: &mut Step) {
        step.rows.clear();
        step.rows.extend(nodes.iter().map(|&node| {
            let Node { token, parent, .. } = self.nodes[node];
            Row { token, parent: nodes.iter().position(|&other| Some(other) == parent), wants_logits: true }
        }));
    }

    /// Learns from the tokens that really followed the root, for guesses that were not verified too.
    pub fn learn(&mut self, tokens: &[u32]) {
        let mut parent = ROOT;
        for &token in tokens {
            for node in self.nodes.iter().filter(|node| node.parent == Some(parent)) {
                self.acceptance.record(node.evidence, node.token == token);
            }
            let Some(child) = self.children(parent).find(|&child| self.nodes[child].token == token) else {
                return;
            };
            parent = child;
        }
    }
}
