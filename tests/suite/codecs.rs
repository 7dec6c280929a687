//! The number formats against ModelOpt and compressed-tensors, bit for bit.

use eitri_ir::number::{Nvfp4, TensorScale, e4m3};
use eitri_tests::fixtures::Golden;

fn bits(values: &[f32]) -> Vec<Option<u32>> {
    values.iter().map(|value| (!value.is_nan()).then_some(value.to_bits())).collect()
}

#[test]
fn e4m3_matches() {
    let golden = Golden::open("quant");
    assert_eq!(
        bits(&(0..=255).map(e4m3::decode).collect::<Vec<_>>()),
        bits(&golden.flat("e4m3.decode_table"))
    );
    let codes: Vec<u8> = golden.flat("e4m3.input").into_iter().map(e4m3::encode).collect();
    assert_eq!(codes, golden.flat::<u8>("e4m3.saturating_codes"));
}

#[test]
fn nvfp4_matches_both_dialects() {
    let golden = Golden::open("quant");
    let dialects = [("modelopt", TensorScale::Multiplier as fn(f32) -> _), ("ct", TensorScale::Divisor)];
    for case in ["ties", "scale_ties", "zeros", "saturation", "subnormal_scales", "random", "random_clipped"]
    {
        let input: Vec<f32> = golden.flat(&format!("nvfp4.{case}.input"));
        for (dialect, scale) in dialects {
            let name = |field: &str| format!("nvfp4.{case}.{dialect}.{field}");
            let ours = Nvfp4::encode(&input, scale(golden.flat(&name("tensor_scale"))[0]));
            assert_eq!(ours.block_scales, golden.flat::<u8>(&name("block_scales")), "{case} {dialect}");
            assert_eq!(ours.codes, golden.flat::<u8>(&name("codes")), "{case} {dialect}");
            assert_eq!(
                bits(&ours.decode(0..input.len())),
                bits(&golden.flat(&name("decoded"))),
                "{case} {dialect}"
            );
        }
    }
}

#[test]
fn the_fitted_tensor_scale_is_modelopts() {
    let golden = Golden::open("quant");
    let max = golden.flat::<f32>("nvfp4.random.input").into_iter().map(f32::abs).fold(0.0, f32::max);
    assert_eq!(
        TensorScale::fitting(max),
        TensorScale::Multiplier(golden.flat("nvfp4.random.modelopt.tensor_scale")[0])
    );
}
