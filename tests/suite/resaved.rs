//! Checkpoints as other tools save them. Each gives the logits of the original, or is refused by its real cause.

use std::fs;
use std::path::Path;

use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::{DRAFT, STEP};
use eitri_models::{Config, TextFiles};
use eitri_tests::binaries::{assert_refused, eitri, succeed};
use eitri_tests::compare::assert_same_bits;
use eitri_tests::fixtures::{self, edit_json};
use eitri_tests::runners::Runner;
use eitri_tests::tensors::Tensors;
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

const TEXT: &str = "model.language_model.";
const EMBEDDING: &str = "model.language_model.embed_tokens.weight";
const INDEX: &str = "model.safetensors.index.json";

fn logits(folder: &Path) -> Rows {
    let (module, checkpoint) = fixtures::definition(folder);
    let mut interpreter = Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap();
    interpreter.prefill(&[5, 6, 7], &[3], &[2]).1
}

fn has_mtp(folder: &Path) -> bool {
    fixtures::definition(folder).0.function(DRAFT).is_some()
}

/// What a dry run prints, and then what it warns of.
fn dry_run(folder: &Path, flags: &[&str]) -> (String, String) {
    succeed(eitri().arg("compile").arg(folder).arg("--dry-run").args(flags))
}

fn assert_refused_early(folder: &Path, phrases: &[&str]) {
    assert_refused(eitri().arg("compile").arg(folder).arg("--dry-run"), phrases);
}

fn renamed(fixture: &str, rename: impl Fn(&str) -> String) -> TempDir {
    Tensors::changed(fixture, |tensors| {
        tensors.0 = std::mem::take(&mut tensors.0)
            .into_iter()
            .map(|(name, tensor)| (rename(&name), tensor))
            .collect();
    })
}

#[test]
fn prefixes_change_nothing() {
    let renames: [fn(&str) -> String; 4] = [
        |name| name.replace(TEXT, "model.language_model.language_model.language_model."),
        |name| format!("language_model.{}", name.replace(TEXT, "model.")),
        |name| format!("_orig_mod.module.{name}"),
        |name| name.replace(TEXT, ""),
    ];
    for fixture in ["tiny-hybrid-mixed", "tiny-moe"] {
        let original = fixtures::path(fixture);
        for rename in renames {
            let folder = renamed(fixture, rename);
            assert_same_bits(&logits(folder.path()), &logits(&original), &rename(EMBEDDING));
            let (_, checkpoint) = fixtures::definition(folder.path());
            let weights = fixtures::definition(&original).0.weights();
            let used: Vec<&str> = weights.iter().map(|(name, _)| name.as_str()).collect();
            assert!(has_mtp(folder.path()) && checkpoint.unused(&used).unwrap().is_empty());
        }
    }
}

#[test]
fn a_saved_head_wins_over_a_config_that_ties_it() {
    let tie = |folder: &TempDir, places: &[&str]| {
        edit_json(&folder.path().join(Config::FILE), |config| {
            for place in places {
                *config.pointer_mut(&format!("{place}/tie_word_embeddings")).unwrap() = true.into();
            }
        });
    };
    let headless = || Tensors::changed("tiny-hybrid", |tensors| _ = tensors.0.remove("lm_head.weight"));
    let copied = || Tensors::changed("tiny-hybrid", |tensors| tensors.copy(EMBEDDING, "lm_head.weight"));
    let tied = logits(copied().path());
    for places in [&[""][..], &["/text_config"], &["", "/text_config"]] {
        let [own, headless] = [fixtures::copy_of("tiny-hybrid"), headless()];
        tie(&own, places);
        tie(&headless, places);
        assert_same_bits(&logits(own.path()), &logits(&fixtures::path("tiny-hybrid")), "a head of its own");
        assert_same_bits(&logits(headless.path()), &tied, "no head");
    }

    let only_head = Tensors::changed("tiny-hybrid", |tensors| {
        tensors.copy(EMBEDDING, "lm_head.weight");
        tensors.0.remove(EMBEDDING);
    });
    let folders = [fixtures::copy_of("tiny-hybrid"), copied(), headless(), only_head];
    folders.iter().for_each(|folder| tie(folder, &[""]));
    assert_same_bits(&logits(folders[3].path()), &tied, "no embedding");
    let [own, copied, headless, _] = folders.map(|folder| dry_run(folder.path(), &["--head", "int8"]));
    assert!(own.1.contains("a different head was saved"), "{own:?}");
    assert_eq!(copied, headless, "a mere copy is stored once, without a word");
}

#[test]
fn an_mtp_layer_is_found_beside_the_weights_or_missed_aloud() {
    let folder =
        Tensors::changed("tiny-hybrid", |tensors| tensors.0.retain(|name, _| !name.starts_with("mtp.")));
    assert!(!has_mtp(folder.path()));
    assert!(dry_run(folder.path(), &[]).1.contains("config.json has an MTP layer, and the weights do not"));

    // Only the layer is taken from such a file, whatever else it holds.
    let beside = Tensors::changed("tiny-hybrid", |tensors| tensors.bytes(EMBEDDING).fill(0));
    fs::copy(beside.path().join("model.safetensors"), folder.path().join("model_mtp.safetensors")).unwrap();
    assert!(has_mtp(folder.path()));
    assert_same_bits(&logits(folder.path()), &logits(&fixtures::path("tiny-hybrid")), "logits");

    let sharded = fixtures::copy_of("tiny-hybrid-nvfp4-ct");
    edit_json(&sharded.path().join(INDEX), |index| {
        index["weight_map"].as_object_mut().unwrap().retain(|name, _| !name.starts_with("mtp."));
    });
    assert!(has_mtp(sharded.path()));
}

#[test]
fn one_file_wins_over_a_stale_index() {
    let folder = fixtures::copy_of("tiny-hybrid");
    fs::copy(fixtures::path("tiny-moe").join(INDEX), folder.path().join(INDEX)).unwrap();
    assert_same_bits(&logits(folder.path()), &logits(&fixtures::path("tiny-hybrid")), "logits");
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    assert_refused_early(
        folder.path(),
        &[INDEX, "model-00001-of-00003.safetensors, which is missing", "stale"],
    );
}

#[test]
fn other_tools_tensors_are_refused_by_their_cause() {
    const UP: &str = "model.language_model.layers.1.mlp.up_proj";
    let moved = |to: &str| {
        renamed("tiny-hybrid", |name| name.replace(&format!("{UP}.weight"), &format!("{UP}.{to}")))
    };
    assert_refused_early(moved("qweight").path(), &[UP, "GPTQ and AWQ"]);
    assert_refused_early(moved("base_layer.weight").path(), &[UP, "merge the adapter"]);

    let refused = |fixture: &str, change: &dyn Fn(&mut Tensors), phrase: &str| {
        assert_refused_early(Tensors::changed(fixture, change).path(), &[phrase]);
    };
    let as_mlx = |tensors: &mut Tensors| {
        for (_, (_, shape, _)) in tensors.0.iter_mut().filter(|(name, _)| name.ends_with("conv1d.weight")) {
            shape.swap(1, 2);
        }
    };
    refused("tiny-hybrid", &as_mlx, "MLX");
    refused(
        "tiny-hybrid",
        &|tensors| tensors.copy(EMBEDDING, "model.embed_tokens.weight"),
        "name one tensor",
    );
    refused(
        "tiny-hybrid",
        &|tensors| tensors.set_scalar(&format!("{UP}.weight_scale_inv"), 2.0),
        "may or may not",
    );
    let bias = "model.language_model.layers.0.mlp.experts.down_proj_bias";
    refused("tiny-moe", &|tensors| tensors.set_scalar(bias, 1.0), "does not apply");
    refused(
        "tiny-hybrid-fp8",
        &|tensors| tensors.0.get_mut(&format!("{UP}.weight")).unwrap().0 = Dtype::F8_E5M2,
        "F8_E5M2",
    );

    let folder = fixtures::copy_of("tiny-hybrid");
    fs::write(folder.path().join("adapter_config.json"), "{}").unwrap();
    assert!(dry_run(folder.path(), &[]).1.contains("the adapter beside the weights is not applied"));
    fs::rename(folder.path().join("model.safetensors"), folder.path().join("pytorch_model.bin")).unwrap();
    assert_refused_early(folder.path(), &["pytorch_model.bin", "only safetensors"]);
    fs::remove_file(folder.path().join(Config::FILE)).unwrap();
    assert_refused_early(folder.path(), &["has an adapter"]);
}

#[test]
fn a_dry_run_refuses_the_scales_and_the_text_files_that_a_compile_would() {
    let scale = "model.language_model.layers.3.self_attn.k_proj.k_scale";
    for (shape, values, phrase) in
        [(&[2][..], &[1.0, 1.0][..], "one scale for each tensor"), (&[], &[0.0], "is 0")]
    {
        let folder =
            Tensors::changed("tiny-hybrid-nvfp4", |tensors| tensors.set_floats(scale, shape, values));
        assert_refused_early(folder.path(), &["k_scale", phrase]);
    }
    let folder = fixtures::copy_of("tiny-hybrid");
    fs::write(folder.path().join("generation_config.json"), r#"{"temperature": "warm"}"#).unwrap();
    assert_refused_early(folder.path(), &["generation_config.json"]);
}

#[test]
fn a_flat_recipe_counts_as_a_nested_one_does() {
    let folder = fixtures::copy_of("tiny-hybrid-mixed");
    edit_json(&folder.path().join("hf_quant_config.json"), |recipe| *recipe = recipe["quantization"].take());
    let [flat, nested] =
        [folder.path(), &fixtures::path("tiny-hybrid-mixed")].map(|folder| dry_run(folder, &[]));
    assert!(flat == nested && flat.0.contains("e4m3 KV"), "{flat:?}");
}

#[test]
fn other_tools_text_files_mean_what_they_mean_to_transformers() {
    let read = |folder: &Path| {
        TextFiles::read(folder, &Config::read(&folder.join(Config::FILE)).unwrap(), true).unwrap()
    };
    let folder = fixtures::copy_of("tiny-hybrid");
    fs::write(folder.path().join("generation_config.json"), json!({ "top_k": -1, "top_p": 0.5 }).to_string())
        .unwrap();
    let pattern = "/pre_tokenizer/pretokenizers/0/pattern/Regex";
    edit_json(&folder.path().join("tokenizer.json"), |tokenizer| {
        let of_qwen2 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
        *tokenizer.pointer_mut(pattern).unwrap() = of_qwen2.into();
    });

    let files = read(folder.path());
    assert_eq!((files.sampling.top_k, files.sampling.top_p), (None, Some(0.5)));
    let original: Value = fixtures::json("tiny-hybrid/tokenizer.json");
    assert_eq!(
        files.tokenizer.unwrap().parse::<Value>().unwrap().pointer(pattern),
        original.pointer(pattern)
    );
}
