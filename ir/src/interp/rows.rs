//! The ops that look at one row at a time.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use rayon::prelude::*;

use super::Rows;
use crate::tensor::Tensor;
use crate::{L2Norm, Real, RmsNorm, Rope};

pub(super) struct Matrix<'w> {
    pub tensor: Tensor<'w>,
    pub rows: usize,
    pub width: usize,
}

impl Matrix<'_> {
    pub fn row(&self, index: usize) -> Vec<f32> {
        self.tensor.values(index * self.width..(index + 1) * self.width)
    }
}

/// Sums over the length of `a`. It keeps several running sums, so that it can use vector instructions.
pub(super) fn dot(a: &[f32], b: &[f32]) -> f64 {
    let (a_runs, a_rest) = a.as_chunks::<8>();
    let (b_runs, b_rest) = b[..a.len()].as_chunks::<8>();
    let product = |a: f32, b: f32| f64::from(a) * f64::from(b);
    let mut sums = [0.0; 8];
    for (a, b) in a_runs.iter().zip(b_runs) {
        for lane in 0..sums.len() {
            sums[lane] += product(a[lane], b[lane]);
        }
    }
    a_rest.iter().zip(b_rest).map(|(&a, &b)| product(a, b)).chain(sums).sum()
}

pub(super) fn linear(x: &Rows, w: &Matrix) -> Rows {
    let column = |weights: Vec<f32>| x.iter().map(|row| dot(row, &weights) as f32).collect();
    let outputs = if x.is_empty() { 0 } else { w.rows };
    let columns: Rows = (0..outputs).into_par_iter().map(|output| column(w.row(output))).collect();
    (0..x.len()).map(|row| columns.iter().map(|column| column[row]).collect()).collect()
}

pub(super) fn sigmoid(x: f32) -> f32 {
    (1.0 / (1.0 + f64::from(-x).exp())) as f32
}

pub(super) fn gelu(x: f64, by_tanh: bool) -> f64 {
    let centred_share =
        if by_tanh { (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh() } else { libm::erf(x / SQRT_2) };
    x * (1.0 + centred_share) / 2.0
}

pub(super) fn soft_cap(x: f64, limit: Real) -> f64 {
    limit.0 * (x / limit.0).tanh()
}

pub(super) fn rms_norm(row: &[f32], w: &[f32], norm: &RmsNorm) -> Vec<f32> {
    let normalise = |run: &[f32]| {
        let rms = (dot(run, run) / run.len() as f64 + norm.eps.0).sqrt();
        run.iter()
            .zip(w)
            .map(|(&x, &w)| (f64::from(x) / rms * (norm.offset.0 + f64::from(w))) as f32)
            .collect::<Vec<_>>()
    };
    row.chunks(w.len()).flat_map(normalise).collect()
}

pub(super) fn layer_norm(row: &[f32], w: &[f32], eps: Real) -> Vec<f32> {
    let centre = |run: &[f32]| {
        let mean = run.iter().map(|&x| f64::from(x)).sum::<f64>() / run.len() as f64;
        run.iter().map(|&x| (f64::from(x) - mean) as f32).collect::<Vec<_>>()
    };
    let centred: Vec<f32> = row.chunks(w.len()).flat_map(centre).collect();
    rms_norm(&centred, w, &RmsNorm { eps, offset: 0.0.into() })
}

pub(super) fn l2_norm(row: &[f32], norm: &L2Norm) -> Vec<f32> {
    let normalise = |run: &[f32]| {
        let length = (dot(run, run) + norm.eps.0).sqrt();
        run.iter().map(|&x| (f64::from(x) / length) as f32).collect::<Vec<_>>()
    };
    row.chunks(norm.dim).flat_map(normalise).collect()
}

pub(super) fn decay(row: &[f32], a_log: &[f32], bias: &[f32]) -> Vec<f32> {
    let softplus = |x: f64| x.max(0.0) + (-x.abs()).exp().ln_1p();
    (0..row.len())
        .map(|i| (-f64::from(a_log[i]).exp() * softplus(f64::from(row[i] + bias[i]))).exp() as f32)
        .collect()
}

pub(super) fn rope(row: &[f32], coordinates: [u32; 3], rope: &Rope) -> Vec<f32> {
    let mut turned = row.to_vec();
    for (pair, frequency) in rope.frequencies().into_iter().enumerate() {
        let angle = coordinates[rope.axis_of(pair)] as f32 * frequency;
        for head in turned.chunks_mut(rope.dim) {
            turn_pair(head, [pair, pair + rope.rotary / 2], angle, rope.gain());
        }
    }
    turned
}

pub(super) fn turn_pair(head: &mut [f32], [first, second]: [usize; 2], angle: f32, gain: f32) {
    let (sin, cos) = f64::from(angle).sin_cos();
    let a = f64::from(head[first]) * f64::from(gain);
    let b = f64::from(head[second]) * f64::from(gain);
    head[first] = (a * cos - b * sin) as f32;
    head[second] = (b * cos + a * sin) as f32;
}

pub(super) fn log_sum_exp(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let max = values.clone().fold(f64::NEG_INFINITY, f64::max);
    max + values.map(|x| (x - max).exp()).sum::<f64>().ln()
}

/// The ids from the best down. Of equal logits, the lower id comes first.
pub(super) fn ranking(logits: &[f32]) -> Vec<usize> {
    let mut ranked: Vec<usize> = (0..logits.len()).collect();
    ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    ranked
}

pub(super) fn top_k(logits: &[f32], k: usize) -> Vec<f32> {
    let best = &ranking(logits)[..k];
    let ids = best.iter().map(|&id| f32::from_bits(id as u32));
    ids.chain(best.iter().map(|&id| logits[id]))
        .chain([log_sum_exp(logits.iter().map(|&x| x.into())) as f32])
        .collect()
}
