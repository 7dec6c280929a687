//! Compares rows of numbers. NaN never passes.

use eitri_ir::interp::Rows;

fn pairs<'a>(actual: &'a Rows, expected: &'a Rows) -> impl Iterator<Item = (f32, f32)> + 'a {
    let shape = |rows: &Rows| rows.iter().map(Vec::len).collect::<Vec<_>>();
    assert_eq!(shape(actual), shape(expected));
    actual.iter().flatten().copied().zip(expected.iter().flatten().copied())
}

pub fn errors(actual: &Rows, expected: &Rows) -> Vec<f32> {
    pairs(actual, expected)
        .map(|(a, b)| if (a - b).is_nan() { f32::INFINITY } else { (a - b).abs() })
        .collect()
}

pub fn max_error(actual: &Rows, expected: &Rows) -> f32 {
    errors(actual, expected).into_iter().fold(0.0, f32::max)
}

#[track_caller]
pub fn assert_within(actual: &Rows, expected: &Rows, tolerance: f32, what: &str) {
    let error = max_error(actual, expected);
    println!("{what}: off by at most {error:e}");
    assert!(
        !expected.is_empty() && error <= tolerance,
        "{what} is off by {error}, and may be by {tolerance}"
    );
}

#[track_caller]
pub fn assert_same_bits(actual: &Rows, expected: &Rows, what: &str) {
    let differing = pairs(actual, expected).filter(|(a, b)| a.to_bits() != b.to_bits() || a.is_nan()).count();
    assert!(!expected.is_empty() && differing == 0, "{what}: {differing} numbers differ");
}

/// The mean over rows of logits of KL(expected || actual).
pub fn mean_divergence(expected: &Rows, actual: &Rows) -> f64 {
    let log_softmax = |logits: &Vec<f32>| {
        let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        logits.iter().map(|&logit| f64::from(logit) - total).collect::<Vec<_>>()
    };
    assert_eq!(expected.len(), actual.len());
    let row =
        |(p, q)| log_softmax(p).into_iter().zip(log_softmax(q)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
    expected.iter().zip(actual).map(row).sum::<f64>() / expected.len() as f64
}
