//! What an instruction sees while it runs: its warp's registers, and checked access to memory.

use std::fmt;

use super::barriers::Reduction;
use super::block::BlockState;
use super::grid::GridState;
use super::groups::PendingStore;
use super::mbarriers::Mbarriers;
use crate::arch::{WARP, lanes_of};
use crate::fault::{Checked, FaultKind, require};
use crate::memory::{Access, Accessor, Shared, TensorMemory};
use crate::order::Agent;
use crate::ptx::Space;

pub const COOPERATE: &str = "only a cooperative launch keeps both resident";
const REMEMBERED_STRONG_READS: usize = 4;

/// A register's value in each lane, zero-extended.
pub type Lanes = [u64; WARP];

/// Constants and special registers are registers too, so that every operand is one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Register {
    pub slot: u32,
    pub bits: u32,
}

#[derive(Clone, Copy)]
pub enum Wait {
    Nothing,
    /// The path waits for other lanes to reach this instruction, or for any of `live` to exit.
    Lanes {
        live: u32,
    },
    Barrier {
        id: usize,
        generation: u64,
        result: Option<(Register, Reduction)>,
    },
    WarpBarrier,
    /// The path waits for anything that could change what it just read. `events` counts those so far.
    Poll {
        events: u64,
        is_global: bool,
    },
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nothing => write!(f, "runs"),
            Self::Lanes { .. } | Self::WarpBarrier => write!(f, "waits for other lanes of its warp"),
            Self::Barrier { id, .. } => write!(f, "waits at barrier {id}"),
            Self::Poll { is_global: true, .. } => write!(f, "polls global memory"),
            Self::Poll { .. } => write!(f, "polls an mbarrier or shared memory"),
        }
    }
}

pub enum Flow {
    Next,
    Jump(usize),
    Exit,
    /// These lanes go on to the next instruction only after the wait.
    Wait(u32, Wait),
}

pub struct Context<'c, 'g> {
    pub registers: &'c mut [Lanes],
    pub active: u32,
    pub warp: usize,
    pub line: u32,
    /// Whether the instruction is known to be the read of a spin loop.
    pub is_poll: bool,
    pub strong_reads: &'c mut Vec<(u32, u64, u64)>,
    pub block: &'c mut BlockState,
    pub grid: &'c mut GridState<'g>,
}

impl Context<'_, '_> {
    #[inline]
    pub fn get(&self, register: Register) -> &Lanes {
        &self.registers[register.slot as usize]
    }

    /// Writes the active lanes.
    #[inline(always)]
    pub fn set(&mut self, register: Register, values: &Lanes) {
        let mask = u64::MAX >> (64 - register.bits);
        let lanes = &mut self.registers[register.slot as usize];
        if self.active == u32::MAX {
            for (lane, value) in lanes.iter_mut().zip(values) {
                *lane = value & mask;
            }
        } else {
            for lane in lanes_of(self.active) {
                lanes[lane] = values[lane] & mask;
            }
        }
    }

    #[inline]
    pub fn set_lane(&mut self, register: Register, lane: usize, value: u64) {
        self.registers[register.slot as usize][lane] = value & (u64::MAX >> (64 - register.bits));
    }

    /// An operand that all active lanes must agree on.
    pub fn uniform(&self, register: Register) -> Checked<u64> {
        let values = self.get(register);
        let first = self.first_lane();
        require!(
            lanes_of(self.active).all(|lane| values[lane] == values[first]),
            Undefined,
            "the warp's lanes disagree on an operand"
        );
        Ok(values[first])
    }

    pub fn first_lane(&self) -> usize {
        self.active.trailing_zeros() as usize
    }

    pub fn thread(&self, lane: usize) -> usize {
        self.warp * WARP + lane
    }

    /// Runs `body` for each active lane, which gets the blame for its problems.
    #[inline]
    pub fn each_lane(&mut self, mut body: impl FnMut(&mut Self, usize) -> Checked<()>) -> Checked<Flow> {
        for lane in lanes_of(self.active) {
            body(self, lane).map_err(|problem| problem.by(self.thread(lane)))?;
        }
        Ok(Flow::Next)
    }

    /// The block's memories, with an access that `lane` makes or starts now.
    #[inline]
    pub fn memories(&mut self, agent: Agent, lane: usize) -> (&mut Shared, &mut TensorMemory, Access<'_>) {
        let thread = self.thread(lane);
        let BlockState { shared, tensor, order, .. } = &mut *self.block;
        (shared, tensor, Access { order, thread, stamp: order.stamp(agent, thread, self.line) })
    }

    pub fn mbarriers(&mut self, lane: usize) -> (&mut Mbarriers, &mut Shared, Access<'_>) {
        let thread = self.thread(lane);
        let BlockState { mbarriers, shared, order, .. } = &mut *self.block;
        (mbarriers, shared, Access { order, thread, stamp: order.stamp(Agent::Thread, thread, self.line) })
    }

    #[inline]
    pub fn read(
        &mut self,
        agent: Agent,
        lane: usize,
        (space, address): (Space, u64),
        len: usize,
    ) -> Checked<&[u8]> {
        match space {
            Space::Global => {
                self.note_global(agent, lane, address, len, false);
                self.grid.global.load(address, len)
            }
            Space::Local => self.block.local[self.thread(lane)].read(address, len),
            Space::Shared => {
                let (shared, _, access) = self.memories(agent, lane);
                shared.read(&access, address, len)
            }
            Space::Param => {
                let bytes = self.grid.params.get(address as usize..).and_then(|rest| rest.get(..len));
                bytes.ok_or_else(|| {
                    FaultKind::OutOfBounds
                        .because(format!("{len} bytes at offset {address} of the parameters"))
                })
            }
        }
    }

    #[inline]
    pub fn write(
        &mut self,
        agent: Agent,
        lane: usize,
        (space, address): (Space, u64),
        data: &[u8],
    ) -> Checked<()> {
        let thread = self.thread(lane);
        match space {
            Space::Global => {
                self.note_global(agent, lane, address, data.len(), true);
                self.grid.global.store(address, data)
            }
            Space::Local => self.block.local[thread].write(address, data),
            Space::Param => Err(FaultKind::Undefined.because("a kernel's parameters are read-only")),
            Space::Shared => {
                let (shared, _, access) = self.memories(agent, lane);
                shared.write(&access, address, data)
            }
        }
    }

    #[inline]
    fn note_global(&mut self, agent: Agent, lane: usize, address: u64, len: usize, is_write: bool) {
        let by = Accessor { block: self.block.index, thread: self.thread(lane) as u32, line: self.line };
        match agent {
            Agent::Atomic | Agent::AtomicRead => self.grid.accesses.note_strong(by.block, is_write),
            _ => self.grid.accesses.note(by, address, len, is_write),
        }
    }

    /// Reads shared memory now, and writes global memory once the copy is waited for.
    pub fn start_bulk_store(&mut self, lane: usize, address: u64, bytes: Vec<u8>) -> Checked<()> {
        self.grid.global.check(address, bytes.len())?;
        self.note_global(Agent::BulkStore, lane, address, bytes.len(), true);
        let thread = self.thread(lane);
        let stamp = self.memories(Agent::BulkStore, lane).2.stamp;
        self.block.bulk_stores.insert(thread, stamp);
        self.block.pending_stores.push(PendingStore { thread, epoch: stamp.epoch, address, bytes });
        Ok(())
    }

    /// A write that may race with other strong accesses, and may end a spin.
    pub fn write_strongly(
        &mut self,
        lane: usize,
        (space, address): (Space, u64),
        data: &[u8],
    ) -> Checked<()> {
        if space == Space::Shared {
            self.block.strong_shared_writes += 1;
            let (shared, _, access) = self.memories(Agent::Atomic, lane);
            return shared.write_strongly(&access, address, data);
        }
        self.grid.strong_writers.insert(address, self.block.index);
        self.grid.events += 1;
        self.write(Agent::Atomic, lane, (space, address), data)
    }

    /// Notes the first lane's strong read that changed nothing. Seeing the same again is a spin,
    /// so the lanes then sleep until something happens.
    pub fn note_strong_read(&mut self, (space, address): (Space, u64), value: u64) -> Checked<Flow> {
        let read = (self.line, address, value);
        let is_global = space == Space::Global;
        if is_global && self.is_poll && !self.grid.is_cooperative {
            let is_own = self.grid.strong_writers.get(&address) == Some(&self.block.index);
            let is_foreign = !is_own && self.grid.global.was_stored_in_this_launch(address..address + 1);
            require!(
                !is_foreign,
                SpinsOnAnotherBlock,
                "its loop waits for a write by another block; {COOPERATE}"
            );
        }
        if self.strong_reads.contains(&read) {
            return Ok(self.poll(self.active, is_global));
        }
        self.strong_reads.truncate(REMEMBERED_STRONG_READS - 1);
        self.strong_reads.insert(0, read);
        Ok(Flow::Next)
    }

    pub fn poll(&self, lanes: u32, is_global: bool) -> Flow {
        let events = self.block.events() + if is_global { self.grid.events } else { 0 };
        if lanes == 0 { Flow::Next } else { Flow::Wait(lanes, Wait::Poll { events, is_global }) }
    }
}
