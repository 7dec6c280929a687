//! The test models and their expected outputs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use bytemuck::Pod;
use eitri::passes::quantize::Precision;
use eitri::{Options, Source, WeightSource};
use eitri_goldens::files::{self, Variants};
use eitri_ir::artifact::{Artifact, ArtifactWriter, Manifest};
use eitri_ir::interp::Rows;
use eitri_ir::{Format, Module};
use eitri_kernels_gen::Target;
use eitri_models::{Checkpoint, Config};
use safetensors::SafeTensors;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tempfile::{NamedTempFile, TempDir, TempPath};

pub const DEFAULT: Precision =
    Precision { weights: Format::Nvfp4, activations: Format::Int8, kv: Format::F16 };
pub const W4A4: Precision =
    Precision { weights: Format::Nvfp4, activations: Format::Nvfp4, kv: Format::E4m3 };
pub const W4A16: Precision = Precision { activations: Format::F16, ..DEFAULT };
pub const SIXTEEN: Precision = Precision { weights: Format::Bf16, ..W4A16 };

pub const W8A8: Precision = Precision { weights: Format::Fp8, activations: Format::Fp8, ..W4A4 };

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

pub fn json<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(path(name)).unwrap()).unwrap()
}

pub fn edit_json(file: &Path, edit: impl FnOnce(&mut serde_json::Value)) {
    let mut json = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    edit(&mut json);
    fs::write(file, json.to_string()).unwrap();
}

pub fn options(precision: Precision) -> Options {
    Options {
        precision,
        head: None,
        target: Target::Cpu(eitri::host_isa().unwrap()),
        fuse: true,
        calibrates_itself: false,
        assembles: false,
    }
}

pub fn definition(folder: &Path) -> (Module, Checkpoint) {
    let config = Config::read(&folder.join(Config::FILE)).unwrap();
    let checkpoint = Checkpoint::open(folder).unwrap();
    (eitri_models::define(&config, &|name| checkpoint.has(name)).unwrap().module, checkpoint)
}

pub fn compile(folder: &Path, options: Options) -> TempPath {
    let artifact = NamedTempFile::new().unwrap().into_temp_path();
    eitri::compile(&Source::find(folder, WeightSource::Checkpoint).unwrap(), options, &artifact).unwrap();
    artifact
}

/// A copy of tiny-hybrid's artifact. Most tests start with one, so a process compiles it once per set of options.
pub fn tiny_hybrid(options: Options) -> TempPath {
    type Bytes = Arc<OnceLock<Vec<u8>>>;
    static COMPILED: Mutex<BTreeMap<String, Bytes>> = Mutex::new(BTreeMap::new());
    let bytes = COMPILED.lock().unwrap().entry(format!("{options:?}")).or_default().clone();
    let bytes = bytes.get_or_init(|| fs::read(compile(&path("tiny-hybrid"), options)).unwrap());
    let copy = NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&copy, bytes).unwrap();
    copy
}

/// Writes an artifact again, validly, after `edit` has had its manifest and the file's bytes.
pub fn rewrite(path: &Path, edit: impl FnOnce(&mut Manifest, &mut [u8])) {
    const FIRST_BLOB: usize = 64;
    let mut manifest = Artifact::open(path).unwrap().manifest;
    let mut bytes = fs::read(path).unwrap();
    edit(&mut manifest, &mut bytes);
    let mut writer = ArtifactWriter::create(path).unwrap();
    assert_eq!(writer.blob(&bytes[FIRST_BLOB..]).unwrap().offset, FIRST_BLOB);
    writer.finish(&manifest).unwrap();
}

/// A Llama with random weights, and tiny-hybrid's tokenizer and template.
pub fn dense_with_a_tokenizer() -> TempPath {
    let folder = copy_of("tiny-hybrid");
    let mut config = crate::models::odd_llama();
    config["vocab_size"] = 2048.into();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let artifact = NamedTempFile::new().unwrap().into_temp_path();
    let source = eitri::Source::find(folder.path(), eitri::WeightSource::Random(1)).unwrap();
    eitri::compile(&source, options(DEFAULT), &artifact).unwrap();
    artifact
}

/// A copy of a fixture's folder, to damage.
pub fn copy_of(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(path(name)).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    copy
}

/// tiny-hybrid under the config of one of the `yarn` goldens.
pub fn with_yarn(variant: &str) -> TempDir {
    let folder = copy_of("tiny-hybrid");
    fs::copy(path(&format!("golden/yarn/config-{variant}.json")), folder.path().join(Config::FILE)).unwrap();
    folder
}

/// A safetensors file under `golden/`.
pub struct Golden(Vec<u8>);

impl Golden {
    pub fn open(name: &str) -> Self {
        Self(fs::read(path(&format!("golden/{name}.safetensors"))).unwrap())
    }

    pub fn flat<T: Pod>(&self, name: &str) -> Vec<T> {
        files::flat(&SafeTensors::deserialize(&self.0).unwrap(), name).unwrap()
    }

    pub fn rows(&self, name: &str) -> Rows {
        files::rows(&SafeTensors::deserialize(&self.0).unwrap(), name).unwrap()
    }
}

/// A prompt for a fixture, with what transformers made of it.
#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    pub text: String,
    pub ids: Vec<u32>,
    pub greedy: Variants,
    pub logit_positions: Vec<usize>,
    pub mtp_rows: Vec<usize>,
    /// The folder under `golden/` that it comes from.
    #[serde(skip)]
    family: &'static str,
    /// The variant of the model whose logits are expected.
    #[serde(skip)]
    pub variant: &'static str,
}

impl Case {
    /// The cases of tiny-hybrid in bf16.
    pub fn all() -> Vec<Self> {
        Self::of(".", "bf16")
    }

    pub fn of(family: &'static str, variant: &'static str) -> Vec<Self> {
        let cases: Vec<Self> = json(&format!("golden/{family}/expected.json"));
        cases.into_iter().map(|case| Self { family, variant, ..case }).collect()
    }

    pub fn golden(&self) -> Golden {
        Golden::open(&format!("{}/logits", self.family))
    }

    /// Only a family's first variant has them.
    pub fn has_mtp_logits(&self) -> bool {
        ["bf16", "fp8", "yarn"].contains(&self.variant)
    }

    pub fn named(name: &str) -> Self {
        Self::all().into_iter().find(|case| case.name == name).unwrap()
    }

    /// The tokens that the golden logits were teacher-forced on.
    pub fn sequence(&self) -> Vec<u32> {
        [&self.ids[..], &self.greedy.first.ids].concat()
    }
}

/// The positions whose logits [`dense`] gives.
pub const DENSE_POSITIONS: [usize; 10] = [9, 19, 29, 39, 49, 59, 69, 79, 89, 99];

pub fn gemma_example() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/gemma3.ir")
}

/// One of the random dense checkpoints, with a tokenizer, and a sequence with every tenth row's logits.
pub fn dense(family: &str) -> (TempDir, Vec<u32>, Rows) {
    let folder = copy_of(&format!("tiny-{family}"));
    let golden = Golden::open(&format!("tiny-{family}"));
    fs::copy(path("tiny-hybrid/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    (folder, golden.flat("ids"), golden.rows("logits"))
}
