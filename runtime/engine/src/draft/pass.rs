//! The rows of one pass of the MTP layer, gathered request by request.

use eitri_device::Part;
use eitri_ir::step::Step;

use super::round::{Backlog, Round};
use super::tree::{ROOT, Tree};

/// It is kept between passes, so that its storage is used again.
pub struct Pass {
    hidden_width: usize,
    /// Each round has a step, which has no rows if the round takes no part.
    pub steps: Vec<Step>,
    /// For each row, the node of its round's tree that it runs. A backlog's rows all count as the root.
    pub nodes: Vec<usize>,
    pub inputs: Vec<f32>,
}

impl Pass {
    pub fn new(hidden_width: usize) -> Self {
        Self { hidden_width, steps: vec![], nodes: vec![], inputs: vec![] }
    }

    /// Rounds must then be added in their order.
    pub fn clear(&mut self, rounds: usize) {
        self.steps.resize_with(rounds.max(self.steps.len()), Step::default);
        for step in &mut self.steps {
            step.rows.clear();
        }
        self.nodes.clear();
        self.inputs.clear();
    }

    pub fn rows(&self) -> usize {
        self.nodes.len()
    }

    pub fn parts<'a>(&'a self, rounds: &'a [Round]) -> Vec<Part<'a>> {
        let parts =
            rounds.iter().zip(&self.steps).map(|(round, step)| Part { sequence: round.sequence, step });
        parts.filter(|part| !part.step.rows.is_empty()).collect()
    }

    /// Takes the rows of `tokens` from a backlog, as a chain.
    pub fn add_backlog(&mut self, round: usize, tokens: &[u32], backlog: &mut Backlog, wants_logits: bool) {
        let chunk = &tokens[backlog.done..];
        self.steps[round].set_chain(backlog.done - 1, chunk, wants_logits);
        let words = chunk.len() * self.hidden_width;
        self.inputs.extend_from_slice(&backlog.hidden[..words]);
        backlog.hidden.drain(..words);
        self.nodes.extend(std::iter::repeat_n(ROOT, chunk.len()));
        backlog.done += chunk.len();
    }

    /// Adds those nodes of a tree's frontier that fit in `room` rows. Each is conditioned on its own ancestors,
    /// which run again beside it. `guessed` has the hidden vectors of the nodes that have run.
    pub fn add_frontier(
        &mut self,
        round: usize,
        tree: &Tree,
        backlog: &Backlog,
        room: usize,
        guessed: &[f32],
    ) {
        let first = self.rows();
        for &leaf in &tree.frontier {
            let before = self.rows();
            for node in tree.lineage(leaf) {
                if node != ROOT && !self.nodes[first..].contains(&node) {
                    self.nodes.push(node);
                }
            }
            if self.rows() - first > room {
                self.nodes.truncate(before);
            }
        }
        let nodes = &mut self.nodes[first..];
        // This puts parents first.
        nodes.sort_unstable();

        let step = &mut self.steps[round];
        tree.fill(nodes, step);
        step.committed = backlog.done - 1;
        step.is_tree = true;
        for (row, &node) in step.rows.iter_mut().zip(&*nodes) {
            let parent = tree.nodes[node].parent.expect("the root is not among the rows");
            let start = tree.nodes[parent].hidden.expect("its parent was run");
            self.inputs.extend(&guessed[start..][..self.hidden_width]);
            row.wants_logits = !tree.has_run(node);
        }
    }
}
