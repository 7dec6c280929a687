//! tiny-vision's goldens, and the checks that every target must pass on them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Cursor;
use std::path::Path;
use std::sync::OnceLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use eitri::{Options, Source, WeightSource};
use eitri_chat::Message;
use eitri_chat::image::{ImageData, ImageFile};
use eitri_device::{Device, verify};
use eitri_goldens::files::Variants;
use eitri_ir::artifact::Artifact;
use eitri_ir::image::{GROUP_SIDE, ImageSize, ImageSpan};
use eitri_ir::interp::Rows;
use eitri_ir::step::Step;
use eitri_ir::{ENCODE, STEP};
use image::{DynamicImage, ImageFormat, Rgb, RgbImage};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::{NamedTempFile, TempDir, TempPath};

use crate::compare::assert_within;
use crate::fixtures::{self, Golden, SIXTEEN};
use crate::runners::{Compiled, LOGITS, Runner};

pub const IMAGES: [&str; 5] = ["rgb.png", "grey.png", "alpha.png", "wide.jpg", "rotated.jpg"];
pub const IMAGE_TOKEN: u32 = 2046;
/// Run in bf16, transformers itself is off by 0.23 in the tower's results, which reach 44.
pub const BF16_TOLERANCE: f32 = 0.25;
const HIDDEN_SIZE: usize = 192;

/// A chat whose images are named by their files, with what transformers made of it.
#[derive(Deserialize)]
pub struct VisionCase {
    pub name: String,
    pub messages: Vec<Value>,
    pub options: Map<String, Value>,
    pub text: String,
    pub ids: Vec<u32>,
    pub position_ids: [Vec<u32>; 3],
    pub position_offset: i64,
    pub greedy: Variants,
    pub logit_positions: Vec<usize>,
}

impl VisionCase {
    pub fn all() -> Vec<Self> {
        fixtures::json("golden/vision/expected.json")
    }

    pub fn files(&self) -> Vec<&str> {
        let parts = self.messages.iter().filter_map(|message| message["content"].as_array()).flatten();
        parts.filter_map(|part| part["image_url"]["url"].as_str()).collect()
    }

    pub fn spans(&self) -> Vec<ImageSpan> {
        let starts =
            (1..self.ids.len()).filter(|&at| self.ids[at] == IMAGE_TOKEN && self.ids[at - 1] != IMAGE_TOKEN);
        starts.zip(self.files()).map(|(start, file)| ImageSpan { start, size: golden_size(file) }).collect()
    }

    /// The body of a request for a chat completion.
    pub fn request(&self) -> Value {
        let mut messages = json!(self.messages).to_string();
        for file in self.files() {
            messages = messages.replace(file, &data_url(&image_file(file)));
        }
        let messages: Value = messages.parse().unwrap();
        json!({ "messages": messages, "chat_template_kwargs": self.options, "temperature": 0 })
    }
}

pub fn image_file(name: &str) -> Vec<u8> {
    fs::read(fixtures::path(&format!("golden/vision/images/{name}"))).unwrap()
}

pub fn base64(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(bytes)
}

/// It names one type for all files, as careless clients do.
pub fn data_url(bytes: &[u8]) -> String {
    format!("data:image/png;base64,{}", base64(bytes))
}

pub fn image_part(url: &str) -> Value {
    json!({ "type": "image_url", "image_url": { "url": url } })
}

/// The name of one of an image's tensors in `golden/vision/images.safetensors`.
pub fn tensor_of(file: &str, part: &str) -> String {
    format!("{}.{part}", file.split('.').next().unwrap())
}

pub fn golden_size(file: &str) -> ImageSize {
    let grid: Vec<i32> = Golden::open("vision/images").flat(&tensor_of(file, "grid_thw"));
    ImageSize { height: grid[1] as usize / GROUP_SIDE, width: grid[2] as usize / GROUP_SIDE }
}

pub fn golden_patches(file: &str) -> Rows {
    let levels: Vec<u8> = Golden::open("vision/images").flat(&tensor_of(file, "pixels_u8"));
    let patches = levels.chunks(levels.len() / golden_size(file).patches());
    patches.map(|patch| patch.iter().map(|&level| f32::from(level) / 127.5 - 1.0).collect()).collect()
}

/// Holds the tower to its goldens, and then the logits after its embeddings. The prompt is cut inside its first image,
/// and the reply's first tokens are decoded one by one.
pub fn matches_the_goldens<R: Runner>(
    mut encode: impl FnMut(ImageSize, Rows) -> Rows,
    fresh: impl Fn(Vec<ImageSpan>) -> R,
    [tower_tolerance, logit_tolerance]: [f32; 2],
) {
    let mut embeddings = BTreeMap::new();
    for file in IMAGES {
        let actual = encode(golden_size(file), golden_patches(file));
        assert_within(
            &actual,
            &Golden::open("vision/images").rows(&tensor_of(file, "tower")),
            tower_tolerance,
            file,
        );
        embeddings.insert(file, actual);
    }
    for case in VisionCase::all() {
        let tokens = [&case.ids[..], &case.greedy.first.ids].concat();
        // Rows of text must not read theirs.
        let mut inputs = vec![vec![f32::NAN; HIDDEN_SIZE]; tokens.len()];
        for (span, file) in case.spans().into_iter().zip(case.files()) {
            inputs[span.start..span.end()].clone_from_slice(&embeddings[file]);
        }
        let mut runner = fresh(case.spans());
        let prompt = case.ids.len();
        let cuts = [0, case.spans()[0].start + 3, prompt, prompt + 1, prompt + 2, tokens.len()];
        let mut logits = vec![];
        for chunk in cuts.windows(2).map(|pair| pair[0]..pair[1]) {
            let mut step = Step::chain(chunk.start, &tokens[chunk.clone()], false);
            for (position, row) in chunk.clone().zip(&mut step.rows) {
                row.wants_logits = case.logit_positions.contains(&position);
            }
            logits.append(&mut runner.step(&step, &[inputs[chunk].into()])[LOGITS]);
        }
        let expected = Golden::open("vision/logits").rows(&format!("{}.logits.bf16", case.name));
        assert_within(&logits, &expected, logit_tolerance, &case.name);
    }
}

pub fn artifact_matches_the_goldens(artifact: &Path, tolerances: [f32; 2]) {
    let mut encoder = Device::open(Artifact::open(artifact).unwrap(), None).unwrap().encoder(0).unwrap();
    let encode = |size, patches: Rows| {
        encoder.start(size, |_, patch, numbers| numbers.copy_from_slice(&patches[patch])).unwrap();
        encoder.finish().unwrap();
        encoder.output(0).map(Vec::from).collect()
    };
    matches_the_goldens(
        encode,
        |images| Compiled { images, ..Compiled::load(artifact, STEP, 2) },
        tolerances,
    );
}

/// A copy of tiny-vision's artifact in 16 bits, which a process compiles once.
pub fn tiny_vision() -> TempPath {
    static BYTES: OnceLock<Vec<u8>> = OnceLock::new();
    let compile = || fixtures::compile(&fixtures::path("tiny-vision"), fixtures::options(SIXTEEN));
    let copy = NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&copy, BYTES.get_or_init(|| fs::read(compile()).unwrap())).unwrap();
    copy
}

/// A folder without weights, in which a model of one layer has one block of the 27B's tower.
pub fn slice_of_the_real_tower() -> TempDir {
    let folder = fixtures::copy_of("tiny-vision");
    fixtures::edit_json(&folder.path().join("config.json"), |config| {
        let text = &mut config["text_config"];
        text["hidden_size"] = 5120.into();
        text["layer_types"] = json!(["full_attention"]);
        text["num_hidden_layers"] = 1.into();
        text["mtp_num_hidden_layers"] = 0.into();
        config["vision_config"] = json!({
            "depth": 1, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304, "num_position_embeddings": 2304,
        });
    });
    folder
}

pub fn compile_without_weights(folder: &Path, options: Options) -> TempPath {
    let artifact = NamedTempFile::new().unwrap().into_temp_path();
    eitri::compile(&Source::find(folder, WeightSource::Absent).unwrap(), options, &artifact).unwrap();
    artifact
}

/// Runs the checks of the tower on an image of about so many patches, and those of the model's ops that heed images.
pub fn assert_tower_verifies(artifact: &Path, patches: usize) {
    let device = Device::open(Artifact::open(artifact).unwrap(), None).unwrap();
    let manifest = &device.artifact.manifest;
    let options = verify::Options {
        prefill_rows: patches,
        context: 0,
        seed: 1,
        compares_with_plain_decoding: true,
        repeats: 0,
        takes_times: false,
    };
    let mut checked = BTreeSet::new();
    for check in &manifest.checks {
        if check.entry.name == ENCODE || check.ir.contains("axes=") || check.ir.contains("embed-or-input") {
            for finding in verify::run(&device, check, options).unwrap() {
                assert!(
                    !finding.difference.is_wrong && !finding.is_inexact,
                    "{}{:?}",
                    check.ir,
                    finding.difference
                );
                checked.insert(finding.kernel);
            }
        }
    }
    assert!(manifest.entry(ENCODE).unwrap().launches().all(|launch| checked.contains(&launch.kernel)));
}

/// Noise that differs with the seed, as a file of some format.
pub fn noise(seed: u64, [width, height]: [u32; 2], format: ImageFormat) -> Vec<u8> {
    let mut random = StdRng::seed_from_u64(seed);
    encoded(RgbImage::from_fn(width, height, |_, _| Rgb(random.random())), format)
}

pub fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(vec![]);
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// A user's message that has these files before its text.
pub fn showing(files: &[&[u8]], text: &str) -> Message {
    let named = |&file: &&[u8]| ImageFile { name: "file".into(), data: ImageData::Bytes(file.into()) };
    Message::question(&files.iter().map(named).collect::<Vec<_>>(), text)
}
