//! Weights on their way from a checkpoint to the interpreter or a target's packer.

use std::borrow::Cow;
use std::ops::Range;

use half::{bf16, f16};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::number::{BLOCK, Nvfp4, TensorScale, e4m3, max_magnitude, round};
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

/// Has a tensor of any name and shape, made from a seed. A matrix keeps its input's magnitude.
pub struct RandomWeights(pub u64);

impl Weights for RandomWeights {
    fn find(&self, name: &str, shape: &[usize]) -> Result<Dense<'_>, WeightError> {
        let bound = if let &[_, depth] = shape { (3.0 / depth as f32).sqrt() } else { 1.0 };
        Ok(Dense::Random { seed: xxh3_64_with_seed(name.as_bytes(), self.0), bound })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    F32,
    F16,
    Bf16,
}

/// Unquantized numbers, row by row.
#[derive(Clone, Debug)]
pub enum Dense<'a> {
    /// Little-endian.
    Stored { element: Element, bytes: Cow<'a, [u8]> },
    /// Within ±`bound`, in blocks of differing magnitude. They are made as they are read.
    Random { seed: u64, bound: f32 },
}

impl Dense<'_> {
    pub fn from_f32(values: &[f32]) -> Dense<'static> {
        Dense::Stored {
            element: Element::F32,
            bytes: values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        }
    }

    pub fn values(&self, range: Range<usize>) -> Vec<f32> {
        fn decode<const N: usize>(
            bytes: &[u8],
            range: Range<usize>,
            one: impl Fn([u8; N]) -> f32,
        ) -> Vec<f32> {
            bytes.as_chunks().0[range].iter().map(|&element| one(element)).collect()
        }
        match *self {
            Self::Stored { element: Element::F32, ref bytes } => decode(bytes, range, f32::from_le_bytes),
            Self::Stored { element: Element::F16, ref bytes } => {
                decode(bytes, range, |bytes| f16::from_le_bytes(bytes).into())
            }
            Self::Stored { element: Element::Bf16, ref bytes } => {
                decode(bytes, range, |bytes| bf16::from_le_bytes(bytes).into())
            }
            Self::Random { seed, bound } => {
                let mut values = Vec::with_capacity(range.len() + 2 * BLOCK);
                for block in range.start / BLOCK..range.end.div_ceil(BLOCK) {
                    let hash = |part: u64| xxh3_64_with_seed(&(block as u64 * 8 + part).to_le_bytes(), seed);
                    let unit = bound / f32::from(i16::MAX) * (0.5 + f32::from(hash(4) as u8) / 512.0);
                    values.extend(
                        bytemuck::cast::<_, [i16; BLOCK]>([0, 1, 2, 3].map(hash))
                            .map(|x| f32::from(x) * unit),
                    );
                }
                values.drain(..range.start % BLOCK);
                values.truncate(range.len());
                values
            }
        }
    }

    fn chunks(&self, len: usize) -> impl IndexedParallelIterator<Item = Vec<f32>> {
        (0..len).into_par_iter().step_by(CHUNK).map(move |start| self.values(start..len.min(start + CHUNK)))
    }
}

/// The value of a leaf op.
#[derive(Clone, Debug)]
pub enum Tensor<'a> {
    /// It is rounded to the format as it is read.
    Dense(Dense<'a>, Format),
    Fp8 {
        codes: Vec<u8>,
        scale: f32,
    },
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
        let max = match dense {
            Dense::Random { bound, .. } => Some(bound),
            _ => dense.chunks(len).map(finite_max).try_reduce(|| 0.0, |a, b| Some(a.max(b))),
        };
        let problem = "holds NaN or infinity; the checkpoint is damaged, so get a fresh copy";
        let max = max.ok_or_else(|| WeightError { name, problem: problem.into() })?;
        Ok(match ty.format() {
            Format::Fp8 => {
                let scale = if max > 0.0 { max / e4m3::MAX } else { 1.0 };
                let encode =
                    |chunk: Vec<f32>| chunk.into_iter().map(|x| e4m3::encode(x / scale)).collect::<Vec<_>>();
                Self::Fp8 { codes: dense.chunks(len).map(encode).collect::<Vec<_>>().concat(), scale }
            }
            Format::Nvfp4 => {
                let mut whole = Nvfp4::encode(&[], TensorScale::fitting(max));
                let parts: Vec<Nvfp4> =
                    dense.chunks(len).map(|chunk| Nvfp4::encode(&chunk, whole.tensor_scale)).collect();
                for part in parts {
                    whole.codes.extend(part.codes);
                    whole.block_scales.extend(part.block_scales);
                }
                Self::Nvfp4(whole)
            }
            format => Self::Dense(dense, format),
        })
    }

    pub fn values(&self, range: Range<usize>) -> Vec<f32> {
        match self {
            Self::Dense(dense, format) => round(&dense.values(range), *format, 1.0),
            Self::Fp8 { codes, scale } => {
                codes[range].iter().map(|&code| e4m3::decode(code) * scale).collect()
            }
            Self::Nvfp4(quantized) => quantized.decode(range),
        }
    }

    /// The elements of some whole blocks, as a checkpoint would store them. A dense tensor gives bf16.
    pub(crate) fn codes(&self, range: Range<usize>) -> Cow<'_, [u8]> {
        match self {
            Self::Dense(dense, _) => {
                let codes: Vec<bf16> = dense.values(range).into_iter().map(bf16::from_f32).collect();
                bytemuck::cast_slice(&codes).to_vec().into()
            }
            Self::Fp8 { codes, .. } => codes[range].into(),
            Self::Nvfp4(quantized) => quantized.codes[range.start / 2..range.end / 2].into(),
        }
    }

    /// The scales of some whole blocks, if the format has any.
    pub(crate) fn block_scales(&self, range: Range<usize>) -> &[u8] {
        match self {
            Self::Nvfp4(quantized) => &quantized.block_scales[range.start / BLOCK..range.end / BLOCK],
            _ => &[],
        }
    }

    /// What all the codes are multiplied by.
    pub(crate) fn scale(&self) -> f32 {
        match self {
            Self::Dense(..) => 1.0,
            Self::Fp8 { scale, .. } => *scale,
            Self::Nvfp4(quantized) => quantized.tensor_scale.multiplier(),
        }
    }
}
