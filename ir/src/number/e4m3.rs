//! E4M3: a sign, four exponent bits biased by 7 and three mantissa bits. It has no infinity.

pub const MAX: f32 = 448.0;
/// The smallest positive value, and the step between subnormals.
pub const MIN_POSITIVE: f32 = 1.0 / 512.0;
const MIN_NORMAL: f32 = 8.0 * MIN_POSITIVE;
pub(super) const NAN: u8 = 0x7f;
pub(crate) const SIGN: u8 = 0x80;
/// The mantissa bits that f32 has and E4M3 lacks.
const DROPPED: u32 = 20;
/// The difference between the two exponent biases, at the exponent's place in a code.
const REBIAS: u32 = (127 - 7) << 3;

pub fn decode(code: u8) -> f32 {
    let magnitude = match code & !SIGN {
        NAN => f32::NAN,
        subnormal @ 0..8 => f32::from(subnormal) * MIN_POSITIVE,
        normal => f32::from_bits((u32::from(normal) + REBIAS) << DROPPED),
    };
    if code & SIGN == 0 { magnitude } else { -magnitude }
}

/// Rounds to nearest with ties to even, and saturates.
pub fn encode(x: f32) -> u8 {
    let magnitude = x.abs().min(MAX);
    let code = if x.is_nan() {
        NAN
    } else if magnitude < MIN_NORMAL {
        (magnitude / MIN_POSITIVE).round_ties_even() as u8
    } else {
        let bits = magnitude.to_bits();
        let just_under_half = (1 << (DROPPED - 1)) - 1;
        (((bits + just_under_half + (bits >> DROPPED & 1)) >> DROPPED) - REBIAS) as u8
    };
    if x.is_sign_negative() { code | SIGN } else { code }
}
