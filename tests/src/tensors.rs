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
