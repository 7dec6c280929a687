//! The test models and their expected outputs.

use std::fs;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use eitri::quantize::Precision;
use eitri::{Numbers, Options, Source};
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

pub fn options(precision: Precision) -> Options {
    Options { precision, target: Target::Cpu(eitri::host_isa().unwrap()), fuse: true, assembles: false }
}

pub fn definition(folder: &Path) -> (Module, Checkpoint) {
    let (config, checkpoint) =
        (Config::read(&folder.join(Config::FILE)).unwrap(), Checkpoint::open(folder).unwrap());
    (eitri_models::define(&config, &|name| checkpoint.has(name)).unwrap().module, checkpoint)
}

pub fn compile(folder: &Path, options: Options) -> TempPath {
    let artifact = NamedTempFile::new().unwrap().into_temp_path();
    eitri::compile(&Source::find(folder, Numbers::Checkpoint).unwrap(), options, &artifact).unwrap();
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

/// A safetensors file under `golden/`.
pub struct Golden(Vec<u8>);

impl Golden {
    pub fn open(name: &str) -> Self {
        Self(fs::read(path(&format!("golden/{name}.safetensors"))).unwrap())
    }

    pub fn flat<T: Pod>(&self, name: &str) -> Vec<T> {
        let tensors = SafeTensors::deserialize(&self.0).unwrap();
        tensors
            .tensor(name)
            .unwrap()
            .data()
            .chunks(size_of::<T>())
            .map(bytemuck::pod_read_unaligned)
            .collect()
    }

    pub fn rows(&self, name: &str) -> Rows {
        let width = SafeTensors::deserialize(&self.0).unwrap().tensor(name).unwrap().shape()[1];
        self.flat(name).chunks(width).map(<[f32]>::to_vec).collect()
    }
}

/// A prompt for tiny-hybrid, with what transformers made of it.
#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    pub text: String,
    pub ids: Vec<u32>,
    pub greedy: Variants,
    pub logit_positions: Vec<usize>,
    pub mtp_rows: Vec<usize>,
}

#[derive(Deserialize)]
pub struct Variants {
    pub bf16: Reply,
}

#[derive(Deserialize)]
pub struct Reply {
    pub ids: Vec<u32>,
    pub margins: Vec<f32>,
    pub text: String,
}

impl Case {
    pub fn all() -> Vec<Self> {
        json("golden/expected.json")
    }

    pub fn named(name: &str) -> Self {
        Self::all().into_iter().find(|case| case.name == name).unwrap()
    }

    /// The tokens that the golden logits were teacher-forced on.
    pub fn sequence(&self) -> Vec<u32> {
        [&self.ids[..], &self.greedy.bf16.ids].concat()
    }
}
