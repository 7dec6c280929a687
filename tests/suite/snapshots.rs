//! What each kind of layer becomes: its fused IR, and its launches in each bucket.

use std::fmt::Write;

use eitri::passes::quantize::Precision;
use eitri_ir::artifact::{Arg, Artifact, ModelInfo, Schedule};
use eitri_ir::{Module, Op};
use eitri_models::Config;
use eitri_tests::fixtures::{self, DEFAULT, W4A4};
use serde_json::json;
use tempfile::NamedTempFile;

fn llama() -> Module {
    let config = json!({
        "model_type": "llama", "vocab_size": 300, "max_position_embeddings": 512, "hidden_size": 192, "intermediate_size": 512,
        "num_hidden_layers": 3, "num_attention_heads": 3, "num_key_value_heads": 1, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
    });
    eitri_models::define(&Config::of_model(serde_json::from_value(config).unwrap()), &|_| false)
        .unwrap()
        .module
}

fn describe(definition: &Module, layer: &str, precision: Precision) -> String {
    let options = fixtures::options(precision);
    let function = eitri::optimise(definition, options).unwrap().function(layer).unwrap().clone();
    assert!(!function.nodes.iter().any(|node| matches!(node.op, Op::Call { .. })));
    let mut text = function.to_string();
    let path = NamedTempFile::new().unwrap().into_temp_path();
    eitri::compile_module(
        &Module { functions: vec![function] },
        None,
        ModelInfo::default(),
        options.target,
        &path,
    )
    .unwrap();

    let manifest = Artifact::open(&path).unwrap().manifest;
    for plan in &manifest.entries[0].plans {
        writeln!(text, "\nup to {} rows, in an arena of {} bytes:", plan.max_rows, plan.arena_bytes).unwrap();
        for launch in &plan.launches {
            let buffers: Vec<usize> = launch
                .args
                .iter()
                .filter_map(|arg| if let Arg::Arena(offset) = *arg { Some(offset) } else { None })
                .collect();
            let kernel = &manifest.kernels[launch.kernel];
            let Schedule::Cpu { grid, .. } = kernel.schedule else { panic!() };
            let tasks = grid.tasks_per_tile;
            let rows = grid.tile_rows;
            writeln!(
                text,
                "  {:<22} {tasks:>3} tasks per {rows:>3} rows, buffers at {buffers:?}",
                kernel.name
            )
            .unwrap();
        }
    }
    text
}

#[test]
fn hybrid_layers() {
    let (definition, _) = fixtures::definition(&fixtures::path("tiny-hybrid"));
    for layer in ["delta_layer", "attention_layer", "head"] {
        insta::assert_snapshot!(layer, describe(&definition, layer, DEFAULT));
        insta::assert_snapshot!(format!("{layer}_w4a4_kv8"), describe(&definition, layer, W4A4));
    }
}

#[test]
fn llama_layer() {
    insta::assert_snapshot!("llama_layer", describe(&llama(), "layer", DEFAULT));
}

#[test]
fn whole_models_round_trip_through_text() {
    for definition in [llama(), fixtures::definition(&fixtures::path("tiny-hybrid")).0] {
        for module in [eitri::optimise(&definition, fixtures::options(W4A4)).unwrap(), definition] {
            let parsed: Module = module.to_string().parse().unwrap();
            parsed.verify().unwrap();
            assert_eq!(parsed.to_string(), module.to_string());
        }
    }
}
