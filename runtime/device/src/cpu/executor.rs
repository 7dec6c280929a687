//! One entry point on the CPU: its memory, and its launches with every address resolved.

use std::ops::Range;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use eitri_ir::artifact::{Arg, Entry, Grid, Launch, Schedule};
use eitri_ir::human_bytes;
use eitri_ir::step::Descriptor;

use super::Cpu;
use super::native::{Address, Memory};
use crate::backend::{Backend, DescriptorWord, Executor, Sizes, Weights};
use crate::relay::{Relay, Transfer};

/// A launch with its arguments resolved to addresses.
struct Bound {
    kernel: usize,
    grid: Grid,
    args: Vec<Address>,
}

pub struct CpuExecutor {
    cpu: Arc<Cpu>,
    weights: Arc<Weights>,
    descriptor: Memory,
    arena: Memory,
    states: Vec<Memory>,
    plans: Vec<Vec<Bound>>,
    commit: Vec<Bound>,
    deferred_commit: Vec<Bound>,
}

impl CpuExecutor {
    pub(super) fn new(cpu: Arc<Cpu>, entry: &Entry, sizes: &Sizes, weights: Arc<Weights>) -> Result<Self> {
        let allocate = |&bytes: &usize| {
            let refusal =
                || format!("cannot reserve {}; lower --cache-memory or --context", human_bytes(bytes));
            Memory::zeroed(bytes).with_context(refusal)
        };
        let mut executor = Self {
            cpu,
            weights,
            descriptor: allocate(&sizes.descriptor)?,
            arena: allocate(&sizes.arena)?,
            states: sizes.states.iter().map(allocate).collect::<Result<_>>()?,
            plans: vec![],
            commit: vec![],
            deferred_commit: vec![],
        };
        executor.plans =
            entry.plans.iter().map(|plan| executor.bind(&plan.launches)).collect::<Result<_>>()?;
        executor.commit = executor.bind(&entry.commit)?;
        executor.deferred_commit = executor.bind(&entry.deferred_commit)?;
        Ok(executor)
    }

    fn bind(&self, launches: &[Launch]) -> Result<Vec<Bound>> {
        let address = |arg: &Arg| match *arg {
            Arg::Descriptor => self.descriptor.address(0),
            Arg::Weights(span) => Address(self.weights.address as usize + span.offset),
            Arg::Arena(offset) => self.arena.address(offset),
            Arg::State(index) => self.states[index].address(0),
        };
        let bind = |&Launch { kernel, ref args, .. }: &Launch| match self.cpu.artifact.manifest.kernels
            [kernel]
            .schedule
        {
            Schedule::Cpu { grid, .. } => {
                Ok(Bound { kernel, grid, args: args.iter().map(address).collect() })
            }
            Schedule::Gpu { .. } => bail!("the artifact mixes targets; compile it again"),
        };
        launches.iter().map(bind).collect()
    }

    /// The first check keeps kernels off another file's bytes, and the second vouches for their results.
    fn launch(&self, launches: &[Bound]) -> Result<()> {
        let check_weights = || self.cpu.failure().map_or(Ok(()), Err);
        check_weights()?;
        self.launch_unchecked(launches);
        Ok(check_weights()?)
    }

    fn launch_unchecked(&self, launches: &[Bound]) {
        let descriptor: &Descriptor =
            bytemuck::from_bytes(&self.descriptor.bytes()[..size_of::<Descriptor>()]);
        let kernels = &self.cpu.kernels;
        let step = self.descriptor.address(0);
        let mut pool = self.cpu.pool.lock().unwrap_or_else(PoisonError::into_inner);
        for launch in launches {
            let rows =
                launch.grid.extent.count(descriptor.row_count as usize, descriptor.picked_count as usize);
            // SAFETY: the device checked the CPU, `bind` resolved the arguments into memory that
            // we own, the program checked the step, and the pool gives out threads and tasks once.
            pool.run(launch.grid.tasks(rows), &|thread, task| unsafe {
                kernels.call(launch.kernel, &launch.args, step, thread, task)
            });
        }
    }
}

impl Executor for CpuExecutor {
    fn descriptor(&mut self) -> &mut [u8] {
        self.descriptor.bytes_mut()
    }

    fn write_arena(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.arena.bytes_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn run(
        &mut self,
        plan: usize,
        _: Option<&[Range<usize>]>,
        relay: Option<&mut Relay>,
        transfers: &[Transfer],
    ) -> Result<()> {
        let Some(relay) = Relay::buffer::<Vec<u8>>(relay)? else {
            return self.launch(&self.plans[plan]);
        };
        Transfer::copy_in(transfers, relay, self.descriptor.bytes_mut(), self.arena.bytes_mut());
        self.launch(&self.plans[plan])?;
        Transfer::copy_out(transfers, self.arena.bytes(), relay);
        Ok(())
    }

    fn result(&self, _: usize, range: Range<usize>) -> &[u8] {
        &self.arena.bytes()[range]
    }

    fn commit(&mut self, accepted: &[DescriptorWord]) -> Result<()> {
        for &DescriptorWord { offset, value } in accepted {
            self.descriptor.bytes_mut()[offset..][..size_of::<u32>()].copy_from_slice(&value.to_le_bytes());
        }
        self.launch(&self.commit)
    }

    fn finish_commit(&mut self) -> Result<()> {
        self.launch(&self.deferred_commit)
    }

    fn read_state(&mut self, state: usize, range: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(&self.states[state].bytes()[range]);
        Ok(())
    }

    fn write_state(&mut self, state: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        self.states[state].bytes_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn fill_state(&mut self, state: usize, range: Range<usize>, source: Option<usize>) -> Result<()> {
        let bytes = self.states[state].bytes_mut();
        match source {
            Some(source) => bytes.copy_within(source..source + range.len(), range.start),
            None => bytes[range].fill(0),
        }
        Ok(())
    }

    fn time(&mut self, launch: &Launch, repeats: u32) -> Result<Duration> {
        let bound = self.bind(std::slice::from_ref(launch))?;
        let started = Instant::now();
        for _ in 0..repeats {
            self.launch_unchecked(&bound);
        }
        Ok(started.elapsed())
    }
}
