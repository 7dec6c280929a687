//! `cp.async`, and the groups in which it and bulk stores are waited for.
//!
//! The bytes move at once, but in the name of an agent that no thread knows to be done until it
//! has waited. Touching them any earlier is reported.

use super::mbarrier::arrive_after;
use super::{Decoded, Decoder, action, bulk};
use crate::arch::{WARP, lanes_of};
use crate::fault::require;
use crate::memory::check_alignment;
use crate::order::Agent;
use crate::ptx::Space;
use crate::state::Flow;

pub fn decode(d: &mut Decoder) -> Decoded {
    d.expect(&["async"])?;
    let is_bulk = d.flag("bulk");
    d.needs_sm(if is_bulk { 90 } else { 80 })?;
    match d.one_of(&["commit_group", "wait_group", "wait_all"]) {
        Some("commit_group") => groups(is_bulk, true, None, false),
        Some("wait_group") => groups(is_bulk, false, Some(d.immediate()?), is_bulk && !d.flag("read")),
        Some(_) => groups(is_bulk, true, Some(0), false),
        None if is_bulk => bulk::decode(d),
        None if d.flag("mbarrier") => arrive(d),
        None => copy(d),
    }
}

/// Commits, or waits until at most `pending` groups are not done, or both.
fn groups(is_bulk: bool, commits: bool, pending: Option<usize>, lands_stores: bool) -> Decoded {
    action(move |c| {
        let epoch = c.block.order.end_epoch(c.warp);
        for thread in lanes_of(c.active).map(|lane| c.warp * WARP + lane) {
            let block = &mut *c.block;
            let groups =
                if is_bulk { &mut block.bulk_groups[thread] } else { &mut block.copy_groups[thread] };
            if commits {
                groups.commit(epoch);
            }
            let Some(done) = pending.map(|pending| groups.done_with_pending(pending)) else { continue };
            groups.forget_before(done);
            block.order.complete(thread, if is_bulk { Agent::BulkStore } else { Agent::Copy }, done);
            if lands_stores {
                block
                    .pending_stores
                    .land(c.grid.global, |store| store.thread == thread && store.epoch <= done)?;
            }
        }
        Ok(Flow::Next)
    })
}

fn copy(d: &mut Decoder) -> Decoded {
    let sizes = d.choose(&[("ca", &[4, 8, 16][..]), ("cg", &[16])])?;
    let has_policy = d.cache_hints();
    if [d.space(), d.space()] != [Some(Space::Shared), Some(Space::Global)] {
        return Err("it copies from global to shared memory".into());
    }
    let to = d.address(Some(Space::Shared))?;
    let from = d.address(Some(Space::Global))?;
    let size = d.immediate()?;
    if !sizes.contains(&size) {
        return Err(format!("it copies {sizes:?} bytes"));
    }
    // The optional operand is a number of bytes to read, or a predicate that says to read none.
    let limit = if d.operands_left() > usize::from(has_policy) {
        d.integer_or_predicate()?
    } else {
        d.constant(size as u64)
    };
    d.skip_policy(has_policy)?;
    action(move |c| {
        c.each_lane(|c, lane| {
            let to = to.of(c, lane);
            let from = from.of(c, lane);
            let value = c.get(limit)[lane] as usize;
            let len = if limit.bits == 1 { size * (1 - value) } else { value };
            let mut bytes = [0; 16];
            require!(len <= size, Undefined, "it reads {len} bytes to fill {size}");
            check_alignment(to.1, size)?;
            if len > 0 {
                check_alignment(from.1, size)?;
                bytes[..len].copy_from_slice(c.read(Agent::Copy, lane, from, len)?);
            }
            c.write(Agent::Copy, lane, to, &bytes[..size])
        })
    })
}

fn arrive(d: &mut Decoder) -> Decoded {
    d.expect(&["arrive", "b64"])?;
    let is_counted = d.flag("noinc");
    let space = d.space();
    let address = d.address(space)?;
    action(move |c| {
        c.each_lane(|c, lane| {
            let address = address.shared(c, lane)?;
            arrive_after(c, lane, address, Agent::Copy)?;
            if is_counted { Ok(()) } else { c.block.mbarriers.adjust(&c.block.shared, address, 1, 0) }
        })
    })
}
