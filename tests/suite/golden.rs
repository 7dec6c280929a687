//! tiny-hybrid's logits against transformers', for the model and its MTP layer.

use eitri_ir::STEP;
use eitri_ir::interp::Interpreter;
use eitri_tests::compare::{assert_within, errors};
use eitri_tests::fixtures::{self, Case, DEFAULT, Golden, SIXTEEN, W4A4, W4A16};
use eitri_tests::properties::matches_the_goldens;
use eitri_tests::runners::{CHUNK, Compiled, Runner};

#[test]
fn the_interpreter_matches_transformers() {
    let (module, checkpoint) = fixtures::definition(&fixtures::path("tiny-hybrid"));
    matches_the_goldens(
        &Case::all(),
        |entry| Interpreter::new(&module, module.function(entry).unwrap(), &checkpoint).unwrap(),
        1e-3,
    );
}

#[test]
fn a_sixteen_bit_artifact_matches_transformers() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(SIXTEEN));
    matches_the_goldens(&Case::all(), |entry| Compiled::load(&artifact, entry, 2), 0.1);
}

/// One flipped rounding moves all later logits, so only the first row is compared closely. Over
/// all rows, the distance from the interpreter must be well below what the formats cost.
#[test]
fn quantized_artifacts_follow_the_interpreter() {
    let case = Case::named("len63");
    let (definition, checkpoint) = fixtures::definition(&fixtures::path("tiny-hybrid"));
    let unquantized = Golden::open("logits").rows("len63.logits.bf16");
    let logits =
        |runner: &mut dyn Runner| runner.prefill(&case.sequence(), &[CHUNK], &case.logit_positions).1;
    let mean = |errors: Vec<f32>| errors.iter().sum::<f32>() / errors.len() as f32;
    for precision in [DEFAULT, W4A16, W4A4] {
        let module = eitri::passes::quantize::quantize(&definition, precision);
        let expected =
            logits(&mut Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap());
        let actual =
            logits(&mut Compiled::load(&fixtures::tiny_hybrid(fixtures::options(precision)), STEP, 2));
        let ours = mean(errors(&actual, &expected));
        let formats = mean(errors(&expected, &unquantized));
        println!("{precision}: {ours} from the interpreter, which is {formats} from transformers");
        assert_within(&actual[..1].to_vec(), &expected[..1].to_vec(), 5e-3, "the first row");
        assert!(ours < formats / 2.0 && formats < 0.5, "{precision}: {ours} and {formats}");
    }
}
