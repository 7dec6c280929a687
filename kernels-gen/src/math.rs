//! Elementary functions, accurate to a few units in the last place of an f32. They need no
//! library. On CPUs they use only IEEE arithmetic, and so give the same bits on all.

use std::f32::consts::{LN_2, LOG2_E, TAU};
use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use crate::emit::{Dialect, Float, Int};
use crate::gpu_math;

const MANTISSA_BITS: usize = 23;
const EXPONENT_BIAS: usize = 127;
const LOWEST_POWER: f32 = -87.0;
/// Adding this rounds to an integer and leaves it in the low mantissa bits.
const ROUNDER: f32 = (3 << (MANTISSA_BITS - 1)) as f32;

/// The polynomial with these coefficients, the constant first.
fn polynomial<'k>(x: Float<'k>, coefficients: impl DoubleEndedIterator<Item = f32>) -> Float<'k> {
    coefficients
        .rev()
        .map(|coefficient| x.k.float(coefficient))
        .reduce(|sum, next| sum.mul_add(x, next))
        .expect("a polynomial has terms")
}

fn inverse_factorial(n: u16) -> f32 {
    1.0 / (1..=n).map(f32::from).product::<f32>()
}

/// The result is exactly 1 at 0, and exactly 0 where it would be subnormal or `x` is NaN.
pub fn exp(x: Float<'_>) -> Float<'_> {
    const HIGHEST: f32 = 88.0;
    const LN_2_REST: f32 = (std::f64::consts::LN_2 - LN_2 as f64) as f32;

    let bounded = x.min(HIGHEST);
    let shifted = bounded.mul_add(LOG2_E, ROUNDER);
    let doublings = shifted - ROUNDER;
    let rest = doublings.mul_add(-LN_2_REST, doublings.mul_add(-LN_2, bounded));
    let fraction = polynomial(rest, (0..=6).map(inverse_factorial));
    let scaled = fraction.as_ints(32) + (shifted.as_ints(32) << MANTISSA_BITS);
    x.gt(LOWEST_POWER).select(scaled.as_floats(), 0.0)
}

/// Rounds a number below 2^22 with ties to even. Unlike a conversion, it also gives some integer for NaN.
pub fn nearest_int(x: Float<'_>) -> Int<'_> {
    (x + ROUNDER).as_ints(32) - ROUNDER.to_bits() as usize
}

/// `2^x` within 3e-6 of its size, which is enough for weights that are then rounded. It is exact for whole numbers
/// from -87 to 127.
pub fn rough_exp2(x: Float<'_>) -> Float<'_> {
    exp2_from(x, LOWEST_POWER)
}

/// The same, but exactly 0 from -127 down and for NaN, where the exponent's bits run out.
pub fn fading_exp2(x: Float<'_>) -> Float<'_> {
    exp2_from(x, -(EXPONENT_BIAS as f32))
}

fn exp2_from(x: Float<'_>, lowest: f32) -> Float<'_> {
    const COEFFICIENTS: [f32; 5] = [1.0, 0.693_124_2, 0.240_241, 0.055_906_43, 0.009_582_853];
    let bounded = x.max(lowest);
    let shifted = bounded + ROUNDER;
    let fraction = polynomial(bounded - (shifted - ROUNDER), COEFFICIENTS.into_iter());
    (fraction.as_ints(32) + (shifted.as_ints(32) << MANTISSA_BITS)).as_floats()
}

/// `ln(1 + x)` for `x` in [0, 1], as `2 atanh(x / (2 + x))`.
fn ln_1p(x: Float<'_>) -> Float<'_> {
    let z = x / (x + 2.0);
    z * polynomial(z * z, (0..8u16).map(|term| 2.0 / f32::from(2 * term + 1)))
}

/// `x` must be positive and normal.
pub fn ln(x: Float<'_>) -> Float<'_> {
    let bits = x.as_ints(32);
    let exponent = (bits >> MANTISSA_BITS) - EXPONENT_BIAS;
    let mantissa = (bits - (exponent << MANTISSA_BITS)).as_floats();
    exponent.to_float().mul_add(LN_2, ln_1p(mantissa - 1.0))
}

pub fn sigmoid(x: Float<'_>) -> Float<'_> {
    match x.k.dialect {
        Dialect::Cpu => x.k.float(1.0) / (exp(-x) + 1.0),
        Dialect::Gpu => x.map(|x| gpu_math::reciprocal(gpu_math::exp2(x * -LOG2_E) + 1.0)),
    }
}

pub fn silu(x: Float<'_>) -> Float<'_> {
    match x.k.dialect {
        Dialect::Cpu => x / (exp(-x) + 1.0),
        Dialect::Gpu => x * sigmoid(x),
    }
}

/// The normal distribution's tail is Abramowitz and Stegun's formula 26.2.17, which is within 1e-7.
pub fn gelu(x: Float<'_>) -> Float<'_> {
    const COEFFICIENTS: [f32; 5] = [0.319_381_54, -0.356_563_78, 1.781_477_9, -1.821_256, 1.330_274_5];
    let t = x.k.float(1.0) / x.abs().mul_add(0.231_641_9, 1.0);
    let density = exp(x * x * -0.5) * TAU.sqrt().recip();
    let tail = density * t * polynomial(t, COEFFICIENTS.into_iter());
    x * x.lt(0.0).select(tail, -tail + 1.0)
}

/// `(1 + tanh y) / 2` is the sigmoid of `2y`.
pub fn gelu_by_tanh(x: Float<'_>) -> Float<'_> {
    x * sigmoid(x * (x * x).mul_add(0.044_715, 1.0) * (2.0 * FRAC_2_PI.sqrt()) as f32)
}

/// `limit tanh(x / limit)`. Near 0 the exponential would cancel, so a series takes over.
pub fn soft_cap(x: Float<'_>, limit: f32) -> Float<'_> {
    const SERIES: [f32; 5] = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0];
    let y = x * limit.recip();
    let power = exp(y.abs() * -2.0);
    let far = ((-power + 1.0) / (power + 1.0) * limit).with_sign_of(x);
    y.abs().gt(0.25).select(far, x * polynomial(y * y, SERIES.into_iter()))
}

/// Divides a block by one number, rounding as IEEE division does. A GPU divides in a slow subroutine, so it
/// takes one reciprocal, and corrects each product with its exact remainder (Markstein's method).
pub fn divide<'k>(block: Float<'k>, divisor: Float<'k>) -> Float<'k> {
    if block.k.dialect == Dialect::Cpu {
        return block / divisor;
    }
    let reciprocal = block.k.float(1.0) / divisor;
    let estimate = block * reciprocal;
    estimate.mul_add(-divisor, block).mul_add(reciprocal, estimate)
}

/// DeltaNet's forgetting factor.
pub fn decay<'k>(a: Float<'k>, a_log: Float<'k>, bias: Float<'k>) -> Float<'k> {
    exp(log_decay(a, a_log, bias))
}

/// `-exp(a_log) softplus(a + bias)`, held where its `exp` becomes 0, so that sums of
/// them stay precise.
pub fn log_decay<'k>(a: Float<'k>, a_log: Float<'k>, bias: Float<'k>) -> Float<'k> {
    let x = a + bias;
    let softplus = x.max(0.0) + ln_1p(exp(-x.abs()));
    (-exp(a_log) * softplus).max(LOWEST_POWER)
}

/// The angle is reduced in f64, so that positions in the millions lose nothing.
pub fn sin_cos(angle: Float<'_>) -> (Float<'_>, Float<'_>) {
    let k = angle.k;
    let wide = angle.convert(64);
    let quarter_turns = (wide * k.double(FRAC_2_PI)).round();
    let x = quarter_turns.mul_add(k.double(-FRAC_PI_2), wide).convert(32);
    let series = |first: u16| polynomial(-(x * x), (0..5).map(|term| inverse_factorial(first + 2 * term)));
    let sin = x * series(1);
    let cos = series(0);

    let quadrant = quarter_turns.to_int();
    let [sin, cos] = [quadrant, quadrant + 1].map(|quadrant| {
        let magnitude = (quadrant & 1).eq(0).select(sin, cos);
        (quadrant & 2).eq(0).select(magnitude, -magnitude)
    });
    (sin, cos)
}

/// A float's bits as an integer of the same order, or the other way round. Even NaN has its place in that order.
pub fn reordered(bits: Int<'_>) -> Int<'_> {
    bits.lt(0).select(bits ^ i32::MAX as usize, bits)
}
