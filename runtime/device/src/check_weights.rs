//! The weights of one of an artifact's checks, which whoever runs it must pack.

use std::sync::Arc;

use anyhow::{Context, Result};
use eitri_ir::artifact::Check;
use eitri_ir::tensor::Weights;
use memmap2::MmapMut;

use crate::backend::WeightBytes;

#[derive(Clone)]
pub struct CheckWeights(Arc<MmapMut>);

impl CheckWeights {
    pub fn pack(check: &Check, weights: &dyn Weights) -> Result<Self> {
        let len = check.weights.iter().map(|(span, _)| span.offset + span.len).max().unwrap_or(1);
        let mut bytes = MmapMut::map_anon(len).context("there is too little memory for an op's weights")?;
        for (span, packed) in &check.weights {
            let mut out = &mut bytes[span.offset..][..span.len];
            for part in packed.parts() {
                part.layout.write(&part.tensors(weights)?, &mut out)?;
            }
        }
        Ok(Self(Arc::new(bytes)))
    }
}

impl WeightBytes for CheckWeights {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}
