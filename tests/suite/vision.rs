//! The vision tower and the positions of images: against transformers, and through the compiler.

use std::fs;
use std::path::Path;

use eitri::Options;
use eitri_chat::image::{ImageData, ImageFile, ImageReader, fitted_size};
use eitri_device::Device;
use eitri_ir::artifact::Artifact;
use eitri_ir::image::{Coordinates, Vision};
use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::{ENCODE, Module, STEP};
use eitri_models::{Checkpoint, Config};
use eitri_tests::binaries::{assert_refused, eitri, succeed};
use eitri_tests::compare::assert_within;
use eitri_tests::fixtures::{self, DEFAULT, Golden};
use eitri_tests::random::seeded;
use eitri_tests::runners::runnable_isas;
use eitri_tests::vision::{self, IMAGES, VisionCase, golden_patches, golden_size, image_file, tiny_vision};
use rand::RngExt;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::qwen27b::{assert_no_spills, compile_built_in};

fn preprocessing(folder: &Path) -> Vision {
    eitri_models::read_vision(folder, &Config::read(&folder.join(Config::FILE)).unwrap()).unwrap().unwrap()
}

fn definition() -> (Module, Checkpoint) {
    let folder = fixtures::path("tiny-vision");
    let config = Config::read(&folder.join(Config::FILE)).unwrap();
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let vision = preprocessing(&folder);
    let definition = eitri_models::define_with_vision(&config, Some(&vision), &|name| checkpoint.has(name));
    (definition.unwrap().module, checkpoint)
}

#[test]
fn sizes_under_the_real_limits_are_those_of_transformers() {
    let vision = Vision {
        min_pixels: 65_536,
        max_pixels: 16_777_216,
        ..preprocessing(&fixtures::path("tiny-vision"))
    };
    for case in fixtures::json::<Vec<Value>>("golden/vision/resize.json") {
        let size = fitted_size(serde_json::from_value(case["from"].clone()).unwrap(), &vision, 16_384);
        assert_eq!(json!([32 * size.height, 32 * size.width]), case["to"], "{case}");
    }
    let mut random = seeded("sizes");
    for _ in 0..20_000 {
        let [height, width, most] =
            [13, 13, 12].map(|bits| random.random_range(1..=1 << bits) >> random.random_range(0..8) | 1);
        let size = fitted_size([height, width], &vision, most);
        assert!((1..=most).contains(&size.tokens()), "{height} x {width} within {most}: {size:?}");
    }
}

#[test]
fn pixels_are_those_of_transformers() {
    let reader = ImageReader::new(preprocessing(&fixtures::path("tiny-vision")), 2048);
    for name in IMAGES {
        let file = ImageFile { name: name.into(), data: ImageData::Bytes(image_file(name).into()) };
        let image = reader.read(reader.open(&[&file]).unwrap().remove(0)).unwrap();
        assert_eq!(image.size, golden_size(name));
        let mut patches: Rows = vec![vec![0.0; reader.vision.patch_width()]; image.size.patches()];
        for (patch, numbers) in patches.iter_mut().enumerate() {
            image.write_patch(&reader.vision, patch, numbers);
        }
        assert_within(&patches, &golden_patches(name), 1e-6, name);
    }
}

#[test]
fn positions_are_those_of_transformers() {
    for case in VisionCase::all() {
        let spans = case.spans();
        for position in 0..case.ids.len() {
            let Coordinates { axes, is_image } = Coordinates::at(position, &spans);
            assert_eq!(axes, case.position_ids.each_ref().map(|axis| axis[position]), "{}", case.name);
            assert_eq!(is_image == 1, case.ids[position] == vision::IMAGE_TOKEN);
        }
        assert_eq!(Coordinates::at(1000, &spans).axes, [(1000 + case.position_offset) as u32; 3]);
    }
}

#[test]
fn the_interpreter_matches_transformers() {
    let (module, checkpoint) = definition();
    let load = |entry: &str| Interpreter::new(&module, module.function(entry).unwrap(), &checkpoint).unwrap();
    let fresh = |images| {
        let mut interpreter = load(STEP);
        interpreter.images = images;
        interpreter
    };
    vision::matches_the_goldens(
        |size, patches| load(ENCODE).encode(size, &[patches]).remove(0),
        fresh,
        [1e-3; 2],
    );

    let mut stages = module.function(ENCODE).unwrap().clone();
    stages.results = stages.nodes[..3].iter().map(|call| call.results[0]).collect();
    let mut interpreter = Interpreter::new(&module, &stages, &checkpoint).unwrap();
    let hidden = interpreter.encode(golden_size("rgb"), &[golden_patches("rgb")]).concat();
    let expected = Golden::open("vision/images").flat("rgb.hidden_states");
    assert_within(&vec![hidden.concat()], &vec![expected], 1e-3, "each block");
}

#[test]
fn a_sixteen_bit_artifact_matches_transformers() {
    vision::artifact_matches_the_goldens(&tiny_vision(), [0.02, 0.02]);
}

#[test]
fn an_int8_tower_is_close_and_has_the_same_bits_on_every_instruction_set() {
    let encode = |target| {
        let options = Options { target, ..fixtures::options(DEFAULT) };
        let artifact = fixtures::compile(&fixtures::path("tiny-vision"), options);
        let device = Device::open(Artifact::open(&artifact).unwrap(), None).unwrap();
        let mut encoder = device.encoder(0).unwrap();
        let patches = golden_patches("wide");
        encoder
            .start(golden_size("wide"), |_, patch, numbers| numbers.copy_from_slice(&patches[patch]))
            .unwrap();
        encoder.finish().unwrap();
        encoder.output(0).map(Vec::from).collect::<Rows>()
    };
    let all: Vec<Rows> = runnable_isas().into_iter().map(encode).collect();
    assert_within(&all[0], &Golden::open("vision/images").rows("wide.tower"), vision::BF16_TOLERANCE, "int8");
    assert!(all.iter().all(|one| *one == all[0]));
}

#[test]
fn the_real_towers_kernels_and_the_unfused_ones_match_the_interpreter() {
    let real = vision::slice_of_the_real_tower();
    for (folder, fuse) in [(real.path(), true), (&fixtures::path("tiny-vision"), false)] {
        let artifact =
            vision::compile_without_weights(folder, Options { fuse, ..fixtures::options(DEFAULT) });
        vision::assert_tower_verifies(&artifact, 290);
    }
}

#[test]
fn the_real_towers_kernels_assemble_without_spills_for_every_gpu() {
    let folder = vision::slice_of_the_real_tower();
    let targets: [(&str, &[&str]); 4] = [
        ("thor", &["sm_110a"]),
        ("sm120", &["sm_120a", "sm_121a"]),
        ("sm90", &["sm_90"]),
        ("sm80", &["sm_87", "sm_90", "sm_121"]),
    ];
    for (target, architectures) in targets {
        let path =
            compile_built_in(folder.path().to_str().unwrap(), &format!("--target {target} --weights bf16"));
        let artifact = Artifact::open(&path).unwrap();
        assert!(artifact.manifest.entry(ENCODE).is_some());
        assert_no_spills(&artifact, architectures);
    }
}

#[test]
fn a_block_is_fused_and_attention_keeps_no_scores() {
    let Artifact { manifest, .. } = Artifact::open(&tiny_vision()).unwrap();
    let plans = &manifest.entry(ENCODE).unwrap().plans;
    let names: Vec<&str> =
        plans[0].launches.iter().map(|launch| &*manifest.kernels[launch.kernel].name).collect();
    let block = "fused-layer-norm matmul patch-attention.turn patch-attention quantize matmul fused-layer-norm matmul matmul";
    let merger = "fused-layer-norm merge quantize matmul matmul";
    assert_eq!(names.join(" "), format!("quantize matmul add-grid {block} {block} {merger}"));
    for pair in plans.windows(2) {
        assert!(pair[1].max_rows == 2 * pair[0].max_rows && pair[1].arena_bytes <= 2 * pair[0].arena_bytes);
    }
}

#[test]
fn the_tower_is_left_out_when_asked_or_when_it_cannot_be_used() {
    let dry_run = |folder: &Path, flags: &[&str]| {
        succeed(eitri().arg("compile").arg(folder).arg("--dry-run").args(flags))
    };
    let whole = fixtures::path("tiny-vision");
    assert!(dry_run(&whole, &[]).0.ends_with(", int8 vision tower\n"));
    let (text_only, _) = dry_run(&fixtures::path("tiny-hybrid"), &[]);
    assert_eq!(dry_run(&whole, &["--no-vision"]), (text_only.clone(), String::new()));

    let cases: [(&str, &str, Value, &str); 4] = [
        ("config.json", "/vision_config/deepstack_visual_indexes", json!([1]), "deepstack_visual_indexes"),
        ("config.json", "/text_config/rope_parameters/mrope_interleaved", json!(false), "mrope_interleaved"),
        (
            "preprocessor_config.json",
            "/merge_size",
            json!(3),
            "preprocessor_config.json: it asks for `merge_size`",
        ),
        ("preprocessor_config.json", "/image_std/0", json!(0), "`image_std` must be positive"),
    ];
    for (file, place, value, phrase) in cases {
        let folder = fixtures::copy_of("tiny-vision");
        fixtures::edit_json(&folder.path().join(file), |json| *json.pointer_mut(place).unwrap() = value);
        let (formats, said) = dry_run(folder.path(), &[]);
        assert!(
            formats == text_only && said.contains("will take no images") && said.contains(phrase),
            "{said}"
        );
    }
}

#[test]
fn each_spelling_of_the_preprocessor_config_is_read() {
    let folder = fixtures::copy_of("tiny-vision");
    let usual = preprocessing(folder.path());
    let file = folder.path().join("preprocessor_config.json");
    let mut fields: Value = fixtures::json("tiny-vision/preprocessor_config.json");
    fields["max_pixels"] = 10_000.into();
    fs::write(&file, format!("\u{feff}{fields}")).unwrap();
    let smaller = Vision { max_pixels: 10_000, ..usual };
    assert_eq!(preprocessing(folder.path()), smaller);
    fs::remove_file(file).unwrap();
    fs::write(folder.path().join("processor_config.json"), json!({ "image_processor": fields }).to_string())
        .unwrap();
    assert_eq!(preprocessing(folder.path()), smaller);
}

#[test]
fn the_definition_goes_through_ir_text_and_misplaced_ops_are_refused() {
    let (module, _) = definition();
    let text = module.to_string();
    assert!(text.starts_with("eitri-ir 3\n"));
    let scratch = TempDir::new().unwrap();
    let graph = scratch.path().join("model.ir");
    let compile = |model: &str, text: String| {
        fs::write(&graph, text).unwrap();
        let mut command = eitri();
        command.arg("compile").arg(fixtures::path(model)).arg("--dry-run").arg("--graph").arg(&graph);
        command
    };
    assert!(succeed(&mut compile("tiny-vision", text.clone())).0.contains("vision tower"));
    assert_refused(&mut compile("tiny-hybrid", text.clone()), &["@encode needs", "preprocessor_config.json"]);
    let turned =
        text.replacen(" {tanh=true}", " {dim=48, rotary=48, theta=10.0}", 1).replacen("gelu(", "rope(", 1);
    assert_refused(&mut compile("tiny-vision", turned), &["`rope`", "its rows must be tokens"]);
}
