//! The delta rule, row after row.
//!
//! A chain updates the state. A tree leaves it alone and logs each row's update; a branch, like
//! `commit`, starts again from the committed state and replays the updates along its path.

use eitri_ir::number::BLOCK;
use eitri_ir::operands::{commit, delta_rule, gated_delta};
use eitri_ir::{Signature, Type};

use super::mixer::Mixer;
use super::state::{Matrices, Panel, TILE_KEYS, tiles};
use crate::Checked;
use crate::emit::{Float, Int, Ptr};
use crate::gpu::activations::Floats;
use crate::gpu::frame::Frame;
use crate::gpu::ptx::{self, WARP};
use crate::gpu::{Bucket, Stage, Stages};
use crate::math::exp;
use crate::step::SegmentView;

/// More warps would leave a thread too few registers for its share of a panel.
const MAX_WARPS: usize = 12;

/// One head's columns of the rule's inputs and result.
#[derive(Clone, Copy)]
struct Streams<'k> {
    q: Floats<'k>,
    k: Floats<'k>,
    v: Floats<'k>,
    decay: Floats<'k>,
    beta: Floats<'k>,
    out: Floats<'k>,
}

impl<'k> Panel<'_, 'k> {
    /// The lane's share of a key or a query: a pair for each tile.
    fn share(self, vector: Ptr<'k>) -> Vec<Float<'k>> {
        (0..self.shape.key_dim)
            .step_by(TILE_KEYS)
            .map(|first| vector.words(self.f.lane % 4 * 2 + first).floats(2))
            .collect()
    }

    /// Computes `Sᵀ vector` for the lane's columns.
    fn recall(self, state: &[Float<'k>], vector: &[Float<'k>]) -> [Float<'k>; 2] {
        [0, 2].map(|column| {
            let terms = tiles(state)
                .zip(vector)
                .map(|(tile, &pair)| (Float::of_lanes([tile[column], tile[column + 1]]), pair));
            let own = terms.fold(self.f.k.zeros(2), |sum, (numbers, pair)| numbers.mul_add(pair, sum));
            ptx::across_quad(own.sum(), |a, b| a + b)
        })
    }

    /// Computes `decay S + key correctionsᵀ`.
    fn update(
        state: &[Float<'k>],
        key: &[Float<'k>],
        decay: Float<'k>,
        corrections: [Float<'k>; 2],
    ) -> Vec<Float<'k>> {
        let one = |(index, &number): (usize, &Float<'k>)| {
            key[index / 4].lane(index % 2).mul_add(corrections[index / 2 % 2], number * decay)
        };
        state.iter().enumerate().map(one).collect()
    }

    /// The committed state after some rows of a tree. `inputs` says where a row's key and decay lie.
    fn replay(self, rows: Int<'k>, inputs: impl FnOnce(Int<'k>) -> [Ptr<'k>; 2]) -> Vec<Float<'k>> {
        self.f.k.fold_bits(rows, &self.load(), |row, state| {
            let [key, decay] = inputs(row);
            let [_, corrections, _] = self.logged(row);
            let corrections = self.columns().map(|column| corrections.words(column).floats(1));
            Self::update(state, &self.share(key), decay.floats(1), corrections)
        })
    }

    /// Each lane logs its own corrections, so it can read them back with no barrier.
    fn log(self, row: Int<'k>, x: Streams<'k>, corrections: [Float<'k>; 2]) {
        let f = self.f;
        let [key, logged, decay] = self.logged(row);
        for (column, value) in self.columns().into_iter().zip(corrections) {
            logged.words(column).store(value);
        }
        f.k.when(self.first_column.eq(0) & f.lane.lt(self.shape.key_dim / 4), || {
            key.words(f.lane * 4).store(x.k.at(row, f.lane * 4).floats(4));
            decay.store(x.decay.at(row, 0).floats(1));
        });
    }

    fn run(self, x: Streams<'k>) {
        let f = self.f;
        let k = self.f.k;
        let step = self.f.step;
        let segment = self.segment;
        let last = k.fold(segment.rows(), 1, &self.load(), |row, state| {
            let branches = row.ne(segment.first_row) & step.parent(row).ne(row - 1);
            let state = k.update_when(branches, state, || {
                self.replay(step.ancestors(row), |row| [x.k.at(row, 0), x.decay.at(row, 0)])
            });
            let key = self.share(x.k.at(row, 0));
            let [decay, beta] = [x.decay, x.beta].map(|gate| gate.at(row, 0).floats(1));
            let recalled = self.recall(&state, &key);
            let columns = self.columns();
            let corrections =
                [0, 1].map(|half| (x.v.at(row, columns[half]).floats(1) - recalled[half] * decay) * beta);
            k.when(segment.is_tree(), || self.log(row, x, corrections));

            let state = Self::update(&state, &key, decay, corrections);
            let out = self.recall(&state, &self.share(x.q.at(row, 0)));
            // The result may replace the value, which the whole quad reads.
            ptx::sync_warp(k);
            k.when((f.lane % 4).eq(0), || {
                for half in 0..2 {
                    x.out
                        .at(row, columns[half])
                        .store(out[half] * (self.shape.key_dim as f32).sqrt().recip());
                }
            });
            segment.each_snapshot(|after, slot| k.when(after.eq(row), || self.store(slot, tiles(&state))));
            state
        });
        k.when(segment.is_chain(), || self.store(segment.state_slot(), tiles(&last)));
    }
}

pub fn stage(signature: &Signature, bucket: Bucket) -> Checked<Stage> {
    use delta_rule::{BETA, DECAY, KEYS, QUERIES, STATE, VALUES};
    let shape = Matrices::of(&signature.inputs[STATE])?;
    let group = shape.heads / (signature.inputs[KEYS].width() / shape.key_dim);
    Ok(Stage::by_segments(shape.threads(), bucket, move |f, segment, thread| {
        let panel = shape.panel(f, STATE, segment, thread / WARP);
        let head = panel.head;
        let [q, k] =
            [QUERIES, KEYS].map(|input| f.input(input).floats.starting_at(head / group * shape.key_dim));
        let [v, out] = [f.input(VALUES), f.output(0)].map(|x| x.floats.starting_at(head * shape.value_dim));
        let [decay, beta] = [DECAY, BETA].map(|input| f.input(input).floats.starting_at(head));
        panel.run(Streams { q, k, v, decay, beta, out });
    }))
}

pub fn commit_stage(state: &Type, bucket: Bucket) -> Checked<Stage> {
    let shape = Matrices::of(state)?;
    Ok(Stage::by_trees(shape.threads(), bucket, move |f, tree, thread| {
        let panel = shape.panel(f, commit::STATE, tree, thread / WARP);
        let state = panel.replay(f.step.lineage(tree.accepted()), |row| {
            let [key, _, decay] = panel.logged(row);
            [key, decay]
        });
        panel.store(tree.state_slot(), tiles(&state));
    }))
}

/// A block takes one sequence through one key head and the value heads that it serves, from convolution
/// to gate. It stages their columns, decays and betas in shared memory if they fit, or else in the temporary.
pub fn gated_stages(mixer: Mixer, bucket: Bucket) -> Stages {
    let Mixer { shape, group, key_heads, .. } = mixer;
    let stride = (mixer.width() + (2 * group).next_multiple_of(4)) * size_of::<f32>();
    let staged_bytes = bucket.max_rows * stride;
    let panels = group * shape.panels();
    let fits = staged_bytes <= bucket.gpu.shared_bytes;
    let threads = panels.div_ceil(panels.div_ceil(MAX_WARPS)) * WARP;

    let stage = Stage::new(bucket.max_segments() * key_heads, threads, move |f| {
        f.each_task(f.segment_count() * key_heads, |task| {
            let key_head = task % key_heads;
            let segment = || f.segment(task / key_heads);
            let base = if fits { f.shared } else { f.temporary() + key_head * staged_bytes };
            let staged = Floats { base, stride };
            // Each phase reads the segment anew, since the rule has no register to spare for it.
            stage_inputs(f, mixer, segment(), key_head, staged);
            f.sync();
            run_rule(f, mixer, segment(), key_head, staged);
            f.sync();
            finish(f, mixer, segment(), key_head, staged);
            f.sync();
        });
    });
    if fits { (vec![stage.with_shared(staged_bytes)], 0) } else { (vec![stage], key_heads * staged_bytes) }
}

impl<'k> Streams<'k> {
    /// Where a key head's first value head has its columns among the staged ones. Its result replaces its value.
    fn staged(mixer: Mixer, staged: Floats<'k>) -> Self {
        let keys = mixer.shape.key_dim;
        let starts = [0, keys, 2 * keys, mixer.width(), mixer.width() + mixer.group];
        let [q, k, v, decay, beta] = starts.map(|column| staged.starting_at(column));
        Self { q, k, v, decay, beta, out: v }
    }
}

fn stage_inputs<'k>(
    f: &Frame<'k>,
    mixer: Mixer,
    segment: SegmentView<'k>,
    key_head: Int<'k>,
    staged: Floats<'k>,
) {
    let group = mixer.group;
    let x = Streams::staged(mixer, staged);
    let row_of = |index: Int<'k>| segment.first_row + index;
    mixer.convolve(f, segment, key_head, (segment.row_count, row_of), |index, column, block| {
        staged.at(row_of(index), column).store(block);
        mixer.window.of_op(f, segment).log(row_of(index), mixer.channel(key_head, column));
    });
    f.spread(segment.row_count * group, |item| {
        let row = row_of(item / group);
        let member = item % group;
        let [log_decay, beta] = Mixer::gates(f, row, key_head * group + member);
        x.decay.at(row, member).store(exp(log_decay));
        x.beta.at(row, member).store(beta);
    });
}

fn run_rule<'k>(
    f: &Frame<'k>,
    mixer: Mixer,
    segment: SegmentView<'k>,
    key_head: Int<'k>,
    staged: Floats<'k>,
) {
    let Mixer { shape, group, .. } = mixer;
    let x = Streams::staged(mixer, staged);
    let convolution = mixer.window.of_op(f, segment);
    f.spread(mixer.width() / BLOCK, |block| convolution.advance(mixer.channel(key_head, block * BLOCK)));
    ptx::sync_warp(f.k);
    f.spread_warps(group * shape.panels(), |panel| {
        let member = panel / shape.panels();
        let v = x.v.starting_at(member * shape.value_dim);
        let [decay, beta] = [x.decay, x.beta].map(|gates| gates.starting_at(member));
        let panel = shape.panel(f, gated_delta::STATE, segment, key_head * (group * shape.panels()) + panel);
        panel.run(Streams { v, decay, beta, out: v, ..x });
    });
}

fn finish<'k>(f: &Frame<'k>, mixer: Mixer, segment: SegmentView<'k>, key_head: Int<'k>, staged: Floats<'k>) {
    let Mixer { shape, group, .. } = mixer;
    let results = Streams::staged(mixer, staged).out;
    mixer.value_teams.each(f, segment.row_count * group, |run, member| {
        let row = segment.first_row + run / group;
        let head = key_head * group + run % group;
        let out = results.load(row, run % group * shape.value_dim + member.column);
        let z = f.input(gated_delta::Z).load(row, head * shape.value_dim + member.column);
        mixer.finish(f, member, [row, head], [out, z]);
    });
}
