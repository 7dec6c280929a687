//! Exact codecs for the IR's number formats.

pub mod e2m1;
pub mod e4m3;
mod fp8;
mod nvfp4;

pub use fp8::{FP8_BLOCK, Fp8, Granularity};
use half::{bf16, f16};
pub use nvfp4::{Nvfp4, RANGE as NVFP4_RANGE, TensorScale};

use crate::Format;

/// In the formats that have blocks, this many consecutive elements of a row share a scale.
pub const BLOCK: usize = 16;
/// The same for `int8x64`.
pub const GROUP: usize = 4 * BLOCK;
/// The largest magnitude of an int8 element.
pub const INT8_MAX: f32 = 127.0;
/// The least block magnitude that int8 scales for, which keeps the scale's inverse finite.
pub const INT8_FLOOR: f32 = 1e-30;

pub fn max_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |max, value| max.max(value.abs()))
}

/// The same, unless a value is NaN or infinite. Magnitudes are in the order of their bits, which compare faster.
pub fn finite_max_magnitude(values: &[f32]) -> Option<f32> {
    let max = f32::from_bits(values.iter().fold(0, |max, value| value.abs().to_bits().max(max)));
    max.is_finite().then_some(max)
}

/// The nearest numbers that `format` can hold. Only NVFP4 and FP8 read `tensor_scale`.
pub fn round(values: &[f32], format: Format, tensor_scale: f32) -> Vec<f32> {
    let each = |round: fn(f32) -> f32| values.iter().map(|&value| round(value)).collect();
    match format {
        Format::F32 => values.to_vec(),
        Format::Bf16 => each(|x| bf16::from_f32(x).into()),
        Format::F16 => each(|x| f16::from_f32(x.clamp(f16::MIN.into(), f16::MAX.into())).into()),
        Format::E4m3 => each(|x| e4m3::decode(e4m3::encode(x))),
        Format::Fp8 => {
            values.iter().map(|x| e4m3::decode(e4m3::encode(x / tensor_scale)) * tensor_scale).collect()
        }
        Format::BlockFp8 => unreachable!("only whole matrices are rounded in square blocks"),
        Format::Int8 | Format::Int8x64 => values.chunks(format.scaled_run()).flat_map(round_int8).collect(),
        Format::Nvfp4 => Nvfp4::encode(values, TensorScale::Multiplier(tensor_scale)).decode(0..values.len()),
    }
}

fn round_int8(block: &[f32]) -> impl Iterator<Item = f32> {
    let max = max_magnitude(block).max(INT8_FLOOR);
    block.iter().map(move |x| (x * (INT8_MAX / max)).round_ties_even() * (max / INT8_MAX))
}
