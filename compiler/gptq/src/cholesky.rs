//! A Cholesky factorisation that does nearly all its work in matrix products.

use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

/// So many rows are one task. It is fixed, so no sum depends on the threads.
const TASK_ROWS: usize = 256;
/// No more columns than this are factored without products.
const NARROW: usize = 8;

/// Factors the first columns of a matrix in place, into its lower triangle. Only rounding errors can push a pivot
/// below `floor`.
pub fn cholesky(mut columns: ArrayViewMut2<f32>, floor: f32) {
    let width = columns.ncols();
    if width <= NARROW {
        return factor_narrow(columns, floor);
    }
    let half = (width / 2).next_multiple_of(NARROW);
    cholesky(columns.slice_mut(s![.., ..half]), floor);
    let (done, mut rest) = columns.multi_slice_mut((s![half.., ..half], s![half.., half..]));
    subtract_products(done.view(), rest.view_mut());
    cholesky(rest, floor);
}

fn subtract_products(done: ArrayView2<f32>, mut rest: ArrayViewMut2<f32>) {
    let width = rest.ncols();
    let tasks: Vec<_> = rest.axis_chunks_iter_mut(Axis(0), TASK_ROWS).enumerate().collect();
    tasks.into_par_iter().with_max_len(1).for_each(|(index, mut own)| {
        let rows = index * TASK_ROWS..index * TASK_ROWS + own.nrows();
        let needed = width.min(rows.end);
        let [left, right] = [done.slice(s![rows, ..]), done.slice(s![..needed, ..])];
        general_mat_mul(-1.0, &left, &right.t(), 1.0, &mut own.slice_mut(s![.., ..needed]));
    });
}

fn factor_narrow(mut columns: ArrayViewMut2<f32>, floor: f32) {
    let width = columns.ncols();
    let mut top = [[0.0; NARROW]; NARROW];
    for (index, mut row) in columns.rows_mut().into_iter().enumerate() {
        let row = row.as_slice_mut().expect("the matrix lies row by row");
        for column in 0..width.min(index + 1) {
            let other = if column == index { &row[..column] } else { &top[column][..column] };
            let rest = row[column] - other.iter().zip(&*row).map(|(a, b)| a * b).sum::<f32>();
            row[column] = if column == index { rest.max(floor).sqrt() } else { rest / top[column][column] };
        }
        if index < width {
            top[index][..width].copy_from_slice(row);
        }
    }
}
