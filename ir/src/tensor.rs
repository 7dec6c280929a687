//! Weights on their way from a checkpoint to the interpreter or a target's packer.

use std::borrow::Cow;
use std::ops::Range;

use half::{bf16, f16};
use rayon::prelude::*;

use crate::number::{Nvfp4, TensorScale, max_magnitude};
use crate::{Format, Op, Type};

/// Elements handled at a time, so that no f32 copy of a whole tensor is made. It is whole blocks.
const CHUNK: usize = 1 << 16;

#[derive(Debug, thiserror::Error)]
#[error("weight `{name}` {problem}")]
pub struct WeightError {
    pub name: String,
    pub problem: String,
}

/// Where `weight` ops find their numbers.
pub trait Weights {
    /// The tensor called `name`, which must have this shape. It should be cheap: borrow, do not read.
    fn find(&self, name: &str, shape: &[usize]) -> Result<Dense<'_>, WeightError>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    F32,
    F16,
    Bf16,
}

/// Unquantized numbers: row-major and little-endian.
#[derive(Clone, Debug)]
pub struct Dense<'a> {
    pub element: Element,
    pub bytes: Cow<'a, [u8]>,
}

impl Dense<'_> {
    pub fn from_f32(values: &[f32]) -> Self {
        Self { element: Element::F32, bytes: values.iter().flat_map(|value| value.to_le_bytes()).collect() }
    }

    pub fn values(&self, range: Range<usize>) -> Vec<f32> {
        fn decode<const N: usize>(
            bytes: &[u8],
            range: Range<usize>,
            one: impl Fn([u8; N]) -> f32,
        ) -> Vec<f32> {
            bytes.as_chunks().0[range].iter().map(|&element| one(element)).collect()
        }
        match self.element {
            Element::F32 => decode(&self.bytes, range, f32::from_le_bytes),
            Element::F16 => decode(&self.bytes, range, |bytes| f16::from_le_bytes(bytes).into()),
            Element::Bf16 => decode(&self.bytes, range, |bytes| bf16::from_le_bytes(bytes).into()),
        }
    }

    fn chunks(&self, len: usize) -> impl IndexedParallelIterator<Item = Vec<f32>> {
        (0..len).into_par_iter().step_by(CHUNK).map(move |start| self.values(start..len.min(start + CHUNK)))
    }
}

/// The value of a leaf op. Whoever reads a dense tensor rounds it to the leaf's format.
#[derive(Clone, Debug)]
pub enum Tensor<'a> {
    Dense(Dense<'a>),
    Nvfp4(Nvfp4),
}

impl<'a> Tensor<'a> {
    /// Evaluates a `weight` or `constant` op of type `ty`.
    pub fn of_leaf(leaf: &Op, ty: &Type, weights: &'a dyn Weights) -> Result<Self, WeightError> {
        let len = ty.shape().iter().product();
        let (name, dense) = match leaf {
            Op::Weight { name } => (name.clone(), weights.find(name, &ty.shape())?),
            Op::Constant { value } => (value.to_string(), Dense::from_f32(&vec![value.0 as f32; len])),
            other => panic!("`{}` is not a leaf", other.name()),
        };
        let finite_max = |chunk: Vec<f32>| chunk.iter().all(|x| x.is_finite()).then(|| max_magnitude(&chunk));
        let Some(max) = dense.chunks(len).map(finite_max).try_reduce(|| 0.0, |a, b| Some(a.max(b))) else {
            return Err(WeightError {
                name,
                problem: "holds NaN or infinity; the checkpoint is damaged, so get a fresh copy".into(),
            });
        };
        if ty.format() != Format::Nvfp4 {
            return Ok(Self::Dense(dense));
        }
        let mut whole = Nvfp4::encode(&[], TensorScale::fitting(max));
        let parts: Vec<Nvfp4> =
            dense.chunks(len).map(|chunk| Nvfp4::encode(&chunk, whole.tensor_scale)).collect();
        for part in parts {
            whole.codes.extend(part.codes);
            whole.block_scales.extend(part.block_scales);
        }
        Ok(Self::Nvfp4(whole))
    }

    pub fn values(&self, range: Range<usize>) -> Vec<f32> {
        match self {
            Self::Dense(dense) => dense.values(range),
            Self::Nvfp4(quantized) => quantized.decode(range),
        }
    }
}
