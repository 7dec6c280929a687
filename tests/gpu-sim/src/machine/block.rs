//! A resident block: its warps take turns, and it must leave nothing behind.

use rand::RngExt;
use rand::rngs::SmallRng;

use super::warp::Warp;
use super::{Grid, volume};
use crate::arch::WARP;
use crate::fault::{Checked, FaultKind, Problem};
use crate::state::{BlockState, COOPERATE, Wait};

/// A turn lasts up to two to this power instructions, with short ones as likely as long.
const MAX_TURN_LOG: u32 = 11;
/// The chance that a turn goes to asynchronous work while a warp could run.
const SIGNAL_CHANCE: f64 = 0.1;

pub struct Block {
    pub state: BlockState,
    warps: Vec<Warp>,
}

impl Block {
    pub fn new(grid: &Grid, index: u64) -> Self {
        let kernel = &grid.launch.kernel;
        let threads = volume(grid.launch.block) as usize;
        let shared_bytes = kernel.static_shared_bytes + grid.launch.dynamic_shared_bytes;
        let state = BlockState::new(index, threads, shared_bytes, kernel.local_bytes);
        let warps: Vec<Warp> = state
            .barriers
            .live
            .iter()
            .enumerate()
            .map(|(warp, &lanes)| Warp::new(grid, index, warp, lanes))
            .collect();
        Self { state, warps }
    }

    /// Gives one turn to a warp or to asynchronous work, and says whether either could take it.
    pub fn advance(&mut self, grid: &mut Grid, random: &mut SmallRng) -> Checked<bool> {
        let state = &mut self.state;
        let count = self.warps.len();
        let first = random.random_range(0..count);
        let ready =
            (first..count).chain(0..first).find(|&warp| self.warps[warp].wake(state, grid.state.events));
        let signals = state.mbarriers.signals.len();
        match ready {
            Some(warp) if signals == 0 || !random.random_bool(SIGNAL_CHANCE) => {
                self.warps[warp].run(state, grid, 1 << random.random_range(0..=MAX_TURN_LOG))?;
            }
            _ if signals > 0 => state.mbarriers.deliver(&state.shared, random.random_range(0..signals))?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub fn has_ended(&self) -> bool {
        self.state.barriers.live.iter().all(|&lanes| lanes == 0)
    }

    /// Another block will get this one's memories, so nothing may be left in them or on its way.
    pub fn retire(mut self, grid: &mut Grid) -> Checked<()> {
        let state = &mut self.state;
        let loads = state.mbarriers.bulk_loads.iter().map(|&(_, stamp, thread)| (thread, stamp));
        let in_flight =
            loads.chain(state.bulk_stores.drain()).filter(|&(_, stamp)| !state.order.anyone_knows(stamp));
        if let Some((thread, stamp)) = in_flight.min_by_key(|&(thread, _)| thread) {
            let detail = format!(
                "the block ended while this copy may still use its shared memory; {}",
                stamp.agent.remedy().unwrap_or("")
            );
            return Err(FaultKind::NotWaitedFor.because(detail).by(thread).at(stamp.line));
        }
        state.tensor.check_all_freed()?;
        state.pending_stores.land(grid.state.global, |_| true)
    }

    /// Returns how many pollers it woke.
    pub fn wake_pollers(&mut self) -> usize {
        self.warps.iter_mut().map(Warp::wake_pollers).sum()
    }

    /// Blames a thread that polls if there is one, since the others usually wait for it.
    pub fn explain_stall(&self, grid: &Grid) -> Box<Problem> {
        let mut stalls: Vec<(usize, u32, Wait)> = vec![];
        for (index, warp) in self.warps.iter().enumerate() {
            for (lane, line, wait) in warp.stalls(&grid.launch.kernel) {
                if stalls.iter().all(|&(_, known, _)| known != line) {
                    stalls.push((index * WARP + lane, line, wait));
                }
            }
        }
        stalls.sort_by_key(|(.., wait)| !matches!(wait, Wait::Poll { .. }));
        let (thread, line, wait) = stalls[0];
        let others: String = stalls[1..]
            .iter()
            .map(|(thread, line, wait)| format!("; thread {thread} {wait} at line {line}"))
            .collect();
        let needs_absent_block = !grid.launch.is_cooperative && volume(grid.launch.grid) > 1;
        let problem = match wait {
            Wait::Poll { is_global: true, .. } if needs_absent_block => FaultKind::SpinsOnAnotherBlock
                .because(format!("it {wait} that no resident block changes; {}", COOPERATE)),
            _ => FaultKind::Deadlock.because(format!("no thread can go on: it {wait}{others}")),
        };
        problem.by(thread).at(line)
    }
}
