//! The ops of a vision tower that look beyond one patch.

use rayon::prelude::*;

use super::Rows;
use super::rows::{Matrix, dot, log_sum_exp, turn_pair};
use crate::PatchAttention;
use crate::image::{GROUP_SIDE, ImageSize};

/// The table is a square grid, which is stretched so that its corners meet the image's.
pub(super) fn add_grid(x: &Rows, table: &Matrix, size: ImageSize) -> Rows {
    let side = table.rows.isqrt();
    // It gives the two nearest lines of the grid, each with its share.
    let neighbours = |place: usize, tokens: usize| {
        let at = (place * (side - 1)) as f64 / (tokens * GROUP_SIDE - 1) as f64;
        let before = at as usize;
        [(before, 1.0 - at.fract()), ((before + 1).min(side - 1), at.fract())]
    };
    let add = |(patch, values): (usize, &Vec<f32>)| {
        let [down, across] = size.place_of(patch);
        let mut sums: Vec<f64> = values.iter().map(|&value| value.into()).collect();
        for (row, row_share) in neighbours(down, size.height) {
            for (column, column_share) in neighbours(across, size.width) {
                for (sum, value) in sums.iter_mut().zip(table.row(row * side + column)) {
                    *sum += row_share * column_share * f64::from(value);
                }
            }
        }
        sums.into_iter().map(|sum| sum as f32).collect()
    };
    x.iter().enumerate().map(add).collect()
}

pub(super) fn attention(qkv: &Rows, op: &PatchAttention, size: ImageSize) -> Rows {
    let turned: Rows =
        qkv.iter().enumerate().map(|(patch, row)| turn(row, op, size.place_of(patch))).collect();
    let attend = |own: &Vec<f32>| {
        let width = own.len() / 3;
        let mut out = vec![];
        for head in (0..width).step_by(op.dim) {
            let query = &own[head..][..op.dim];
            let score = |other: &Vec<f32>| dot(query, &other[width + head..]) / (op.dim as f64).sqrt();
            let scores: Vec<f64> = turned.iter().map(score).collect();
            let total = log_sum_exp(scores.iter().copied());
            let mut mixed = vec![0.0; op.dim];
            for (score, other) in scores.iter().zip(&turned) {
                let weight = (score - total).exp();
                for (sum, &value) in mixed.iter_mut().zip(&other[2 * width + head..]) {
                    *sum += weight * f64::from(value);
                }
            }
            out.extend(mixed.into_iter().map(|sum| sum as f32));
        }
        out
    };
    turned.par_iter().map(attend).collect()
}

/// Turns a patch's queries and keys, and leaves its values.
fn turn(qkv: &[f32], op: &PatchAttention, place: [usize; 2]) -> Vec<f32> {
    let mut turned = qkv.to_vec();
    for (pair, (axis, frequency)) in op.pairs().into_iter().enumerate() {
        for head in turned[..qkv.len() / 3 * 2].chunks_mut(op.dim) {
            turn_pair(head, [pair, pair + op.dim / 2], place[axis] as f32 * frequency, 1.0);
        }
    }
    turned
}
