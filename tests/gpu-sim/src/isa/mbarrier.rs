//! The `mbarrier` instructions. The state that an arrival returns is the number of its phase.

use super::decoder::Address;
use super::types::Type;
use super::{Decoded, Decoder, action};
use crate::fault::Checked;
use crate::order::{Agent, Clock};
use crate::state::{Context, Mbarrier, Signal};

pub fn decode(d: &mut Decoder) -> Decoded {
    let space = d.space();
    d.one_of(&["release", "acquire", "relaxed"]);
    d.one_of(&["cta", "cluster"]);
    d.expect(&["b64"])?;
    let operations = ["init", "inval", "arrive", "expect_tx", "complete_tx", "test_wait", "try_wait"];
    let operation = d.choose(&operations.map(|name| (name, name)))?;
    let result = ["arrive", "test_wait", "try_wait"].contains(&operation).then(|| d.result()).transpose()?;
    let address = d.address(space)?;
    if operation.ends_with("_tx") || operation == "try_wait" {
        d.needs_sm(90)?;
    }
    match (operation, result) {
        ("arrive", Some(state)) => {
            let expects_bytes = d.flag("expect_tx");
            d.flag("noComplete");
            let operand = d.optional_source(Type::B32)?;
            let one = d.constant(1);
            let (arrivals, bytes) = if expects_bytes {
                (one, operand.ok_or("it lacks a byte count")?)
            } else {
                (operand.unwrap_or(one), d.constant(0))
            };
            action(move |c| {
                c.each_lane(|c, lane| {
                    let address = address.shared(c, lane)?;
                    let phase = open(c, lane, address)?.phase;
                    c.block.order.release(
                        c.warp,
                        1 << lane,
                        &mut c.block.mbarriers.find(&c.block.shared, address)?.gathering,
                    );
                    c.block.mbarriers.adjust(
                        &c.block.shared,
                        address,
                        -(c.get(arrivals)[lane] as i64),
                        c.get(bytes)[lane] as i64,
                    )?;
                    c.set_lane(state, lane, phase);
                    Ok(())
                })
            })
        }
        (_, Some(is_over)) => {
            let by_parity = d.flag("parity");
            let phase = d.source(if by_parity { Type::B32 } else { Type::B64 })?;
            d.optional_source(Type::B32)?;
            action(move |c| {
                let mut over: Vec<(u64, u32)> = vec![];
                c.each_lane(|c, lane| {
                    let address = address.shared(c, lane)?;
                    let awaited = c.get(phase)[lane];
                    let has_ended = (open(c, lane, address)?.phase ^ awaited) & 1 == 1;
                    match over.last_mut() {
                        Some((last, lanes)) if has_ended && *last == address => *lanes |= 1 << lane,
                        _ => {
                            if has_ended {
                                over.push((address, 1 << lane));
                            }
                        }
                    }
                    c.set_lane(is_over, lane, has_ended.into());
                    Ok(())
                })?;
                for &(address, lanes) in &over {
                    c.block.order.acquire(
                        c.warp,
                        lanes,
                        &c.block.mbarriers.find(&c.block.shared, address)?.completed,
                    );
                }
                Ok(c.poll(over.iter().fold(c.active, |waiting, (_, lanes)| waiting & !lanes), false))
            })
        }
        ("inval", _) => each_barrier(address, |c, lane, address| {
            let (mbarriers, shared, access) = c.mbarriers(lane);
            mbarriers.invalidate(shared, &access, address)
        }),
        _ => {
            let count = d.source(Type::B32)?;
            let is_init = operation == "init";
            let sign = if operation == "complete_tx" { -1 } else { 1 };
            each_barrier(address, move |c, lane, address| {
                let count = c.get(count)[lane] as i64;
                let (mbarriers, shared, access) = c.mbarriers(lane);
                if is_init {
                    return mbarriers.init(shared, &access, address, count);
                }
                mbarriers.open(shared, &access, address)?;
                mbarriers.adjust(shared, address, 0, sign * count)
            })
        }
    }
}

fn each_barrier(
    address: Address,
    body: impl Fn(&mut Context, usize, u64) -> Checked<()> + Send + Sync + 'static,
) -> Decoded {
    action(move |c| c.each_lane(|c, lane| body(c, lane, address.shared(c, lane)?)))
}

fn open<'c>(c: &'c mut Context, lane: usize, address: u64) -> Checked<&'c mut Mbarrier> {
    let (mbarriers, shared, access) = c.mbarriers(lane);
    mbarriers.open(shared, &access, address)
}

/// Has asynchronous work signal an mbarrier, at a time that the scheduler picks.
pub fn signal_later(
    c: &mut Context,
    lane: usize,
    address: u64,
    [arrivals, bytes]: [i64; 2],
    clock: Clock,
) -> Checked<()> {
    open(c, lane, address)?;
    c.block.mbarriers.signals.push(Signal {
        address,
        arrivals: -arrivals,
        bytes: -bytes,
        clock,
        thread: c.thread(lane),
        line: c.line,
    });
    Ok(())
}

/// An arrival that follows all the work that `agent` has started for this thread.
pub fn arrive_after(c: &mut Context, lane: usize, address: u64, agent: Agent) -> Checked<()> {
    let stamp = c.block.order.stamp(agent, c.thread(lane), c.line);
    let mut clock = c.block.order.completion(stamp);
    c.block.order.release(c.warp, 1 << lane, &mut clock);
    signal_later(c, lane, address, [1, 0], clock)
}
