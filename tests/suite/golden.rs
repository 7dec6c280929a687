//! tiny-hybrid's logits against transformers', for the model and its MTP head.

use eitri_ir::interp::Interpreter;
use eitri_ir::step::{MAX_ROWS, Step};
use eitri_ir::{DRAFT, STEP};
use eitri_tests::compare::{assert_within, errors};
use eitri_tests::fixtures::{self, Case, DEFAULT, Golden, SIXTEEN, W4A4, W4A16};
use eitri_tests::runners::{Compiled, HIDDEN, LOGITS, Runner};

fn check_all_cases<R: Runner>(fresh: impl Fn(&str) -> R, tolerance: f32) {
    let golden = Golden::open("logits");
    for case in Case::all() {
        let check = |actual, name: &str| {
            let name = format!("{}.{name}", case.name);
            assert_within(actual, &golden.rows(&name), tolerance, &name);
        };
        let tokens = case.sequence();
        let (hidden, logits) = fresh(STEP).prefill(&tokens, &[MAX_ROWS], &case.logit_positions);
        check(&logits, "logits.bf16");

        let (mut draft, mut done, mut depth1, mut depth2) = (fresh(DRAFT), 0, vec![], vec![]);
        for &row in &case.mtp_rows {
            let mut results = vec![];
            while done <= row {
                let end = (row + 1).min(done + MAX_ROWS);
                results = draft
                    .step(&Step::chain(done, &tokens[done + 1..=end], true), &[hidden[done..end].to_vec()]);
                done = end;
            }
            depth1.append(&mut results[LOGITS]);
            // As a tree that is never committed, the deeper draft leaves no trace.
            let deeper = Step { is_tree: true, ..Step::chain(done, &[tokens[row + 2]], true) };
            depth2.append(&mut draft.step(&deeper, &[vec![results[HIDDEN].pop().unwrap()]])[LOGITS]);
        }
        check(&depth1, "mtp.depth1");
        check(&depth2, "mtp.depth2");
    }
}

#[test]
fn the_interpreter_matches_transformers() {
    let (module, checkpoint) = fixtures::definition(&fixtures::path("tiny-hybrid"));
    check_all_cases(
        |entry| Interpreter::new(&module, module.function(entry).unwrap(), &checkpoint).unwrap(),
        1e-3,
    );
}

#[test]
fn a_sixteen_bit_artifact_matches_transformers() {
    let artifact = fixtures::compile(&fixtures::path("tiny-hybrid"), fixtures::options(SIXTEEN));
    check_all_cases(|entry| Compiled::load(&artifact, entry, 2), 0.1);
}

/// One flipped rounding moves all later logits, so only the first row is compared closely. Over
/// all rows, the distance from the interpreter must be well below what the formats cost.
#[test]
fn quantized_artifacts_follow_the_interpreter() {
    let (folder, case) = (fixtures::path("tiny-hybrid"), Case::named("len63"));
    let (definition, checkpoint) = fixtures::definition(&folder);
    let unquantized = Golden::open("logits").rows("len63.logits.bf16");
    let logits =
        |runner: &mut dyn Runner| runner.prefill(&case.sequence(), &[MAX_ROWS], &case.logit_positions).1;
    let mean = |errors: Vec<f32>| errors.iter().sum::<f32>() / errors.len() as f32;
    for precision in [DEFAULT, W4A16, W4A4] {
        let module = eitri::quantize::quantize(&definition, precision);
        let expected =
            logits(&mut Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap());
        let actual =
            logits(&mut Compiled::load(&fixtures::compile(&folder, fixtures::options(precision)), STEP, 2));
        let (ours, formats) = (mean(errors(&actual, &expected)), mean(errors(&expected, &unquantized)));
        println!("{precision}: {ours} from the interpreter, which is {formats} from transformers");
        assert_within(&actual[..1].to_vec(), &expected[..1].to_vec(), 5e-3, "the first row");
        assert!(ours < formats / 2.0 && formats < 0.5, "{precision}: {ours} and {formats}");
    }
}
