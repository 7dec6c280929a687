//! `ld` and `st`, and the ordering that strong ones share with atomics.

use super::types::Type;
use super::{Decoded, Decoder, Role, action, no_effect};
use crate::memory::{check_alignment, copy_bytes};
use crate::order::Agent;
use crate::ptx::Space;
use crate::state::{Context, Flow};

const MAX_BYTES: usize = 32;

/// The `.sem` of an access. A fence beside a relaxed access gives it the same ordering, and we do
/// not look for the fence, so `.relaxed` and `.volatile` count as both acquire and release.
#[derive(Clone, Copy)]
pub struct Strength {
    acquires: bool,
    releases: bool,
}

impl Strength {
    pub const RELAXED: Self = Self { acquires: true, releases: true };

    /// Returns `None` for a weak access.
    pub fn decode(d: &mut Decoder) -> Option<Self> {
        d.one_of(&["cta", "cluster", "gpu", "sys"]);
        match d.one_of(&["weak", "volatile", "relaxed", "acq_rel", "acquire", "release"])? {
            "weak" => None,
            name => Some(Self { acquires: name != "release", releases: name != "acquire" }),
        }
    }

    pub fn acquire(self, c: &mut Context, lane: usize, (space, address): (Space, u64)) {
        if let Some(clock) = c.block.released.get(&(space.window() + address)).filter(|_| self.acquires) {
            c.block.order.acquire(c.warp, 1 << lane, clock);
        }
    }

    pub fn release(self, c: &mut Context, lane: usize, (space, address): (Space, u64)) {
        // Clocks order only a block's own memories, for which nobody signals through global memory.
        if self.releases && space == Space::Shared {
            c.block.order.release(
                c.warp,
                1 << lane,
                c.block.released.entry(space.window() + address).or_default(),
            );
        }
    }
}

/// The element's type, and how many there are.
fn shape(d: &mut Decoder) -> Decoded<(Type, usize)> {
    let count = d.count("v").unwrap_or(1);
    let ty = d.ty()?;
    match ty.bits() as usize / 8 * count {
        1..=16 => Ok((ty, count)),
        MAX_BYTES => d.needs_sm(100).map(|()| (ty, count)),
        _ => Err("no access has this size".into()),
    }
}

pub fn load(d: &mut Decoder) -> Decoded {
    let strength = Strength::decode(d);
    let space = d.space();
    let has_policy = d.cache_hints();
    let (ty, count) = shape(d)?;
    d.flag("nc");
    d.one_of(&["ca", "cg", "cs", "lu", "cv"]);
    let results = d.results(count)?;
    let address = d.address(space)?;
    d.skip_policy(has_policy)?;
    d.role = match (strength, space) {
        (_, Some(Space::Shared)) => Role::SharedLoad,
        (Some(_), _) => Role::StrongRead,
        _ => Role::Other,
    };
    let size = ty.bits() as usize / 8;
    let extend = ty.extender();
    let agent = if strength.is_some() { Agent::AtomicRead } else { Agent::Thread };
    action(move |c| {
        let first = address.of(c, c.first_lane());
        c.each_lane(|c, lane| {
            let place = address.of(c, lane);
            // Each element is read as a whole word, and `extend` drops what that has too much.
            let mut bytes = [0; MAX_BYTES + 8];
            check_alignment(place.1, size * count)?;
            if let Some(strength) = strength {
                strength.acquire(c, lane, place);
            }
            copy_bytes(&mut bytes, c.read(agent, lane, place, size * count)?);
            for (index, &result) in results.iter().enumerate() {
                let word = bytes[index * size..].first_chunk().expect("the buffer has a spare word");
                c.set_lane(result, lane, extend(u64::from_le_bytes(*word)));
            }
            Ok(())
        })?;
        if strength.is_some() {
            c.note_strong_read(first, c.get(results[0])[c.first_lane()])
        } else {
            Ok(Flow::Next)
        }
    })
}

pub fn store(d: &mut Decoder) -> Decoded {
    let strength = Strength::decode(d);
    let space = d.space();
    let has_policy = d.cache_hints();
    let (ty, count) = shape(d)?;
    d.one_of(&["wb", "cg", "cs", "wt"]);
    let address = d.address(space)?;
    let sources = d.vector(ty, count)?;
    let size = ty.bits() as usize / 8;
    d.skip_policy(has_policy)?;
    if space == Some(Space::Shared) {
        d.role = Role::SharedStore;
    }
    action(move |c| {
        c.each_lane(|c, lane| {
            // Each element is written whole, and the next overwrites what it has too much.
            let place = address.of(c, lane);
            let mut bytes = [0; MAX_BYTES + 8];
            check_alignment(place.1, size * count)?;
            for (index, &source) in sources.iter().enumerate() {
                bytes[index * size..][..8].copy_from_slice(&c.get(source)[lane].to_le_bytes());
            }
            let bytes = &bytes[..size * count];
            let Some(strength) = strength else { return c.write(Agent::Thread, lane, place, bytes) };
            c.write_strongly(lane, place, bytes)?;
            strength.release(c, lane, place);
            Ok(())
        })
    })
}

pub fn cache_hint(d: &mut Decoder) -> Decoded {
    d.cache_hints();
    if d.mnemonic == "createpolicy" {
        d.expect(&["fractional", "b64"])?;
        d.result()?;
        d.optional_source(Type::F32)?;
    } else {
        let space = d.space();
        d.one_of(&["L1", "L2", "tensormap"]);
        d.address(space)?;
    }
    no_effect()
}
