//! Checkpoint folders as users really have them.

use std::fs;
use std::path::Path;

use eitri_ir::artifact::Artifact;
use eitri_ir::{DRAFT, STEP};
use eitri_tests::binaries::{assert_refused, compile_with, eitri, succeed};
use eitri_tests::compare::assert_same_bits;
use eitri_tests::fixtures::{self, DEFAULT};
use eitri_tests::runners::{Compiled, Runner};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

fn refused_after(damage: impl FnOnce(&Path), phrases: &[&str]) {
    let folder = fixtures::copy_of("tiny-hybrid");
    damage(folder.path());
    assert_refused(eitri().current_dir(&folder).args(["compile", ".", "-o", "out.eitri"]), phrases);
    assert!(!folder.path().join("out.eitri").exists());
}

fn set_config(folder: &Path, key: &str, value: Value) {
    let mut config: Value = fixtures::json("tiny-hybrid/config.json");
    // As in transformers, the outer level names the family.
    let level = if key == "model_type" { &mut config } else { &mut config["text_config"] };
    level[key] = value;
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

/// Saves the weights again in shards, under the names that `rename` gives.
fn reshard(folder: &Path, shards: usize, rename: impl Fn(&str) -> Option<String>) {
    let bytes = fs::read(folder.join("model.safetensors")).unwrap();
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let tensors: Vec<(String, TensorView)> =
        tensors.into_iter().filter_map(|(name, view)| Some((rename(&name)?, view))).collect();
    let mut index = Map::new();
    for (shard, part) in tensors.chunks(tensors.len().div_ceil(shards)).enumerate() {
        let file = format!("part-{shard}.safetensors");
        index.extend(part.iter().map(|(name, _)| (name.clone(), json!(file))));
        safetensors::serialize_to_file(part.to_vec(), None, &folder.join(file)).unwrap();
    }
    fs::write(folder.join("model.safetensors.index.json"), json!({ "weight_map": index }).to_string())
        .unwrap();
}

#[test]
fn a_bad_config_is_refused_by_name() {
    for (key, value, phrases) in [
        ("model_type", json!("mamba"), &["`mamba`", "supports `llama`"][..]),
        ("attention_bias", json!(true), &["`attention_bias`"]),
        ("hidden_size", json!("wide"), &["`hidden_size`"]),
        ("hidden_size", json!(null), &["lacks `hidden_size`"]),
        ("num_attention_heads", json!(0), &["`num_attention_heads` is 0"]),
        ("num_key_value_heads", json!(4), &["not a multiple of `num_key_value_heads`"]),
        ("intermediate_size", json!(256), &["gate_proj.weight", "[512, 192]", "[256, 192]"]),
        ("num_hidden_layers", json!(5), &["`layer_types` lists 4"]),
    ] {
        refused_after(|folder| set_config(folder, key, value), phrases);
    }
}

#[test]
fn missing_and_damaged_files_are_refused_by_name() {
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        refused_after(|folder| fs::remove_file(folder.join(file)).unwrap(), &[file, "missing"]);
        let halve =
            |path: &Path| fs::File::options().write(true).open(path)?.set_len(path.metadata()?.len() / 2);
        refused_after(|folder| halve(&folder.join(file)).unwrap(), &[file, "download it again"]);
    }
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
    refused_after(|folder| fs::write(folder.join("model.safetensors"), pointer).unwrap(), &["git lfs pull"]);
    refused_after(
        |folder| reshard(folder, 1, |name| (name != "lm_head.weight").then(|| name.into())),
        &["`lm_head.weight` is not in"],
    );
}

#[test]
fn other_ways_to_save_the_same_model_give_the_same_logits() {
    let folder = fixtures::copy_of("tiny-hybrid");
    let is_text_model = |name: &str| !name.starts_with("mtp.") && !name.starts_with("model.visual.");
    reshard(folder.path(), 3, |name| {
        is_text_model(name).then(|| name.replace("model.language_model.", "model."))
    });
    let flat = fixtures::json::<Value>("tiny-hybrid/config.json")["text_config"].clone();
    fs::write(folder.path().join("config.json"), format!("\u{feff}{flat:#}").replace('\n', "\r\n")).unwrap();

    let artifacts = [folder.path(), &fixtures::path("tiny-hybrid")]
        .map(|folder| fixtures::compile(folder, fixtures::options(DEFAULT)));
    let [resaved, original] = artifacts
        .each_ref()
        .map(|artifact| Compiled::load(artifact, STEP, 1).prefill(&[5, 6, 7], &[3], &[2]).1);
    assert_same_bits(&resaved, &original, "logits");
    let has_draft = artifacts
        .map(|path| Artifact::open(&path).unwrap().manifest.entries.iter().any(|entry| entry.name == DRAFT));
    assert_eq!(has_draft, [false, true]);
}

#[test]
fn a_tensor_that_the_model_does_not_use_is_reported() {
    let folder = fixtures::copy_of("tiny-hybrid");
    set_config(folder.path(), "mtp_num_hidden_layers", json!(0));
    let (_, messages) = succeed(eitri().current_dir(&folder).args(["compile", ".", "-o", "out.eitri"]));
    assert!(messages.contains("does not use the tensor `mtp.fc.weight` and 14 more"), "{messages}");
}

#[test]
fn random_weights_run_without_a_tokenizer() {
    let (folder, ..) = fixtures::dense("qwen2");
    let config = fs::read_to_string(folder.path().join("config.json")).unwrap();
    fs::write(
        folder.path().join("config.json"),
        config.replace("\"vocab_size\": 80", "\"vocab_size\": 9000"),
    )
    .unwrap();
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    let artifact = compile_with(folder.path(), "--random-weights 1").0;
    let (reply, figures) =
        succeed(eitri().arg("run").arg(&artifact).args(["-p", "héllo", "--max-tokens", "5"]));
    assert!(reply.contains('<') && figures.starts_with("prompt: 6 "), "{reply}{figures}");
}
