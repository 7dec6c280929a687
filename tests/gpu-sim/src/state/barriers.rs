//! Barriers that threads block on: a block's sixteen, and each warp's own.

use std::rc::Rc;

use crate::arch::{WARP, lanes_of};
use crate::fault::{Checked, require};
use crate::order::{Clock, Order};

const COUNT: usize = 16;

/// How many threads took part in a barrier, and how many of them brought a true predicate.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub threads: usize,
    pub ayes: usize,
}

/// What `bar.red` makes of a tally.
pub type Reduction = fn(Tally) -> u64;

#[derive(Default)]
struct Barrier {
    /// `None` means all threads that have not exited.
    expected: Option<usize>,
    so_far: Tally,
    waiting: Vec<(usize, u32)>,
    clock: Clock,
    generation: u64,
    last: Tally,
}

pub struct Arrival {
    pub warp: usize,
    pub lanes: u32,
    /// How many threads it counts as: an aligned barrier with a count takes whole warps.
    pub tally: Tally,
    pub expected: Option<usize>,
    pub waits: bool,
}

pub struct Barriers {
    named: [Barrier; COUNT],
    /// For each thread at `bar.warp.sync`, the lanes that it waits for.
    in_warp: Vec<Option<u32>>,
    /// The lanes of each warp that have not exited.
    pub live: Vec<u32>,
}

impl Barriers {
    pub fn new(threads: usize) -> Self {
        let live: Vec<u32> = (0..threads)
            .step_by(WARP)
            .map(|first| u32::MAX >> WARP.saturating_sub(threads - first))
            .collect();
        Self { named: Default::default(), in_warp: vec![None; live.len() * WARP], live }
    }

    /// Returns the generation that the arrival belongs to.
    pub fn arrive(&mut self, id: usize, arrival: Arrival, order: &mut Order) -> Checked<u64> {
        let Arrival { warp, lanes, tally, expected, waits } = arrival;
        require!(id < COUNT, Undefined, "there is no barrier {id}");
        require!(
            expected.is_none_or(|count| count > 0 && count % WARP == 0),
            Undefined,
            "a barrier counts whole warps"
        );
        let barrier = &mut self.named[id];
        require!(
            barrier.so_far.threads == 0 || barrier.expected == expected,
            Undefined,
            "threads disagree on how many meet at barrier {id}"
        );
        barrier.expected = expected;
        barrier.so_far =
            Tally { threads: barrier.so_far.threads + tally.threads, ayes: barrier.so_far.ayes + tally.ayes };
        if waits {
            barrier.waiting.push((warp, lanes));
        }
        order.release(warp, lanes, &mut barrier.clock);
        let generation = barrier.generation;
        self.settle(id, order);
        Ok(generation)
    }

    /// The tally of a generation, once it is complete.
    pub fn outcome(&self, id: usize, generation: u64) -> Option<Tally> {
        (self.named[id].generation > generation).then_some(self.named[id].last)
    }

    fn settle(&mut self, id: usize, order: &mut Order) {
        let live = self.live.iter().map(|lanes| lanes.count_ones() as usize).sum();
        let barrier = &mut self.named[id];
        if barrier.so_far.threads >= barrier.expected.unwrap_or(live).max(1) {
            let clock = Rc::new(std::mem::take(&mut barrier.clock));
            let waiting: usize = barrier.waiting.iter().map(|(_, lanes)| lanes.count_ones() as usize).sum();
            if waiting == live {
                order.settle(&clock);
            }
            for (warp, lanes) in barrier.waiting.drain(..) {
                order.adopt(warp, lanes, &clock);
            }
            barrier.last = std::mem::take(&mut barrier.so_far);
            barrier.generation += 1;
        }
    }

    pub fn arrive_in_warp(
        &mut self,
        warp: usize,
        lanes: u32,
        members: impl Fn(usize) -> u32,
        order: &mut Order,
    ) {
        for lane in lanes_of(lanes) {
            self.in_warp[warp * WARP + lane] = Some(members(lane));
        }
        self.settle_warp(warp, order);
    }

    pub fn waits_in_warp(&self, warp: usize, lanes: u32) -> bool {
        lanes_of(lanes).any(|lane| self.in_warp[warp * WARP + lane].is_some())
    }

    fn settle_warp(&mut self, warp: usize, order: &mut Order) {
        let waiting = &mut self.in_warp[warp * WARP..][..WARP];
        for lane in 0..WARP {
            let Some(members) = waiting[lane] else { continue };
            let present = members & self.live[warp];
            if lanes_of(present).all(|member| waiting[member] == Some(members)) {
                order.synchronise(warp, present);
                for member in lanes_of(present) {
                    waiting[member] = None;
                }
            }
        }
    }

    /// Nobody waits for a thread that has exited.
    pub fn exit(&mut self, warp: usize, lanes: u32, order: &mut Order) {
        self.live[warp] &= !lanes;
        for id in 0..COUNT {
            self.settle(id, order);
        }
        self.settle_warp(warp, order);
    }
}
