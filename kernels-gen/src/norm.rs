//! The ops that normalise runs of columns, in the terms that every target's kernel needs.

use eitri_ir::{FusedNorm, L2Norm, Op, RmsNorm, Signature};

use crate::{Checked, not_lowerable};

#[derive(Clone, Copy)]
pub enum Norm {
    /// `(x) -> y`.
    L2(L2Norm),
    /// `(x, weight) -> y`.
    Rms(RmsNorm),
    /// `(x, weight[, bias]) -> y`. The mean is taken away first.
    Layer { norm: RmsNorm, has_bias: bool },
    /// `(residual, x, weight) -> (sum, y)`.
    AddRms(RmsNorm),
}

impl Norm {
    pub const RMS_WEIGHT: usize = 1;
    pub const LAYER_BIAS: usize = 2;
    pub const ADD_RMS_WEIGHT: usize = 2;

    pub fn of(op: &Op) -> Checked<Self> {
        match *op {
            Op::L2Norm(norm) => Ok(Self::L2(norm)),
            Op::LayerNorm { eps } | Op::FusedLayerNorm { eps, .. } => {
                Ok(Self::Layer { norm: RmsNorm { eps, offset: 0.0.into() }, has_bias: op.is_fused() })
            }
            Op::RmsNorm(norm) | Op::FusedNorm(FusedNorm { add: false, norm, .. }) => Ok(Self::Rms(norm)),
            Op::FusedNorm(FusedNorm { add: true, norm, .. }) => Ok(Self::AddRms(norm)),
            _ => not_lowerable(),
        }
    }

    /// How many columns are normalised together.
    pub fn run_len(self, signature: &Signature) -> usize {
        match self {
            Self::L2(norm) => norm.dim,
            Self::Rms(_) | Self::Layer { .. } => signature.inputs[Self::RMS_WEIGHT].width(),
            Self::AddRms(_) => signature.inputs[Self::ADD_RMS_WEIGHT].width(),
        }
    }
}
