//! Rounds one block of a few rows under several scales, and keeps each row's best.

use std::array::from_fn;

use eitri_ir::number::{BLOCK, TensorScale, e2m1, e4m3};
use multiversion::multiversion;

pub const LANES: usize = 32;
/// One column's numbers.
pub type Lanes = [f32; LANES];

/// What the rows of a block have in common.
pub struct Block {
    /// The share of a later column's error that an earlier one makes up for.
    pub shares: [[f32; BLOCK]; BLOCK],
    /// What it costs if a column misses its aim by 1.
    pub costs: [f32; BLOCK],
    pub tensor_scale: TensorScale,
}

impl Block {
    /// `debts` are what the columns owe to later blocks. It returns the rounded values and their scales.
    pub fn round(&self, values: &[Lanes; BLOCK], debts: &[Lanes; BLOCK]) -> ([Lanes; BLOCK], [u8; LANES]) {
        let aims: [Lanes; BLOCK] =
            from_fn(|column| from_fn(|lane| values[column][lane] + debts[column][lane]));
        let mut greatest = [0.0; LANES];
        for column in &aims {
            greatest = from_fn(|lane| column[lane].abs().max(greatest[lane]));
        }
        let candidates = greatest.map(|max| self.tensor_scale.searched_scales(max));
        let steps = |scales: [u8; LANES]| scales.map(|scale| self.tensor_scale.step(e4m3::decode(scale)));

        let mut best = [0; LANES];
        let mut least = [f32::INFINITY; LANES];
        for attempt in 0..candidates[0].len() {
            let scales = candidates.each_ref().map(|own| own[attempt]);
            let (_, costs) = with_steps(self, values, aims, &steps(scales));
            for lane in 0..LANES {
                if attempt == 0 || costs[lane] < least[lane] {
                    (best[lane], least[lane]) = (scales[lane], costs[lane]);
                }
            }
        }
        (with_steps(self, values, aims, &steps(best)).0, best)
    }
}

/// The rounded values, and what their errors cost each row.
#[multiversion(targets("x86_64+avx2"))]
fn with_steps(
    block: &Block,
    values: &[Lanes; BLOCK],
    mut aims: [Lanes; BLOCK],
    steps: &Lanes,
) -> ([Lanes; BLOCK], Lanes) {
    let mut inverses = *steps;
    for inverse in &mut inverses {
        *inverse = inverse.recip();
    }
    let mut costs = [0.0; LANES];
    for column in (0..BLOCK).rev() {
        let mut errors = [0.0; LANES];
        for lane in 0..LANES {
            let aim = aims[column][lane];
            let rounded = (e2m1::round_magnitude(aim.abs() * inverses[lane]) * steps[lane]).copysign(aim);
            costs[lane] += block.costs[column] * (aim - rounded) * (aim - rounded);
            errors[lane] = values[column][lane] - rounded;
            aims[column][lane] = rounded;
        }
        for (earlier, &share) in aims[..column].iter_mut().zip(&block.shares[column]) {
            for lane in 0..LANES {
                earlier[lane] += share * errors[lane];
            }
        }
    }
    (aims, costs)
}
