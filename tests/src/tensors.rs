//! A checkpoint's tensors in memory, to be changed and saved again.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::fixtures;

const FILE: &str = "model.safetensors";

pub struct Tensors(pub BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Tensors {
    /// A copy of an unsharded fixture, after `change`.
    pub fn changed(fixture: &str, change: impl FnOnce(&mut Self)) -> TempDir {
        let folder = fixtures::copy_of(fixture);
        let mut tensors = Self::read(folder.path());
        change(&mut tensors);
        let views = tensors.0.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.path().join(FILE)).unwrap();
        folder
    }

    pub fn read(folder: &Path) -> Self {
        let bytes = fs::read(folder.join(FILE)).unwrap();
        let all = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        Self(
            all.map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into()))).collect(),
        )
    }

    pub fn bytes(&mut self, name: &str) -> &mut Vec<u8> {
        &mut self.0.get_mut(name).expect(name).2
    }

    pub fn set_scalar(&mut self, name: &str, value: f32) {
        self.0.insert(name.into(), (Dtype::F32, vec![], value.to_le_bytes().into()));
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
