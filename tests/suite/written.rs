//! A family that only IR text defines, and the briefer spellings that people write it in.

use std::fs;
use std::path::{Path, PathBuf};

use eitri_ir::interp::Interpreter;
use eitri_ir::step::Step;
use eitri_ir::{Module, Op, STEP};
use eitri_models::Checkpoint;
use eitri_tests::binaries::{assert_refused, compile_with, eitri};
use eitri_tests::compare::assert_within;
use eitri_tests::fixtures::{self, DENSE_POSITIONS, Golden, gemma_example};
use eitri_tests::random::RandomWeights;
use eitri_tests::runners::{CHUNK, Compiled, Runner};
use serde_json::{Value, json};

fn read(config: &Value) -> Module {
    Module::read(&fs::read_to_string(gemma_example()).unwrap(), config, |_| Ok(())).unwrap()
}

#[test]
fn the_gemma_example_matches_transformers() {
    let (folder, ids, expected) = fixtures::dense("gemma3_text");
    let module = read(&fixtures::json("tiny-gemma3_text/config.json"));
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let mut interpreter = Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap();
    assert_within(
        &interpreter.prefill(&ids, &[CHUNK], &DENSE_POSITIONS).1,
        &expected,
        1e-4,
        "the interpreter",
    );

    let (artifact, said) =
        compile_with(folder.path(), &format!("--weights bf16 --graph {}", gemma_example().display()));
    assert!(!said.contains("warning"), "{said}");
    let logits = Compiled::load(&artifact, STEP, 2).prefill(&ids, &[7, 64], &DENSE_POSITIONS).1;
    assert_within(&logits, &expected, 0.02, "the artifact");
}

#[test]
fn rounds_that_are_alike_share_a_function_and_print_as_plain_text() {
    let module = read(&fixtures::json("tiny-gemma3_text/config.json"));
    let step = module.function(STEP).unwrap();
    let callees = step.nodes.iter().filter_map(|node| match &node.op {
        Op::Call { function, scope } => Some(format!("{function} {scope}")),
        _ => None,
    });
    let expected =
        [0, 0, 2, 0].iter().zip(0..).map(|(first, own)| format!("step.layer{first} model.layers.{own}."));
    assert!(callees.eq(expected));

    let text = module.to_string();
    assert!(!text.contains('$'));
    assert_eq!(text.parse::<Module>().unwrap().to_string(), text);
}

#[test]
fn the_example_reads_the_older_spelling_of_the_config_too() {
    let newer: Value = fixtures::json("tiny-gemma3_text/config.json");
    let mut older = newer.clone();
    let fields = older.as_object_mut().unwrap();
    fields.retain(|key, _| !["rope_parameters", "layer_types"].contains(&key.as_str()));
    let spelt = json!({
        "rope_theta": 5000.0, "rope_local_base_freq": 100.0, "sliding_window_pattern": 3,
        "rope_scaling": { "rope_type": "linear", "factor": 8.0 },
    });
    fields.extend(spelt.as_object().unwrap().clone());
    assert!(read(&older) == read(&newer));
}

#[test]
fn the_ops_that_gemma_3_lacks_match_torch() {
    let text = "eitri-ir 2 func @step(%x: f32[rows x 16]) {
        %gelu = gelu(%x) {tanh=false}
        %gelu_tanh = gelu(%x) {tanh=true}
        %gain = constant {value=1.5} : f32[16]
        %layer_norm = layer-norm(%x, %gain) {eps=0.1}
        %soft_cap = soft-cap(%x) {limit=4}
        %empty = state : kv.f32[1 x 16]
        %cache = kv-append(%empty, %x, %x)
        %attention = attention(%x, %cache) {window=5, scale=0.1, cap=2}
        return(%gelu, %gelu_tanh, %layer_norm, %soft_cap, %attention)
    }";
    let module = Module::read(text, &Value::Null, |_| Ok(())).unwrap();
    let golden = Golden::open("ops");
    let mut interpreter = Interpreter::new(&module, &module.functions[0], &RandomWeights).unwrap();
    let results = interpreter.step(&Step::chain(0, &[0; 12], false), &[golden.rows("x")]);
    for (index, name) in ["gelu", "gelu_tanh", "layer_norm", "soft_cap", "attention"].into_iter().enumerate()
    {
        assert_within(&results[index], &golden.rows(name), 1e-5, name);
    }
}

fn edited(folder: &Path, from: &str, to: &str) -> (PathBuf, String) {
    let text = fs::read_to_string(gemma_example()).unwrap();
    let line = text[..text.find(from).expect(from)].matches('\n').count() + 1;
    let path = folder.join("edited.ir");
    fs::write(&path, text.replacen(from, to, 1)).unwrap();
    (path, format!("line {line}:"))
}

#[test]
fn a_slip_is_refused_with_its_line_and_its_cause() {
    let folder = fixtures::dense("gemma3_text").0;
    for (from, to, phrase) in [
        ("config.head_dim", "config.head_size", "`config.head_size`: it is not defined"),
        ("== \"gemma3_text\"", "== \"gemma2\"", "which does not hold"),
        ("$(heads * dim) x", "$(heads / 5) x", "not a size"),
        ("$(heads * dim) x", "$(heads * ) x", "cannot compute `heads *`"),
        ("mul(%opened, %up)", "mul(%opened, %z)", "the operands differ"),
        (
            "add(%x, %attended.normed)",
            "add(%scaled, %attended.normed)",
            "%scaled is not defined above (where `layer` is 0)",
        ),
        ("$(config.num_hidden_layers)", "$(10 ** 9)", "1 to 512 times"),
        ("state : kv.f32[$kv_heads x $dim]", "state : f32[$dim]", "is no state"),
        ("%top = top-k", "%top, %more = top-k", "2 names are given to 1 results"),
        ("mlp.up_proj", "mlp.up_prj", "`model.layers.0.mlp.up_prj.weight` is not in the checkpoint"),
        ("{tanh=true}", "{tanh=true, fast=true}", "unknown field `fast`"),
    ] {
        let (path, line) = edited(folder.path(), from, to);
        assert_refused(eitri().arg("compile").arg(folder.path()).arg("--graph").arg(path), &[&line, phrase]);
    }
}
