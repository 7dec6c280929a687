//! E2M1, the four-bit element of NVFP4: a sign bit above the index of a magnitude.

pub const MAX: f32 = 6.0;
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, MAX];
pub(super) const SIGN: u8 = 8;

pub fn decode(code: u8) -> f32 {
    let magnitude = MAGNITUDES[usize::from(code & 7)];
    if code & SIGN == 0 { magnitude } else { -magnitude }
}

/// Rounds to nearest with ties to the even code, and saturates.
#[inline]
pub fn encode(x: f32) -> u8 {
    let magnitude = x.abs();
    let above = |midpoint: f32| u8::from(magnitude > midpoint);
    let from = |midpoint: f32| u8::from(magnitude >= midpoint);
    let index = above(0.25) + from(0.75) + above(1.25) + from(1.75) + above(2.5) + from(3.5) + above(5.0);
    if x < 0.0 { index | SIGN } else { index }
}

/// The same rounding of a magnitude without a code, in a form that vectorises: adding a power of
/// two and taking it away again drops the bits that E2M1 lacks.
#[inline]
pub fn round_magnitude(magnitude: f32) -> f32 {
    let limited = if magnitude < MAX { magnitude } else { MAX };
    let binade = (if limited > 1.0 { limited } else { 1.0 }).to_bits() & f32::INFINITY.to_bits();
    let large = f32::from_bits(binade + (22 << 23));
    limited + large - large
}
