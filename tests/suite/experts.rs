//! Mixtures of experts on the CPU: against transformers, in every naming, and bit for bit however they are run.

use std::fs;
use std::path::Path;

use eitri::Options;
use eitri_goldens::LOGIT_TOLERANCE;
use eitri_ir::artifact::Artifact;
use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::tensor::Weights;
use eitri_ir::{DRAFT, Format, STEP};
use eitri_tests::binaries::{assert_refused, compile_with, eitri};
use eitri_tests::compare::{assert_same_bits, assert_within, mean_divergence};
use eitri_tests::crowds::Crowd;
use eitri_tests::engines::{COLD, MLPERF_TREE, Served};
use eitri_tests::experts::{self, FIXTURES, chooses_as_the_goldens, compile_changed, showing_routes};
use eitri_tests::fixtures::{self, Case, DEFAULT, SIXTEEN};
use eitri_tests::forests;
use eitri_tests::properties::{kernels_are_right, matches_the_goldens};
use eitri_tests::runners::{CHUNK, Compiled, Runner, runnable_isas};
use eitri_tests::tensors::{Tensors, add_input_scales, block_fp8_moe, moe_with_input_scales, split_experts};
use serde_json::json;

const EXPERT: &str = "model.language_model.layers.1.mlp.experts.7";

fn logits(runner: &mut dyn Runner, chunks: &[usize]) -> Rows {
    let positions: Vec<usize> = (0..300).step_by(7).collect();
    runner.prefill(&Case::named("long_agent").ids[..300], chunks, &positions).1
}

fn interpreted(folder: &Path) -> Rows {
    let (module, checkpoint) = fixtures::definition(folder);
    logits(&mut Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap(), &[CHUNK])
}

#[test]
fn the_interpreter_has_the_logits_and_the_choices_of_transformers() {
    for (fixture, variant) in FIXTURES {
        let cases = Case::of("moe", variant);
        let (module, checkpoint) = fixtures::definition(&fixtures::path(fixture));
        let fresh =
            |entry: &str| Interpreter::new(&module, module.function(entry).unwrap(), &checkpoint).unwrap();
        matches_the_goldens(&cases, fresh, 1e-3);

        let shown = showing_routes(&module);
        let fresh = || Interpreter::new(&shown, &shown.functions[0], &checkpoint).unwrap();
        assert_eq!(chooses_as_the_goldens(&cases, fresh, 0.0), 0.0);
    }
}

#[test]
fn artifacts_have_the_logits_and_the_choices_of_transformers() {
    for (fixture, variant) in FIXTURES {
        let cases = Case::of("moe", variant);
        let (artifact, said) =
            compile_with(&fixtures::path(fixture), "--weights bf16 --activations 16 --kv 16");
        assert!(!said.contains("warning"), "{said}");
        matches_the_goldens(&cases, |entry| Compiled::load(&artifact, entry, 2), LOGIT_TOLERANCE);

        let shown = compile_changed(&artifact, fixture, fixtures::options(SIXTEEN).target, showing_routes);
        assert!(chooses_as_the_goldens(&cases, || Compiled::load(&shown, STEP, 2), 0.04) < 0.015);
    }
}

#[test]
fn four_bits_leave_the_routers_alone_and_cost_what_they_cost_modelopt() {
    let artifact = compile_with(&fixtures::path("tiny-moe"), "").0;
    let opened = eitri_ir::artifact::Artifact::open(&artifact).unwrap();
    let module: eitri_ir::Module = opened.text(opened.manifest.ir).parse().unwrap();
    for (name, ty) in module.weights().into_iter().filter(|(name, _)| name.contains(".mlp.")) {
        let expected = if name.ends_with("gate.weight") { Format::Bf16 } else { Format::Nvfp4 };
        assert_eq!(ty.format(), expected, "{name}");
    }
    kernels_are_right(&artifact, 70, 0);

    // ModelOpt's checkpoint keeps its mixers at eight bits, and ours has four.
    let exact = interpreted(&fixtures::path("tiny-moe"));
    let ours = mean_divergence(&exact, &logits(&mut Compiled::load(&artifact, STEP, 2), &[CHUNK]));
    let modelopt = mean_divergence(&exact, &interpreted(&fixtures::path("tiny-moe-nvfp4")));
    assert!(ours < 2.0 * modelopt, "{ours} and {modelopt}");
}

#[test]
fn experts_under_their_own_names_are_those_of_the_stacks() {
    let split = Tensors::changed("tiny-moe", split_experts);
    let [split, stacked] = [split.path(), &fixtures::path("tiny-moe")].map(|folder| {
        logits(&mut Compiled::load(&fixtures::compile(folder, fixtures::options(SIXTEEN)), STEP, 2), &[CHUNK])
    });
    assert_same_bits(&split, &stacked, "logits");
}

#[test]
fn experts_in_block_fp8_keep_their_numbers() {
    let [quantized, widened] = block_fp8_moe();
    let expected = interpreted(widened.path());
    assert_same_bits(&interpreted(quantized.path()), &expected, "the interpreter's logits");
    let (artifact, said) = compile_with(quantized.path(), "");
    assert!(said.contains("block-fp8/bf16 weights") && !said.contains("warning"), "{said}");
    assert_within(
        &logits(&mut Compiled::load(&artifact, STEP, 2), &[CHUNK]),
        &expected,
        LOGIT_TOLERANCE,
        "logits",
    );
}

#[test]
fn chunks_threads_fusion_and_the_instruction_set_change_no_bit() {
    let options = fixtures::options(DEFAULT);
    let compile = |options| fixtures::compile(&fixtures::path("tiny-moe"), options);
    let artifact = compile(options);
    let expected = logits(&mut Compiled::load(&artifact, STEP, 1), &[CHUNK]);
    for (chunks, threads) in [(&[1][..], 2), (&[8], 3), (&[5, 100, 1, 17, 2], 2)] {
        let actual = logits(&mut Compiled::load(&artifact, STEP, threads), chunks);
        assert_same_bits(&actual, &expected, &format!("chunks of {chunks:?}"));
    }
    let last_isa = runnable_isas().pop().unwrap();
    let other = compile(Options { fuse: false, target: last_isa, ..options });
    assert_same_bits(&logits(&mut Compiled::load(&other, STEP, 2), &[100, 3]), &expected, "unfused");

    for entry in [STEP, DRAFT] {
        let runners = [3, 1].map(|threads| Compiled::load(&artifact, entry, threads));
        let widths: Vec<usize> = runners[0].program.plan().inputs.iter().map(|port| port.words).collect();
        forests::compare(runners, &widths, [70, 0, 9, 1], &[[1; 4], [3, 0, 2, 3], [16; 4], [1, 40, 1, 22]]);
    }
}

#[test]
fn the_cache_drafts_and_company_change_no_bit() {
    let artifact = compile_with(&fixtures::path("tiny-moe"), "").0;
    let load = |flags: &str| Served::load(&artifact, &format!("{flags} --context 400"));
    let crowd = Crowd::new(&mut load(COLD), 1, 24);
    for flags in ["--draft auto", MLPERF_TREE, "--draft-nodes 24"] {
        let totals = crowd.check(&mut load(flags), flags);
        assert!(totals.cached > 500 && totals.accepted > 20 && totals.widest > 1, "{flags}: {totals:?}");
    }
}

#[test]
fn a_router_breaks_ties_by_number_and_survives_nan() {
    for isa in runnable_isas() {
        experts::a_router_breaks_ties_by_number_and_survives_nan(isa);
    }
}

/// The experts are rounded as before, and this small model's other weights gain next to nothing.
#[test]
fn calibration_takes_a_mixture_of_experts() {
    let folder = fixtures::copy_of("tiny-moe");
    let samples = folder.path().join("samples.jsonl");
    let records = Case::all().into_iter().map(|case| json!({ "text": case.text }).to_string() + "\n");
    fs::write(&samples, records.collect::<String>()).unwrap();
    let exact = interpreted(folder.path());
    let [calibrated, plain] =
        [format!("--kv 16 --calibration {}", samples.display()), String::new()].map(|flags| {
            let artifact = compile_with(folder.path(), &flags).0;
            mean_divergence(&exact, &logits(&mut Compiled::load(&artifact, STEP, 2), &[CHUNK]))
        });
    assert!(calibrated != plain && calibrated < 1.25 * plain, "{calibrated} and {plain}");
}

#[test]
fn on_sm120_experts_share_their_greatest_input_scale_unless_they_are_weight_only() {
    const SCALE: &str = "mlp.experts.down_proj.input_scale";
    let uses_scale = |folder: &Path, flags: &str| {
        let artifact = Artifact::open(&compile_with(folder, flags).0).unwrap();
        artifact.text(artifact.manifest.ir).contains(SCALE)
    };
    let scaled = moe_with_input_scales();
    let (_, checkpoint) = fixtures::definition(scaled.path());
    assert_eq!(
        checkpoint.scale(&format!("model.language_model.layers.1.{SCALE}")).unwrap(),
        Some(48.0 / 2688.0)
    );
    assert!(uses_scale(scaled.path(), "--target sm120") && !uses_scale(scaled.path(), "--target thor"));
    assert!(!uses_scale(Tensors::changed("tiny-moe-nvfp4", add_input_scales).path(), "--target sm120"));

    let plain = fixtures::copy_of("tiny-moe");
    let samples = plain.path().join("samples.jsonl");
    fs::write(&samples, json!({ "text": Case::named("short").text }).to_string()).unwrap();
    assert!(uses_scale(plain.path(), &format!("--target sm120 --calibration {}", samples.display())));
}

#[test]
fn one_bad_input_scale_among_the_experts_is_refused_by_name() {
    let folder = moe_with_input_scales();
    let name = format!("{EXPERT}.down_proj.input_scale");
    for scale in [-1.0, f32::NAN] {
        let mut tensors = Tensors::read(folder.path());
        tensors.set_scalar(&name, scale);
        tensors.write(folder.path());
        assert_refused(eitri().current_dir(&folder).args(["compile", ".", "--target", "sm120"]), &[&name]);
    }
}

#[test]
fn experts_that_are_missing_or_unlike_are_refused_by_name() {
    let refused = |fixture: &str, change: &dyn Fn(&mut Tensors), phrases: &[&str]| {
        let folder = Tensors::changed(fixture, change);
        assert_refused(eitri().current_dir(&folder).args(["compile", ".", "--dry-run"]), phrases);
    };
    refused(
        "tiny-moe-nvfp4",
        &|all| all.0.retain(|name, _| !name.starts_with(EXPERT)),
        &[EXPERT, "is not in"],
    );
    let unquantized = |all: &mut Tensors| {
        all.0.retain(|name, _| !name.starts_with(&format!("{EXPERT}.up_proj")));
        all.set_floats(&format!("{EXPERT}.up_proj.weight"), &[64, 192], &[0.0; 64 * 192]);
    };
    refused("tiny-moe-nvfp4", &unquantized, &["layers.1.mlp.experts.*.up_proj", "different formats"]);
    let transposed =
        |all: &mut Tensors| all.0.get_mut("mtp.layers.0.mlp.experts.down_proj").unwrap().1.swap(1, 2);
    refused("tiny-moe", &transposed, &["experts.down_proj", "[12, 64, 192]", "[12, 192, 64]"]);
}
