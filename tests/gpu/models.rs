//! tiny-hybrid as a whole, against transformers and the interpreter.

use eitri::WeightSource;
use eitri::passes::quantize::quantize;
use eitri_device::{Capacity, Device};
use eitri_goldens::{DIVERGENCE_FACTOR, LOGIT_TOLERANCE};
use eitri_ir::artifact::Artifact;
use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::step::MAX_ROWS;
use eitri_ir::{Format, STEP, gpu};
use eitri_tests::binaries::compile_with;
use eitri_tests::compare::{assert_within, errors, mean_divergence};
use eitri_tests::fixtures::{self, Case, DENSE_POSITIONS, Golden, W4A4, W8A8, gemma_example};
use eitri_tests::models::{compile, odd_hybrid};
use eitri_tests::properties::matches_the_goldens;
use eitri_tests::runners::{CHUNK, Compiled, Runner};
use eitri_tests::tensors::{row_scaled_fp8, uneven_nvfp4};

use crate::{Bench, SIXTEEN, W4A16, W8A16};

/// The longest prompt takes four fifths of the time. What it adds is attention over many pages, whose
/// generator both targets share, so only the flagship runs it.
fn cases(bench: Bench) -> Vec<Case> {
    let mut cases = Case::all();
    if bench.gpu != gpu::THOR {
        cases.retain(|case| case.name != "long_agent");
    }
    cases
}

pub fn sixteen_bits_match_the_goldens(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(SIXTEEN));
    matches_the_goldens(&cases(bench), |entry| Compiled::load(&artifact, entry, 1), LOGIT_TOLERANCE);
}

pub fn block_fp8_matches_the_goldens(bench: Bench) {
    let artifact = fixtures::compile(&fixtures::path("tiny-hybrid-fp8"), bench.options(SIXTEEN));
    matches_the_goldens(
        &Case::of("fp8", "fp8"),
        |entry| Compiled::load(&artifact, entry, 1),
        LOGIT_TOLERANCE,
    );
}

/// Only `yarn_256` tells scaled frequencies from plain ones within these prompts. The longest is left to the CPU.
pub fn yarn_matches_the_goldens(bench: Bench) {
    for variant in ["yarn", "yarn_256"] {
        let artifact = fixtures::compile(fixtures::with_yarn(variant).path(), bench.options(SIXTEEN));
        let mut cases = Case::of("yarn", variant);
        cases.retain(|case| case.name != "many_methods");
        matches_the_goldens(&cases, |entry| Compiled::load(&artifact, entry, 1), LOGIT_TOLERANCE);
    }
}

pub fn w4a4_is_as_close_as_modelopt(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(W4A4));
    let golden = Golden::open("logits");
    let (mut ours, mut modelopt, mut unquantized): (Rows, Rows, Rows) = Default::default();
    for case in cases(bench) {
        ours.extend(
            Compiled::load(&artifact, STEP, 1)
                .prefill(&case.sequence(), &[MAX_ROWS], &case.logit_positions)
                .1,
        );
        modelopt.extend(golden.rows(&format!("{}.logits.nvfp4_w4a4_kv8", case.name)));
        unquantized.extend(golden.rows(&format!("{}.logits.bf16", case.name)));
    }
    let [ours, modelopt] = [ours, modelopt].map(|logits| mean_divergence(&unquantized, &logits));
    println!("mean KL from bf16: {ours}, and ModelOpt's is {modelopt}");
    assert!(ours <= DIVERGENCE_FACTOR * modelopt);
}

/// Narrow activations turn any small error into flipped roundings, after which two runs are as far
/// from each other as from the truth. So those need only be as close to transformers as the
/// interpreter is. The chunks meet every bucket.
pub fn every_format_follows_the_interpreter(bench: Bench) {
    let case = Case::named("len63");
    let (definition, checkpoint) = fixtures::definition(&fixtures::path("tiny-hybrid"));
    let unquantized = Golden::open("logits").rows("len63.logits.bf16");
    let logits =
        |runner: &mut dyn Runner| runner.prefill(&case.sequence(), &[3, 70, 1, 37], &case.logit_positions).1;
    let mean = |errors: Vec<f32>| errors.iter().sum::<f32>() / errors.len() as f32;
    for precision in [W4A16, W8A16, W8A8, W4A4] {
        let module = quantize(&definition, precision);
        let expected =
            logits(&mut Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap());
        let actual = logits(&mut Compiled::load(&fixtures::tiny_hybrid(bench.options(precision)), STEP, 1));
        let ours = mean(errors(&actual, &expected));
        let formats = mean(errors(&expected, &unquantized));
        let truth = mean(errors(&actual, &unquantized));
        println!(
            "{precision}: {ours} from the interpreter and {truth} from transformers; those are {formats} apart"
        );
        assert!(
            truth < 1.1 * formats
                && ours < formats * if precision.activations == Format::Bf16 { 0.1 } else { 1.0 }
        );
    }
}

pub fn too_little_memory_is_refused(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(W4A4));
    let device = Device::open(Artifact::open(&artifact).unwrap(), None).unwrap();
    let refusal =
        device.program(STEP, Capacity { pages: 1 << 30, slots: 2, sequences: 1 }).err().unwrap().to_string();
    assert!(
        ["16.0 TiB for its cache", "Jetson AGX Thor has", "lower --context"]
            .iter()
            .all(|words| refusal.contains(words)),
        "{refusal}"
    );
}

/// The checkpoints have mixed formats, a scale for each row, every block scale that E4M3 has, and biases.
pub fn published_checkpoints_keep_their_numbers(bench: Bench) {
    let case = Case::named("short");
    let [(qwen2, qwen2_ids, _), (llama, llama_ids, _)] = ["qwen2", "llama"].map(fixtures::dense);
    let [row_scaled, _] = row_scaled_fp8();
    for (folder, ids) in [
        (row_scaled, &case.ids[..]),
        (uneven_nvfp4(), &case.ids),
        (fixtures::copy_of("tiny-hybrid-mixed"), &case.ids),
        (qwen2, &qwen2_ids[..17]),
        (llama, &llama_ids[..17]),
    ] {
        let (module, checkpoint) = fixtures::definition(folder.path());
        let mut interpreter = Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap();
        let mut compiled = Compiled::load(&fixtures::compile(folder.path(), bench.options(SIXTEEN)), STEP, 1);
        let [actual, expected] = [&mut compiled as &mut dyn Runner, &mut interpreter]
            .map(|runner| runner.prefill(ids, &[CHUNK], &[0, 16]).1);
        assert_within(&actual, &expected, 0.1, "logits");
    }
}

pub fn the_gemma_example_matches_transformers(bench: Bench) {
    let (folder, ids, expected) = fixtures::dense("gemma3_text");
    let flags = format!("--target {} --weights bf16 --graph {}", bench.gpu.target, gemma_example().display());
    let mut compiled = Compiled::load(&compile_with(folder.path(), &flags).0, STEP, 1);
    assert_within(&compiled.prefill(&ids, &[70, 1, 17], &DENSE_POSITIONS).1, &expected, 0.1, "logits");
}

/// A step's time may depend on its numbers, so they must be as lively as a real model's.
pub fn random_weights_give_finite_and_varied_logits(bench: Bench) {
    for precision in [W4A4, W8A16] {
        let artifact = compile(&odd_hybrid(), WeightSource::Absent, bench.options(precision));
        let (_, logits) = Compiled::load(&artifact, STEP, 1).prefill(&[3, 1, 4, 1, 5], &[CHUNK], &[0, 4]);
        for row in &logits {
            let spread = (row.iter().map(|logit| logit * logit).sum::<f32>() / row.len() as f32).sqrt();
            assert!((0.1..10.0).contains(&spread), "{spread}");
        }
        assert_ne!(logits[0], logits[1]);
    }
}
