//! The published files of Qwen3.6-27B, which come without its weights.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;

use eitri_ir::artifact::Artifact;
use eitri_ir::{DRAFT, Op, STEP};
use eitri_models::Config;
use eitri_tests::api::compare_with_transformers;
use eitri_tests::binaries::{eitri, succeed};
use eitri_tests::fixtures::{self, W4A4};
use eitri_tests::models::the_27b;
use serde_json::{Map, Value, json};
use tempfile::{NamedTempFile, TempDir};

pub fn fuses_to_eight_ops_a_layer(folder: &Path) {
    let config = Config::read(&folder.join(Config::FILE)).unwrap();
    let definition = eitri_models::define_without_checkpoint(&config).unwrap();
    let module = eitri::optimise(&definition.module, fixtures::options(W4A4)).unwrap();
    let ops =
        |layer: &str| module.function(layer).unwrap().nodes.iter().filter(|node| !node.op.is_leaf()).count();
    assert_eq!([ops("delta_layer"), ops("attention_layer")], [7, 8]);

    // The checkpoint has 1199 tensors, and 333 of them are the vision tower's.
    let nodes =
        [STEP, DRAFT].into_iter().flat_map(|entry| module.inline(module.function(entry).unwrap()).nodes);
    let weights: HashSet<Op> =
        nodes.map(|node| node.op).filter(|op| matches!(op, Op::Weight { .. })).collect();
    assert_eq!(weights.len(), 1199 - 333);
}

pub fn the_built_in_definitions_are_the_published_ones(folder: &Path) {
    for (name, file) in [("qwen3.6-27b", Config::FILE), ("qwen3.5-0.8b", "config-qwen3.5-0.8b.json")] {
        let configs = [Config::built_in(name).unwrap(), Config::read(&folder.join(file)).unwrap()];
        let [ours, theirs] = configs.map(|config| eitri_models::define_without_checkpoint(&config).unwrap());
        assert!(ours.module == theirs.module && ours.max_context == theirs.max_context, "{name}");
    }
    let [ours, theirs] = [Path::new("qwen3.6-27b"), folder].map(|model| {
        let path = NamedTempFile::new().unwrap().into_temp_path();
        succeed(
            eitri()
                .env("PTXAS", "")
                .arg("compile")
                .arg(model)
                .args(["--target", "thor", "--no-weights", "-o"])
                .arg(&path),
        );
        Artifact::open(&path).unwrap().manifest
    });
    assert!(ours.kernels == theirs.kernels && ours.entries == theirs.entries);
}

pub fn templates_render_as_transformers_renders_them(folder: &Path) {
    for file in ["chat_template.jinja", "chat_template_v2.jinja"] {
        compare_with_transformers(&folder.join(file));
    }
}

/// A checkpoint of the 27B whose tensors are holes in a file, but for their scales.
fn sparse_27b(format_of: impl Fn(&str) -> &'static str) -> TempDir {
    let mut header = Map::new();
    let mut scales = 0;
    let mut end = 0;
    let mut tensors = vec![];
    let mut weights = the_27b().weights();
    weights.sort_by(|a, b| a.0.cmp(&b.0));
    weights.dedup();
    for (name, shape) in weights.into_iter().map(|(name, ty)| (name, ty.shape())) {
        let module = name.trim_end_matches(".weight");
        let part = |part: &str, dtype, bytes, shape: &[usize]| {
            (format!("{module}.{part}"), dtype, bytes, shape.to_vec())
        };
        let scalar = |name| part(name, "F32", 4, &[]);
        tensors.extend(match (&shape[..], format_of(module)) {
            (&[_, _], "FP8") => {
                vec![part("weight", "F8_E4M3", 1, &shape), scalar("weight_scale"), scalar("input_scale")]
            }
            (&[rows, depth], "NVFP4") => vec![
                part("weight", "U8", 1, &[rows, depth / 2]),
                part("weight_scale", "F8_E4M3", 1, &[rows, depth / 16]),
                scalar("weight_scale_2"),
                scalar("input_scale"),
            ],
            _ => vec![(name.clone(), "BF16", 2, shape)],
        });
    }
    tensors.sort_by_key(|(.., shape)| !shape.is_empty());
    for (name, dtype, bytes, shape) in tensors {
        let start = end;
        end = start + bytes * shape.iter().product::<usize>();
        scales += usize::from(shape.is_empty());
        header.insert(name, json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] }));
    }
    let folder = TempDir::new().unwrap();
    let header = Value::from(header).to_string();
    let path = folder.path().join("model.safetensors");
    fs::write(
        &path,
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &0.01f32.to_le_bytes().repeat(scales)]
            .concat(),
    )
    .unwrap();
    File::options().write(true).open(path).unwrap().set_len((8 + header.len() + end) as u64).unwrap();
    folder
}

/// It runs all of a compile but the reading of weights.
pub fn the_published_layouts_load_and_plan(folder: &Path) {
    let recipe: Value = fs::read_to_string(folder.join("hf_quant_config.json")).unwrap().parse().unwrap();
    let mixed = sparse_27b(|module| {
        match recipe["quantization"]["quantized_layers"][module]["quant_algo"].as_str() {
            Some("FP8") => "FP8",
            Some(_) => "NVFP4",
            None => "BF16",
        }
    });
    fs::copy(folder.join("hf_quant_config.json"), mixed.path().join("hf_quant_config.json")).unwrap();
    let uniform = sparse_27b(|module| if module.ends_with("embed_tokens") { "BF16" } else { "NVFP4" });
    // NVIDIA's published file has 21.92 GB, of which the vision tower takes 0.92.
    for (copy, formats, gigabytes) in [
        (mixed, "nvfp4/fp8/bf16 weights, fp8/bf16 activations, e4m3 KV", 21.0),
        (uniform, "nvfp4 weights, nvfp4 activations", 17.2),
    ] {
        fs::copy(folder.join(Config::FILE), copy.path().join(Config::FILE)).unwrap();
        fs::copy(fixtures::path("tiny-hybrid/tokenizer.json"), copy.path().join("tokenizer.json")).unwrap();
        let (plan, warnings) =
            succeed(eitri().arg("compile").arg(copy.path()).args(["--target", "thor", "--dry-run"]));
        let bytes: f64 = plan.split_whitespace().next().unwrap().parse().unwrap();
        assert!(
            plan.contains(formats) && (bytes / 1e9 - gigabytes).abs() < 0.1 && warnings.is_empty(),
            "{plan} {warnings}"
        );
    }
}
