//! The codecs against a search through every code.

use eitri_ir::Format;
use eitri_ir::number::{BLOCK, Nvfp4, TensorScale, e2m1, e4m3, round};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn least_error(x: f32, values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| (value - x).abs()).fold(f32::INFINITY, f32::min)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn elements_round_to_the_nearest_code(mantissa in -2.0..2.0f32, exponent in -12..11) {
        let x = mantissa * 2f32.powi(exponent);
        prop_assert_eq!((e4m3::decode(e4m3::encode(x)) - x).abs(), least_error(x, (0..=255).map(e4m3::decode)));
        prop_assert_eq!((e2m1::decode(e2m1::encode(x)) - x).abs(), least_error(x, (0..16).map(e2m1::decode)));
    }

    #[test]
    fn blocks_stay_within_half_their_widest_step(block in prop::collection::vec(-100.0..100.0f32, BLOCK)) {
        let max = block.iter().fold(0.0, |max: f32, x| max.max(x.abs()));
        let nvfp4 = Nvfp4::encode(&block, TensorScale::fitting(max)).decode(0..BLOCK);
        for (rounded, limit) in [(nvfp4, max / 6.0), (round(&block, Format::Int8, 1.0), max / 254.0)] {
            prop_assert!(rounded.iter().zip(&block).all(|(a, b)| (a - b).abs() <= limit * 1.001));
        }
    }
}
