//! `atom` and `red`.

use super::load_store::Strength;
use super::real::Mode;
use super::types::Type;
use super::{Decoded, Decoder, Role, action};
use crate::memory::{check_alignment, from_bytes};
use crate::order::Agent;
use crate::state::Flow;

/// The new value, from the old one and the operands.
type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

/// The operations that `redux` shares.
pub fn combiner(d: &mut Decoder, ty: Type) -> Option<Update> {
    Some(match (d.one_of(&["add", "min", "max", "and", "or", "xor"])?, ty) {
        ("add", Type::Float(format, count)) => {
            let mode = Mode::plain(format, count);
            Box::new(move |a, b, _| {
                (0..count)
                    .fold(0, |all, index| all | mode.write(mode.read(a, index) + mode.read(b, index), index))
            })
        }
        (_, Type::Float(..)) => return None,
        ("add", _) => Box::new(|a, b, _| a.wrapping_add(b)),
        ("min", _) => Box::new(move |a, b, _| ty.integer(a).min(ty.integer(b)) as u64),
        ("max", _) => Box::new(move |a, b, _| ty.integer(a).max(ty.integer(b)) as u64),
        ("and", _) => Box::new(|a, b, _| a & b),
        ("or", _) => Box::new(|a, b, _| a | b),
        _ => Box::new(|a, b, _| a ^ b),
    })
}

pub fn decode(d: &mut Decoder) -> Decoded {
    let strength = Strength::decode(d).unwrap_or(Strength::RELAXED);
    let space = d.space();
    let has_policy = d.cache_hints();
    let count = d.count("v").unwrap_or(1);
    let ty = d.ty()?;
    let special = d.one_of(&["exch", "cas", "inc", "dec"]);
    d.flag("noftz");
    let update: Update = match special {
        Some("exch") => Box::new(|_, new, _| new),
        Some("cas") => Box::new(|old, expected, new| if old == expected { new } else { old }),
        Some("inc") => Box::new(|old, limit, _| if old >= limit { 0 } else { old + 1 }),
        Some(_) => Box::new(|old, limit, _| if old == 0 || old > limit { limit } else { old - 1 }),
        None => combiner(d, ty).ok_or("it lacks an operation that the simulator knows for this type")?,
    };
    let results = if d.mnemonic == "atom" { d.results(count)? } else { vec![] };
    let address = d.address(space)?;
    let operands = d.vector(ty, count)?;
    let replacement = if special == Some("cas") { d.source(ty)? } else { operands[0] };
    d.skip_policy(has_policy)?;
    d.role = Role::StrongRead;

    let size = (ty.bits() as usize / 8).max(1);
    let truncate = Type::Bits(ty.bits()).extender();
    action(move |c| {
        let first = address.of(c, c.first_lane());
        let mut has_changed = false;
        c.each_lane(|c, lane| {
            let (space, start) = address.of(c, lane);
            check_alignment(start, size * count)?;
            for (index, &operand) in operands.iter().enumerate() {
                let place = (space, start + (index * size) as u64);
                strength.acquire(c, lane, place);
                let old = from_bytes(c.read(Agent::AtomicRead, lane, place, size)?);
                let new = truncate(update(old, c.get(operand)[lane], c.get(replacement)[lane]));
                if new != old {
                    c.write_strongly(lane, place, &new.to_le_bytes()[..size])?;
                    has_changed = true;
                }
                strength.release(c, lane, place);
                results.get(index).inspect(|&&result| c.set_lane(result, lane, old));
            }
            Ok(())
        })?;
        match results.first() {
            Some(&result) if !has_changed => c.note_strong_read(first, c.get(result)[c.first_lane()]),
            _ => Ok(Flow::Next),
        }
    })
}
