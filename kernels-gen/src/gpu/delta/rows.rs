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
        let last = k.fold(k.index(0)..f.rows, 1, &self.load(), |row, state| {
            let state = k.update_when(step.parent(row).ne(row - 1), state, || {
                self.replay(step.ancestors(row), |row| [x.k.at(row, 0), x.decay.at(row, 0)])
            });
            let key = self.share(x.k.at(row, 0));
            let [decay, beta] = [x.decay, x.beta].map(|gate| gate.at(row, 0).floats(1));
            let recalled = self.recall(&state, &key);
            let columns = self.columns();
            let corrections =
                [0, 1].map(|half| (x.v.at(row, columns[half]).floats(1) - recalled[half] * decay) * beta);
            k.when(step.is_tree, || self.log(row, x, corrections));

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
            step.each_snapshot(|after, slot| k.when(after.eq(row), || self.store(slot, tiles(&state))));
            state
        });
        k.when(step.is_chain(), || self.store(step.state_slot, tiles(&last)));
    }
}

/// A kernel in which each warp takes panels of its own.
fn by_panels(shape: Matrices, arg: usize, body: impl Fn(Panel) + Send + Sync + 'static) -> Stage {
    let threads = shape.heads * shape.panels() * WARP;
    Stage::of_items(threads, move |f| f.each_item(threads, |item| body(shape.panel(f, arg, item / WARP))))
}

pub fn stage(signature: &Signature) -> Checked<Stage> {
    use delta_rule::{BETA, DECAY, KEYS, QUERIES, STATE, VALUES};
    let shape = Matrices::of(&signature.inputs[STATE])?;
    let group = shape.heads / (signature.inputs[KEYS].width() / shape.key_dim);
    Ok(by_panels(shape, STATE, move |panel| {
        let Panel { f, head, .. } = panel;
        let [q, k] =
            [QUERIES, KEYS].map(|input| f.input(input).floats.starting_at(head / group * shape.key_dim));
        let [v, out] = [f.input(VALUES), f.output(0)].map(|x| x.floats.starting_at(head * shape.value_dim));
        let [decay, beta] = [DECAY, BETA].map(|input| f.input(input).floats.starting_at(head));
        panel.run(Streams { q, k, v, decay, beta, out });
    }))
}

pub fn commit_stage(state: &Type) -> Checked<Stage> {
    Ok(by_panels(Matrices::of(state)?, commit::STATE, |panel| {
        let step = panel.f.step;
        let state = panel.replay(step.lineage(step.accepted()), |row| {
            let [key, _, decay] = panel.logged(row);
            [key, decay]
        });
        panel.store(step.state_slot, tiles(&state));
    }))
}

/// A block takes one key head and the value heads that it serves, from convolution to gate. It
/// stages their columns, decays and betas in shared memory if they fit, or else in the temporary.
pub fn gated_stages(mixer: Mixer, bucket: Bucket) -> Stages {
    let Mixer { shape, group, key_heads, .. } = mixer;
    let stride = (mixer.width() + (2 * group).next_multiple_of(4)) * size_of::<f32>();
    let staged_bytes = bucket.max_rows * stride;
    let panels = group * shape.panels();
    let fits = staged_bytes <= bucket.gpu.shared_bytes;

    let stage = Stage::new(key_heads, panels.div_ceil(panels.div_ceil(MAX_WARPS)) * WARP, move |f| {
        f.each_task(key_heads, |key_head| {
            let base = if fits { f.shared } else { f.temporary() + key_head * staged_bytes };
            mix(f, mixer, key_head, Floats { base, stride });
        });
    });
    if fits { (vec![stage.with_shared(staged_bytes)], 0) } else { (vec![stage], key_heads * staged_bytes) }
}

fn mix<'k>(f: &Frame<'k>, mixer: Mixer, key_head: Int<'k>, staged: Floats<'k>) {
    let Mixer { shape, group, .. } = mixer;
    let width = mixer.width();
    let [q, k, values, decays, betas] =
        [0, shape.key_dim, 2 * shape.key_dim, width, width + group].map(|column| staged.starting_at(column));
    let convolution = mixer.window.of_op(f);

    mixer.convolve(f, key_head, (f.rows, |row| row), |row, column, block| {
        staged.at(row, column).store(block);
        convolution.log(row, mixer.channel(key_head, column));
    });
    f.spread(f.rows * group, |item| {
        let row = item / group;
        let member = item % group;
        let [log_decay, beta] = Mixer::gates(f, row, key_head * group + member);
        decays.at(row, member).store(exp(log_decay));
        betas.at(row, member).store(beta);
    });
    f.sync();

    f.spread(width / BLOCK, |block| convolution.advance(mixer.channel(key_head, block * BLOCK)));
    ptx::sync_warp(f.k);
    f.spread_warps(group * shape.panels(), |panel| {
        let member = panel / shape.panels();
        let v = values.starting_at(member * shape.value_dim);
        let [decay, beta] = [decays, betas].map(|x| x.starting_at(member));
        shape.panel(f, gated_delta::STATE, key_head * (group * shape.panels()) + panel).run(Streams {
            q,
            k,
            v,
            decay,
            beta,
            out: v,
        });
    });
    f.sync();

    mixer.value_teams.each(f, f.rows * group, |run, member| {
        let row = run / group;
        let head = key_head * group + run % group;
        let out = values.load(row, run % group * shape.value_dim + member.column);
        mixer.finish(
            f,
            member,
            [row, head],
            [out, f.input(gated_delta::Z).load(row, head * shape.value_dim + member.column)],
        );
    });
    f.sync();
}
