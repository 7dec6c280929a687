//! The steps and the inputs of a check.

use eitri_ir::artifact::Plan;
use eitri_ir::interp::Rows;
use eitri_ir::step::{Row, Step};
use eitri_ir::{Extent, Function, Type};
use rand::RngExt;
use rand::rngs::StdRng;

/// The sequences of a check. The guest appears only in forests, where it comes first.
pub const SEQUENCES: usize = 2;
const MAIN: usize = 0;
const GUEST: usize = 1;
const GUEST_ROWS: usize = 3;

/// The parts of one step, each with its sequence's number.
pub type Forest = Vec<(usize, Step)>;

/// A prefill chunk, a tree for each smaller plan, and two steps of plain decoding. If `has_forests`, a forest
/// for each smaller plan follows, and then decoding for both sequences. Each tree's last row is accepted.
pub fn steps(
    plans: &[Plan],
    prefill_rows: usize,
    has_forests: bool,
    vocabulary: usize,
    random: &mut StdRng,
) -> Vec<Forest> {
    let mut writer = Writer { vocabulary, random, committed: [0; SEQUENCES] };
    let fewest_rows = |index: usize| index.checked_sub(1).map(|smaller| plans[smaller].max_rows + 1);
    let mut steps = vec![];
    for (index, plan) in plans.iter().enumerate().rev() {
        steps.push(vec![match fewest_rows(index) {
            Some(fewest) if index + 1 == plans.len() => {
                writer.chain(MAIN, prefill_rows.clamp(fewest, plan.max_rows))
            }
            Some(fewest) => writer.tree(MAIN, fewest.midpoint(plan.max_rows) | 1),
            None => writer.tree(MAIN, plan.max_rows),
        }]);
    }
    for _ in 0..2 {
        steps.push(vec![writer.chain(MAIN, 1)]);
    }
    if has_forests {
        for index in 0..plans.len() - 1 {
            let rows = fewest_rows(index).unwrap_or(GUEST_ROWS);
            steps.push(vec![writer.tree(GUEST, GUEST_ROWS), writer.tree(MAIN, rows)]);
        }
        steps.push(vec![writer.chain(GUEST, 1), writer.chain(MAIN, 1)]);
    }
    steps
}

/// Makes up each sequence's next step.
struct Writer<'a> {
    vocabulary: usize,
    random: &'a mut StdRng,
    committed: [usize; SEQUENCES],
}

impl Writer<'_> {
    fn chain(&mut self, sequence: usize, rows: usize) -> (usize, Step) {
        (sequence, self.step(sequence, rows, false))
    }

    fn tree(&mut self, sequence: usize, rows: usize) -> (usize, Step) {
        (sequence, self.step(sequence, rows, true))
    }

    fn step(&mut self, sequence: usize, rows: usize, is_tree: bool) -> Step {
        let random = &mut *self.random;
        let row = |index: usize| {
            let branches = is_tree && random.random_bool(0.25);
            let parent = if branches { random.random_range(index / 2..=index) } else { index };
            let token = random.random_range(0..self.vocabulary.max(1)) as u32;
            Row { token, parent: parent.checked_sub(1), wants_logits: is_tree || index + 1 == rows }
        };
        let committed = self.committed[sequence];
        let step = Step { rows: (0..rows).map(row).collect(), committed, is_tree, snapshots: vec![] };
        self.committed[sequence] += step.lineage(rows - 1).count();
        step
    }
}

pub fn inputs(function: &Function, step: &Step, random: &mut StdRng) -> Vec<Rows> {
    let input = |ty: Type| {
        let Type::Rows { extent, width, .. } = ty else { return None };
        let rows = if extent == Extent::Picked { step.picked().count() } else { step.rows.len() };
        Some((0..rows).map(|_| (0..width).map(|_| random.random_range(-2.0..2.0)).collect()).collect())
    };
    function.types(&function.params).into_iter().filter_map(input).collect()
}
