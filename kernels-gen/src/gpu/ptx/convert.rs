//! Conversions to and from the narrow formats. The first number always lies lowest in a word.

use eitri_ir::gpu::GpuSpec;
use half::f16;

use super::{Input, compute, word};
use crate::emit::{Float, Int};

use crate::rounding::{E4M3_OVER_F16, encode_e4m3};

#[derive(Clone, Copy)]
pub enum Half {
    F16,
    Bf16,
}

impl Half {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        }
    }

    pub fn pack<'k>(self, low: Float<'k>, high: Float<'k>) -> Int<'k> {
        compute(low.k, &format!("cvt.rn.{}x2.f32 $0, $2, $1;", self.name()), 1, &[word(low), word(high)])[0]
    }

    /// It saturates in one instruction, which needs PTX 8.1.
    pub fn pack_finite<'k>(self, low: Float<'k>, high: Float<'k>) -> Int<'k> {
        let text = format!("cvt.rn.satfinite.{}x2.f32 $0, $2, $1;", self.name());
        compute(low.k, &text, 1, &[word(low), word(high)])[0]
    }

    /// Packs each two lanes into a word. Conversion to f16 saturates.
    pub fn pack_all(self, x: Float<'_>) -> Int<'_> {
        let x = match self {
            Self::F16 => x.max(f16::MIN.to_f32()).min(f16::MAX.to_f32()),
            Self::Bf16 => x,
        };
        Int::of_lanes((0..x.lanes()).step_by(2).map(|lane| self.pack(x.lane(lane), x.lane(lane + 1))))
    }
}

/// The products of two pairs of bf16.
pub fn multiply_bf16<'k>(a: Int<'k>, b: Int<'k>) -> Int<'k> {
    const MINUS_ZEROS: usize = 0x8000_8000;
    compute(a.k, "fma.rn.bf16x2 $0, $1, $2, $3;", 1, &[word(a), word(b), word(a.k.index(MINUS_ZEROS))])[0]
}

/// Rounds `x` to words of `pairs` pairs of a narrow type, on a GPU that has such conversions.
fn pack_narrow<'k>(x: Float<'k>, ty: &str, pairs: usize) -> Int<'k> {
    let convert =
        |pair: usize| format!("cvt.rn.satfinite.{ty}x2.f32 p{pair}, ${}, ${}; ", 2 * pair + 2, 2 * pair + 1);
    let parts: Vec<String> = (0..pairs).map(|pair| format!("p{pair}")).collect();
    let text = format!(
        "{{ .reg .b{} p<{pairs}>; {}mov.b32 $0, {{{}}}; }}",
        32 / pairs,
        (0..pairs).map(convert).collect::<String>(),
        parts.join(", ")
    );
    Int::of_lanes((0..x.lanes()).step_by(2 * pairs).map(|first| {
        let inputs: Vec<Input> = (first..first + 2 * pairs).map(|lane| word(x.lane(lane))).collect();
        compute(x.k, &text, 1, &inputs)[0]
    }))
}

/// Packs eight lanes into each word. The GPU must have narrow conversions.
pub fn pack_e2m1(x: Float<'_>) -> Int<'_> {
    pack_narrow(x, "e2m1", 4)
}

/// Packs four lanes into each word.
pub fn pack_e4m3<'k>(gpu: &GpuSpec, x: Float<'k>) -> Int<'k> {
    if gpu.has_narrow_conversions { pack_narrow(x, "e4m3", 2) } else { encode_e4m3(x).as_ints(32) }
}

/// Splits four numbers into a word of E4M3 and a word of E5M2 for what that misses. The sums are as close to the
/// numbers as bf16 is, over the range of f16. The GPU must have narrow conversions.
pub fn split_into_fp8<'k>(x: &[Float<'k>; 4]) -> [Int<'k>; 2] {
    let split = |pair: usize| {
        format!(
            "cvt.rn.satfinite.f16x2.f32 whole, ${}, ${}; cvt.rn.satfinite.e4m3x2.f16x2 high{pair}, whole; \
            cvt.rn.f16x2.e4m3x2 part, high{pair}; sub.rn.f16x2 part, whole, part; \
            cvt.rn.satfinite.e5m2x2.f16x2 low{pair}, part; ",
            2 * pair + 3,
            2 * pair + 2
        )
    };
    let text = format!(
        "{{ .reg .b32 whole, part; .reg .b16 high<2>, low<2>; {}{}\
        mov.b32 $0, {{high0, high1}}; mov.b32 $1, {{low0, low1}}; }}",
        split(0),
        split(1)
    );
    let words = compute(x[0].k, &text, 2, &x.map(word));
    [words[0], words[1]]
}

/// Four E4M3 codes as two pairs of f16, the even ones and the odd ones, divided by [`e4m3_reduction`].
pub fn widen_e4m3<'k>(gpu: &GpuSpec, codes: Int<'k>) -> [Int<'k>; 2] {
    if !gpu.has_narrow_conversions {
        return [codes << 8, codes].map(|high| high & 0x8000_8000 | high >> 1 & 0x3f80_3f80);
    }
    let text = "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; \
                mov.b32 {even, odd}, sorted; cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }";
    let pairs = compute(codes.k, text, 2, &[word(codes)]);
    [pairs[0], pairs[1]]
}

pub fn e4m3_reduction(gpu: &GpuSpec) -> f32 {
    if gpu.has_narrow_conversions { 1.0 } else { E4M3_OVER_F16 }
}
