//! Rounds a band of a weight's rows, which are independent and so go side by side.

use std::ops::Range;

use eitri_ir::number::{BLOCK, Nvfp4, TensorScale};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, s};

use crate::Inputs;
use crate::block::{Block, LANES, Lanes};

pub const BAND_ROWS: usize = 128;

/// The matrices have a row for each column of the weight, in the order of the inputs. Zeros pad the last band.
pub struct Band<'a> {
    inputs: &'a Inputs,
    tensor_scale: TensorScale,
    /// The weights, which are rounded in place.
    values: Array2<f32>,
    /// What a column owes to those after it, and once it is rounded, its own error.
    debts: Array2<f32>,
    scales: Array2<u8>,
}

impl<'a> Band<'a> {
    pub fn round(inputs: &'a Inputs, weight: &[f32], tensor_scale: TensorScale) -> Nvfp4<'static> {
        let depth = inputs.order.len();
        let lanes = (weight.len() / depth).next_multiple_of(LANES);
        let value =
            |(place, row): (usize, usize)| weight.get(row * depth + inputs.order[place]).map_or(0.0, |&x| x);
        let mut band = Self {
            inputs,
            tensor_scale,
            values: Array2::from_shape_fn([depth, lanes], value),
            debts: Array2::zeros([depth, lanes]),
            scales: Array2::zeros([depth / BLOCK, lanes]),
        };
        band.round_blocks(0..depth / BLOCK);
        band.encode(weight.len() / depth)
    }

    fn round_blocks(&mut self, blocks: Range<usize>) {
        if blocks.len() == 1 {
            return self.round_block(blocks.start);
        }
        let middle = blocks.start.midpoint(blocks.end);
        self.round_blocks(middle..blocks.end);
        let earlier = blocks.start * BLOCK..middle * BLOCK;
        let later = middle * BLOCK..blocks.end * BLOCK;
        let shares = self.inputs.shares.slice(s![later.clone(), earlier.clone()]);
        let (mut owed, errors) = self.debts.multi_slice_mut((s![earlier, ..], s![later, ..]));
        general_mat_mul(1.0, &shares.t(), &errors, 1.0, &mut owed);
        self.round_blocks(blocks.start..middle);
    }

    fn round_block(&mut self, index: usize) {
        use std::array::from_fn;
        let first = index * BLOCK;
        let block = Block {
            shares: from_fn(|later| from_fn(|earlier| self.inputs.shares[[first + later, first + earlier]])),
            costs: from_fn(|column| self.inputs.costs[first + column]),
            tensor_scale: self.tensor_scale,
        };
        let lanes = self.values.ncols();
        let [values, debts] = [&mut self.values, &mut self.debts].map(|matrix| {
            matrix.as_slice_mut().expect("it lies row by row")[first * lanes..].as_chunks_mut::<LANES>().0
        });
        for part in 0..lanes / LANES {
            let place = |column: usize| column * lanes / LANES + part;
            let given: [Lanes; BLOCK] = from_fn(|column| values[place(column)]);
            let (rounded, scales) = block.round(&given, &from_fn(|column| debts[place(column)]));
            for column in 0..BLOCK {
                values[place(column)] = rounded[column];
                debts[place(column)] = from_fn(|lane| given[column][lane] - rounded[column][lane]);
            }
            for (lane, scale) in scales.into_iter().enumerate() {
                self.scales[[index, part * LANES + lane]] = scale;
            }
        }
    }

    fn encode(&self, rows: usize) -> Nvfp4<'static> {
        let depth = self.inputs.order.len();
        let mut values = vec![0.0; rows * depth];
        let mut scales = vec![0; rows * depth / BLOCK];
        for (place, &column) in self.inputs.order.iter().enumerate() {
            for row in 0..rows {
                values[row * depth + column] = self.values[[place, row]];
            }
        }
        for (block, columns) in self.inputs.order.chunks(BLOCK).enumerate() {
            for row in 0..rows {
                scales[(row * depth + columns[0]) / BLOCK] = self.scales[[block, row]];
            }
        }
        let mut scales = scales.into_iter();
        Nvfp4::with_scales(&values, self.tensor_scale, |_| scales.next().expect("one for each block"))
    }
}
