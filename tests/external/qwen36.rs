//! The published files of Qwen3.6, which come without weights.

use std::collections::HashSet;
use std::path::Path;

use eitri_ir::artifact::Artifact;
use eitri_ir::{DRAFT, ENCODE, Op, STEP};
use eitri_models::Config;
use eitri_tests::api::compare_with_transformers;
use eitri_tests::binaries::{Server, eitri, succeed};
use eitri_tests::fixtures::{self, W4A4};
use eitri_tests::vision::{IMAGE_TOKEN, VisionCase, tiny_vision};
use tempfile::NamedTempFile;

pub fn fuses_to_eight_ops_a_layer(folder: &Path) {
    let config = Config::read(&folder.join(Config::FILE)).unwrap();
    let vision = eitri_models::read_vision(folder, &config).unwrap();
    let definition =
        eitri_models::define_with_vision(&config, vision.as_ref(), &eitri_models::is_usually_saved).unwrap();
    let module = eitri::optimise(&definition.module, fixtures::options(W4A4)).unwrap();
    let ops =
        |layer: &str| module.function(layer).unwrap().nodes.iter().filter(|node| !node.op.is_leaf()).count();
    assert_eq!([ops("delta_layer"), ops("attention_layer")], [7, 8]);

    // The checkpoint has 1199 tensors, and 333 of them are the vision tower's.
    let tensors = |entries: &[&str]| {
        let nodes = entries.iter().flat_map(|entry| module.inline(module.function(entry).unwrap()).nodes);
        let weights: HashSet<Op> =
            nodes.map(|node| node.op).filter(|op| matches!(op, Op::Weight { .. })).collect();
        weights.len()
    };
    assert_eq!([tensors(&[STEP, DRAFT]), tensors(&[ENCODE])], [1199 - 333, 333]);
}

pub fn the_built_in_definitions_are_the_published_ones(folder: &Path) {
    for (name, file) in [
        ("qwen3.6-27b", Config::FILE),
        ("qwen3.6-35b-a3b", "config-qwen3.6-35b-a3b.json"),
        ("qwen3.5-0.8b", "config-qwen3.5-0.8b.json"),
    ] {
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
                .args(["--target", "thor", "--no-weights", "--no-vision", "-o"])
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

pub fn templates_take_images(folder: &Path) {
    const START_PAD_AND_END: [u32; 3] = [2044, IMAGE_TOKEN, 2045];
    let image_tokens = |ids: &[u32]| -> Vec<u32> {
        ids.iter().copied().filter(|id| START_PAD_AND_END.contains(id)).collect()
    };
    for file in ["chat_template.jinja", "chat_template_v2.jinja"] {
        let server = Server::start(&tiny_vision(), &["--chat-template", folder.join(file).to_str().unwrap()]);
        for case in VisionCase::all() {
            let reply = server.post("/tokenize", &case.request());
            let ids: Vec<u32> = serde_json::from_value(reply["tokens"].clone()).unwrap();
            assert_eq!(image_tokens(&ids), image_tokens(&case.ids), "{file}: {}", case.name);
        }
    }
}
