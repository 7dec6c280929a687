//! The gated delta rule, row after row, and the DeltaNet mixer that is fused around it.
//!
//! A matrix's columns evolve on their own, so it is stored in panels of columns that fit the first
//! cache, and each panel goes through all rows. A chain updates the state in place. A tree works
//! on a copy and logs each row's update; a branch, like `commit`, replays the log along its path.

use eitri_ir::Signature;
use eitri_ir::artifact::StateLayout;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::{commit, delta_rule, gated_delta};
use eitri_ir::step::MAX_TREE_ROWS;
use eitri_ir::{GatedDelta, Type};

use super::activations::{Rows, row_bytes};
use super::conv::Window;
use super::frame::{Frame, by_parts};
use super::norm::{l2_norm, rms_norm};
use super::{Checked, MAX_ROWS, Stage, even_part, whole_blocks, whole_groups};
use crate::emit::{Float, Int, Ptr};
use crate::math::{decay, sigmoid, silu};
use crate::step::SegmentView;
use crate::{not_lowerable, shapes};

const WORD: usize = size_of::<f32>();

#[derive(Clone, Copy)]
pub struct Matrices {
    heads: usize,
    key_dim: usize,
    value_dim: usize,
}

impl Matrices {
    pub fn of(ty: &Type) -> Checked<Self> {
        let Type::Recurrent { heads, key_dim, value_dim } = *ty else {
            return not_lowerable();
        };
        whole_blocks("each head size", &[key_dim, value_dim])?;
        Ok(Self { heads, key_dim, value_dim })
    }

    pub fn layout(self) -> StateLayout {
        let log_bytes = self.heads * MAX_TREE_ROWS * self.update_words() * WORD;
        StateLayout::Slotted { log_bytes, slot_bytes: self.heads * self.matrix_bytes() }
    }

    fn matrix_bytes(self) -> usize {
        self.key_dim * self.value_dim * WORD
    }

    /// A logged update holds the key, the correction, and the decay.
    fn update_words(self) -> usize {
        self.key_dim + self.value_dim + BLOCK
    }

    fn columns<'k>(self, f: &Frame<'k>, arg: usize, slot: Int<'k>, head: Int<'k>, first: Int<'k>) -> Ptr<'k> {
        f.slot(arg, self.layout(), slot).words((head * self.value_dim + first) * self.key_dim)
    }

    fn each_panel<'k>(
        self,
        f: &Frame<'k>,
        arg: usize,
        slot: Int<'k>,
        head: Int<'k>,
        body: impl FnOnce(Panel<'k>),
    ) {
        let log = f.pointer(arg);
        let lanes = even_part(self.value_dim, 4 * f.isa.lanes());
        f.k.each_by(0..self.value_dim, lanes, |column| {
            let numbers = self.columns(f, arg, slot, head, column);
            let log = log.words(head * (MAX_TREE_ROWS * self.update_words()));
            body(Panel { shape: self, lanes, column, numbers, log });
        });
    }

    /// Takes one DeltaNet head through a segment's rows. It uses the first [`Matrices::matrix_bytes`] of
    /// scratch.
    fn run<'k>(
        self,
        f: &Frame<'k>,
        arg: usize,
        segment: SegmentView<'k>,
        head: Int<'k>,
        x: Streams<'k>,
        gates: Gates<'_, 'k>,
    ) {
        let k = f.k;
        let step = f.step;
        self.each_panel(f, arg, segment.state_slot(), head, |committed| {
            let panel =
                Panel { numbers: segment.is_tree().select(f.scratch, committed.numbers), ..committed };
            let rows = segment.rows();
            // A row's update also recalls for the next row's key, which spares that a pass if it is a child.
            k.fold(rows.clone(), 1, &[k.zeros(panel.lanes)], |row, recalled| {
                let key = x.k.at(row, 0);
                let branches = row.eq(rows.start) | step.parent(row).ne(row - 1);
                let recalled = k.update_when(branches, recalled, || {
                    k.when(segment.is_tree(), || {
                        panel.numbers.copy_words(committed.numbers, self.key_dim * panel.lanes);
                        panel.replay(step.ancestors(row));
                    });
                    vec![panel.recall(key)]
                })[0];
                let [decay, beta] = gates(row);
                let value = x.v.at(row, panel.column).floats(panel.lanes);
                let update = Update { key, decay, correction: (value - recalled * decay) * beta };
                k.when(segment.is_tree(), || panel.record(row, update));
                let next_key = x.k.at((row + 1).min(rows.end - 1), 0);
                let products = panel.apply(update, &[x.q.at(row, 0), next_key]);
                x.out.at(row, panel.column).store(products[0] * (self.key_dim as f32).sqrt().recip());
                segment.each_snapshot(|after, slot| {
                    let snapshot = self.columns(f, arg, slot, head, panel.column);
                    k.when(after.eq(row), || snapshot.copy_words(panel.numbers, self.key_dim * panel.lanes));
                });
                vec![products[1]]
            });
        });
    }
}

/// One head's columns of the delta rule's inputs and result.
#[derive(Clone, Copy)]
struct Streams<'k> {
    q: Rows<'k>,
    k: Rows<'k>,
    v: Rows<'k>,
    out: Rows<'k>,
}

/// A row's decay and beta.
type Gates<'a, 'k> = &'a dyn Fn(Int<'k>) -> [Float<'k>; 2];

/// One row's update of the state: `S = decay S + key correctionᵀ`.
#[derive(Clone, Copy)]
struct Update<'k> {
    key: Ptr<'k>,
    decay: Float<'k>,
    correction: Float<'k>,
}

/// `lanes` columns of one head's matrix, from `column` on.
#[derive(Clone, Copy)]
struct Panel<'k> {
    shape: Matrices,
    lanes: usize,
    column: Int<'k>,
    numbers: Ptr<'k>,
    log: Ptr<'k>,
}

impl<'k> Panel<'k> {
    /// Computes `Sᵀ vector` for each of `vectors`. `line_of` gives each line of `S` from its index and its place.
    fn multiply(
        self,
        vectors: &[Ptr<'k>],
        line_of: impl FnOnce(Int<'k>, Ptr<'k>) -> Float<'k>,
    ) -> Vec<Float<'k>> {
        let k = self.numbers.k;
        k.fold(0..self.shape.key_dim, 1, &vec![k.zeros(self.lanes); vectors.len()], |index, sums| {
            let factors: Vec<Float> = vectors.iter().map(|vector| vector.words(index).floats(1)).collect();
            let line = line_of(index, self.numbers.words(index * self.lanes));
            factors.into_iter().zip(sums).map(|(factor, &sum)| line.mul_add(factor, sum)).collect()
        })
    }

    /// Computes `Sᵀ key`.
    fn recall(self, key: Ptr<'k>) -> Float<'k> {
        self.multiply(&[key], |_, place| place.floats(self.lanes))[0]
    }

    /// Updates the panel, and returns the new `Sᵀ vector` for each of `vectors`.
    fn apply(self, update: Update<'k>, vectors: &[Ptr<'k>]) -> Vec<Float<'k>> {
        self.multiply(vectors, |index, place| {
            let kept = place.floats(self.lanes) * update.decay;
            let new = update.correction.mul_add(update.key.words(index).floats(1), kept);
            place.store(new);
            new
        })
    }

    /// Where a row's key, correction and decay are logged.
    fn logged(self, row: Int<'k>) -> [Ptr<'k>; 3] {
        let key = self.log.words(row * self.shape.update_words());
        let corrections = key.words(self.shape.key_dim);
        [key, corrections.words(self.column), corrections.words(self.shape.value_dim)]
    }

    fn record(self, row: Int<'k>, update: Update<'k>) {
        let [key, correction, decay] = self.logged(row);
        key.copy_words(update.key, self.shape.key_dim);
        correction.store(update.correction);
        decay.store(update.decay);
    }

    fn replay(self, rows: Int<'k>) {
        rows.k.each_bit(rows, |row| {
            let [key, correction, decay] = self.logged(row);
            self.apply(
                Update { key, decay: decay.floats(1), correction: correction.floats(self.lanes) },
                &[],
            );
        });
    }
}

pub fn stage(signature: &Signature) -> Checked<Stage> {
    use delta_rule::{BETA, DECAY, KEYS, QUERIES, STATE, VALUES};
    let shape = Matrices::of(&signature.inputs[STATE])?;
    let group = shape.heads / (signature.inputs[KEYS].width() / shape.key_dim);
    let stage = Stage::new(by_parts(shape.heads), move |f| {
        let head = f.part;
        let [q, k] = [QUERIES, KEYS].map(|input| f.input(input).starting_at(head / group * shape.key_dim));
        let [v, out] = [f.input(VALUES), f.output(0)].map(|x| x.starting_at(head * shape.value_dim));
        let gates = |row| [DECAY, BETA].map(|input| f.input(input).at(row, head).floats(1));
        f.each_segment(|segment, _| shape.run(f, STATE, segment, head, Streams { q, k, v, out }, &gates));
    });
    Ok(stage.with_scratch(shape.matrix_bytes()))
}

pub fn commit_stage(state: &Type) -> Checked<Stage> {
    let shape = Matrices::of(state)?;
    Ok(Stage::new(by_parts(shape.heads), move |f| {
        f.each_tree(|tree| {
            let path = f.step.lineage(tree.accepted());
            shape.each_panel(f, commit::STATE, tree.state_slot(), f.part, |panel| panel.replay(path));
        });
    }))
}

/// A task takes one key head and the value heads that it serves, from convolution to gate.
pub fn gated_stage(signature: &Signature, op: GatedDelta) -> Checked<Stage> {
    use gated_delta::{A, A_LOG, B, BIAS, FILTER, HISTORY, NORM_WEIGHT, QKV, STATE, Z};
    let window = Window::of(&signature.inputs[HISTORY])?;
    let shape = Matrices::of(&signature.inputs[STATE])?;
    let Matrices { heads, key_dim, value_dim } = shape;
    whole_groups(signature, value_dim)?;

    let columns = GatedDelta::columns(signature.inputs[QKV].width(), heads * value_dim);
    let key_heads = shapes::delta_key_heads(signature, op)?;
    let group = heads / key_heads;
    let staged_width = 2 * key_dim + group * value_dim + BLOCK;

    let stage = Stage::new(by_parts(key_heads), move |f| {
        let staged = Rows::of_width(f.scratch + shape.matrix_bytes(), staged_width);
        let [q, k, values, gates] =
            [0, key_dim, 2 * key_dim, staged_width - BLOCK].map(|column| staged.starting_at(column));
        f.each_segment(|segment, _| {
            let history = window.at(f, HISTORY, segment);
            for (out, source) in [q, k, values].into_iter().zip(columns) {
                let len = source.len / key_heads;
                let put = |row, offset, block| out.store(row, offset, silu(block));
                history.convolve(
                    f,
                    (f.input(QKV), f.pointer(FILTER)),
                    (f.part * len + source.start, len),
                    put,
                );
            }
        });
        for x in [q, k] {
            f.each_row(|row| l2_norm(x.at(row, 0), op.l2, |column, block| x.store(row, column, block)));
        }
        f.k.each(0..group, |member| {
            let head = f.part * group + member;
            let v = values.starting_at(member * value_dim);
            let [a_log, bias] = [A_LOG, BIAS].map(|weight| f.pointer(weight).words(head).floats(1));
            // Each panel needs the gates, so they are computed once and staged too.
            f.each_row(|row| {
                let [a, b] = [A, B].map(|input| f.input(input).at(row, head).floats(1));
                gates.at(row, 0).store(decay(a, a_log, bias));
                gates.at(row, 1).store(sigmoid(b));
            });
            let gates = |row| [0, 1].map(|gate| gates.at(row, gate).floats(1));
            f.each_segment(|segment, _| {
                shape.run(f, STATE, segment, head, Streams { q, k, v, out: v }, &gates)
            });

            let [z, out] = [f.input(Z), f.output(0)].map(|x| x.starting_at(head * value_dim));
            f.each_row(|row| {
                rms_norm(v.at(row, 0), value_dim, f.pointer(NORM_WEIGHT), op.norm, |column, block| {
                    z.prefetch(row, column);
                    out.store(row, column, block * silu(z.load(row, column)));
                });
            });
        });
    });
    Ok(stage.with_scratch(shape.matrix_bytes() + MAX_ROWS * row_bytes(&Type::rows(staged_width))))
}
