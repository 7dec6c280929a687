//! The rows of one pass of the MTP layer, gathered request by request.

use eitri_device::{Part, RelayOffset, RowLink};
use eitri_ir::step::Step;

use super::round::{Backlog, Round};
use super::tree::{ROOT, Tree};

/// A node of one of a proposal's trees.
#[derive(Clone, Copy)]
pub struct NodeId {
    pub tree: usize,
    pub node: usize,
}

/// It is kept between passes, so that its storage is used again.
pub struct Pass {
    hidden_width: usize,
    /// Each round has a step, which has no rows if the round takes no part.
    pub steps: Vec<Step>,
    /// For each row, the node that it runs. A backlog's rows all count as the root.
    pub nodes: Vec<usize>,
    /// The hidden vectors that come from the host, and those that are on the device.
    pub inputs: Vec<f32>,
    pub relayed: Vec<RowLink>,
}

impl Pass {
    pub fn new(hidden_width: usize) -> Self {
        Self { hidden_width, steps: vec![], nodes: vec![], inputs: vec![], relayed: vec![] }
    }

    /// Rounds must then be added in their order.
    pub fn clear(&mut self, rounds: usize) {
        self.steps.resize_with(rounds.max(self.steps.len()), Step::default);
        for step in &mut self.steps {
            step.rows.clear();
        }
        self.nodes.clear();
        self.inputs.clear();
        self.relayed.clear();
    }

    pub fn rows(&self) -> usize {
        self.nodes.len()
    }

    pub fn parts<'a>(&'a self, rounds: &'a [Round]) -> Vec<Part<'a>> {
        let parts =
            rounds.iter().zip(&self.steps).map(|(round, step)| Part { sequence: round.sequence, step });
        parts.filter(|part| !part.step.rows.is_empty()).collect()
    }

    /// Each row that asks for logits, with its node.
    pub fn picked(&self) -> impl Iterator<Item = (usize, NodeId)> {
        let steps = self.steps.iter().enumerate();
        let rows = steps.flat_map(|(tree, step)| step.rows.iter().map(move |row| (tree, row.wants_logits)));
        let picked = rows.enumerate().filter(|&(_, (_, wants_logits))| wants_logits);
        picked.map(|(row, (tree, _))| (row, NodeId { tree, node: self.nodes[row] }))
    }

    /// Links a row to one of the hidden vectors that lie side by side in a relay.
    pub fn link(&self, row: usize, vector: usize) -> RowLink {
        RowLink { row, offset: RelayOffset(vector * self.hidden_width * size_of::<f32>()) }
    }

    /// Takes the rows of `tokens` from a backlog, as a chain. The relay has any hidden vectors that the backlog lacks.
    pub fn add_backlog(&mut self, round: usize, tokens: &[u32], backlog: &mut Backlog, wants_logits: bool) {
        let chunk = &tokens[backlog.done..];
        self.steps[round].set_chain(backlog.done - 1, chunk, wants_logits);
        let from_host = chunk.len().min(backlog.hidden.len() / self.hidden_width);
        self.inputs.resize(self.rows() * self.hidden_width, 0.0);
        self.inputs.extend(backlog.hidden.drain(..from_host * self.hidden_width));
        for vector in 0..chunk.len() - from_host {
            self.relayed.push(self.link(self.rows() + from_host + vector, vector));
        }
        self.nodes.extend(std::iter::repeat_n(ROOT, chunk.len()));
        backlog.done += chunk.len();
    }

    /// Adds those nodes of a tree's frontier that fit in `room` rows. Each is conditioned on its own ancestors,
    /// which run again beside it.
    pub fn add_frontier(&mut self, round: usize, tree: &Tree, backlog: &Backlog, room: usize) {
        let first = self.rows();
        for &leaf in &tree.frontier {
            let before = self.rows();
            for node in tree.lineage(leaf) {
                if node == ROOT || self.nodes[first..].contains(&node) {
                    break;
                }
                self.nodes.push(node);
            }
            if self.rows() - first > room {
                self.nodes.truncate(before);
            }
        }
        let input_of = |&node: &usize| {
            let parent = tree.nodes[node].parent.expect("the root is not among the rows");
            tree.nodes[parent].hidden.expect("its parent was run")
        };
        // This puts parents first, and lets one copy bring the inputs of many rows.
        self.nodes[first..].sort_by_key(input_of);
        for row in first..self.rows() {
            self.relayed.push(self.link(row, input_of(&self.nodes[row])));
        }

        let nodes = &self.nodes[first..];
        let step = &mut self.steps[round];
        tree.fill(nodes, step);
        step.committed = backlog.done - 1;
        step.is_tree = true;
        for (row, &node) in step.rows.iter_mut().zip(nodes) {
            row.wants_logits = !tree.has_run(node);
        }
    }
}
