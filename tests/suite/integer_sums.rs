//! The CPU's integer sums over groups of 64 inputs, at the limits of their ranges.

use eitri::passes::quantize::Precision;
use eitri_ir::artifact::ModelInfo;
use eitri_ir::interp::Rows;
use eitri_ir::number::{BLOCK, GROUP, Nvfp4, TensorScale, e4m3};
use eitri_ir::step::Step;
use eitri_ir::tensor::{SourceTensor, WeightError, Weights};
use eitri_ir::{Format, STEP, Type};
use eitri_tests::fixtures::{self, DEFAULT};
use eitri_tests::regions::{input, region};
use eitri_tests::runners::{Compiled, Runner, runnable_isas};
use tempfile::NamedTempFile;

/// The codes of 6 and of -6, twice each.
const SIXES: [u8; 2] = [0x77, 0xff];
const LARGEST_SCALE: u8 = 0x7e;

/// Each row is one group, of equal codes under four scales.
struct Given(Vec<(u8, [u8; 4])>);

impl Weights for Given {
    fn find(&self, _: &str, _: &Type) -> Result<SourceTensor<'_>, WeightError> {
        Ok(SourceTensor::Nvfp4(Nvfp4 {
            codes: self.0.iter().flat_map(|&(code, _)| [code; GROUP / 2]).collect(),
            block_scales: self.0.iter().flat_map(|&(_, scales)| scales).collect(),
            tensor_scale: TensorScale::Multiplier(1.0),
        }))
    }
}

/// The products on each instruction set, for the rows alone and then all together.
fn products(weights: &Given, format: Format, x: &Rows) -> Vec<Rows> {
    let definition = region(|b| {
        let x = input(b, GROUP);
        vec![b.linear("w", x, weights.0.len())]
    });
    let options = fixtures::options(Precision { weights: format, ..DEFAULT });
    let module = eitri::optimise(&definition, options).unwrap();
    let mut all = vec![];
    for target in runnable_isas() {
        let path = NamedTempFile::new().unwrap().into_temp_path();
        let model = ModelInfo { vocabulary: 1, ..ModelInfo::default() };
        eitri::compile_module(&module, Some(weights), model, target, &path).unwrap();
        let mut compiled = Compiled::load(&path, STEP, 1);
        let mut run = |rows: &[Vec<f32>]| {
            compiled.step(&Step::chain(0, &vec![0; rows.len()], false), &[rows.to_vec()]).remove(0)
        };
        all.push(x.chunks(1).flat_map(&mut run).collect());
        all.push(run(x));
    }
    all
}

#[test]
fn the_largest_sums_do_not_overflow() {
    let weights = Given(SIXES.map(|code| (code, [LARGEST_SCALE; 4])).into());
    let signs = [1.0, -1.0].repeat(5);
    let x: Rows = signs.iter().map(|&sign| vec![sign; GROUP]).collect();
    for format in [Format::Nvfp4, Format::Int8] {
        for rows in products(&weights, format, &x) {
            for (row, sign) in rows.iter().zip(&signs) {
                let expected = sign * 64.0 * 6.0 * 448.0;
                assert!((row[0] / expected - 1.0).abs() < 1e-6 && row[1] == -row[0], "{format}: {row:?}");
            }
        }
    }
}

/// Each input row reads one block.
#[test]
fn only_a_scale_far_below_its_rows_largest_loses_bits() {
    let scales =
        (0..=LARGEST_SCALE).flat_map(|code| [[code, 0, code / 2, 1], [LARGEST_SCALE, code, 9, code]]);
    let weights = Given(scales.map(|scales| (SIXES[0], scales)).collect());
    let x: Rows =
        (0..8).map(|row| (0..GROUP).map(|input| f32::from(input / BLOCK == row % 4)).collect()).collect();
    for rows in products(&weights, Format::Nvfp4, &x) {
        for (block, row) in (0..4).cycle().zip(rows) {
            for (product, (_, codes)) in row.into_iter().zip(&weights.0) {
                let scales = codes.map(e4m3::decode);
                let largest = scales.into_iter().fold(0.0, f32::max);
                let allowed =
                    if scales[block] >= largest / 896.0 { 1e-6 * scales[block] } else { largest / 7168.0 };
                assert!(
                    (product / (16.0 * 6.0) - scales[block]).abs() <= allowed,
                    "{product} for {scales:?}"
                );
            }
        }
    }
}
