//! The ops of a mixture of experts.

use super::Rows;
use super::rows::{self, Matrix};
use crate::experts::Choices;

pub(super) fn route(logits: &[f32], chosen: usize) -> Vec<f32> {
    let best = &rows::ranking(logits)[..chosen];
    let total = rows::log_sum_exp(best.iter().map(|&expert| logits[expert].into()));
    let experts = best.iter().map(|&expert| f32::from_bits(expert as u32));
    let weights = best.iter().map(|&expert| (f64::from(logits[expert]) - total).exp() as f32);
    experts.chain(weights).collect()
}

/// It goes expert by expert, so that each matrix is decoded once.
pub(super) fn linear(x: &Rows, stack: &[Matrix], routes: &Rows) -> Rows {
    let Matrix { rows: outputs, width: depth, .. } = stack[0];
    let mut choosers = vec![vec![]; stack.len()];
    let mut result: Rows = vec![];
    for (row, words) in routes.iter().enumerate() {
        let experts = Choices::from_words(words).experts;
        for (rank, &expert) in experts.iter().enumerate() {
            choosers[expert as usize].push((row, rank));
        }
        result.push(vec![0.0; experts.len() * outputs]);
    }
    for (matrix, choosers) in stack.iter().zip(choosers) {
        let input = |&(row, rank): &(usize, usize)| {
            let start = if x[row].len() == depth { 0 } else { rank * depth };
            x[row][start..][..depth].to_vec()
        };
        let products = rows::linear(&choosers.iter().map(input).collect(), matrix);
        for ((row, rank), product) in choosers.into_iter().zip(products) {
            result[row][rank * outputs..][..outputs].copy_from_slice(&product);
        }
    }
    result
}

pub(super) fn combine(results: &[f32], routes: &[f32]) -> Vec<f32> {
    let weights = Choices::from_words(routes).weights;
    let width = results.len() / weights.len();
    let sum = |column: usize| {
        let terms = results.chunks(width).zip(weights);
        terms.map(|(result, &weight)| f64::from(result[column]) * f64::from(weight)).sum::<f64>() as f32
    };
    (0..width).map(sum).collect()
}
