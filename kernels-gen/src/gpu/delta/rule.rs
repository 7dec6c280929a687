//! The delta rule on one panel, row after row.
//!
//! A chain updates the state. A tree leaves it alone, and goes through its rows in the order of `eitri_ir::visits`.
//! Either first applies the pending rows of the step before, so a round reads the state once and writes it once.

use eitri_ir::number::BLOCK;
use eitri_ir::visits::Visit;

use super::log::Updates;
use super::state::{Panel, tiles};
use crate::emit::{Float, Int, Ptr};
use crate::gpu::activations::Floats;
use crate::gpu::frame::Frame;
use crate::gpu::ptx::{self, VECTOR_FLOATS};
use crate::step::VisitView;

/// One head's columns of the rule's inputs and results.
#[derive(Clone, Copy)]
pub struct Streams<'k> {
    pub queries: Floats<'k>,
    pub values: Floats<'k>,
    pub betas: Floats<'k>,
    /// Each row's `q·k`, if that has been computed.
    pub overlaps: Option<Floats<'k>>,
    /// The rule writes their corrections, which may replace the values.
    pub updates: Updates<'k>,
    pub out: Floats<'k>,
}

/// What the committed state still lacks: some rows of these updates.
#[derive(Clone, Copy)]
pub struct Pending<'k> {
    pub rows: Int<'k>,
    pub updates: Updates<'k>,
}

/// A lane's share of a key or a query: a pair for each tile. Each quad of lanes has all of it.
fn share<'k>(f: &Frame<'k>, vector: Ptr<'k>, key_dim: usize) -> Vec<[Float<'k>; 2]> {
    let own = vector.words(f.lane % 4 * VECTOR_FLOATS);
    let numbers: Vec<Float> = (0..key_dim)
        .step_by(BLOCK)
        .flat_map(|first| own.words(first).floats(VECTOR_FLOATS).each_lane())
        .collect();
    numbers.as_chunks().0.into()
}

/// Each quad of a whole warp computes one `q·k`.
pub fn overlap<'k>(f: &Frame<'k>, query: Ptr<'k>, key: Ptr<'k>, key_dim: usize) -> Float<'k> {
    let [query, key] = [query, key].map(|vector| share(f, vector, key_dim).into_iter().map(Float::of_lanes));
    let own = query.zip(key).fold(f.k.zeros(2), |sum, (query, key)| query.mul_add(key, sum));
    ptx::across_quad(own.sum(), |a, b| a + b)
}

/// Computes `Sᵀ key` and `Sᵀ query` for the lane's columns, on tensor cores. The two vectors take turns as the rows
/// of the second operand, so every lane gets both.
fn recall<'k>(
    f: &Frame<'k>,
    state: &[Float<'k>],
    [key, query]: [Ptr<'k>; 2],
    key_dim: usize,
) -> [[Float<'k>; 2]; 2] {
    let vector = share(f, (f.lane / 4 % 2).eq(0).select(key, query), key_dim);
    // Several sums take the tiles by turns, so that one product need not wait for the last.
    let mut sums = [[f.k.float(0.0); 4]; 4];
    for (index, (tile, pair)) in tiles(state).zip(vector).enumerate() {
        let sum = &mut sums[index % 4];
        *sum = ptx::mma_tf32(tile, pair, *sum);
    }
    [0, 1].map(|vector| [0, 2].map(|column| Float::of_lanes(sums.map(|sum| sum[column + vector])).sum()))
}

/// Computes `decay S + key correctionsᵀ`.
fn update<'k>(
    state: &[Float<'k>],
    key: &[[Float<'k>; 2]],
    decay: Float<'k>,
    corrections: [Float<'k>; 2],
) -> Vec<Float<'k>> {
    let one = |(index, &number): (usize, &Float<'k>)| {
        key[index / 4][index / 2 % 2].mul_add(corrections[index % 2], number * decay)
    };
    state.iter().enumerate().map(one).collect()
}

impl<'k> Panel<'_, 'k> {
    /// The state after the updates of some rows.
    pub fn replay(self, state: &[Float<'k>], rows: Int<'k>, updates: Updates<'k>) -> Vec<Float<'k>> {
        self.f.k.fold_bits(rows, state, |row, state| {
            let key = share(self.f, updates.keys.at(row, 0), self.shape.key_dim);
            let corrections = self.columns().map(|column| updates.corrections.at(row, column).floats(1));
            update(state, &key, updates.decays.at(row, 0).floats(1), corrections)
        })
    }

    /// `before_row` gets the count of rows so far.
    pub fn run(self, x: Streams<'k>, pending: Pending<'k>, before_row: impl FnOnce(Int<'k>)) {
        let Self { f, segment, .. } = self;
        let k = f.k;
        let mut committed = self.load();
        if !f.bucket.is_prefill() {
            committed = self.replay(&committed, pending.rows, pending.updates);
            k.when(segment.is_tree() & pending.rows.ne(0), || {
                self.store(segment.state_slot(), tiles(&committed))
            });
        }
        let is_chain = segment.is_chain();
        let len = committed.len();
        // Each visit is loaded a row ahead, and travels with the copies as their last number.
        let visit_at = |index: Int<'k>| {
            if f.bucket.is_prefill() {
                VisitView::of_chain(index)
            } else {
                f.step.visit(index.min(segment.last_row()))
            }
        };
        let first = [committed.repeat(2), vec![visit_at(segment.first_row).word.as_floats()]].concat();
        let last = k.fold(segment.rows(), 1, &first, |index, copies| {
            let next_visit = visit_at(index + 1).word.as_floats();
            before_row(index - segment.first_row);
            let (state, spare) = copies[..2 * len].split_at(len);
            let visit = VisitView { word: copies[2 * len].as_ints(32) };
            let state = k.update_when(visit.has(Visit::RESTORES), state, || {
                self.replay(spare, f.step.replayed(index), x.updates)
            });
            let state = self.take_row(&state, x, visit);
            k.when(is_chain, || {
                segment
                    .each_snapshot(|after, slot| k.when(after.eq(index), || self.store(slot, tiles(&state))))
            });
            let spare = k.update_when(visit.has(Visit::SAVES), spare, || {
                state.iter().map(|&x| ptx::settled(x)).collect()
            });
            [state, spare, vec![next_visit]].concat()
        });
        k.when(is_chain, || self.store(segment.state_slot(), tiles(&last[..len])));
    }

    /// The result is `Sᵀ q` for the updated state, but is computed from the state before.
    fn take_row(self, state: &[Float<'k>], x: Streams<'k>, visit: VisitView<'k>) -> Vec<Float<'k>> {
        let f = self.f;
        let row = visit.row();
        let key_dim = self.shape.key_dim;
        let columns = self.columns();
        let [query_at, key_at] = [x.queries, x.updates.keys].map(|vectors| vectors.at(row, 0));
        let [decay, beta] = [x.updates.decays, x.betas].map(|gates| gates.at(row, 0).floats(1));
        let values = columns.map(|column| x.values.at(row, column).floats(1));
        let overlap = match x.overlaps {
            Some(overlaps) => overlaps.at(row, 0).floats(1),
            None => overlap(f, query_at, key_at, key_dim),
        };
        let key = share(f, key_at, key_dim);
        let [recalled, read] = recall(f, state, [key_at, query_at], key_dim);
        let corrections = [0, 1].map(|half| (values[half] - recalled[half] * decay) * beta);

        // A correction may replace the value, which the whole quad reads. Each lane of the quad then stores the same.
        ptx::sync_warp(f.k);
        for half in 0..2 {
            let out = corrections[half].mul_add(overlap, read[half] * decay);
            x.out.at(row, columns[half]).store(out * (key_dim as f32).sqrt().recip());
            if !f.bucket.is_prefill() {
                x.updates.corrections.at(row, columns[half]).store(corrections[half]);
            }
        }
        f.k.update_when(visit.has(Visit::UPDATES), state, || update(state, &key, decay, corrections))
    }
}
