//! The fifth generation of tensor cores, for one block at a time (`cta_group::1`).

mod descriptors;
mod mma;
mod transfer;

use super::decoder::DATACENTER_BLACKWELL;
use super::mbarrier::arrive_after;
use super::types::Type;
use super::{Decoded, Decoder, Meeting, action, no_effect};
use crate::arch::lanes_of;
use crate::memory::check_alignment;
use crate::order::Agent;
use crate::ptx::Space;
use crate::state::Flow;

type Decode = fn(&mut Decoder) -> Decoded;

pub fn decode(d: &mut Decoder) -> Decoded {
    d.needs_specific(&DATACENTER_BLACKWELL)?;
    d.flag("cta_group::1");
    let operations: [(&str, Decode); 12] = [
        ("alloc", allocate),
        ("dealloc", free),
        ("relinquish_alloc_permit", relinquish),
        ("ld", |d| transfer::registers(d, Agent::TensorLoad)),
        ("st", |d| transfer::registers(d, Agent::TensorStore)),
        ("wait::ld", |d| wait(d, Agent::TensorLoad)),
        ("wait::st", |d| wait(d, Agent::TensorStore)),
        ("cp", transfer::copy),
        ("mma", mma::decode),
        ("commit", commit),
        // Triton leaves these out and works on hardware, so their absence is not reported.
        ("fence::before_thread_sync", |_| no_effect()),
        ("fence::after_thread_sync", |_| no_effect()),
    ];
    d.choose(&operations)?(d)
}

fn whole_warp(d: &mut Decoder) -> Decoded<()> {
    d.meeting = Meeting::WholeWarp;
    d.expect(&["sync", "aligned"])
}

fn allocate(d: &mut Decoder) -> Decoded {
    let space = whole_warp(d).and_then(|()| d.expect(&["b32"])).map(|()| d.space())?;
    let mailbox = d.address(space)?;
    let count = d.source(Type::B32)?;
    action(move |c| {
        let mailbox = mailbox.shared(c, 0)?;
        let count = c.uniform(count)? as usize;
        check_alignment(mailbox, 4)?;
        let column = c.block.tensor.allocate(count, c.thread(0), c.line)? as u32;
        // The store is the whole warp's, so each of its lanes may read it with no barrier.
        c.block.order.synchronise(c.warp, c.active);
        c.write(Agent::Thread, 0, (Space::Shared, mailbox), &column.to_le_bytes())?;
        c.block.order.synchronise(c.warp, c.active);
        Ok(Flow::Next)
    })
}

fn free(d: &mut Decoder) -> Decoded {
    whole_warp(d)?;
    d.expect(&["b32"])?;
    let [address, count] = d.sources(Type::B32)?;
    action(move |c| {
        let first = c.uniform(address)? as usize;
        let count = c.uniform(count)? as usize;
        c.block.order.synchronise(c.warp, c.active);
        let (_, tensor, access) = c.memories(Agent::Thread, 0);
        tensor.free(&access, first..first + count).map(|()| Flow::Next)
    })
}

fn relinquish(d: &mut Decoder) -> Decoded {
    whole_warp(d)?;
    action(|c| {
        c.block.tensor.is_relinquished = true;
        Ok(Flow::Next)
    })
}

fn wait(d: &mut Decoder, agent: Agent) -> Decoded {
    whole_warp(d)?;
    action(move |c| {
        let epoch = c.block.order.end_epoch(c.warp);
        for lane in lanes_of(c.active) {
            c.block.order.complete(c.thread(lane), agent, epoch);
        }
        Ok(Flow::Next)
    })
}

fn commit(d: &mut Decoder) -> Decoded {
    let space = d.expect(&["mbarrier::arrive::one", "b64"]).map(|()| d.space())?;
    let barrier = d.address(space)?;
    action(move |c| c.each_lane(|c, lane| arrive_after(c, lane, barrier.shared(c, lane)?, Agent::Mma)))
}
