//! A GPU's approximate functions. They stand apart from `gpu`, because the shared `math` uses them.

use crate::emit::Float;

fn apply<'k>(instruction: &str, x: Float<'k>) -> Float<'k> {
    x.k.assembly(&format!("{instruction} $0, $1;"), "=r,r", &[x.as_ints(32).raw], 1)[0].as_floats()
}

/// The result is exactly 1 at 0, and exactly 0 far below it.
pub fn exp2(x: Float<'_>) -> Float<'_> {
    apply("ex2.approx.ftz.f32", x)
}

/// It too is exactly 1 at 0.
pub fn exp(x: Float<'_>) -> Float<'_> {
    x.map(|x| exp2(x * std::f32::consts::LOG2_E))
}

/// The result is within two units in the last place.
pub fn inverse_sqrt(x: Float<'_>) -> Float<'_> {
    apply("rsqrt.approx.ftz.f32", x)
}

/// The result is within one unit in the last place.
pub fn reciprocal(x: Float<'_>) -> Float<'_> {
    apply("rcp.approx.ftz.f32", x)
}
