//! The statistics of a linear's inputs.

use eitri_ir::number::{BLOCK, Nvfp4, TensorScale};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, Axis, s};
use rayon::prelude::*;

use crate::band::{BAND_ROWS, Band};
use crate::cholesky::cholesky;

/// The diagonal of H grows by these shares of its mean, which is usual, and of itself. The second trusts the samples'
/// correlations less, and so does better on text that is unlike them.
const MEAN_DAMPING: f32 = 0.01;
const OWN_DAMPING: f32 = 0.25;
/// So many rows of H are one task. It is fixed, so no sum depends on the threads.
const TASK_ROWS: usize = 128;
/// So many inputs are gathered for one product.
const BATCH_ROWS: usize = 2048;

pub struct Inputs {
    /// The columns in order of rising importance, block by block. The last are rounded first, while most others can
    /// still make up for them.
    pub(crate) order: Vec<usize>,
    /// The Cholesky factor L of H in that order, with each column divided by its entry on the diagonal.
    pub(crate) shares: Array2<f32>,
    /// The squares of those entries.
    pub(crate) costs: Vec<f32>,
}

impl Inputs {
    /// Each of `rows` is one input, of whole blocks.
    pub fn of(rows: &[&[f32]]) -> Self {
        let depth = rows[0].len();
        let mut importance = vec![0.0; depth];
        for row in rows {
            for (sum, x) in importance.iter_mut().zip(*row) {
                *sum += x * x;
            }
        }
        let order = by_importance(&importance);
        let mut lower = gram_matrix(rows, &order);

        let floor = (MEAN_DAMPING * importance.iter().sum::<f32>() / depth as f32).max(f32::EPSILON);
        for entry in lower.diag_mut() {
            *entry += OWN_DAMPING * *entry + floor;
        }
        cholesky(lower.view_mut(), floor);
        let pivots = lower.diag().to_owned();
        lower /= &pivots;
        Self { order, shares: lower, costs: pivots.iter().map(|pivot| pivot * pivot).collect() }
    }

    /// Rounds whole rows of a weight, and returns them in runs.
    pub fn round(&self, weight: &[f32], tensor_scale: TensorScale) -> Vec<Nvfp4<'static>> {
        let bands = weight.par_chunks(BAND_ROWS * self.order.len());
        bands.map(|rows| Band::round(self, rows, tensor_scale)).collect()
    }
}

/// A block stays together, so that its scale can be chosen once all that it must make up for is known.
fn by_importance(importance: &[f32]) -> Vec<usize> {
    let of_block: Vec<f32> = importance.chunks(BLOCK).map(|block| block.iter().sum()).collect();
    let mut order: Vec<usize> = (0..importance.len()).collect();
    order.sort_by(|&a, &b| {
        let blocks = of_block[a / BLOCK].total_cmp(&of_block[b / BLOCK]).then((a / BLOCK).cmp(&(b / BLOCK)));
        blocks.then(importance[a].total_cmp(&importance[b]))
    });
    order
}

/// The lower triangle of XᵀX.
fn gram_matrix(rows: &[&[f32]], order: &[usize]) -> Array2<f32> {
    let depth = order.len();
    let mut lower = Array2::zeros([depth, depth]);
    for batch in rows.chunks(BATCH_ROWS) {
        let mut gathered = vec![0.0; batch.len() * depth];
        gathered.par_chunks_mut(depth).zip(batch).for_each(|(sorted, row)| {
            for (x, &column) in sorted.iter_mut().zip(order) {
                *x = row[column];
            }
        });
        let x = Array2::from_shape_vec([batch.len(), depth], gathered).expect("the rows are equally wide");
        let tasks: Vec<_> = lower.axis_chunks_iter_mut(Axis(0), TASK_ROWS).enumerate().rev().collect();
        tasks.into_par_iter().with_max_len(1).for_each(|(index, mut own)| {
            let start = index * TASK_ROWS;
            let end = start + own.nrows();
            let [left, right] = [x.slice(s![.., start..end]), x.slice(s![.., ..end])];
            general_mat_mul(1.0, &left.t(), &right, 1.0, &mut own.slice_mut(s![.., ..end]));
        });
    }
    lower
}

#[cfg(test)]
mod tests {
    use eitri_ir::number::max_magnitude;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// The inputs mix a few sources, so they are correlated. No size fills a task or a band.
    fn problem(seed: u64, depth: usize) -> [Array2<f32>; 2] {
        let mut random = StdRng::seed_from_u64(seed);
        let mut matrix =
            |shape: [usize; 2]| Array2::from_shape_simple_fn(shape, || random.random_range(-1.0..1.0));
        let x =
            matrix([BATCH_ROWS + 50, 8]).dot(&matrix([8, depth])) + matrix([BATCH_ROWS + 50, depth]) * 0.1;
        [x, matrix([BAND_ROWS + 5, depth])]
    }

    fn inputs_of(x: &Array2<f32>) -> Inputs {
        Inputs::of(&x.as_slice().unwrap().chunks(x.ncols()).collect::<Vec<_>>())
    }

    #[test]
    fn the_factors_multiply_to_the_inputs_products() {
        for (seed, depth) in [(1, 16), (2, 48), (3, 592)] {
            let [x, _] = problem(seed, depth);
            let Inputs { order, shares, costs } = inputs_of(&x);
            let expected = x.t().dot(&x);
            for (later, earlier) in
                (0..depth).flat_map(|later| (0..later).step_by(7).map(move |earlier| (later, earlier)))
            {
                let term = |index: usize| shares[[later, index]] * costs[index] * shares[[earlier, index]];
                let error = (0..=earlier).map(term).sum::<f32>() - expected[[order[later], order[earlier]]];
                assert!(error.abs() < 1e-4 * expected[[0, 0]], "{error} at {later}, {earlier} of {depth}");
            }
        }
    }

    #[test]
    fn products_err_far_less_than_with_plain_rounding() {
        for (seed, depth) in [(4, 80), (5, 272)] {
            let [x, weight] = problem(seed, depth);
            let values = weight.as_slice().unwrap();
            let scale = TensorScale::fitting(max_magnitude(values));
            let rounded = [inputs_of(&x).round(values, scale), vec![Nvfp4::search(values, scale)]];
            let [compensated, plain] = rounded.map(|runs| {
                let decoded = runs.iter().flat_map(|run| run.decode(0..2 * run.codes.len())).collect();
                let errors = Array2::from_shape_vec(weight.dim(), decoded).unwrap() - &weight;
                x.dot(&errors.t()).pow2().sum()
            });
            assert!(compensated < 0.5 * plain, "{compensated} and {plain}");
        }
    }

    #[test]
    fn zeros_stay_zeros() {
        let runs = Inputs::of(&[&[0.0; 32]]).round(&[0.0; 64], TensorScale::fitting(0.0));
        assert_eq!(runs[0].decode(0..64), [0.0; 64]);
    }
}
