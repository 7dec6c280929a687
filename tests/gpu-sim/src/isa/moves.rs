//! Moves between registers.

use super::types::{Type, field};
use super::{Decoded, Decoder, action, lanewise};
use crate::ptx::Operand;
use crate::state::Flow;

fn parts(d: &Decoder) -> usize {
    if let Some(Operand::Vector(parts)) = d.peek() { parts.len() } else { 1 }
}

fn part_type(ty: Type, parts: usize) -> Decoded<Type> {
    let bits = ty.bits() / parts as u32;
    if [2, 4].contains(&parts) && bits >= 8 {
        Ok(Type::Bits(bits))
    } else {
        Err(format!("it cannot have {parts} parts"))
    }
}

/// Vectors pack and unpack with their first element lowest.
pub fn mov(d: &mut Decoder) -> Decoded {
    let ty = d.ty()?;
    let count = parts(d);
    if count > 1 {
        let bits = part_type(ty, count)?.bits();
        let results = d.results(count)?;
        let source = d.source(ty)?;
        return action(move |c| {
            let whole = *c.get(source);
            for (index, &result) in (0..).zip(&results) {
                c.set(result, &whole.map(|value| field(value, index, bits)));
            }
            Ok(Flow::Next)
        });
    }
    let result = d.result()?;
    let count = parts(d);
    if count == 1 {
        return lanewise(result, d.sources(ty)?, |[a]| a);
    }
    let part = part_type(ty, count)?;
    let bits = part.bits();
    let low = part.extender();
    match d.vector(part, count)?[..] {
        [a, b, c, e] => lanewise(result, [a, b, c, e], move |parts| {
            parts.into_iter().rfold(0, |all, part| all << bits | low(part))
        }),
        ref pair => lanewise(result, [pair[0], pair[1]], move |[a, b]| low(a) | b << bits),
    }
}

pub fn select(d: &mut Decoder) -> Decoded {
    let ty = d.ty()?;
    let result = d.result()?;
    lanewise(result, [d.source(ty)?, d.source(ty)?, d.source(Type::Pred)?], |[a, b, condition]| {
        if condition & 1 == 1 { a } else { b }
    })
}

pub fn convert_address(d: &mut Decoder) -> Decoded {
    let leaves_generic = d.flag("to");
    let window = d.space().ok_or("it lacks a state space")?.window();
    d.expect(&["u64"])?;
    let shift = if leaves_generic { window.wrapping_neg() } else { window };
    lanewise(d.result()?, d.sources(Type::B64)?, move |[address]| address.wrapping_add(shift))
}
