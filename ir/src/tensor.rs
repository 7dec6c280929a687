//! Weights on their way from a checkpoint to the interpreter or a target's packer.

use std::borrow::Cow;
use std::ops::Range;

use half::{bf16, f16};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::number::{
    BLOCK, Fp8, Granularity, INT8_FLOOR, INT8_MAX, Nvfp4, TensorScale, e4m3, finite_max_magnitude,
    max_magnitude, round,
};
use crate::{Format, Op, Type};

/// This many elements are handled at a time, so that no whole tensor is copied as f32. It is a whole number
/// of blocks.
const CHUNK: usize = 1 << 16;

#[derive(Debug, thiserror::Error)]
#[error("weight `{name}` {problem}")]
pub struct WeightError {
    pub name: String,
    pub problem: String,
}

impl WeightError {
    fn damaged(name: &str) -> Self {
        let problem =
            "holds NaN, infinity or a negative scale; the checkpoint is damaged, so get a fresh copy";
        Self { name: name.into(), problem: problem.into() }
    }
}

/// Where `weight` ops find their numbers.
pub trait Weights {
    /// The tensor called `name`, which must have the shape of `ty`. It should be cheap: borrow, do not read.
    fn find(&self, name: &str, ty: &Type) -> Result<SourceTensor<'_>, WeightError>;

    /// One of the scales that a quantized checkpoint may have beside a linear's weight.
    fn scale(&self, _name: &str) -> Result<Option<f32>, WeightError> {
        Ok(None)
    }
}

/// A source that makes up a tensor of any name and shape from a seed. Its matrices keep their input's
/// magnitude.
pub struct RandomWeights(pub u64);

impl Weights for RandomWeights {
    fn find(&self, name: &str, ty: &Type) -> Result<SourceTensor<'_>, WeightError> {
        let bound = if let [_, depth] = ty.shape()[..] { (3.0 / depth as f32).sqrt() } else { 1.0 };
        Ok(SourceTensor::Random { seed: xxh3_64_with_seed(name.as_bytes(), self.0), bound })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    F32,
    F16,
    Bf16,
}

/// Numbers as their source has them, row by row.
#[derive(Clone, Debug)]
pub enum SourceTensor<'a> {
    /// The bytes are little-endian.
    Stored {
        element: Element,
        bytes: Cow<'a, [u8]>,
    },
    /// The numbers lie within ±`bound`, in blocks of differing magnitude. They are made as they are read.
    Random {
        seed: u64,
        bound: f32,
    },
    Fp8(Fp8<'a>),
    Nvfp4(Nvfp4<'a>),
}

impl SourceTensor<'_> {
    pub fn from_f32(values: &[f32]) -> SourceTensor<'static> {
        SourceTensor::Stored {
            element: Element::F32,
            bytes: values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        }
    }

    /// Returns the tensor's format, if it is quantized already.
    pub fn format(&self) -> Option<Format> {
        match self {
            Self::Fp8(quantized) => Some(quantized.format()),
            Self::Nvfp4(_) => Some(Format::Nvfp4),
            _ => None,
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
            Self::Fp8(ref quantized) => quantized.decode(range),
            Self::Nvfp4(ref quantized) => quantized.decode(range),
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

    /// The largest magnitude among the first `len` numbers, which must all be finite.
    pub fn checked_max(&self, name: &str, len: usize) -> Result<f32, WeightError> {
        self.finite_max(len).ok_or_else(|| WeightError::damaged(name))
    }

    fn finite_max(&self, len: usize) -> Option<f32> {
        if let Self::Random { bound, .. } = self {
            return Some(*bound);
        }
        self.chunks(len).map(|chunk| finite_max_magnitude(&chunk)).try_reduce(|| 0.0, |a, b| Some(a.max(b)))
    }

    fn chunks(&self, len: usize) -> impl IndexedParallelIterator<Item = Vec<f32>> {
        (0..len).into_par_iter().step_by(CHUNK).map(move |start| self.values(start..len.min(start + CHUNK)))
    }
}

/// The value of a leaf op.
#[derive(Clone, Debug)]
pub enum Tensor<'a> {
    /// It is rounded to the format as it is read.
    Dense(SourceTensor<'a>, Format),
    Fp8(Fp8<'a>),
    Nvfp4(Nvfp4<'a>),
    /// Each row has a scale of its own.
    Int8 {
        codes: Vec<i8>,
        scales: Vec<f32>,
        width: usize,
    },
}

impl<'a> Tensor<'a> {
    /// Evaluates a `weight` or `constant` op of type `ty`. Numbers that have its format keep their bits.
    pub fn of_leaf(leaf: &Op, ty: &Type, weights: &'a dyn Weights) -> Result<Self, WeightError> {
        let len = ty.shape().iter().product();
        let (name, given) = match leaf {
            Op::Weight { name } => (name.clone(), weights.find(name, ty)?),
            Op::Constant { value } => (value.to_string(), SourceTensor::from_f32(&vec![value.0 as f32; len])),
            other => panic!("`{}` is not a leaf", other.name()),
        };
        Self::of_given(given, ty).ok_or_else(|| WeightError::damaged(&name))
    }

    fn of_given(given: SourceTensor<'a>, ty: &Type) -> Option<Self> {
        let len = ty.shape().iter().product();
        let format = ty.format();
        let max = match given {
            SourceTensor::Fp8(quantized) if format == quantized.format() => {
                return quantized.is_sound().then_some(Self::Fp8(quantized));
            }
            SourceTensor::Nvfp4(quantized) if format == Format::Nvfp4 => {
                let top = e4m3::decode(quantized.block_scales.iter().copied().fold(0, u8::max));
                return (top.is_finite() && top.is_sign_positive()).then_some(Self::Nvfp4(quantized));
            }
            _ => given.finite_max(len)?,
        };
        Some(match format {
            Format::Fp8 => {
                let scale = Fp8::fitting_scale(max);
                let encode = |chunk: Vec<f32>| chunk.into_iter().map(move |x| e4m3::encode(x / scale));
                Self::Fp8(Fp8 {
                    codes: given.chunks(len).flat_map_iter(encode).collect::<Vec<_>>().into(),
                    scales: vec![scale],
                    granularity: Granularity::Tensor,
                    width: ty.width(),
                })
            }
            Format::BlockFp8 => Self::Fp8(Fp8::in_blocks(&given.values(0..len), ty.width())),
            Format::Nvfp4 => {
                let tensor_scale = TensorScale::fitting(max);
                let mut codes = vec![0; len / 2];
                let mut block_scales = vec![0; len / BLOCK];
                let places = codes.par_chunks_mut(CHUNK / 2).zip(block_scales.par_chunks_mut(CHUNK / BLOCK));
                given.chunks(len).zip(places).for_each(|(chunk, (codes, block_scales))| {
                    let part = Nvfp4::search(&chunk, tensor_scale);
                    codes.copy_from_slice(&part.codes);
                    block_scales.copy_from_slice(&part.block_scales);
                });
                Self::Nvfp4(Nvfp4 { codes: codes.into(), block_scales: block_scales.into(), tensor_scale })
            }
            Format::Int8 => {
                let width = ty.width();
                let mut codes = vec![0; len];
                let scales = codes.par_chunks_mut(width).enumerate().map(|(row, codes)| {
                    let values = given.values(row * width..(row + 1) * width);
                    let scale = max_magnitude(&values).max(INT8_FLOOR) / INT8_MAX;
                    for (code, x) in codes.iter_mut().zip(values) {
                        *code = (x / scale).round_ties_even() as i8;
                    }
                    scale
                });
                Self::Int8 { scales: scales.collect(), codes, width }
            }
            format => Self::Dense(given, format),
        })
    }

    pub fn values(&self, range: Range<usize>) -> Vec<f32> {
        match self {
            Self::Dense(dense, format) => round(&dense.values(range), *format, 1.0),
            Self::Fp8(quantized) => quantized.decode(range),
            Self::Nvfp4(quantized) => quantized.decode(range),
            Self::Int8 { codes, .. } => {
                range.map(|index| f32::from(codes[index]) * self.scale(index)).collect()
            }
        }
    }

    /// The elements of some whole blocks, as a checkpoint would store them. A dense tensor gives bf16.
    pub(crate) fn codes(&self, range: Range<usize>) -> Cow<'_, [u8]> {
        match self {
            Self::Dense(dense, _) => {
                let codes: Vec<bf16> = dense.values(range).into_iter().map(bf16::from_f32).collect();
                bytemuck::cast_slice(&codes).to_vec().into()
            }
            Self::Fp8(quantized) => quantized.codes[range].into(),
            Self::Int8 { codes, .. } => bytemuck::cast_slice(&codes[range]).into(),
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

    /// The scale of the square block that an element of a `block-fp8` matrix lies in.
    pub(crate) fn square_scale(&self, element: usize) -> f32 {
        match self {
            Self::Fp8(quantized) => quantized.scale(element),
            _ => unreachable!("only FP8 has square blocks"),
        }
    }

    /// What the sum over this element's row is multiplied by.
    pub(crate) fn scale(&self, element: usize) -> f32 {
        match self {
            Self::Int8 { scales, width, .. } => scales[element / width],
            Self::Dense(..) => 1.0,
            Self::Fp8(Fp8 { granularity: Granularity::Block, .. }) => 1.0,
            Self::Fp8(quantized) => quantized.scale(element),
            Self::Nvfp4(quantized) => quantized.tensor_scale.multiplier(),
        }
    }
}
