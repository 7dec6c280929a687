//! Branches, barriers and fences.

use super::types::Type;
use super::{Decoded, Decoder, Meeting, Role, action, no_effect};
use crate::arch::{WARP, lanes_of};
use crate::fault::{FaultKind, require};
use crate::state::{Arrival, Flow, Reduction, Tally, Wait};

pub fn transfer(d: &mut Decoder) -> Decoded {
    d.flag("uni");
    match d.mnemonic {
        "bra" => {
            let target = d.label()?;
            d.role = Role::Branch(target);
            action(move |_| Ok(Flow::Jump(target)))
        }
        "brx" => {
            d.expect(&["idx"])?;
            let index = d.source(Type::B32)?;
            let targets = d.branch_table()?;
            action(move |c| {
                let index = c
                    .uniform(index)
                    .map_err(|_| FaultKind::Unsupported.because("brx.idx whose lanes diverge"))?;
                require!(index < targets.len() as u64, Undefined, "the branch table has no entry {index}");
                Ok(Flow::Jump(targets[index as usize]))
            })
        }
        "trap" => action(|_| Err(FaultKind::Trap.because("the kernel gave up"))),
        _ => action(|_| Ok(Flow::Exit)),
    }
}

pub fn barrier(d: &mut Decoder) -> Decoded {
    if d.flag("warp") {
        return warp_barrier(d);
    }
    d.flag("cta");
    // The unaligned form counts each thread as it comes, wherever the rest of its warp is.
    let is_aligned = d.flag("aligned") || d.mnemonic == "bar";
    if is_aligned {
        d.meeting = Meeting::LiveLanes;
    }
    let (waits, reduces) =
        d.choose(&[("sync", (true, false)), ("arrive", (false, false)), ("red", (true, true))])?;
    let reductions: [(&str, Reduction); 3] = [
        ("popc", |tally| tally.ayes as u64),
        ("and", |tally| (tally.ayes == tally.threads).into()),
        ("or", |tally| (tally.ayes > 0).into()),
    ];
    let result =
        if reduces { Some((d.ty().and_then(|_| d.result())?, d.choose(&reductions)?)) } else { None };
    let id = d.source(Type::B32)?;
    let count = if d.operands_left() > usize::from(reduces) { Some(d.source(Type::B32)?) } else { None };
    let vote = reduces.then(|| d.predicate()).transpose()?;

    action(move |c| {
        let id = c.uniform(id)? as usize;
        let expected = count.map(|count| c.uniform(count)).transpose()?.map(|count| count as usize);
        let threads = if is_aligned && expected.is_some() { WARP } else { c.active.count_ones() as usize };
        let ayes = vote.map_or(0, |vote| (vote.holds(c.registers) & c.active).count_ones() as usize);
        let arrival =
            Arrival { warp: c.warp, lanes: c.active, tally: Tally { threads, ayes }, expected, waits };
        let generation = c.block.barriers.arrive(id, arrival, &mut c.block.order)?;
        Ok(if waits { Flow::Wait(c.active, Wait::Barrier { id, generation, result }) } else { Flow::Next })
    })
}

fn warp_barrier(d: &mut Decoder) -> Decoded {
    d.expect(&["sync"])?;
    let members = d.source(Type::B32)?;
    action(move |c| {
        let masks = *c.get(members);
        require!(
            lanes_of(c.active).all(|lane| masks[lane] >> lane & 1 == 1),
            Undefined,
            "it is not in its own member mask"
        );
        c.block.barriers.arrive_in_warp(c.warp, c.active, |lane| masks[lane] as u32, &mut c.block.order);
        Ok(if c.block.barriers.waits_in_warp(c.warp, c.active) {
            Flow::Wait(c.active, Wait::WarpBarrier)
        } else {
            Flow::Next
        })
    })
}

pub fn fence(d: &mut Decoder) -> Decoded {
    if !d.flag("proxy") {
        // Every access here is at once visible to all, so there is nothing left to order.
        d.flag("mbarrier_init");
        d.one_of(&["sc", "acq_rel", "acquire", "release"]);
        d.choose(&["cta", "cluster", "gpu", "gl", "sys"].map(|scope| (scope, ())))?;
        return no_effect();
    }
    d.needs_sm(90)?;
    d.expect(&["async"])?;
    if d.one_of(&["global", "shared::cta", "shared::cluster"]) == Some("global") {
        return no_effect();
    }
    action(|c| {
        c.block.order.fence_proxy(c.warp, c.active);
        Ok(Flow::Next)
    })
}

/// Launches never overlap here and registers are not counted, so these change nothing.
pub fn scheduling_hint(d: &mut Decoder) -> Decoded {
    match d.mnemonic {
        "nanosleep" => d.expect(&["u32"]).and_then(|()| d.source(Type::B32)).map(drop)?,
        "griddepcontrol" => {
            d.needs_sm(90).and_then(|()| d.choose(&[("wait", ()), ("launch_dependents", ())]))?
        }
        _ => {
            d.needs_specific(&[90, 100, 103, 110, 120, 121])?;
            d.choose(&[("inc", ()), ("dec", ())])?;
            d.expect(&["sync", "aligned", "u32"])?;
            d.immediate()?;
            d.meeting = Meeting::WholeWarp;
        }
    }
    no_effect()
}
