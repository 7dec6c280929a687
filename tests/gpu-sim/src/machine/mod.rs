//! Runs a launch: checks it against the device's limits, then interleaves its warps at random.

mod block;
mod warp;

use std::collections::HashMap;
use std::sync::Arc;

use block::Block;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::arch::{
    Arch, MAX_BLOCK, MAX_BLOCK_THREADS, MAX_GRID, MAX_THREAD_REGISTERS, REGISTERS_PER_SM,
    RESERVED_SHARED_BYTES, WARP,
};
use crate::fault::{Fault, FaultKind, Problem};
use crate::kernel::{Kernel, LoadError, Module};
use crate::memory::{AccessLog, Counters, Global};
use crate::state::GridState;

/// This many blocks are interleaved when the launch is not cooperative. More would only cost cache.
const RESIDENT_BLOCKS: usize = 2;
/// How often pollers may retry with nothing having changed, before that counts as forever.
const MAX_IDLE_ROUNDS: usize = 1000;
const MAX_SHUFFLED_BLOCKS: u64 = 1 << 16;

fn volume(shape: [u32; 3]) -> u64 {
    shape.iter().fold(1, |volume: u64, &side| volume.saturating_mul(side.into()))
}

fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let x = u64::from(x);
    let y = u64::from(y);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

#[derive(Clone)]
pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    /// The parameters are laid out by [`Kernel::pack_params`].
    pub params: Vec<u8>,
    /// Whether all blocks are promised to be resident together.
    pub is_cooperative: bool,
}

pub struct Gpu {
    pub arch: Arch,
    pub memory: Global,
    /// A warp that runs more instructions than this is taken to loop forever.
    pub instruction_limit: u64,
    /// Whether tensor cores and approximate instructions err as hardware may.
    pub rounds_loosely: bool,
    random: SmallRng,
}

/// A launch that is running.
pub(crate) struct Grid<'g> {
    pub arch: Arch,
    pub launch: &'g Launch,
    pub state: GridState<'g>,
    instruction_limit: u64,
}

impl Gpu {
    /// The seed decides the order of blocks, warps and completions.
    pub fn new(arch: Arch, seed: u64) -> Self {
        Self {
            arch,
            memory: Global::new(arch.memory_bytes),
            instruction_limit: 1 << 28,
            rounds_loosely: false,
            random: SmallRng::seed_from_u64(seed),
        }
    }

    pub fn load(&mut self, ptx: &str) -> Result<Module, LoadError> {
        Module::load(ptx, self.arch, &mut self.memory)
    }

    /// How many blocks are certain to fit one SM. Without `.maxnreg`, a thread may take every register.
    pub(crate) fn occupancy(&self, kernel: &Kernel, threads: usize, dynamic_shared_bytes: usize) -> usize {
        let threads = threads.max(1).next_multiple_of(WARP);
        let registers =
            kernel.max_registers.unwrap_or(MAX_THREAD_REGISTERS.min(REGISTERS_PER_SM / threads)).max(1);
        let shared =
            (RESERVED_SHARED_BYTES + kernel.static_shared_bytes).saturating_add(dynamic_shared_bytes);
        let by_registers = REGISTERS_PER_SM / (registers * threads);
        self.arch
            .blocks_per_sm
            .min(self.arch.threads_per_sm / threads)
            .min(self.arch.shared_bytes_per_sm / shared)
            .min(by_registers)
    }

    pub(crate) fn check(&self, launch: &Launch) -> Result<(), Limit> {
        let Launch { kernel, grid, block, dynamic_shared_bytes, .. } = launch;
        let within = |shape: &[u32; 3], limits: [u32; 3]| {
            shape.iter().zip(limits).all(|(side, limit)| (1..=limit).contains(side))
        };
        let threads = volume(*block) as usize;
        let arch = self.arch;
        let shared = kernel.static_shared_bytes.saturating_add(*dynamic_shared_bytes);
        let resident = || self.occupancy(kernel, threads, *dynamic_shared_bytes) * arch.sm_count;
        Err(if !within(grid, MAX_GRID) {
            Limit::Shape(format!("the grid is {grid:?}, and each side must be from 1 to {MAX_GRID:?}"))
        } else if !within(block, MAX_BLOCK) || threads > MAX_BLOCK_THREADS {
            Limit::Shape(format!(
                "the block is {block:?}, and may have 1 to {MAX_BLOCK_THREADS} threads within {MAX_BLOCK:?}"
            ))
        } else if kernel.required_block.is_some_and(|required| required != *block)
            || kernel.max_threads.is_some_and(|max| threads > max)
        {
            Limit::Shape(format!("the block is {block:?}, which the kernel's .reqntid or .maxntid forbids"))
        } else if shared > arch.shared_bytes_per_block() {
            Limit::Shape(format!(
                "it needs {shared} bytes of shared memory, and {arch} gives a block {}",
                arch.shared_bytes_per_block()
            ))
        } else if launch.params.len() != kernel.param_bytes() {
            Limit::Shape(format!(
                "it has {} bytes of parameters, and the kernel takes {}",
                launch.params.len(),
                kernel.param_bytes()
            ))
        } else if resident() == 0 {
            Limit::Registers(threads)
        } else if launch.is_cooperative && volume(*grid) > resident() as u64 {
            Limit::Residency { blocks: volume(*grid), resident: resident(), arch }
        } else {
            return Ok(());
        })
    }

    pub fn run(&mut self, launch: &Launch) -> Result<Counters, Fault> {
        self.check(launch)
            .map_err(|limit| launch.kernel.fault(FaultKind::BeyondLimits, None, None, limit.to_string()))?;
        let Self { arch, memory, instruction_limit, rounds_loosely, random } = self;
        let mut grid = Grid {
            arch: *arch,
            launch,
            state: GridState {
                params: &launch.params,
                is_cooperative: launch.is_cooperative,
                rounds_loosely: *rounds_loosely,
                global: memory,
                accesses: AccessLog::default(),
                strong_writers: HashMap::new(),
                events: 0,
            },
            instruction_limit: *instruction_limit,
        };
        let result = grid.run(random).and_then(|()| grid.state.accesses.judge(grid.state.global));
        let counters = self.memory.take_counters();
        result.map(|()| counters).map_err(|(block, problem)| {
            let place = [
                coordinates(block, launch.grid),
                coordinates(problem.thread.unwrap_or(0) as u64, launch.block),
            ];
            launch.kernel.fault(problem.kind, problem.line, Some(place), problem.detail)
        })
    }
}

/// Why a launch cannot start. The driver has a different code for each.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Limit {
    #[error("{0}")]
    Shape(String),
    #[error("{0} threads with the kernel's .maxnreg need more than an SM's {REGISTERS_PER_SM} registers")]
    Registers(usize),
    #[error("it is cooperative with {blocks} blocks, and {arch} is certain to hold only {resident}")]
    Residency { blocks: u64, resident: usize, arch: Arch },
}

impl Grid<'_> {
    /// A problem comes with its block's index.
    fn run(&mut self, random: &mut SmallRng) -> Result<(), (u64, Box<Problem>)> {
        let count = volume(self.launch.grid);
        let mut orders = random.fork();
        let mut waiting = (0..count).step_by(MAX_SHUFFLED_BLOCKS as usize).flat_map(|first| {
            let mut indices: Vec<u64> = (first..count.min(first + MAX_SHUFFLED_BLOCKS)).collect();
            indices.shuffle(&mut orders);
            indices
        });
        let room = if self.launch.is_cooperative { count as usize } else { RESIDENT_BLOCKS };
        let mut resident = Vec::<Block>::new();
        let mut idle_rounds = 0;
        let mut seen_events = 0;
        loop {
            resident
                .extend(waiting.by_ref().take(room - resident.len()).map(|index| Block::new(self, index)));
            if resident.is_empty() {
                return Ok(());
            }
            let first = random.random_range(0..resident.len());
            let mut advanced = None;
            for position in (first..resident.len()).chain(0..first) {
                let block = &mut resident[position];
                if block.advance(self, random).map_err(|problem| (block.state.index, problem))? {
                    advanced = Some(position);
                    break;
                }
            }
            match advanced {
                Some(position) if resident[position].has_ended() => {
                    let block = resident.swap_remove(position);
                    let index = block.state.index;
                    block.retire(self).map_err(|problem| (index, problem))?;
                    self.state.events += 1;
                }
                Some(_) => {}
                None => {
                    // Only pollers are left. They may have other work to turn to, so they get some retries.
                    let events =
                        self.state.events + resident.iter().map(|block| block.state.events()).sum::<u64>();
                    idle_rounds = if std::mem::replace(&mut seen_events, events) == events {
                        idle_rounds + 1
                    } else {
                        0
                    };
                    if resident.iter_mut().map(Block::wake_pollers).sum::<usize>() == 0
                        || idle_rounds > MAX_IDLE_ROUNDS
                    {
                        return Err((resident[0].state.index, resident[0].explain_stall(self)));
                    }
                }
            }
        }
    }
}
