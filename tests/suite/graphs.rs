//! Definitions that users edit, through `--graph`.

use std::fs;

use eitri_ir::STEP;
use eitri_tests::binaries::{assert_refused, compile_with, eitri, succeed};
use eitri_tests::compare::{assert_same_bits, max_error};
use eitri_tests::fixtures;
use eitri_tests::runners::{CHUNK, Compiled, Runner};

#[test]
fn an_emitted_graph_compiles_again_and_an_edit_takes_effect_or_names_its_line() {
    let (folder, ids, _) = fixtures::dense("qwen3");
    let original = compile_with(folder.path(), "").0;
    let edited = folder.path().join("edited.ir");
    succeed(eitri().arg("inspect").arg(&original).arg("--emit").arg(folder.path()));
    let [definition, optimised] =
        ["definition.ir", "model.ir"].map(|file| fs::read_to_string(folder.path().join(file)).unwrap());
    // From here on, only the graph says what the model is.
    fs::write(folder.path().join("config.json"), r#"{"model_type": "mine", "max_position_embeddings": 512}"#)
        .unwrap();

    let logits = |artifact: &_| Compiled::load(artifact, STEP, 2).prefill(&ids, &[CHUNK], &[99]).1;
    let of_text = |text: &str| {
        fs::write(&edited, text).unwrap();
        logits(&compile_with(folder.path(), &format!("--graph {}", edited.display())).0)
    };
    assert_same_bits(
        &of_text(&format!("\u{feff}{definition}").replace('\n', "\r\n")),
        &logits(&original),
        "the definition",
    );
    assert_same_bits(&of_text(&optimised), &logits(&original), "the optimised graph");
    assert!(
        max_error(&of_text(&definition.replace("theta=10000.0", "theta=100.0")), &logits(&original)) > 0.1
    );

    for (from, to, phrase) in [
        ("= silu(", "= gelu(", "gelu"),
        ("= silu(", "= embed(", "does not take"),
        ("rotary=48", "rotary=47", "even"),
        ("@step(", "@main(", "@step"),
    ] {
        fs::write(&edited, definition.replacen(from, to, 1)).unwrap();
        let line = if to == "@main(" {
            "line".into()
        } else {
            format!("line {}:", definition[..definition.find(from).unwrap()].lines().count())
        };
        assert_refused(
            eitri().current_dir(&folder).args(["compile", ".", "--graph", "edited.ir"]),
            &["edited.ir", &line, phrase],
        );
    }
    fs::write(&edited, definition.replace("q_norm.weight", "query_norm.weight")).unwrap();
    assert_refused(
        eitri().current_dir(&folder).args(["compile", ".", "--graph", "edited.ir"]),
        &["query_norm.weight` is not in"],
    );
}

#[test]
fn a_fused_graph_says_when_it_goes_without_the_checkpoints_kv_scales() {
    let checkpoint = fixtures::path("tiny-hybrid-nvfp4");
    let folder = tempfile::tempdir().unwrap();
    for (kv, graph, warns) in
        [("fp8", "model.ir", true), ("fp8", "definition.ir", false), ("16", "model.ir", false)]
    {
        let original = compile_with(&checkpoint, &format!("--kv {kv} --no-weights")).0;
        succeed(eitri().arg("inspect").arg(&original).arg("--emit").arg(folder.path()));
        let flags = format!("--kv {kv} --graph {}", folder.path().join(graph).display());
        let said = compile_with(&checkpoint, &flags).1;
        assert_eq!(said.contains("k_scale`, so they are 1"), warns, "{kv}, {graph}: {said}");
    }
}
