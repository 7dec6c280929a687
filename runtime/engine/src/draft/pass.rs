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
    /// which run again beside it, unless all nodes share them and the cache has them already.
    pub fn add_frontier(&mut self, round: usize, tree: &mut Tree, backlog: &Backlog, room: usize) {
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
        // This puts parents first, and lets one copy bring the inputs of many rows.
        self.nodes[first..].sort_by_key(|&node| input_of(tree, node));
        let skipped = renew_cached_path(tree, &self.nodes[first..]);
        self.nodes.drain(first..first + skipped);
        for row in first..self.rows() {
            self.relayed.push(self.link(row, input_of(tree, self.nodes[row])));
        }

        let nodes = &self.nodes[first..];
        let step = &mut self.steps[round];
        tree.fill(nodes, step);
        step.committed = backlog.done - 1 + skipped;
        step.is_tree = true;
        for (row, &node) in step.rows.iter_mut().zip(nodes) {
            row.wants_logits = !tree.has_run(node);
        }
    }
}

/// Which of the relay's vectors a node's row takes.
fn input_of(tree: &Tree, node: usize) -> usize {
    let parent = tree.nodes[node].parent.expect("the root is not among the rows");
    tree.nodes[parent].hidden.expect("its parent was run")
}

/// Notes what the cache will hold once `nodes` have run, and counts the first of them that need no rows. Parents
/// come first in `nodes`, and siblings lie side by side.
fn renew_cached_path(tree: &mut Tree, nodes: &[usize]) -> usize {
    let parent_at = |index: usize| nodes.get(index).and_then(|&node| tree.nodes[node].parent);
    let needs_no_row = |&index: &usize| {
        let has_sibling = parent_at(index + 1) == parent_at(index);
        tree.cached_path.get(index) == Some(&nodes[index]) && tree.has_run(nodes[index]) && !has_sibling
    };
    let skipped = (0..nodes.len()).take_while(needs_no_row).count();
    let goes_on = |&index: &usize| index == 0 || parent_at(index) == Some(nodes[index - 1]);
    let chained = (0..nodes.len()).take_while(goes_on).count();
    nodes[..chained].clone_into(&mut tree.cached_path);
    skipped
}

#[cfg(test)]
mod tests {
    use super::super::tree::Node;
    use super::*;

    #[test]
    fn only_shared_ancestors_that_lie_in_place_lose_their_rows() {
        // Nodes 1 and 2 are a chain. The branches 3, 5, 7, 8 and 4, 6 follow that.
        let mut tree = Tree::default();
        tree.nodes = vec![Node::default(); 9];
        for (node, parent) in tree.nodes[1..].iter_mut().zip([0, 1, 2, 2, 3, 4, 5, 7]) {
            (node.parent, node.hidden) = (Some(parent), Some(0));
        }
        let passes: [(&[usize], usize); 7] = [
            (&[1], 0),
            (&[1, 2], 1),
            (&[1, 2, 3, 4], 2),
            (&[1, 2, 4, 6], 2),
            (&[1, 2, 3, 5], 2),
            (&[1, 2, 3, 4, 5, 6, 7], 2),
            (&[1, 2, 3, 5, 7, 8], 3),
        ];
        for (nodes, skipped) in passes {
            assert_eq!(renew_cached_path(&mut tree, nodes), skipped, "{nodes:?}");
        }
    }
}
