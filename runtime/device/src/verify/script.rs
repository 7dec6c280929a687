//! The steps and the inputs of a check.

use eitri_ir::artifact::Plan;
use eitri_ir::interp::Rows;
use eitri_ir::step::{Row, Step};
use eitri_ir::{Extent, Function, Type};
use rand::RngExt;
use rand::rngs::StdRng;

/// A prefill chunk, a tree for each smaller plan, and two steps of plain decoding. Each tree's last
/// row is accepted.
pub fn steps(plans: &[Plan], prefill_rows: usize, vocabulary: usize, random: &mut StdRng) -> Vec<Step> {
    let mut sizes = vec![];
    for (index, plan) in plans.iter().enumerate().rev() {
        sizes.push(match index.checked_sub(1).map(|smaller| plans[smaller].max_rows + 1) {
            Some(fewest) if index + 1 == plans.len() => (prefill_rows.clamp(fewest, plan.max_rows), false),
            Some(fewest) => (fewest.midpoint(plan.max_rows) | 1, true),
            None => (plan.max_rows, true),
        });
    }
    sizes.extend([(1, false); 2]);

    let mut committed = 0;
    let step = |(rows, is_tree): (usize, bool)| {
        let row = |index: usize| {
            let parent = if is_tree && random.random_bool(0.25) {
                random.random_range(index / 2..=index)
            } else {
                index
            };
            let token = random.random_range(0..vocabulary.max(1)) as u32;
            Row { token, parent: parent.checked_sub(1), wants_logits: is_tree || index + 1 == rows }
        };
        let step = Step { rows: (0..rows).map(row).collect(), committed, is_tree, snapshots: vec![] };
        committed += step.lineage(rows - 1).count();
        step
    };
    sizes.into_iter().map(step).collect()
}

pub fn inputs(function: &Function, step: &Step, random: &mut StdRng) -> Vec<Rows> {
    let input = |ty: Type| {
        let Type::Rows { extent, width, .. } = ty else { return None };
        let rows = if extent == Extent::Picked { step.picked().count() } else { step.rows.len() };
        Some((0..rows).map(|_| (0..width).map(|_| random.random_range(-2.0..2.0)).collect()).collect())
    };
    function.types(&function.params).into_iter().filter_map(input).collect()
}
