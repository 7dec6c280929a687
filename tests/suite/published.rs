//! Checkpoints that come quantized, and the dense families.

use std::fs;
use std::path::Path;

use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::step::Step;
use eitri_ir::{DRAFT, STEP};
use eitri_tests::binaries::{assert_refused, compile_with, eitri};
use eitri_tests::compare::{assert_same_bits, assert_within, mean_divergence};
use eitri_tests::fixtures::{self, Case, DENSE_POSITIONS, Golden, SIXTEEN};
use eitri_tests::runners::{CHUNK, Compiled, LOGITS, Runner};
use eitri_tests::tensors::{Tensors, uneven_nvfp4};
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

const EXACT: &str = "--activations 16 --kv 16";
const UP: &str = "model.language_model.layers.1.mlp.up_proj";

fn logits(runner: &mut dyn Runner, case: &Case) -> Rows {
    runner.prefill(&case.sequence(), &[CHUNK], &case.logit_positions).1
}

fn all_logits(artifact: &Path) -> Rows {
    let mut compiled = Compiled::load(artifact, STEP, 2);
    Case::all()
        .iter()
        .flat_map(|case| {
            compiled.program.set_slot(Compiled::SLOT, None).unwrap();
            logits(&mut compiled, case)
        })
        .collect()
}

fn all_goldens(variant: &str) -> Rows {
    let golden = Golden::open("logits");
    Case::all().iter().flat_map(|case| golden.rows(&format!("{}.logits.{variant}", case.name))).collect()
}

#[test]
fn the_quantized_fixtures_match_their_goldens() {
    for (fixture, variant) in [("nvfp4", "nvfp4"), ("nvfp4-ct", "nvfp4_ct"), ("mixed", "mixed")] {
        let (artifact, said) = compile_with(&fixtures::path(&format!("tiny-hybrid-{fixture}")), EXACT);
        assert!(!said.contains("warning"), "{said}");
        assert_within(&all_logits(&artifact), &all_goldens(variant), 0.1, fixture);
    }
}

/// Single roundings flip, so it is only as far from the weights' own logits as ModelOpt is.
#[test]
fn published_scales_round_activations_and_kv_as_modelopt_does() {
    let (artifact, said) = compile_with(&fixtures::path("tiny-hybrid-nvfp4"), "--activations nvfp4");
    let [ours, theirs] = [all_logits(&artifact), all_goldens("nvfp4_w4a4_kv8")]
        .map(|rows| mean_divergence(&all_goldens("nvfp4"), &rows));
    assert!(
        said.contains("nvfp4/f16 activations, e4m3 KV") && ours < 1.3 * theirs,
        "{ours} and {theirs}: {said}"
    );
}

/// Values this small would all be flushed to zero without their scale.
#[test]
fn the_scales_of_the_kv_cache_are_applied() {
    let shrunk = Tensors::changed("tiny-hybrid-nvfp4", |tensors| {
        for (name, factor) in [
            ("v_proj.weight_scale_2", 1.0 / 65536.0),
            ("v_proj.v_scale", 1.0 / 65536.0),
            ("o_proj.weight_scale_2", 65536.0),
        ] {
            let name = format!("model.language_model.layers.3.self_attn.{name}");
            let scale = tensors.scalar(&name);
            tensors.set_scalar(&name, scale * factor);
        }
    });
    let [shrunk, original] = [shrunk.path(), &fixtures::path("tiny-hybrid-nvfp4")]
        .map(|folder| all_logits(&compile_with(folder, "--activations 16").0));
    assert_same_bits(&shrunk, &original, "logits");
    assert!(mean_divergence(&all_goldens("nvfp4"), &original) < 1e-3);
}

#[test]
fn each_module_gets_the_activations_that_it_was_published_for() {
    // NVIDIA's checkpoint has input scales on its weight-only modules too.
    let mixed = Tensors::changed("tiny-hybrid-mixed", |tensors| {
        tensors.set_scalar(&format!("{UP}.input_scale"), 0.01)
    });
    for (folder, flags, formats) in [
        (mixed.path(), "--target thor", "nvfp4/fp8/bf16 weights, fp8/bf16 activations, e4m3 KV"),
        (mixed.path(), "", "nvfp4/fp8/bf16 weights, int8/f16 activations, e4m3 KV"),
        (
            &fixtures::path("tiny-hybrid-nvfp4-ct"),
            "--target thor",
            "nvfp4/bf16 weights, nvfp4/bf16 activations, f16 KV",
        ),
        (&fixtures::path("tiny-hybrid-nvfp4-ct"), "--weights nvfp4", "nvfp4/int8 weights, int8 activations"),
    ] {
        let said = compile_with(folder, flags).1;
        assert!(said.contains(formats), "{said}");
    }
}

#[test]
fn uneven_scales_and_a_quantized_mtp_head_follow_the_interpreter() {
    let folder = uneven_nvfp4();
    let case = Case::named("len63");
    let (module, checkpoint) = fixtures::definition(folder.path());
    let interpreter =
        |entry| Interpreter::new(&module, module.function(entry).unwrap(), &checkpoint).unwrap();
    let (artifact, said) = compile_with(folder.path(), EXACT);
    assert!(
        !said.contains("warning") && module.weights().iter().any(|(name, _)| name == "mtp.lm_head.weight"),
        "{said}"
    );
    assert_within(
        &logits(&mut Compiled::load(&artifact, STEP, 2), &case),
        &logits(&mut interpreter(STEP), &case),
        0.02,
        "step",
    );
    let step = Step::chain(0, &case.ids[1..20], true);
    let hidden = interpreter(STEP).prefill(&case.ids[..19], &[CHUNK], &[]).0;
    let [actual, expected] =
        [&mut Compiled::load(&artifact, DRAFT, 2) as &mut dyn Runner, &mut interpreter(DRAFT)]
            .map(|runner| runner.step(&step, std::slice::from_ref(&hidden)).remove(LOGITS));
    assert_within(&actual, &expected, 0.02, "draft");

    let [fused, plain] = ["", "--no-fuse"].map(|flag| {
        logits(
            &mut Compiled::load(
                &compile_with(folder.path(), &format!("--activations nvfp4 {flag}")).0,
                STEP,
                2,
            ),
            &case,
        )
    });
    assert_same_bits(&fused, &plain, "logits with and without fusion");
}

#[test]
fn a_tied_head_is_the_embedding_unless_a_quantized_copy_was_saved() {
    let tie = |folder: TempDir| {
        let mut config: Value = fixtures::json("tiny-hybrid-nvfp4/config.json");
        config["tie_word_embeddings"] = true.into();
        config["text_config"]["tie_word_embeddings"] = true.into();
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        folder
    };
    let run = |folder: &Path| {
        logits(&mut Compiled::load(&compile_with(folder, EXACT).0, STEP, 2), &Case::named("short"))
    };
    let headless = |tensors: &mut Tensors| tensors.0.retain(|name, _| !name.starts_with("lm_head."));
    let copied = Tensors::changed("tiny-hybrid-nvfp4", |tensors| {
        headless(tensors);
        tensors.copy("model.language_model.embed_tokens.", "lm_head.");
    });
    assert_same_bits(
        &run(tie(Tensors::changed("tiny-hybrid-nvfp4", headless)).path()),
        &run(copied.path()),
        "a tied head",
    );
    assert_within(
        &run(tie(fixtures::copy_of("tiny-hybrid-nvfp4")).path()),
        &Golden::open("logits").rows("short.logits.nvfp4"),
        0.1,
        "a saved copy",
    );
}

#[test]
fn an_unusable_scale_or_tensor_is_refused_by_name() {
    let refused = |part: &str, phrase: &str, change: &dyn Fn(&mut Tensors, &str)| {
        let name = format!("{UP}.{part}");
        let folder = Tensors::changed("tiny-hybrid-nvfp4", |tensors| change(tensors, &name));
        assert_refused(eitri().current_dir(&folder).args(["compile", ".", "-o", "out.eitri"]), &[UP, phrase]);
    };
    refused("weight_scale", "weight_scale` is not in", &|tensors, name| _ = tensors.0.remove(name));
    refused("weight_scale_2", "weight_scale_2` is not in", &|tensors, name| _ = tensors.0.remove(name));
    refused("weight_scale_2", "is 0", &|tensors, name| tensors.set_scalar(name, 0.0));
    refused("input_scale", "is NaN", &|tensors, name| tensors.set_scalar(name, f32::NAN));
    refused("weight_scale", "NaN", &|tensors, name| tensors.bytes(name)[77] = 0x7f);
    refused("weight_scale", "[12, 512]", &|tensors, name| tensors.0.get_mut(name).unwrap().1.reverse());
    refused("weight", "stored as I8", &|tensors, name| tensors.0.get_mut(name).unwrap().0 = Dtype::I8);
    refused("pre_quant_scale", "does not apply", &|tensors, name| tensors.set_scalar(name, 1.0));

    let folder = fixtures::copy_of("tiny-hybrid");
    let mut config = fixtures::json::<Value>("tiny-hybrid/config.json");
    config["quantization_config"] = json!({ "quant_method": "gptq" });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    assert_refused(eitri().arg("compile").arg(folder.path()), &["gptq", "ModelOpt"]);
}

#[test]
fn the_dense_families_match_transformers() {
    for family in ["qwen2", "qwen3", "llama"] {
        let (folder, ids, expected) = fixtures::dense(family);
        let (module, checkpoint) = fixtures::definition(folder.path());
        let mut interpreter = Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap();
        assert_within(&interpreter.prefill(&ids, &[CHUNK], &DENSE_POSITIONS).1, &expected, 1e-4, family);
        let mut compiled =
            Compiled::load(&fixtures::compile(folder.path(), fixtures::options(SIXTEEN)), STEP, 2);
        assert_within(&compiled.prefill(&ids, &[7, 64], &DENSE_POSITIONS).1, &expected, 0.02, family);
    }
    // Llama 3 was published with this older spelling of the same options.
    let folder = fixtures::dense("llama").0;
    let mut config = fixtures::json::<Value>("tiny-llama/config.json");
    config["rope_scaling"] = config["rope_parameters"].take();
    config["rope_theta"] = config["rope_scaling"]["rope_theta"].take();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    assert!(fixtures::definition(folder.path()).0 == fixtures::definition(&fixtures::path("tiny-llama")).0);
}
