//! The steps of a check, with their inputs.

use eitri_ir::artifact::Plan;
use eitri_ir::image::{ImageSize, ImageSpan};
use eitri_ir::interp::Rows;
use eitri_ir::step::{Row, Step};
use eitri_ir::{Function, Type};
use rand::RngExt;
use rand::rngs::StdRng;

/// The sequences of a check. The guest appears only in forests, where it comes first.
pub const SEQUENCES: usize = 2;
pub const MAIN: usize = 0;
const GUEST: usize = 1;
const GUEST_ROWS: usize = 3;
/// Each sequence has these images, which only the ops of a model with a tower heed.
pub const IMAGES: [ImageSpan; 2] = [
    ImageSpan { start: 1, size: ImageSize { height: 3, width: 5 } },
    ImageSpan { start: 20, size: ImageSize { height: 4, width: 2 } },
];

/// One sequence's share of a step. If that is a tree, its last row is accepted.
pub struct Share {
    pub sequence: usize,
    pub step: Step,
    pub inputs: Vec<Rows>,
    /// Whether a commit is finished by its own kernels, rather than by those of the next step.
    pub settles: bool,
}

pub enum Action {
    Step(Vec<Share>),
    /// A chain that only appends to the KV cache, which is far cheaper than attending to it.
    Fill(Share),
}

#[derive(Clone, Copy)]
pub struct Outline<'a> {
    pub plans: &'a [Plan],
    pub prefill_rows: usize,
    pub has_forests: bool,
    /// The tokens to go on to at the end.
    pub context: usize,
    pub vocabulary: usize,
}

/// A prefill chunk, a tree for each smaller plan, and two steps of plain decoding. If there are forests, one for
/// each smaller plan follows, and then decoding for both sequences. At a deep context, the trees come again.
pub fn write(function: &Function, outline: Outline, random: &mut StdRng) -> Vec<Action> {
    let Outline { plans, prefill_rows, has_forests, context, vocabulary } = outline;
    let mut writer = Writer { function, vocabulary, random, committed: [0; SEQUENCES] };
    let fewest_rows = |index: usize| index.checked_sub(1).map(|smaller| plans[smaller].max_rows + 1);
    let tree_rows = |index: usize| match fewest_rows(index) {
        Some(fewest) => fewest.midpoint(plans[index].max_rows) | 1,
        None => plans[index].max_rows,
    };
    let prefill = plans.len() - 1;
    let chunk = plans[prefill].max_rows;
    let mut steps = vec![vec![match fewest_rows(prefill) {
        Some(fewest) => writer.chain(MAIN, prefill_rows.clamp(fewest, chunk)),
        None => writer.tree(MAIN, chunk),
    }]];
    for index in (0..prefill).rev() {
        steps.push(vec![Share { settles: index > 0, ..writer.tree(MAIN, tree_rows(index)) }]);
    }
    for _ in 0..2 {
        steps.push(vec![writer.chain(MAIN, 1)]);
    }
    if has_forests {
        for index in 0..prefill {
            let rows = fewest_rows(index).unwrap_or(GUEST_ROWS);
            steps.push(vec![writer.tree(GUEST, GUEST_ROWS), writer.tree(MAIN, rows)]);
        }
        steps.push(vec![writer.chain(GUEST, 1), writer.chain(MAIN, 1)]);
    }

    let mut actions: Vec<Action> = steps.into_iter().map(Action::Step).collect();
    if writer.committed[MAIN] < context {
        while writer.committed[MAIN] < context {
            actions.push(Action::Fill(writer.chain(MAIN, chunk.min(context - writer.committed[MAIN]))));
        }
        for index in (0..prefill).rev() {
            actions.push(Action::Step(vec![writer.tree(MAIN, tree_rows(index))]));
        }
        actions.push(Action::Step(vec![writer.chain(MAIN, 1)]));
    }
    actions
}

impl Action {
    pub fn shares(&self) -> &[Share] {
        match self {
            Self::Step(shares) => shares,
            Self::Fill(share) => std::slice::from_ref(share),
        }
    }
}

impl Share {
    /// The step of plain decoding that one of its rows stands for. All of its rows must ask for logits.
    pub fn row_alone(&self, row: usize) -> Self {
        let position = self.step.committed + self.step.lineage(row).count() - 1;
        Self {
            sequence: self.sequence,
            step: Step::chain(position, &[self.step.rows[row].token], true),
            inputs: self.inputs.iter().map(|rows| vec![rows[row].clone()]).collect(),
            settles: false,
        }
    }
}

/// Makes up each sequence's next step.
struct Writer<'a> {
    function: &'a Function,
    vocabulary: usize,
    random: &'a mut StdRng,
    committed: [usize; SEQUENCES],
}

impl Writer<'_> {
    fn chain(&mut self, sequence: usize, rows: usize) -> Share {
        self.share(sequence, rows, false)
    }

    fn tree(&mut self, sequence: usize, rows: usize) -> Share {
        self.share(sequence, rows, true)
    }

    fn share(&mut self, sequence: usize, rows: usize, is_tree: bool) -> Share {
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
        Share {
            sequence,
            inputs: inputs(self.function, rows, step.picked().count(), random),
            step,
            settles: false,
        }
    }
}

/// Random inputs for a step of so many rows, and so many that ask for logits.
pub fn inputs(function: &Function, rows: usize, picked: usize, random: &mut StdRng) -> Vec<Rows> {
    let input = |ty: Type| {
        let Type::Rows { extent, width, .. } = ty else { return None };
        let rows = extent.count(rows, picked);
        Some((0..rows).map(|_| (0..width).map(|_| random.random_range(-2.0..2.0)).collect()).collect())
    };
    function.types(&function.params).into_iter().filter_map(input).collect()
}
