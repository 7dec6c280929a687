//! A checkpoint's tensors in memory, to be changed and saved again.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rand::RngExt;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::fixtures;
use crate::random::seeded;

const FILE: &str = "model.safetensors";

pub struct Tensors(pub BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Tensors {
    /// A copy of a fixture, in one file, after `change`.
    pub fn changed(fixture: &str, change: impl FnOnce(&mut Self)) -> TempDir {
        let folder = fixtures::copy_of(fixture);
        let mut tensors = Self::read(folder.path());
        change(&mut tensors);
        tensors.write(folder.path());
        folder
    }

    /// Replaces the folder's weights.
    pub fn write(&self, folder: &Path) {
        for file in weight_files(folder) {
            fs::remove_file(file).unwrap();
        }
        let views = self.0.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.join(FILE)).unwrap();
    }

    pub fn read(folder: &Path) -> Self {
        let mut all = BTreeMap::new();
        for file in weight_files(folder).filter(|file| file.extension().unwrap() == "safetensors") {
            for (name, view) in SafeTensors::deserialize(&fs::read(file).unwrap()).unwrap().tensors() {
                all.insert(name, (view.dtype(), view.shape().into(), view.data().into()));
            }
        }
        Self(all)
    }

    pub fn set_floats(&mut self, name: &str, shape: &[usize], values: &[f32]) {
        self.0.insert(name.into(), (Dtype::F32, shape.into(), bytemuck::cast_slice(values).into()));
    }

    pub fn bytes(&mut self, name: &str) -> &mut Vec<u8> {
        &mut self.0.get_mut(name).expect(name).2
    }

    pub fn set_scalar(&mut self, name: &str, value: f32) {
        self.set_floats(name, &[], &[value]);
    }

    pub fn scalar(&mut self, name: &str) -> f32 {
        bytemuck::pod_read_unaligned(self.bytes(name))
    }

    /// Gives the tensors whose names start with `from` to `to` as well.
    pub fn copy(&mut self, from: &str, to: &str) {
        let copies: Vec<_> = self
            .0
            .iter()
            .filter_map(|(name, tensor)| Some((format!("{to}{}", name.strip_prefix(from)?), tensor.clone())))
            .collect();
        assert!(!copies.is_empty());
        self.0.extend(copies);
    }
}

/// The shards, and any index.
fn weight_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let files = fs::read_dir(folder).unwrap().map(Result::unwrap);
    files.filter(|file| file.file_name().to_string_lossy().contains(".safetensors")).map(|file| file.path())
}

/// tiny-hybrid-mixed with a scale for each row of its FP8 weights, as in unsloth's checkpoints, and then the same
/// numbers in f32. The rows' scales span a factor of 3.
pub fn row_scaled_fp8() -> [TempDir; 2] {
    let table: Vec<f32> = fixtures::Golden::open("quant").flat("e4m3.decode_table");
    [true, false].map(|stays_quantized| {
        Tensors::changed("tiny-hybrid-mixed", |tensors| {
            let is_fp8 = |name: &&String| name.ends_with(".weight") && tensors.0[*name].0 == Dtype::F8_E4M3;
            let names: Vec<String> = tensors.0.keys().filter(is_fp8).cloned().collect();
            for name in names {
                let (_, shape, codes) = tensors.0[&name].clone();
                let scale_name = format!("{name}_scale");
                let scale = tensors.scalar(&scale_name);
                let scales: Vec<f32> =
                    (0..shape[0]).map(|row| scale * (0.5 + (row % 11) as f32 / 10.0)).collect();
                tensors.0.remove(&name.replace(".weight", ".input_scale"));
                if stays_quantized {
                    tensors.set_floats(&scale_name, &[shape[0], 1], &scales);
                } else {
                    let decode =
                        |(index, &code): (usize, &u8)| table[usize::from(code)] * scales[index / shape[1]];
                    tensors.set_floats(
                        &name,
                        &shape,
                        &codes.iter().enumerate().map(decode).collect::<Vec<_>>(),
                    );
                    tensors.0.remove(&scale_name);
                }
            }
        })
    })
}

/// Gives each matrix of tiny-moe's stacks a name of its own.
pub fn split_experts(tensors: &mut Tensors) {
    let stacks: Vec<String> = tensors.0.keys().filter(|name| name.contains(".experts.")).cloned().collect();
    for name in stacks {
        let (dtype, shape, bytes) = tensors.0.remove(&name).unwrap();
        let (layer, kind) = name.rsplit_once('.').unwrap();
        let parts = if kind == "down_proj" { &["down_proj"][..] } else { &["gate_proj", "up_proj"] };
        for (index, matrix) in bytes.chunks(bytes.len() / shape[0] / parts.len()).enumerate() {
            let own_name = format!("{layer}.{}.{}.weight", index / parts.len(), parts[index % parts.len()]);
            tensors.0.insert(own_name, (dtype, vec![shape[1] / parts.len(), shape[2]], matrix.into()));
        }
    }
}

/// tiny-moe with random experts in the layout of Qwen's FP8 release, and then the same numbers in f32.
pub fn block_fp8_moe() -> [TempDir; 2] {
    let table: Vec<f32> = fixtures::Golden::open("quant").flat("e4m3.decode_table");
    [true, false].map(|stays_quantized| {
        Tensors::changed("tiny-moe", |tensors| {
            split_experts(tensors);
            let names: Vec<String> =
                tensors.0.keys().filter(|name| name.contains(".experts.")).cloned().collect();
            for name in names {
                let mut random = seeded(&name);
                let [rows, width] = tensors.0[&name].1[..] else { panic!("{name} is no matrix") };
                let [down, across] = [rows, width].map(|size| size.div_ceil(128));
                let scales: Vec<f32> = (0..down * across).map(|_| random.random_range(5e-5..5e-4)).collect();
                let codes: Vec<u8> = (0..rows * width).map(|_| random.random::<u8>() & 0xfe).collect();
                if stays_quantized {
                    tensors.set_floats(&format!("{name}_scale_inv"), &[down, across], &scales);
                    tensors.0.insert(name, (Dtype::F8_E4M3, vec![rows, width], codes));
                } else {
                    let scale = |index: usize| scales[index / width / 128 * across + index % width / 128];
                    let decode = |(index, &code): (usize, &u8)| table[usize::from(code)] * scale(index);
                    tensors.set_floats(
                        &name,
                        &[rows, width],
                        &codes.iter().enumerate().map(decode).collect::<Vec<_>>(),
                    );
                }
            }
        })
    })
}

/// Gives each of tiny-moe-nvfp4's experts input scales, which grow with its number up to that for a magnitude of 48.
/// The first expert's are zero, as if no sample had chosen it.
pub fn add_input_scales(tensors: &mut Tensors) {
    let modules = tensors.0.keys().filter_map(|name| name.strip_suffix(".weight_scale_2"));
    let experts: Vec<String> =
        modules.filter(|module| module.contains(".experts.")).map(String::from).collect();
    for module in experts {
        let number: f32 = module.rsplit('.').nth(1).unwrap().parse().unwrap();
        tensors.set_scalar(&format!("{module}.input_scale"), number / 11.0 * 48.0 / (6.0 * 448.0));
    }
}

/// That checkpoint, with its experts declared to use those scales.
pub fn moe_with_input_scales() -> TempDir {
    let folder = Tensors::changed("tiny-moe-nvfp4", add_input_scales);
    fixtures::edit_json(&folder.path().join("hf_quant_config.json"), |recipe| {
        for (module, layer) in recipe["quantization"]["quantized_layers"].as_object_mut().unwrap() {
            if module.ends_with(".experts") {
                layer["quant_algo"] = "NVFP4".into();
            }
        }
    });
    folder
}

/// tiny-hybrid in NVFP4, with a quantized MTP layer and head, with scales that differ between merged
/// projections, and with every block scale that E4M3 has in one weight.
pub fn uneven_nvfp4() -> TempDir {
    const LAYER: &str = "model.language_model.layers";
    Tensors::changed("tiny-hybrid-nvfp4", |tensors| {
        tensors.copy(&format!("{LAYER}.3."), "mtp.layers.0.");
        tensors.copy("lm_head.", "mtp.lm_head.");
        for (name, factor) in [
            ("0.linear_attn.in_proj_z.weight_scale_2", 1.7),
            ("1.linear_attn.in_proj_z.input_scale", 3.0),
            ("2.mlp.up_proj.weight_scale_2", 0.6),
            ("3.self_attn.k_proj.weight_scale_2", 2.5),
            ("3.self_attn.v_proj.weight_scale_2", 0.7),
        ] {
            let scale = tensors.scalar(&format!("{LAYER}.{name}"));
            tensors.set_scalar(&format!("{LAYER}.{name}"), scale * factor);
        }
        let scale = tensors.scalar("lm_head.weight_scale_2");
        tensors.set_scalar("mtp.lm_head.weight_scale_2", scale / 2.0);
        for (code, any) in
            tensors.bytes(&format!("{LAYER}.0.mlp.down_proj.weight_scale")).iter_mut().zip((0..0x7f).cycle())
        {
            *code = any;
        }
    })
}
