//! One entry point on a GPU: a graph for each plan and for each part of `commit`, over fixed addresses.
//!
//! A step starts its graph and the copies of its results, and then waits once, unless the host wants
//! none of them. Besides that, only reading a state waits.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use eitri_ir::artifact::{Arg, Entry, Launch, Plan, Span};
use eitri_ir::step::Descriptor;

use super::Cuda;
use super::driver::{Buffer, Graph, Pinned};
use super::reader::Reader;
use crate::backend::{DescriptorWord, Executor, Sizes, Weights};
use crate::failure::FailedKernel;
use crate::relay::{Direction, Relay, Transfer};

/// Launches, and the graph that starts them all.
struct Work {
    graph: Graph,
    launches: Vec<Launch>,
}

pub struct CudaExecutor {
    // The graphs come first, so that they are dropped before the memory that they use.
    plans: Vec<Work>,
    commit: Option<Work>,
    deferred_commit: Option<Work>,
    /// What reads weights during a wait, and their address.
    reader: Option<(Reader, u64)>,
    host_descriptor: Pinned,
    /// How many of the descriptor's bytes the step uses.
    described_bytes: usize,
    is_watched: bool,
    host_results: Vec<Pinned>,
    descriptor: Buffer,
    arena: Buffer,
    states: Vec<Buffer>,
    weights: Arc<Weights>,
    cuda: Arc<Cuda>,
}

impl CudaExecutor {
    pub(super) fn new(cuda: Arc<Cuda>, entry: &Entry, sizes: &Sizes, weights: Arc<Weights>) -> Result<Self> {
        let zeroed =
            |&bytes: &usize| cuda.allocate(bytes).and_then(|buffer| buffer.zero(0, bytes).map(|()| buffer));
        let pinned = |bytes: usize| Pinned::zeroed(&cuda.gpu, bytes);
        let result_bytes = |index: usize| {
            let in_plan = |plan: &Plan| {
                plan.outputs[index].extent.most_rows(plan.max_rows) * plan.outputs[index].row_bytes
            };
            entry.plans.iter().map(in_plan).max().unwrap_or(0)
        };
        let results = entry.plans.first().map_or(0, |plan| plan.outputs.len());
        let mut executor = Self {
            plans: vec![],
            commit: None,
            deferred_commit: None,
            reader: None,
            host_descriptor: pinned(sizes.descriptor)?,
            described_bytes: 0,
            is_watched: false,
            host_results: (0..results).map(result_bytes).map(pinned).collect::<Result<_>>()?,
            descriptor: zeroed(&sizes.descriptor)?,
            arena: zeroed(&sizes.arena)?,
            states: sizes.states.iter().map(zeroed).collect::<Result<_>>()?,
            weights,
            cuda: cuda.clone(),
        };
        executor.plans =
            entry.plans.iter().map(|plan| executor.capture(&plan.launches)).collect::<Result<_>>()?;
        let capture =
            |launches: &[Launch]| (!launches.is_empty()).then(|| executor.capture(launches)).transpose();
        (executor.commit, executor.deferred_commit) =
            (capture(&entry.commit)?, capture(&entry.deferred_commit)?);
        Ok(executor)
    }

    fn capture(&self, launches: &[Launch]) -> Result<Work> {
        // No module may be loaded during a capture.
        for launch in launches {
            self.cuda.kernels.get(launch.kernel)?;
        }
        let record = || launches.iter().try_for_each(|launch| self.launch(launch));
        let graph = self.cuda.gpu.capture(record).context("cannot build a CUDA graph")?;
        Ok(Work { graph, launches: launches.to_vec() })
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let address = |arg: &Arg| match *arg {
            Arg::Descriptor => self.descriptor.address(0, 0),
            Arg::Weights(span) => self.weights.address + span.offset as u64,
            Arg::Arena(offset) => self.arena.address(offset, 0),
            Arg::State(index) => self.states[index].address(0, 0),
        };
        let kernel = self.cuda.kernels.get(launch.kernel)?;
        let args = launch.parameters().map(|arg| address(&arg)).collect();
        // SAFETY: these are the launch's arguments, in memory that we own and sized as the entry asks.
        // The program checks each step before its work is started.
        unsafe { kernel.function.start(kernel.blocks, args) }
    }

    /// A watched step goes launch by launch, so that a failure names its kernel.
    fn start_work(&self, work: &Work) -> Result<()> {
        if !self.is_watched {
            return work.graph.start();
        }
        for launch in &work.launches {
            let ran = self.launch(launch).and_then(|()| self.cuda.gpu.wait());
            ran.context(FailedKernel(launch.kernel))?;
        }
        Ok(())
    }

    /// Starts the copies from the relay, then the plan, and then the copies to the relay.
    fn start(&self, plan: usize, relay: Option<&Buffer>, transfers: &[Transfer]) -> Result<()> {
        let Some(relay) = relay else { return self.start_work(&self.plans[plan]) };
        for &Transfer { direction, relay_offset, own_offset, len } in transfers {
            match direction {
                Direction::IntoDescriptor => self.descriptor.copy(own_offset, relay, relay_offset, len)?,
                Direction::IntoArena => self.arena.copy(own_offset, relay, relay_offset, len)?,
                Direction::OutOfArena => {}
            }
        }
        self.start_work(&self.plans[plan])?;
        for &Transfer { direction, relay_offset, own_offset, len } in transfers {
            if direction == Direction::OutOfArena {
                relay.copy(relay_offset, &self.arena, own_offset, len)?;
            }
        }
        Ok(())
    }

    fn send_descriptor(&self) -> Result<()> {
        self.cuda.staging().write(&self.descriptor, 0, &self.host_descriptor.bytes()[..self.described_bytes])
    }

    /// Brings back the results, and the descriptor's tokens if they came from a relay.
    fn fetch(&mut self, results: &[Range<usize>], has_relayed_tokens: bool) -> Result<()> {
        if has_relayed_tokens {
            let header = &mut self.host_descriptor.bytes_mut()[..size_of::<Descriptor>()];
            // SAFETY: we wait below. If the GPU fails first, it copies nothing more.
            unsafe { self.descriptor.download(0, header) }?;
        }
        for (range, host) in results.iter().zip(&mut self.host_results) {
            if !range.is_empty() {
                // SAFETY: as above.
                unsafe { self.arena.download(range.start, &mut host.bytes_mut()[..range.len()]) }?;
            }
        }
        match &self.reader {
            // SAFETY: the reader has the size of the weights there, and is dropped before them.
            Some((reader, address)) => self.cuda.gpu.wait_during(|| unsafe { reader.start(*address) }),
            None => self.cuda.gpu.wait(),
        }
    }
}

impl Executor for CudaExecutor {
    fn descriptor(&mut self) -> &mut [u8] {
        self.host_descriptor.bytes_mut()
    }

    fn resize_descriptor(&mut self, bytes: usize) {
        self.described_bytes = bytes;
    }

    fn write_arena(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.cuda.staging().write(&self.arena, offset, bytes)
    }

    fn run(
        &mut self,
        plan: usize,
        results: Option<&[Range<usize>]>,
        relay: Option<&mut Relay>,
        transfers: &[Transfer],
    ) -> Result<()> {
        let relay = Relay::buffer::<Buffer>(relay)?.map(|buffer| &*buffer);
        self.send_descriptor()?;
        self.start(plan, relay, transfers)?;
        let has_relayed_tokens =
            transfers.iter().any(|transfer| transfer.direction == Direction::IntoDescriptor);
        results.map_or(Ok(()), |results| self.fetch(results, has_relayed_tokens))
    }

    fn read_during_waits(&mut self, weights: Span) -> Result<()> {
        let mut reader = Reader::load(&self.cuda)?;
        reader.set_sizes(weights.len, weights.len)?;
        self.reader = Some((reader, self.weights.address + weights.offset as u64));
        Ok(())
    }

    fn watch(&mut self, is_watched: bool) {
        self.is_watched = is_watched;
    }

    fn result(&self, index: usize, range: Range<usize>) -> &[u8] {
        &self.host_results[index].bytes()[..range.len()]
    }

    fn commit(&mut self, accepted: &[DescriptorWord]) -> Result<()> {
        for &DescriptorWord { offset, value } in accepted {
            self.descriptor.set_word(offset, value)?;
        }
        self.commit.as_ref().map_or(Ok(()), |work| self.start_work(work))
    }

    fn finish_commit(&mut self) -> Result<()> {
        self.deferred_commit.as_ref().map_or(Ok(()), |work| self.start_work(work))
    }

    fn read_state(&mut self, state: usize, range: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        self.cuda.staging().read(&self.states[state], range, out)
    }

    fn write_state(&mut self, state: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        self.cuda.staging().write(&self.states[state], offset, bytes)
    }

    fn fill_state(&mut self, state: usize, range: Range<usize>, source: Option<usize>) -> Result<()> {
        match source {
            Some(source) => self.states[state].copy(range.start, &self.states[state], source, range.len()),
            None => self.states[state].zero(range.start, range.len()),
        }
    }

    fn time(&mut self, launch: &Launch, repeats: u32) -> Result<Duration> {
        let work = self.capture(&vec![launch.clone(); repeats as usize])?;
        self.send_descriptor()?;
        work.graph.time().context(FailedKernel(launch.kernel))
    }
}
