//! A warp: lanes that share a place in the code run together, as one path.
//!
//! The ready path that is furthest back runs first, which brings paths together again. That is
//! only for speed: an instruction that needs other lanes waits for them.

use super::{Grid, coordinates};
use crate::arch::{WARP, lanes_of};
use crate::fault::{Checked, FaultKind, require};
use crate::isa::{Instruction, Meeting, Preset, Role, Special};
use crate::kernel::Kernel;
use crate::state::{BlockState, Context, Flow, Lanes, Wait};

/// What a register holds before its first write: NaN as a float, and a wild address.
const POISON: u64 = 0xfff7_dead_7ff7_feef;

#[derive(Clone, Copy)]
struct Path {
    next: usize,
    lanes: u32,
    wait: Wait,
    /// A poller's last sleep, which explains a stall even just after it was woken.
    slept: Option<(usize, Wait)>,
}

pub struct Warp {
    index: usize,
    registers: Vec<Lanes>,
    paths: Vec<Path>,
    executed: u64,
    /// The line, address and value of recent strong reads, by which a spin is recognised.
    strong_reads: Vec<(u32, u64, u64)>,
}

impl Warp {
    pub fn new(grid: &Grid, block: u64, index: usize, lanes: u32) -> Self {
        let launch = grid.launch;
        let special = |special: Special, lane: usize| match special {
            Special::Thread(axis) => coordinates((index * WARP + lane) as u64, launch.block)[axis].into(),
            Special::BlockSize(axis) => launch.block[axis].into(),
            Special::Block(axis) => coordinates(block, launch.grid)[axis].into(),
            Special::GridSize(axis) => launch.grid[axis].into(),
            Special::OfLane(value) => value(lane as u32).into(),
            Special::Warp => index as u64,
            Special::Sm => block % grid.arch.sm_count as u64,
            Special::SmCount => grid.arch.sm_count as u64,
            Special::DynamicSharedBytes => launch.dynamic_shared_bytes as u64,
        };
        let preset = |preset: &Preset| match *preset {
            Preset::Unwritten { bits } => [POISON >> (64 - bits); WARP],
            Preset::Constant(value) => [value; WARP],
            Preset::Special(which) => std::array::from_fn(|lane| special(which, lane)),
        };
        let paths = vec![Path { next: 0, lanes, wait: Wait::Nothing, slept: None }];
        Self {
            index,
            registers: launch.kernel.registers.iter().map(preset).collect(),
            paths,
            executed: 0,
            strong_reads: vec![],
        }
    }

    /// Ends the waits that are over, and says whether any path is ready.
    pub fn wake(&mut self, block: &BlockState, global_events: u64) -> bool {
        for path in &mut self.paths {
            let is_over = match path.wait {
                Wait::Nothing => true,
                Wait::Lanes { live } => live != block.barriers.live[self.index],
                Wait::WarpBarrier => !block.barriers.waits_in_warp(self.index, path.lanes),
                Wait::Poll { events, is_global } => {
                    events != block.events() + if is_global { global_events } else { 0 }
                }
                Wait::Barrier { id, generation, result } => {
                    let tally = block.barriers.outcome(id, generation);
                    if let Some((tally, (register, reduce))) = tally.zip(result) {
                        for lane in lanes_of(path.lanes) {
                            self.registers[register.slot as usize][lane] = reduce(tally);
                        }
                    }
                    tally.is_some()
                }
            };
            if is_over {
                path.wait = Wait::Nothing;
            }
        }
        self.paths.iter().any(|path| matches!(path.wait, Wait::Nothing))
    }

    pub fn wake_pollers(&mut self) -> usize {
        let pollers = self.paths.iter_mut().filter(|path| matches!(path.wait, Wait::Poll { .. }));
        pollers
            .map(|path| path.slept = Some((path.next - 1, std::mem::replace(&mut path.wait, Wait::Nothing))))
            .count()
    }

    /// Each path's first lane, the line where it is stuck, and what for.
    pub fn stalls(&self, kernel: &Kernel) -> impl Iterator<Item = (usize, u32, Wait)> {
        self.paths.iter().map(|path| {
            let (at, wait) = match path.wait {
                Wait::Lanes { .. } => (path.next, path.wait),
                Wait::Nothing => path.slept.unwrap_or((0, path.wait)),
                wait => (path.next - 1, wait),
            };
            (path.lanes.trailing_zeros() as usize, kernel.instructions[at].line, wait)
        })
    }

    /// Runs up to `turn` instructions.
    pub fn run(&mut self, block: &mut BlockState, grid: &mut Grid, turn: u64) -> Checked<()> {
        let instructions = &grid.launch.kernel.instructions;
        let end = self.executed + turn;
        while self.executed < end
            && let Some(mut path) = self.take_ready_path()
        {
            // Alone, a path runs on until it splits or waits; among others, until it may have met one.
            let meeting_point =
                self.paths.iter().map(|other| other.next).filter(|&next| next > path.next).min();
            while self.executed < end && path.lanes != 0 && Some(path.next) != meeting_point {
                self.executed += 1;
                let Some(instruction) = instructions.get(path.next) else {
                    block.barriers.exit(self.index, std::mem::take(&mut path.lanes), &mut block.order);
                    break;
                };
                let next = path.next + 1;
                let first = self.index * WARP + path.lanes.trailing_zeros() as usize;
                self.step(&mut path, instruction, block, grid)
                    .map_err(|problem| problem.by(first).at(instruction.line))?;
                if !matches!(path.wait, Wait::Nothing)
                    || (!self.paths.is_empty() && (path.next != next || instruction.guard.is_some()))
                {
                    break;
                }
            }
            if path.lanes != 0 {
                self.paths.push(path);
            }
        }
        Ok(())
    }

    /// The ready path furthest back, joined with all that are at the same instruction.
    fn take_ready_path(&mut self) -> Option<Path> {
        let ready = self.paths.iter().filter(|path| matches!(path.wait, Wait::Nothing));
        let mut joined = *ready.min_by_key(|path| path.next)?;
        let is_there = |path: &mut Path| {
            path.next == joined.next && matches!(path.wait, Wait::Nothing | Wait::Lanes { .. })
        };
        joined.lanes = self.paths.extract_if(.., is_there).fold(0, |lanes, path| lanes | path.lanes);
        Some(joined)
    }

    #[inline]
    fn step(
        &mut self,
        path: &mut Path,
        instruction: &Instruction,
        block: &mut BlockState,
        grid: &mut Grid,
    ) -> Checked<()> {
        let active = instruction.guard.map_or(path.lanes, |guard| path.lanes & guard.holds(&self.registers));
        if active != 0 && !self.has_met(path, active, instruction.meeting, block)? {
            path.wait = Wait::Lanes { live: block.barriers.live[self.index] };
            return Ok(());
        }
        path.next += 1;
        if active == 0 {
            return Ok(());
        }
        let registers = &mut self.registers[..];
        let strong_reads = &mut self.strong_reads;
        let warp = self.index;
        let line = instruction.line;
        let is_poll = instruction.role == Role::Poll;
        match (instruction.action)(&mut Context {
            registers,
            active,
            warp,
            line,
            is_poll,
            strong_reads,
            block,
            grid: &mut grid.state,
        })? {
            Flow::Next => {}
            Flow::Jump(next) => {
                let limit = grid.instruction_limit;
                require!(
                    self.executed < limit,
                    Deadlock,
                    "its warp is still looping after {limit} instructions"
                );
                self.split(path, Path { next, lanes: active, ..*path });
            }
            Flow::Wait(lanes, wait) => self.split(path, Path { lanes, wait, ..*path }),
            Flow::Exit => {
                path.lanes &= !active;
                block.barriers.exit(self.index, active, &mut block.order);
            }
        }
        Ok(())
    }

    fn split(&mut self, path: &mut Path, leaving: Path) {
        path.lanes &= !leaving.lanes;
        if path.lanes == 0 { *path = leaving } else { self.paths.push(leaving) }
    }

    /// Whether all the lanes that the instruction needs are here.
    #[inline]
    fn has_met(&self, path: &Path, active: u32, meeting: Meeting, block: &BlockState) -> Checked<bool> {
        let needed = match meeting {
            Meeting::None => return Ok(true),
            Meeting::LiveLanes | Meeting::WholeWarp => u32::MAX,
            Meeting::Members(register) => {
                let masks = &self.registers[register.slot as usize];
                if let Some(lane) = lanes_of(active).find(|&lane| masks[lane] >> lane & 1 == 0) {
                    return Err(FaultKind::Undefined
                        .because("it is not in its own member mask")
                        .by(self.index * WARP + lane));
                }
                lanes_of(active).fold(0, |needed, lane| needed | masks[lane] as u32)
            }
        } & block.barriers.live[self.index];
        require!(
            needed & path.lanes & !active == 0,
            Undefined,
            "lanes {:#010x} must take part, but their guard is false",
            needed & path.lanes & !active
        );
        require!(
            meeting != Meeting::WholeWarp || needed == u32::MAX,
            Undefined,
            "it needs a whole warp, and lanes {:#010x} are gone",
            !needed
        );
        Ok(needed & !active == 0)
    }
}
