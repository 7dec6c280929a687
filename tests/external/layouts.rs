//! Published checkpoints at their real sizes, with holes in a file for their weights.

use std::fs::{self, File};
use std::path::Path;

use eitri_ir::Module;
use eitri_models::Config;
use eitri_tests::binaries::{eitri, succeed};
use eitri_tests::fixtures;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const CONFIG_35B: &str = "config-qwen3.6-35b-a3b.json";
const EXPERTS: usize = 256;
/// Both models' vision towers have this many, which the copies leave out.
const VISION_TENSORS: usize = 333;

/// How a checkpoint stores one matrix.
#[derive(Clone, Copy, PartialEq)]
enum Stored {
    Bf16,
    Fp8,
    RowFp8,
    BlockFp8,
    ModelOptNvfp4,
    CompressedNvfp4,
}

struct Tensor {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
}

impl Tensor {
    fn bytes(&self) -> usize {
        let each = match self.dtype {
            "F32" => 4,
            "BF16" => 2,
            _ => 1,
        };
        each * self.shape.iter().product::<usize>()
    }

    /// Scales for a whole tensor are read before its weights, so they cannot be holes.
    fn is_scalar(&self) -> bool {
        self.dtype == "F32"
    }
}

fn matrix(module: &str, rows: usize, depth: usize, stored: Stored) -> Vec<Tensor> {
    let part = |part: &str, dtype, shape: &[usize]| Tensor {
        name: format!("{module}.{part}"),
        dtype,
        shape: shape.to_vec(),
    };
    let fp8 = part("weight", "F8_E4M3", &[rows, depth]);
    let block_scales = part("weight_scale", "F8_E4M3", &[rows, depth / 16]);
    match stored {
        Stored::Bf16 => vec![part("weight", "BF16", &[rows, depth])],
        Stored::Fp8 => vec![fp8, part("weight_scale", "F32", &[]), part("input_scale", "F32", &[])],
        Stored::RowFp8 => vec![fp8, part("weight_scale", "BF16", &[rows, 1])],
        Stored::BlockFp8 => vec![fp8, part("weight_scale_inv", "BF16", &[rows / 128, depth / 128])],
        Stored::ModelOptNvfp4 => vec![
            part("weight", "U8", &[rows, depth / 2]),
            block_scales,
            part("weight_scale_2", "F32", &[]),
            part("input_scale", "F32", &[]),
        ],
        Stored::CompressedNvfp4 => vec![
            part("weight_packed", "U8", &[rows, depth / 2]),
            block_scales,
            part("weight_global_scale", "F32", &[1]),
            part("input_global_scale", "F32", &[1]),
        ],
    }
}

/// Experts in bf16 are stacked, with gate and up together. The first expert's matrices stand for the stacks.
fn stacked(block: &str, own_name: &str, rows: usize, depth: usize) -> Option<Tensor> {
    let (name, rows) = match own_name {
        "0.gate_proj" => ("gate_up_proj", 2 * rows),
        "0.down_proj" => ("down_proj", rows),
        _ => return None,
    };
    Some(Tensor { name: format!("{block}.experts.{name}"), dtype: "BF16", shape: vec![EXPERTS, rows, depth] })
}

fn tensors_of(module: &Module, stored: impl Fn(&str) -> Stored) -> Vec<Tensor> {
    let mut weights = module.weights();
    weights.sort_by(|a, b| a.0.cmp(&b.0));
    weights.dedup();
    let mut tensors = vec![];
    for (name, ty) in weights {
        let module = name.trim_end_matches(".weight");
        match (&ty.shape()[..], module.split_once(".experts.")) {
            (&[rows, depth], Some((block, own_name))) if stored(module) == Stored::Bf16 => {
                tensors.extend(stacked(block, own_name, rows, depth));
            }
            (&[rows, depth], _) => tensors.extend(matrix(module, rows, depth, stored(module))),
            _ => tensors.push(Tensor { name, dtype: "BF16", shape: ty.shape() }),
        }
    }
    tensors
}

struct Sparse {
    folder: TempDir,
    tensors: usize,
    gigabytes: f64,
}

impl Sparse {
    fn new(config: &Path, stored: impl Fn(&str) -> Stored) -> Self {
        let definition = eitri_models::define_without_checkpoint(&Config::read(config).unwrap()).unwrap();
        let mut tensors = tensors_of(&definition.module, stored);
        tensors.sort_by_key(|tensor| !tensor.is_scalar());
        let mut header = Map::new();
        let mut end = 0;
        for tensor in &tensors {
            let offsets = [end, end + tensor.bytes()];
            header.insert(
                tensor.name.clone(),
                json!({ "dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets }),
            );
            end = offsets[1];
        }
        let header = Value::from(header).to_string();
        let scalars =
            0.01f32.to_le_bytes().repeat(tensors.iter().filter(|tensor| tensor.is_scalar()).count());

        let folder = TempDir::new().unwrap();
        let path = folder.path().join("model.safetensors");
        fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &scalars].concat())
            .unwrap();
        File::options().write(true).open(path).unwrap().set_len((8 + header.len() + end) as u64).unwrap();
        fs::copy(config, folder.path().join(Config::FILE)).unwrap();
        fs::copy(fixtures::path("tiny-hybrid/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
        Self { folder, tensors: tensors.len(), gigabytes: end as f64 / 1e9 }
    }

    /// NVIDIA's recipes name each quantized module, and all experts of a layer at once.
    fn by_recipe(config: &Path, file: &Path) -> Self {
        let recipe: Value = fs::read_to_string(file).unwrap().parse().unwrap();
        let copy = Self::new(config, |module| {
            let listed = module.find(".experts.").map_or(module, |start| &module[..start + ".experts".len()]);
            match recipe["quantization"]["quantized_layers"][listed]["quant_algo"].as_str() {
                Some("FP8") => Stored::Fp8,
                Some(_) => Stored::ModelOptNvfp4,
                None => Stored::Bf16,
            }
        });
        fs::copy(file, copy.folder.path().join("hf_quant_config.json")).unwrap();
        copy
    }

    fn in_qwens_fp8(config: &Path) -> Self {
        const KEPT: [&str; 7] =
            ["embed_tokens", "lm_head", "in_proj_a", "in_proj_b", ".gate", "expert_gate", "mtp.fc"];
        let is_kept = |module: &str| KEPT.iter().any(|kept| module.ends_with(kept));
        let copy = Self::new(config, |module| if is_kept(module) { Stored::Bf16 } else { Stored::BlockFp8 });
        copy.with_quantization(
            json!({ "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128] }),
        )
    }

    fn with_quantization(self, quantization: Value) -> Self {
        fixtures::edit_json(&self.folder.path().join(Config::FILE), |config| {
            config["quantization_config"] = quantization
        });
        self
    }

    /// It runs all of a compile but the reading of weights.
    fn assert_plans(&self, formats: &str, gigabytes: f64) {
        let (plan, warnings) =
            succeed(eitri().arg("compile").arg(self.folder.path()).args(["--target", "thor", "--dry-run"]));
        let bytes: f64 = plan.split_whitespace().next().unwrap().parse().unwrap();
        assert!(
            plan.contains(formats) && (bytes / 1e9 - gigabytes).abs() < 0.1 && warnings.is_empty(),
            "{plan} {warnings}"
        );
    }
}

pub fn the_27b_loads_and_plans(folder: &Path) {
    let config = &folder.join(Config::FILE);
    // NVIDIA's published file has 21.92 GB, of which the vision tower takes 0.92.
    Sparse::by_recipe(config, &folder.join("hf_quant_config.json"))
        .assert_plans("nvfp4/fp8/bf16 weights, fp8/bf16 activations, e4m3 KV", 21.0);
    let uniform =
        |module: &str| if module.ends_with("embed_tokens") { Stored::Bf16 } else { Stored::ModelOptNvfp4 };
    Sparse::new(config, uniform).assert_plans("nvfp4 weights, nvfp4 activations", 17.2);
    Sparse::in_qwens_fp8(config).assert_plans("block-fp8/bf16 weights", 30.2);
    Sparse::new(config, as_unsloth).assert_plans("nvfp4/fp8/bf16 weights", 22.5);
}

/// The mixers, the head and the last eight MLPs have FP8 with a scale for each row.
fn as_unsloth(module: &str) -> Stored {
    let is_late = (56..64).any(|layer| module.contains(&format!("layers.{layer}.")));
    if module.starts_with("mtp")
        || ["embed_tokens", "in_proj_a", "in_proj_b"].iter().any(|kept| module.ends_with(kept))
    {
        Stored::Bf16
    } else if module.contains(".mlp.") && !is_late {
        Stored::CompressedNvfp4
    } else {
        Stored::RowFp8
    }
}

/// The counts and sizes are the published files', less the vision tower's 0.89 GB.
pub fn the_35b_loads_and_plans(folder: &Path) {
    let config = &folder.join(CONFIG_35B);
    let bf16 = Sparse::new(config, |_| Stored::Bf16);
    let fp8 = Sparse::in_qwens_fp8(config);
    let nvidia = Sparse::by_recipe(config, &folder.join("hf_quant_config-qwen3.6-35b-a3b.json"));
    assert_eq!([bf16.tensors, fp8.tensors], [1045 - VISION_TENSORS, 64_196 - VISION_TENSORS]);
    for (copy, published) in [(&bf16, 71.9), (&fp8, 37.5), (&nvidia, 23.4)] {
        assert!((copy.gigabytes + 0.89 - published).abs() < 0.06, "{} GB", copy.gigabytes);
    }
    bf16.assert_plans("nvfp4/bf16 weights", 20.9);
    fp8.assert_plans("block-fp8/bf16 weights", 37.0);
    nvidia.assert_plans("nvfp4/fp8/bf16 weights, fp8/bf16 activations, e4m3 KV", 22.7);
}
