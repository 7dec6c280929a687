//! E2M1, the four-bit element of NVFP4: a sign bit above the index of a magnitude.

pub const MAX: f32 = 6.0;
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, MAX];
pub(super) const SIGN: u8 = 8;

pub fn decode(code: u8) -> f32 {
    let magnitude = MAGNITUDES[usize::from(code & 7)];
    if code & SIGN == 0 { magnitude } else { -magnitude }
}

/// Rounds to nearest with ties to the even code, and saturates.
pub fn encode(x: f32) -> u8 {
    let passes = |below: usize| {
        let midpoint = (MAGNITUDES[below] + MAGNITUDES[below + 1]) / 2.0;
        if below.is_multiple_of(2) { x.abs() > midpoint } else { x.abs() >= midpoint }
    };
    let index: u8 = (0..7).map(|below| u8::from(passes(below))).sum();
    if x < 0.0 { index | SIGN } else { index }
}
