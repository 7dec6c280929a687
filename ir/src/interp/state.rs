//! The ops that carry state from row to row and from step to step.

use rayon::prelude::*;

use super::Rows;
use super::rows::{dot, log_sum_exp, soft_cap};
use crate::step::Step;
use crate::{Scores, Type};

/// Every state is a list with one record for each row seen: its key and value, its convolution
/// input, or the recurrent matrices after it. Records that no later row can read are dropped.
#[derive(Clone)]
pub(super) struct State {
    ty: Type,
    committed: Rows,
    /// One record for each row of the last step, if that was a tree.
    pending: Rows,
}

impl State {
    pub(super) fn empty(ty: &Type) -> Self {
        let committed = match *ty {
            Type::Conv { channels, taps } => vec![vec![0.0; channels]; taps - 1],
            Type::Recurrent { heads, key_dim, value_dim } => vec![vec![0.0; heads * key_dim * value_dim]],
            _ => vec![],
        };
        Self { ty: ty.clone(), committed, pending: vec![] }
    }

    pub(super) fn commit(&self, step: &Step, accepted: usize) -> Self {
        let kept = if let Type::Kv { .. } = self.ty { usize::MAX } else { self.committed.len() };
        let mut committed: Rows = self.seen_from(step, accepted).take(kept).cloned().collect();
        committed.reverse();
        Self { ty: self.ty.clone(), committed, pending: vec![] }
    }

    /// The records of a pending row, its ancestors and the committed rows, newest first.
    fn seen_from<'a>(&'a self, step: &'a Step, row: usize) -> impl Iterator<Item = &'a Vec<f32>> {
        step.lineage(row).map(|row| &self.pending[row]).chain(self.committed.iter().rev())
    }

    fn with_pending(&self, pending: Rows) -> Self {
        Self { ty: self.ty.clone(), committed: self.committed.clone(), pending }
    }

    fn settle(self, step: &Step) -> Self {
        if step.is_tree { self } else { self.commit(step, step.rows.len() - 1) }
    }
}

pub(super) fn kv_append(cache: &State, k: &Rows, v: &Rows, step: &Step) -> State {
    let mut cache = cache.with_pending(k.iter().zip(v).map(|(k, v)| [&k[..], v].concat()).collect());
    cache.committed.truncate(step.committed);
    cache.settle(step)
}

pub(super) fn attention(q: &Rows, cache: &State, kind: &Scores, step: &Step) -> Rows {
    let Type::Kv { heads, dim, .. } = cache.ty else { unreachable!("attention reads a KV cache") };
    let window = kind.window.unwrap_or(usize::MAX);
    let scale = kind.scale.map_or((dim as f64).sqrt().recip(), |scale| scale.0);
    let score = |product: f64| kind.cap.map_or(product * scale, |limit| soft_cap(product * scale, limit));
    let attend = |(row, queries): (usize, &Vec<f32>)| {
        let seen: Vec<&Vec<f32>> = if step.is_tree {
            cache.seen_from(step, row).take(window).collect()
        } else {
            let end = step.committed + row + 1;
            cache.committed[end.saturating_sub(window)..end].iter().collect()
        };
        let group = queries.len() / dim / heads;
        let mut out = vec![];
        for (head, query) in queries.chunks(dim).enumerate() {
            let key = head / group * dim;
            let value = (heads + head / group) * dim;
            let scores: Vec<f64> = seen.iter().map(|record| score(dot(query, &record[key..]))).collect();
            let total = log_sum_exp(scores.iter().copied());
            let mut mixed = vec![0.0; dim];
            for (score, record) in scores.iter().zip(&seen) {
                let weight = (score - total).exp();
                for (sum, &v) in mixed.iter_mut().zip(&record[value..]) {
                    *sum += weight * f64::from(v);
                }
            }
            out.extend(mixed.into_iter().map(|sum| sum as f32));
        }
        out
    };
    q.par_iter().enumerate().map(attend).collect()
}

pub(super) fn conv(x: &Rows, w: &Rows, history: &State, step: &Step) -> (Rows, State) {
    let history = history.with_pending(x.clone());
    let convolve = |row: usize, channel: usize| {
        let taps = w[channel].iter().rev().zip(history.seen_from(step, row));
        taps.map(|(&tap, input)| f64::from(tap) * f64::from(input[channel])).sum::<f64>() as f32
    };
    let y = (0..x.len()).map(|row| (0..w.len()).map(|channel| convolve(row, channel)).collect()).collect();
    (y, history.settle(step))
}

pub(super) fn delta_rule([q, k, v, decay, beta]: [&Rows; 5], state: &State, step: &Step) -> (Rows, State) {
    let Type::Recurrent { heads, key_dim, value_dim } = state.ty else {
        unreachable!("the delta rule updates a recurrent state")
    };
    let group = heads / (k[0].len() / key_dim);
    let mut outputs: Rows = vec![];
    let mut after: Rows = vec![];
    for (index, row) in step.rows.iter().enumerate() {
        let mut matrices = row.parent.map_or(&state.committed[0], |parent| &after[parent]).clone();
        let mut out = vec![];
        // Each column of a head's matrix is stored whole, and evolves on its own.
        for (column, s) in matrices.chunks_mut(key_dim).enumerate() {
            let head = column / value_dim;
            let [query, key] = [q, k].map(|x| &x[index][head / group * key_dim..][..key_dim]);
            for s in s.iter_mut() {
                *s *= decay[index][head];
            }
            let delta = f64::from(beta[index][head]) * (f64::from(v[index][column]) - dot(s, key));
            for (s, &k) in s.iter_mut().zip(key) {
                *s = (f64::from(*s) + f64::from(k) * delta) as f32;
            }
            out.push((dot(s, query) / (key_dim as f64).sqrt()) as f32);
        }
        outputs.push(out);
        after.push(matrices);
    }
    (outputs, state.with_pending(after).settle(step))
}
