//! What the golden files hold.

use anyhow::Result;
use bytemuck::Pod;
use eitri_ir::interp::Rows;
use safetensors::SafeTensors;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Variants {
    /// The reply of a family's first variant, on which all its logits were teacher-forced.
    #[serde(rename = "bf16", alias = "fp8", alias = "yarn")]
    pub first: Reply,
}

#[derive(Deserialize)]
pub struct Reply {
    pub ids: Vec<u32>,
    pub margins: Vec<f32>,
    pub text: String,
}

pub fn flat<T: Pod>(tensors: &SafeTensors, name: &str) -> Result<Vec<T>> {
    Ok(tensors.tensor(name)?.data().chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
}

pub fn rows(tensors: &SafeTensors, name: &str) -> Result<Rows> {
    let width = tensors.tensor(name)?.shape()[1];
    Ok(flat(tensors, name)?.chunks(width).map(<[f32]>::to_vec).collect())
}
