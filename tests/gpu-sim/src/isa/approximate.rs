//! The error that the ISA allows its approximate instructions, for runs with loose rounding.

use super::Action;
use crate::arch::WARP;
use crate::state::Register;

/// How many units in the last place an f32 result may be off. The other functions' limits are absolute, and
/// are not simulated.
pub fn allowed_ulps(function: &str) -> Option<u32> {
    match function {
        "ex2" | "div" => Some(2),
        "rcp" | "sqrt" | "rsqrt" => Some(1),
        _ => None,
    }
}

/// Lets the results of `exact` err under loose rounding.
pub fn loosen(exact: Action, result: Register, ulps: u32) -> Action {
    Box::new(move |c| {
        let flow = exact(c)?;
        if c.grid.rounds_loosely {
            let values = c.get(result);
            let loose: [u64; WARP] = std::array::from_fn(|lane| perturb(values[lane] as u32, ulps).into());
            c.set(result, &loose);
        }
        Ok(flow)
    })
}

/// The error is a hash of the exact result, since hardware too errs alike for the same operand. The ISA fixes
/// the results for zeros and infinities, which include the 1 that `ex2` gives.
fn perturb(bits: u32, ulps: u32) -> u32 {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    let hash = (bits ^ bits >> 16).wrapping_mul(GOLDEN_RATIO) >> 16;
    let loose = bits.wrapping_add(hash % (2 * ulps + 1)).wrapping_sub(ulps);
    let exact = f32::from_bits(bits);
    if exact.is_normal() && exact != 1.0 && f32::from_bits(loose).is_normal() { loose } else { bits }
}
