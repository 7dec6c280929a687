//! Decides whether a kernel's results are the interpreter's.
//!
//! Errors are relative to the root mean square of the row. Where a result is rounded, a small error
//! now and then flips the rounding, so a few numbers may be off by one step of the format.

use eitri_ir::experts::Choices;
use eitri_ir::interp::Rows;
use eitri_ir::number::BLOCK;
use eitri_ir::step::Top;
use eitri_ir::{Format, Function, Op, Type};

/// Tensor cores cut their sums short rather than round them.
const F32_TOLERANCE: f32 = 2e-3;
/// This holds for kernels that give tensor cores about 16 bits where the interpreter has f32.
const F16_TOLERANCE: f32 = 2e-2;
const MAX_FLIPPED_SHARE: f32 = 0.02;

pub fn tolerance(function: &Function) -> f32 {
    let uses_f16 = |op: &Op| {
        matches!(
            op,
            Op::Attention(_)
                | Op::FusedAttention(_)
                | Op::PatchAttention(_)
                | Op::DeltaRule
                | Op::GatedDelta(_)
        )
    };
    if function.nodes.iter().any(|node| uses_f16(&node.op)) { F16_TOLERANCE } else { F32_TOLERANCE }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Difference {
    /// The root mean square of the error, over that of the expected numbers.
    pub error: f32,
    pub is_wrong: bool,
}

impl Difference {
    pub(super) fn max(self, other: Self) -> Self {
        Self { error: self.error.max(other.error), is_wrong: self.is_wrong || other.is_wrong }
    }

    pub(super) fn between(actual: &[&[f32]], expected: &Rows, ty: &Type, tolerance: f32) -> Self {
        let mut tally = Tally { is_wrong: actual.len() != expected.len(), ..Tally::default() };
        for (actual, expected) in actual.iter().zip(expected) {
            if let Type::Top { k } = *ty {
                let limit = tally.add(&actual[k..], &expected[k..], Format::F32, tolerance);
                tally.is_wrong |=
                    !has_same_ranking(Top::from_words(actual), Top::from_words(expected), limit);
            } else if let Type::Routes { .. } = ty {
                let [actual, expected] = [actual, &expected[..]].map(Choices::from_words);
                tally.add(actual.weights, expected.weights, Format::F32, tolerance);
                tally.is_wrong |= actual.experts != expected.experts;
            } else {
                tally.add(actual, expected, ty.format(), tolerance);
            }
        }
        // One flipped block scale moves a whole block.
        let allowed = (tally.numbers as f32 * MAX_FLIPPED_SHARE) as usize + BLOCK;
        let error = (tally.squared_error / tally.squares.max(f64::MIN_POSITIVE)).sqrt() as f32;
        Self {
            error: if error.is_nan() { f32::INFINITY } else { error },
            is_wrong: tally.is_wrong || tally.flipped > allowed,
        }
    }
}

#[derive(Default)]
struct Tally {
    numbers: usize,
    flipped: usize,
    squares: f64,
    squared_error: f64,
    is_wrong: bool,
}

impl Tally {
    /// Returns the error that the row's numbers may have without a flip.
    fn add(&mut self, actual: &[f32], expected: &[f32], format: Format, tolerance: f32) -> f32 {
        let squares: f64 = expected.iter().map(|&x| f64::from(x).powi(2)).sum();
        let limit = tolerance * (squares / expected.len() as f64).sqrt() as f32;
        let run = format.scaled_run().max(BLOCK);
        for (actual, expected) in actual.chunks(run).zip(expected.chunks(run)) {
            let greatest = expected.iter().fold(0.0, |max, x| x.abs().max(max));
            for (actual, expected) in actual.iter().zip(expected) {
                let error = (actual - expected).abs();
                self.is_wrong |=
                    error.is_nan() || error > limit + widest_step(format, expected.abs(), greatest);
                self.flipped += usize::from(error > limit);
                self.squared_error += f64::from(error).powi(2);
            }
        }
        self.numbers += expected.len();
        self.squares += squares;
        limit
    }
}

/// How far a flipped rounding can move a number, in a block whose greatest magnitude is known.
fn widest_step(format: Format, magnitude: f32, greatest: f32) -> f32 {
    match format {
        Format::F32 => 0.0,
        Format::F16 => magnitude / 1024.0,
        Format::Bf16 => magnitude / 128.0,
        Format::E4m3 | Format::Fp8 | Format::BlockFp8 => magnitude / 8.0,
        Format::Int8 | Format::Int8x64 => greatest / 127.0,
        Format::Nvfp4 => greatest * 0.4,
    }
}

/// Tokens may change places with those whose logits are within `limit` of theirs, and the last may
/// be another.
fn has_same_ranking(actual: Top, expected: Top, limit: f32) -> bool {
    let last = expected.logits[expected.logits.len() - 1];
    actual.tokens.iter().zip(expected.logits).enumerate().all(|(rank, (token, &logit))| {
        let own = expected
            .tokens
            .iter()
            .position(|other| other == token)
            .map_or(last, |place| expected.logits[place]);
        (own - logit).abs() <= limit && !actual.tokens[..rank].contains(token)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_wrong(format: Format, change: impl Fn(&mut [f32])) -> bool {
        let expected: Vec<f32> = (0..4096).map(|index| (index as f32).sin()).collect();
        let mut actual = expected.clone();
        change(&mut actual);
        Difference::between(&[&actual], &vec![expected], &Type::rows(4096).with_format(format), F32_TOLERANCE)
            .is_wrong
    }

    #[test]
    fn only_rare_flips_of_one_step_pass() {
        assert!(
            !is_wrong(Format::F32, |row| row[7] += 1e-4) && !is_wrong(Format::Nvfp4, |row| row[7] += 0.3)
        );
        assert!(is_wrong(Format::F32, |row| row[7] += 0.01));
        assert!(is_wrong(Format::Nvfp4, |row| row[7] += 0.6));
        assert!(is_wrong(Format::Nvfp4, |row| row[7] = f32::NAN));
        assert!(is_wrong(Format::Nvfp4, |row| row[..200].iter_mut().for_each(|x| *x += 0.1)));
    }

    #[test]
    fn only_near_ties_may_change_places() {
        let top = |tokens| Top { tokens, logits: &[3.0, 2.0, 1.999, 1.0], log_sum_exp: 4.0 };
        let passes = |tokens| has_same_ranking(top(tokens), top(&[1, 2, 3, 4]), 0.01);
        assert!(passes(&[1, 3, 2, 4]) && passes(&[1, 2, 3, 9]));
        assert!(!passes(&[2, 1, 3, 4]) && !passes(&[9, 2, 3, 4]) && !passes(&[1, 2, 2, 4]));
    }
}
