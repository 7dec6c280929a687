//! The delta rule on one panel, row after row, in the order of `eitri_ir::visits`.
//!
//! A chain updates the committed state, and a tree leaves it alone. Either first applies the pending rows of the
//! step before, so a round reads the state once and writes it once.

use eitri_ir::number::BLOCK;
use eitri_ir::step::MAX_TREE_ROWS;
use eitri_ir::visits::Visit;

use super::log::Updates;
use super::state::{Panel, tiles};
use crate::emit::{Float, Int, Ptr};
use crate::gpu::activations::Floats;
use crate::gpu::frame::Frame;
use crate::gpu::ptx::{self, VECTOR_FLOATS};
use crate::step::VisitView;

/// Products take the tiles in this many chains, so that one need not wait for the last.
const CHAINS: usize = 4;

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
    pub inputs_are_in_shared_memory: bool,
}

/// What the committed state still lacks: some rows of these updates.
#[derive(Clone, Copy)]
pub struct Pending<'k> {
    pub rows: Int<'k>,
    pub updates: Updates<'k>,
}

/// One thread computes `q·k`.
pub fn overlap<'k>(query: Ptr<'k>, key: Ptr<'k>, key_dim: usize) -> Float<'k> {
    let sums = query.k.fold(0..key_dim, BLOCK, &[query.k.zeros(BLOCK)], |first, sums| {
        vec![query.words(first).floats(BLOCK).mul_add(key.words(first).floats(BLOCK), sums[0])]
    });
    sums[0].sum()
}

/// A lane's share of a key or a query: a pair for each tile. Each quad of lanes has all of it.
fn share<'k>(f: &Frame<'k>, vector: Ptr<'k>, key_dim: usize) -> Vec<[Float<'k>; 2]> {
    let own = vector.words(f.lane % 4 * VECTOR_FLOATS);
    let vectors = (0..key_dim).step_by(BLOCK).map(|first| own.words(first).floats(VECTOR_FLOATS));
    let numbers: Vec<Float> = vectors.flat_map(Float::each_lane).collect();
    numbers.as_chunks().0.into()
}

impl<'k> Panel<'_, 'k> {
    /// The state after the updates of some rows.
    pub fn replay(self, state: &[Float<'k>], rows: Int<'k>, updates: Updates<'k>) -> Vec<Float<'k>> {
        self.f.k.fold_bits(rows, state, |row, state| self.apply(state, row, updates))
    }

    /// `before_visit` gets each visit's number.
    pub fn run(self, x: Streams<'k>, pending: Pending<'k>, before_visit: impl FnOnce(Int<'k>)) {
        let Self { f, segment, .. } = self;
        let k = f.k;
        let mut committed = self.load();
        if !f.bucket.is_prefill() {
            committed = self.replay(&committed, pending.rows, pending.updates);
            k.when(segment.is_tree() & pending.rows.ne(0), || {
                self.store(segment.state_slot(), tiles(&committed))
            });
        }
        let visits = if f.bucket.is_prefill() { k.index(0)..segment.row_count + 1 } else { segment.visits() };
        // The fast path below takes no snapshots. With the longer addresses of global memory, it would spill.
        let has_fast_path = segment.snapshot_count().eq(0) & k.truth(x.inputs_are_in_shared_memory);
        let len = committed.len();
        // Each visit loads the next one's record, and hands it on after the two copies.
        let last_visit = visits.end - 1;
        let record = |index: Int<'k>| segment.visit_record(index.min(last_visit)).as_floats();
        let start = [&committed[..], &committed, &[record(visits.start)]].concat();
        let last = k.fold(visits, 1, &start, |index, carried| {
            let (state, spare) = carried[..2 * len].split_at(len);
            let planned = VisitView::of_record(carried[2 * len].as_ints(32));
            let visit = if f.bucket.is_prefill() { segment.visit_of_chain(index) } else { planned };
            let next = record(index + 1);
            before_visit(index);
            // Most visits only apply and take. With no branch between the two, their latencies overlap.
            let is_fast = visit.has_only(Visit::APPLIES | Visit::TAKES) & has_fast_path;
            let state = k.update_when(is_fast, state, || {
                let state = self.apply(state, visit.applied, x.updates);
                self.take(&state, x, visit);
                state
            });
            let copies = [&state, spare].concat();
            let copies = k.update_when(is_fast.eq(0), &copies, || self.visit(&state, spare, x, visit));
            [copies, vec![next]].concat()
        });
        k.when(segment.is_chain(), || self.store(segment.state_slot(), tiles(&last[..len])));
    }

    /// Does all that a visit's flags ask, and gives the state and then the spare copy.
    fn visit(
        self,
        state: &[Float<'k>],
        spare: &[Float<'k>],
        x: Streams<'k>,
        visit: VisitView<'k>,
    ) -> Vec<Float<'k>> {
        let k = self.f.k;
        let state = k
            .update_when(visit.has(Visit::RESTORES), state, || self.replay(spare, visit.replayed, x.updates));
        let state = k.update_when(visit.has(Visit::APPLIES), &state, || {
            let state = self.apply(&state, visit.applied, x.updates);
            k.when(self.segment.is_chain(), || self.take_snapshots(&state, visit.applied));
            state
        });
        let spare = k
            .update_when(visit.has(Visit::SAVES), spare, || state.iter().map(|&x| ptx::settled(x)).collect());
        k.when(visit.has(Visit::TAKES), || self.take(&state, x, visit));
        [state, spare].concat()
    }

    /// Where one of a row's corrections lies. A long chain needs only its latest, and goes round in the table.
    fn correction(self, updates: Updates<'k>, row: Int<'k>, column: Int<'k>) -> Ptr<'k> {
        updates.corrections.at(if self.f.bucket.is_prefill() { row % MAX_TREE_ROWS } else { row }, column)
    }

    /// Computes `decay S + key correctionsᵀ`.
    fn apply(self, state: &[Float<'k>], row: Int<'k>, updates: Updates<'k>) -> Vec<Float<'k>> {
        let key = share(self.f, updates.keys.at(row, 0), self.shape.key_dim);
        let decay = updates.decays.at(row, 0).floats(1);
        let corrections = self.columns().map(|column| self.correction(updates, row, column).floats(1));
        let one = |(index, &number): (usize, &Float<'k>)| {
            key[index / 4][index / 2 % 2].mul_add(corrections[index % 2], number * decay)
        };
        state.iter().enumerate().map(one).collect()
    }

    fn take_snapshots(self, state: &[Float<'k>], row: Int<'k>) {
        self.segment
            .each_snapshot(|after, slot| self.f.k.when(after.eq(row), || self.store(slot, tiles(state))));
    }

    /// Tensor cores compute `Sᵀ key` and `Sᵀ query` for all the rows, and lane `4g + t` gets those of the t-th.
    /// The result is `Sᵀ query` for the state after the row, but is made from the state before.
    fn take(self, state: &[Float<'k>], x: Streams<'k>, visit: VisitView<'k>) {
        let f = self.f;
        let key_dim = self.shape.key_dim;
        let [key, query] = [x.updates.keys, x.queries].map(|vectors| vectors.at(visit.taken(f.lane / 8), 0));
        let vector = share(f, (f.lane / 4 % 2).eq(0).select(key, query), key_dim);
        let mut sums = [[f.k.float(0.0); 4]; CHAINS];
        for (index, (tile, pair)) in tiles(state).zip(vector).enumerate() {
            sums[index % CHAINS] = ptx::mma_tf32(tile, pair, sums[index % CHAINS]);
        }
        let total = |index: usize| Float::of_lanes(sums.map(|sums| sums[index])).sum();

        let row = visit.taken(f.lane % 4);
        let columns = self.columns();
        let [decay, beta] = [x.updates.decays, x.betas].map(|gates| gates.at(row, 0).floats(1));
        let values = columns.map(|column| x.values.at(row, column).floats(1));
        let overlap = match x.overlaps {
            Some(overlaps) => overlaps.at(row, 0).floats(1),
            None => overlap(x.queries.at(row, 0), x.updates.keys.at(row, 0), key_dim),
        };
        // A correction may replace a value that other lanes read. Lanes that have the same row store the same.
        ptx::sync_warp(f.k);
        for half in 0..2 {
            let [recalled, read] = [0, 1].map(|vector| total(2 * half + vector));
            let correction = (values[half] - recalled * decay) * beta;
            let out = correction.mul_add(overlap, read * decay) * (key_dim as f32).sqrt().recip();
            x.out.at(row, columns[half]).store(out);
            self.correction(x.updates, row, columns[half]).store(correction);
        }
        ptx::sync_warp(f.k);
    }
}
