//! FP8 checkpoints with a scale for each block or for each row.

use eitri_goldens::LOGIT_TOLERANCE;
use eitri_ir::STEP;
use eitri_ir::artifact::Artifact;
use eitri_ir::interp::Interpreter;
use eitri_tests::binaries::{assert_refused, compile_with, eitri};
use eitri_tests::compare::{assert_same_bits, assert_within};
use eitri_tests::fixtures::{self, Case};
use eitri_tests::properties::{kernels_are_right, matches_the_goldens};
use eitri_tests::runners::{CHUNK, Compiled, Runner};
use eitri_tests::tensors::{Tensors, row_scaled_fp8};

const SCALES: &str = "model.language_model.layers.1.mlp.up_proj.weight_scale_inv";

#[test]
fn the_interpreter_reads_blocks_as_transformers_does() {
    let (module, checkpoint) = fixtures::definition(&fixtures::path("tiny-hybrid-fp8"));
    let fresh =
        |entry: &str| Interpreter::new(&module, module.function(entry).unwrap(), &checkpoint).unwrap();
    matches_the_goldens(&Case::of("fp8", "fp8"), fresh, 1e-3);
}

#[test]
fn blocks_stay_at_eight_bits_and_match_the_goldens() {
    let folder = fixtures::path("tiny-hybrid-fp8");
    let (artifact, said) = compile_with(&folder, "");
    assert!(said.contains("block-fp8/bf16 weights, f16 activations") && !said.contains("warning"), "{said}");
    matches_the_goldens(
        &Case::of("fp8", "fp8"),
        |entry| Compiled::load(&artifact, entry, 2),
        LOGIT_TOLERANCE,
    );
    kernels_are_right(&artifact, 20, 0);

    let stored: usize = Tensors::read(&folder).0.values().map(|(.., bytes)| bytes.len()).sum();
    let packed = Artifact::open(&artifact).unwrap().manifest.weight_bytes();
    assert!(packed < stored * 105 / 100, "{packed} bytes for {stored}");
}

#[test]
fn a_scale_for_each_row_is_kept_bit_for_bit() {
    let folders = row_scaled_fp8();
    let logits = |runner: &mut dyn Runner| runner.prefill(&Case::named("short").ids, &[CHUNK], &[0, 16]).1;
    let [quantized, widened] = folders.each_ref().map(|folder| {
        let (module, checkpoint) = fixtures::definition(folder.path());
        logits(&mut Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap())
    });
    assert_same_bits(&quantized, &widened, "the interpreter's logits");

    let (artifact, said) = compile_with(folders[0].path(), "--activations 16 --kv 16");
    assert!(said.contains("nvfp4/fp8/bf16 weights"), "{said}");
    assert_within(&logits(&mut Compiled::load(&artifact, STEP, 2)), &widened, 0.02, "the artifact's logits");
}

#[test]
fn scales_that_fit_no_known_scheme_are_refused_by_name() {
    for (shape, value, phrase) in [
        (&[2, 4][..], 1.0, "[2, 4] for a weight of [512, 192]"),
        (&[512, 2], 1.0, "for each tensor, row, or block"),
        (&[4, 2], -1.0, "negative scale"),
        (&[4, 2], f32::NAN, "NaN"),
    ] {
        let values = vec![value; shape.iter().product()];
        let folder =
            Tensors::changed("tiny-hybrid-fp8", |tensors| tensors.set_floats(SCALES, shape, &values));
        assert_refused(
            eitri().current_dir(&folder).args(["compile", "."]),
            &["layers.1.mlp.up_proj", phrase],
        );
    }
}
