//! Error-compensating rounding (GPTQ, by Frantar et al.), in the form that needs no inverse.
//!
//! With H = XᵀX = LLᵀ, a row's error e costs |eL|². L is lower triangular, so the columns are
//! rounded from the last to the first, and each aims at cancelling what those after it left.

use eitri_ir::interp::Rows;
use eitri_ir::number::{BLOCK, Nvfp4, TensorScale, e2m1, e4m3};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, Axis, s};
use rayon::prelude::*;

/// This share of its mean is added to the diagonal of H. The usual 0.01 trusts the samples too far, and does
/// worse on text that is unlike them.
const DAMPING: f32 = 0.25;
/// The side of the pieces that go through matrix products. It is fixed, so no sum depends on the threads.
const TILE: usize = 128;

/// The statistics of a linear's inputs that rounding needs.
pub struct Inputs {
    /// A column's importance is its entry on the diagonal of H.
    importance: Vec<f32>,
    /// The columns are in order of rising importance. The last are rounded first, while most others can still
    /// make up for them.
    order: Vec<usize>,
    /// This is the Cholesky factor L of H, with its columns in `order`.
    factor: Array2<f32>,
}

impl Inputs {
    pub fn of(all: &[&Rows], depth: usize) -> Self {
        let mut importance = vec![0.0; depth];
        for row in all.iter().flat_map(|rows| rows.iter()) {
            for (sum, x) in importance.iter_mut().zip(row) {
                *sum += x * x;
            }
        }
        let damping = (DAMPING * importance.iter().sum::<f32>() / depth as f32).max(f32::EPSILON);
        for sum in importance.iter_mut() {
            *sum += damping;
        }
        let mut order: Vec<usize> = (0..depth).collect();
        order.sort_by(|&a, &b| importance[a].total_cmp(&importance[b]));

        let mut lower = Array2::from_diag_elem(depth, damping);
        for rows in all {
            let x = Array2::from_shape_fn([rows.len(), depth], |(row, column)| rows[row][order[column]]);
            let bands: Vec<_> = lower.axis_chunks_iter_mut(Axis(0), TILE).enumerate().collect();
            bands.into_par_iter().for_each(|(index, mut band)| {
                let start = index * TILE;
                let end = index * TILE + band.nrows();
                general_mat_mul(
                    1.0,
                    &x.slice(s![.., start..end]).t(),
                    &x.slice(s![.., ..end]),
                    1.0,
                    &mut band.slice_mut(s![.., ..end]),
                );
            });
        }
        cholesky(&mut lower, damping);
        Self { importance, order, factor: lower }
    }

    /// Rounds the weight, and returns it in runs of consecutive rows.
    pub fn round(&self, weight: ArrayView2<f32>, tensor_scale: TensorScale) -> Vec<Nvfp4<'static>> {
        let bands: Vec<_> = weight.axis_chunks_iter(Axis(0), TILE).collect();
        bands.into_par_iter().map(|band| self.round_band(band, tensor_scale)).collect()
    }

    fn round_band(&self, weight: ArrayView2<f32>, tensor_scale: TensorScale) -> Nvfp4<'static> {
        let depth = weight.ncols();
        let mut values = weight.iter().copied().collect::<Vec<f32>>();
        let blocks = values.as_chunks::<BLOCK>().0.iter().zip(self.importance.as_chunks().0.iter().cycle());
        let scales: Vec<u8> =
            blocks.map(|(block, importance)| tensor_scale.best_block_scale(block, importance)).collect();

        // The errors and the corrections that are owed have a row for each column of the weight.
        let mut errors = Array2::<f32>::zeros([depth, weight.nrows()]);
        for start in (0..depth).step_by(TILE).rev() {
            let end = depth.min(start + TILE);
            let mut owed = self.factor.slice(s![end.., start..end]).t().dot(&errors.slice(s![end.., ..]));
            for column in (start..end).rev() {
                for (row, error) in errors.row_mut(column).iter_mut().enumerate() {
                    let index = row * depth + self.order[column];
                    let step = tensor_scale.step(e4m3::decode(scales[index / BLOCK]));
                    let aim = values[index] + owed[[column - start, row]] / self.factor[[column, column]];
                    let rounded = e2m1::decode(e2m1::encode(aim / step)) * step;
                    *error = std::mem::replace(&mut values[index], rounded) - rounded;
                }
                for earlier in start..column {
                    owed.row_mut(earlier - start)
                        .scaled_add(self.factor[[column, earlier]], &errors.row(column));
                }
            }
        }
        let mut scales = scales.into_iter();
        Nvfp4::with_scales(&values, tensor_scale, |_| scales.next().expect("one for each block"))
    }
}

/// Factors the matrix in place, into its lower triangle. Only rounding errors can push a pivot below `floor`.
fn cholesky(matrix: &mut Array2<f32>, floor: f32) {
    let size = matrix.nrows();
    for start in (0..size).step_by(TILE) {
        let end = size.min(start + TILE);
        let (done, mut panel) = matrix.multi_slice_mut((s![start.., ..start], s![start.., start..end]));
        general_mat_mul(-1.0, &done, &done.slice(s![..end - start, ..]).t(), 1.0, &mut panel);
        for column in 0..end - start {
            let pivots = panel.slice(s![column, ..column]).to_owned();
            let pivot = (panel[[column, column]] - pivots.dot(&pivots)).max(floor).sqrt();
            for mut row in panel.rows_mut().into_iter().skip(column + 1) {
                row[column] = (row[column] - row.slice(s![..column]).dot(&pivots)) / pivot;
            }
            panel[[column, column]] = pivot;
        }
    }
}
