//! The IR's number formats in kernel code. Each function agrees bit for bit with `eitri_ir::number`.

use eitri_ir::number::{INT8_FLOOR, INT8_MAX, e2m1, e4m3};
use half::f16;

use crate::emit::{Float, Int};
use crate::math::divide;

/// An E4M3 code laid over an f16's bits is worth this much less: their biases differ by 8.
pub const E4M3_OVER_F16: f32 = 256.0;

/// Rounds to a format with `mantissa_bits` and these limits. Adding a large power of two and
/// taking it away again drops the unwanted bits, with ties to even. NaN becomes `max`.
fn round_small_float(x: Float<'_>, mantissa_bits: usize, min_normal: f32, max: f32) -> Float<'_> {
    const EXPONENT_MASK: usize = 0x7f80_0000;
    let magnitude = x.abs().min(max);
    let binade = magnitude.max(min_normal).as_ints(32) & EXPONENT_MASK;
    let large = (binade + ((23 - mantissa_bits) << 23)).as_floats();
    (magnitude + large - large).with_sign_of(x)
}

pub fn round_e2m1(x: Float<'_>) -> Float<'_> {
    round_small_float(x, 1, 1.0, e2m1::MAX)
}

pub fn round_e4m3(x: Float<'_>) -> Float<'_> {
    round_small_float(x, 3, 8.0 * e4m3::MIN_POSITIVE, e4m3::MAX)
}

pub fn encode_e4m3(x: Float<'_>) -> Int<'_> {
    let half = (round_e4m3(x) * E4M3_OVER_F16.recip()).convert(16).as_ints(16);
    (half >> 7 & 0x7f | half >> 8 & 0x80).truncate(8)
}

/// The values of E4M3 codes divided by [`E4M3_OVER_F16`], which callers fold into another factor.
pub fn decode_e4m3_reduced(codes: Int<'_>) -> Float<'_> {
    e4m3_as_f16(codes).convert(32)
}

/// Does what [`decode_e4m3_reduced`] does, but gives f16.
pub fn e4m3_as_f16(codes: Int<'_>) -> Float<'_> {
    // Sign extension puts the sign in both top bits; the lower belongs to the exponent.
    (codes.sign_extend(16) << 7 & 0xbfff).as_floats()
}

/// Reads the low four bits of each lane, which laid over an f16 are worth 2^14 times less.
pub fn decode_e2m1(codes: Int<'_>) -> Float<'_> {
    ((codes & 7) << 9 | (codes & 8) << 12).truncate(16).as_floats().convert(32) * 16_384.0
}

/// Saturates, and turns NaN into a number, so that a cache holds only finite values.
pub fn encode_f16(x: Float<'_>) -> Int<'_> {
    x.max(f16::MIN.to_f32()).min(f16::MAX.to_f32()).convert(16).as_ints(16)
}

pub fn round_f16(x: Float<'_>) -> Float<'_> {
    encode_f16(x).as_floats().convert(32)
}

pub fn round_bf16(x: Float<'_>) -> Float<'_> {
    let bits = x.as_ints(32);
    ((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff_0000).as_floats()
}

pub fn decode_bf16(codes: Int<'_>) -> Float<'_> {
    (codes.zero_extend(32) << 16).as_floats()
}

/// Returns one block's integers and its scale.
pub fn scale_int8(block: Float<'_>) -> (Float<'_>, Float<'_>) {
    let max = block.abs().greatest().max(INT8_FLOOR);
    ((block * (block.k.float(INT8_MAX) / max)).round(), max / INT8_MAX)
}

/// One block divided by its scales and not yet rounded, and its E4M3 block scale.
pub fn scale_nvfp4<'k>(block: Float<'k>, tensor_scale: Float<'k>) -> (Float<'k>, Float<'k>) {
    let max = block.abs().greatest();
    let fitted = round_e4m3((max / (tensor_scale * e2m1::MAX)).max(e4m3::MIN_POSITIVE));
    let scale = max.gt(0.0).select(fitted, 1.0);
    (divide(block, scale * tensor_scale), scale)
}
