//! Calibration on the user's samples and on the model's own, and `--bits`.

use std::fs;
use std::path::Path;

use eitri_ir::artifact::Artifact;
use eitri_ir::{Format, Module};
use eitri_tests::binaries::{assert_refused, calibrating_eitri, compile_with, eitri, succeed};
use eitri_tests::fixtures::{self, Case};
use eitri_tests::tensors::Tensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::quality::{eval, eval_against};

const ANNOUNCEMENT: &str = "calibrating on text that the model writes";

/// Agents' chats, and the text that is scored: so small a model gains little on any other.
fn records() -> Vec<String> {
    let requests = fixtures::json::<Vec<Value>>("golden/requests.json")
        .into_iter()
        .filter(|one| one["messages"].is_array());
    let chats = requests.map(|one| json!({ "messages": one["messages"], "tools": one["options"]["tools"] }));
    let text: Vec<char> = Case::named("long_agent").text.chars().collect();
    let texts = text.windows(1000).step_by(500).map(|part| json!({ "text": String::from_iter(part) }));
    chats.chain(texts).map(|record| record.to_string()).collect()
}

#[test]
fn calibration_lowers_the_divergence_however_its_file_was_saved() {
    let folder = TempDir::new().unwrap();
    let model = fixtures::path("tiny-hybrid");
    let calibrated = |text: String, flags: &str| {
        let file = folder.path().join("samples.jsonl");
        fs::write(&file, text).unwrap();
        compile_with(&model, &format!("--calibration {} {flags}", file.display()))
    };
    let (artifact, said) = calibrated(records().join("\n"), "");
    let [with, without] = [&artifact, &compile_with(&model, "").0]
        .map(|artifact| eval(artifact, &folder)["kl"].as_f64().unwrap());
    assert!(with < 0.8 * without && said.contains("e4m3 KV"), "{with} and {without}: {said}");
    let resaved = calibrated(format!("\u{feff}\r\n{}\r\n \r\n", records().join("\r\n\r\n")), "").0;
    assert!(fs::read(resaved).unwrap() == fs::read(&artifact).unwrap());
    let [with_image, without_image] =
        [json!([{ "type": "image_url" }, { "type": "text", "text": "Why?" }]), json!("Why?")]
            .map(|content| json!({ "messages": [{ "role": "user", "content": content }] }).to_string())
            .map(|record| fs::read(calibrated(record, "").0).unwrap());
    assert!(with_image == without_image);
    assert!(
        calibrated(records().join("\n"), "--target thor --calibration-samples 2")
            .1
            .contains("nvfp4 weights, nvfp4 activations, e4m3 KV")
    );

    for (text, phrase) in [
        ("\n", "has no text"),
        ("{\"text\": \"a b\"}\n{", "line 2"),
        ("{}", "`messages` or `text`"),
        ("{\"messages\": [{}]}", "role"),
    ] {
        fs::write(folder.path().join("bad.jsonl"), text).unwrap();
        assert_refused(
            eitri().current_dir(&folder).arg("compile").arg(&model).args(["--calibration", "bad.jsonl"]),
            &["bad.jsonl", phrase],
        );
    }
}

#[test]
fn a_record_is_used_whole_unless_it_is_too_long() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("samples.jsonl");
    let text = Case::named("long_agent").text;
    let changed = format!("{0} one {1}", &text[..text.len() / 3], &text[text.len() / 3..]);
    let [whole, cut] = ["", "--calibration-tokens 200"].map(|limit| {
        [&text, &changed].map(|text| {
            fs::write(&file, json!({ "text": text }).to_string()).unwrap();
            let flags = format!("--calibration {} {limit}", file.display());
            fs::read(compile_with(&fixtures::path("tiny-hybrid"), &flags).0).unwrap()
        })
    });
    assert!(whole[0] != whole[1] && cut[0] == cut[1]);
}

#[test]
fn by_default_the_model_calibrates_itself_in_the_same_way_on_any_cores() {
    let folder = TempDir::new().unwrap();
    let model = fixtures::path("tiny-hybrid");
    let [one, three] = ["1", "3"].map(|threads| {
        let path = folder.path().join(threads);
        let mut command = calibrating_eitri();
        command.env("RAYON_NUM_THREADS", threads).arg("compile").arg(&model).arg("-o").arg(&path);
        let (_, said) = succeed(&mut command);
        assert!(
            [ANNOUNCEMENT, "EITRI_SELF_CALIBRATION=off", "f16 KV"].iter().all(|part| said.contains(part)),
            "{said}"
        );
        path
    });
    assert!(fs::read(&one).unwrap() == fs::read(three).unwrap());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    let plain = compile_with(&model, "").0;
    let [with, without] = [&one, &*plain].map(|artifact| eval(artifact, &folder)["kl"].as_f64().unwrap());
    assert!(with < 0.9 * without, "{with} and {without}");
}

#[test]
fn a_model_does_not_calibrate_itself_for_mlperfs_recipe_or_where_nothing_is_rounded() {
    let folder = TempDir::new().unwrap();
    for (model, flags) in [
        ("tiny-hybrid", "--target thor"),
        ("tiny-hybrid", "--activations nvfp4"),
        ("tiny-hybrid", "--weights bf16"),
        ("tiny-hybrid", "--self-calibration off"),
        ("tiny-hybrid-mixed", "--target cpu"),
    ] {
        let mut command = calibrating_eitri();
        command.env("PTXAS", "").current_dir(&folder).arg("compile").arg(fixtures::path(model));
        let (_, said) = succeed(command.args(flags.split(' ')));
        assert!(!said.contains(ANNOUNCEMENT), "{flags}: {said}");
    }
}

#[test]
fn self_calibration_takes_a_users_graph() {
    let (folder, ..) = fixtures::dense("gemma3_text");
    let mut command = calibrating_eitri();
    command.current_dir(&folder).args(["compile", ".", "--graph"]).arg(fixtures::gemma_example());
    assert!(succeed(&mut command).1.contains(ANNOUNCEMENT));
}

#[test]
fn a_model_with_a_vision_tower_calibrates_itself() {
    let folder = TempDir::new().unwrap();
    let mut command = calibrating_eitri();
    command.current_dir(&folder).arg("compile").arg(fixtures::path("tiny-vision"));
    let (_, said) = succeed(&mut command);
    assert!(said.contains(ANNOUNCEMENT) && said.contains("vision tower"), "{said}");
}

fn names_in(artifact: &Path, format: Format) -> Vec<String> {
    let artifact = Artifact::open(artifact).unwrap();
    let module: Module = artifact.text(artifact.manifest.ir).parse().unwrap();
    module.weights().into_iter().filter(|(_, ty)| ty.format() == format).map(|(name, _)| name).collect()
}

/// An MLP whose result is multiplied by zeros can do no harm.
#[test]
fn bits_go_to_whole_groups_that_matter_and_stay_within_the_budget() {
    const IDLE: &str = "language_model.layers.1.mlp.";
    let model = Tensors::changed("tiny-hybrid", |tensors| {
        tensors.bytes(&format!("model.{IDLE}down_proj.weight")).fill(0)
    });
    let samples = model.path().join("samples.jsonl");
    fs::write(&samples, records().join("\n")).unwrap();
    let flags =
        format!("--calibration {} --calibration-samples 8 --calibration-tokens 256", samples.display());
    let [least, more] =
        ["", "--bits 7.5"].map(|bits| compile_with(model.path(), &format!("{flags} {bits}")).0);

    let wide = names_in(&more, Format::Int8);
    let has = |name: String| wide.contains(&name);
    assert!(!wide.iter().any(|name| name.contains(IDLE) || name.starts_with("mtp.")), "{wide:?}");
    for (part, partner) in [("gate_proj", "up_proj"), ("q_proj", "v_proj"), ("in_proj_qkv", "in_proj_b")] {
        assert!(wide.iter().all(|name| has(name.replace(part, partner)) && has(name.replace(partner, part))));
    }
    let folder = TempDir::new().unwrap();
    let [least, more] = [least, more].map(|artifact| eval_against(model.path(), &artifact, &folder));
    let bits = more["bits_per_weight"].as_f64().unwrap();
    assert!((7.3..=7.5).contains(&bits), "{more}");
    assert!(more["kl"].as_f64().unwrap() < 0.5 * least["kl"].as_f64().unwrap(), "{more} and {least}");
}

#[test]
fn bits_give_a_gpu_fp8_with_scales_for_its_inputs() {
    let folder = TempDir::new().unwrap();
    let samples = folder.path().join("samples.jsonl");
    fs::write(&samples, json!({ "text": Case::named("short").text }).to_string()).unwrap();
    let flags = format!("--target sm120 --bits 7.5 --calibration {}", samples.display());
    let (_, said) = compile_with(&fixtures::path("tiny-moe"), &flags);
    assert!(said.contains("nvfp4/fp8/bf16 weights, nvfp4/fp8/bf16 activations"), "{said}");
}

#[test]
fn a_gpus_head_has_eight_bits_only_without_calibration() {
    for (setting, formats) in [("on", "; nvfp4 weights"), ("off", "; nvfp4/fp8 weights")] {
        let mut command = eitri();
        command.arg("compile").arg(fixtures::path("tiny-hybrid")).args(["--dry-run", "--target", "sm80"]);
        let (said, _) = succeed(command.args(["--self-calibration", setting]));
        assert!(said.contains(formats), "{said}");
    }
}

#[test]
fn a_budget_or_a_setting_that_cannot_be_met_is_refused() {
    let folder = TempDir::new().unwrap();
    let compile = |flags: &str| {
        let mut command = calibrating_eitri();
        command
            .current_dir(&folder)
            .arg("compile")
            .arg(fixtures::path("tiny-hybrid"))
            .args(flags.split_whitespace());
        command
    };
    for (flags, phrase) in [
        ("--bits 4", "bits a weight; raise --bits"),
        ("--bits nan", "from 1 to 32"),
        ("--bits 20 --weights bf16", "there are none"),
        ("--bits 7 --self-calibration off", "needs samples"),
        ("--self-calibration on --no-weights", "needs weights"),
    ] {
        assert_refused(&mut compile(flags), &[phrase]);
    }
    assert_refused(compile("").env("EITRI_SELF_CALIBRATION", "no"), &["set it to off"]);
}
