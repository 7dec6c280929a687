//! `compile`, `run` and `inspect` from the command line.

use std::fs::{self, File};
use std::process::Command;

use eitri_ir::Module;
use eitri_ir::human_bytes;
use eitri_tests::binaries::{assert_refused, compile_with, eitri, runner, succeed};
use eitri_tests::fixtures::{self, Case, SIXTEEN};
use serde_json::Value;
use tempfile::TempDir;

const SHORT_ANSWER: [&str; 4] = ["--reasoning", "off", "--max-tokens", "8"];

#[test]
fn compile_then_run_gives_the_golden_reply() {
    let folder = TempDir::new().unwrap();
    let flags = ["--weights", "bf16", "--activations", "16", "--kv", "16"];
    succeed(eitri().current_dir(&folder).arg("compile").arg(fixtures::path("tiny-hybrid")).args(flags));
    let (reply, figures) = succeed(runner().current_dir(&folder).args([
        "run",
        "tiny-hybrid.eitri",
        "-p",
        "List the tests.",
        "--reasoning",
        "off",
        "--max-tokens",
        "30",
    ]));
    assert!(Case::named("short").greedy.first.text.starts_with(reply.trim_end()), "{reply}");
    assert!(
        reply.len() > 40 && figures.contains("prompt: 17 tokens") && figures.contains("tokens/s"),
        "{reply}{figures}"
    );
}

#[test]
fn a_chat_answers_each_line_and_keeps_its_history() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(SIXTEEN));
    let folder = TempDir::new().unwrap();
    let lines = folder.path().join("lines");
    fs::write(&lines, "List the tests.\r\n\nAnd the docs.").unwrap();
    let (replies, figures) =
        succeed(runner().arg("run").arg(&artifact).args(SHORT_ANSWER).stdin(File::open(lines).unwrap()));
    assert!(replies.starts_with("<tool_call>"), "{replies}");
    let prompts: Vec<usize> =
        figures.lines().map(|line| line.split(' ').nth(1).unwrap().parse().unwrap()).collect();
    assert!(matches!(prompts[..], [17, second] if second > 17 + 8), "{figures}");
}

#[test]
fn a_model_given_for_an_artifact_is_compiled_once_until_it_changes() {
    let cache = TempDir::new().unwrap();
    let checkpoint = fixtures::copy_of("tiny-hybrid");
    let compiles = || {
        let (_, messages) = succeed(
            eitri()
                .env("XDG_CACHE_HOME", cache.path())
                .arg("run")
                .arg(checkpoint.path())
                .args(["-p", "hi"])
                .args(SHORT_ANSWER),
        );
        messages.contains("compiling")
    };
    assert_eq!([compiles(), compiles()], [true, false]);
    fs::write(checkpoint.path().join("generation_config.json"), "{}").unwrap();
    assert!(compiles());
    let folder = fs::read_dir(cache.path().join("eitri")).unwrap().next().unwrap().unwrap();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn inspect_shows_that_no_fuse_launches_more_and_emits_valid_ir() {
    let folder = TempDir::new().unwrap();
    let launches = |flags: &[&str]| {
        succeed(eitri().current_dir(&folder).arg("compile").arg(fixtures::path("tiny-hybrid")).args(flags));
        let (json, _) = succeed(runner().current_dir(&folder).args([
            "inspect",
            "tiny-hybrid.eitri",
            "--json",
            "--emit",
            "ir",
        ]));
        serde_json::from_str::<Value>(&json).unwrap()["entries"][0]["plans"][0]["launches"]
            .as_array()
            .unwrap()
            .len()
    };
    assert!(launches(&["--no-fuse"]) > 3 * launches(&[]));
    let (text, _) = succeed(eitri().current_dir(&folder).args(["inspect", "tiny-hybrid.eitri"]));
    assert!(
        text.contains("nvfp4/int8 weights, int8 activations, f16 KV") && text.contains("gated-delta"),
        "{text}"
    );

    let files: Vec<_> =
        fs::read_dir(folder.path().join("ir")).unwrap().map(|file| file.unwrap().path()).collect();
    assert!(files.len() > 20);
    for file in files.iter() {
        fs::read_to_string(file).unwrap().parse::<Module>().unwrap().verify().unwrap();
    }
}

#[test]
fn the_page_shows_fusions_and_bytes_and_loads_nothing() {
    let folder = TempDir::new().unwrap();
    let model = folder.path().join("<script>");
    fs::rename(fixtures::copy_of("tiny-hybrid").keep(), &model).unwrap();
    let page =
        |flags: &str| succeed(runner().args(["inspect", "--html"]).arg(&compile_with(&model, flags).0)).0;
    let fused = page("--weights bf16");
    let unfused = page("--no-fuse");
    assert!(fused.contains("<h1>&lt;script&gt;</h1>"));
    assert!(["<script", "src=", "http", "url(", "@import"].iter().all(|mark| !fused.contains(mark)));

    // Fusion neither makes nor loses a plain op.
    let counts = |page: &str, layer: &str| -> Vec<usize> {
        let summary = page.split_once(&format!("<b>{layer}</b>: ")).unwrap().1;
        summary.split_whitespace().take(4).filter_map(|word| word.parse().ok()).collect()
    };
    for layer in ["delta_layer", "attention_layer"] {
        let plain = counts(&unfused, layer);
        assert!(plain[0] > 20 && plain[0] == plain[1] && counts(&fused, layer)[0] == plain[0], "{plain:?}");
        assert!(counts(&fused, layer)[1] <= 8);
    }
    assert!(fused.contains("delta-quantize") && !unfused.contains("delta-quantize"));

    let config: Value = fixtures::json("tiny-hybrid/config.json");
    let [layers, hidden, width] = ["num_hidden_layers", "hidden_size", "intermediate_size"]
        .map(|key| config["text_config"][key].as_u64().unwrap() as usize);
    let row = fused.lines().skip_while(|line| !line.contains("gate_proj, up_proj")).nth(1).unwrap();
    assert!(row.contains(&format!("{} of weights", human_bytes(layers * 2 * hidden * width * 2))), "{row}");
}

#[test]
fn bad_arguments_name_the_cause_and_the_remedy() {
    let model = fixtures::path("tiny-hybrid");
    let compile =
        |flags: &[&str], phrases| assert_refused(eitri().arg("compile").arg(&model).args(flags), phrases);
    compile(&["--weights", "bf16", "--activations", "int8"], &["pass --activations 16"]);
    compile(&["-o", "/no/such/folder/x.eitri"], &["cannot write /no/such/folder/x.eitri"]);
    let copy = fixtures::copy_of("tiny-hybrid");
    assert_refused(
        eitri().current_dir(&copy).args(["compile", ".", "-o", "config.json"]),
        &["part of the checkpoint"],
    );
    compile(&["-o", copy.path().to_str().unwrap()], &["not a regular file"]);
    assert_refused(eitri().args(["compile", "./no-such-model"]), &["does not exist", "hub id"]);
    assert_refused(eitri().arg("compile").arg(model.join("config.json")), &["checkpoint's folder"]);
    assert_refused(eitri().args(["run", "models/missing.eitri"]), &["cannot open models/missing.eitri"]);
    assert_refused(runner().arg("run").arg(&model), &["eitri compile"]);

    let artifact = fixtures::tiny_hybrid(fixtures::options(SIXTEEN));
    let run = |flags: &[&str], phrases| {
        assert_refused(runner().arg("run").arg(&artifact).args(["-p", "hello"]).args(flags), phrases)
    };
    run(&["--context", "4"], &["no room", "--context"]);
    run(&["--context", "999999"], &["262144"]);
    run(&["--threads", "0"], &["--threads"]);
    run(&["--temperature", "-1"], &["0 or more"]);
    run(&["--chat-template", "missing.jinja"], &["missing.jinja"]);
}

#[test]
fn only_the_compiler_links_llvm() {
    let libraries = |command: Command| succeed(Command::new("ldd").arg(command.get_program())).0;
    assert!(libraries(eitri()).contains("libLLVM"));
    assert!(!libraries(runner()).contains("LLVM"));
}
