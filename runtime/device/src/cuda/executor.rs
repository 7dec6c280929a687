//! One entry point on a GPU: a graph for each plan and one for `commit`, over fixed addresses.
//!
//! A step starts its graph and the copies of its results, and then waits once, unless its results go
//! to a relay. Besides that, only reading a state waits.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use eitri_ir::artifact::{Arg, Entry, Launch, Plan};
use eitri_ir::step::Descriptor;

use super::Cuda;
use super::driver::{Buffer, Graph, Pinned};
use crate::backend::{DescriptorWord, Executor, Sizes, Weights};
use crate::relay::{Direction, Relay, Transfer};

const FAILED: &str =
    "the GPU failed; restart, and run `eitri-runner verify` on the artifact to find the kernel";

/// A copy of the descriptor for a step that may not have been waited for.
struct InFlight {
    descriptor: Pinned,
    /// The count of waits when the step started. Once that has grown, the copy is free.
    waits_at_start: u64,
}

pub struct CudaExecutor {
    // The graphs come first, so that they are dropped before the memory that they use.
    plans: Vec<Graph>,
    commit: Option<Graph>,
    host_descriptor: Pinned,
    /// How many of the descriptor's bytes the step uses.
    described_bytes: usize,
    in_flight: Vec<InFlight>,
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
        let pinned = |bytes: usize| {
            Pinned::zeroed(&cuda.gpu, bytes).context("cannot lock host memory; stop other programs")
        };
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
            host_descriptor: pinned(sizes.descriptor)?,
            described_bytes: 0,
            in_flight: vec![],
            host_results: (0..results).map(result_bytes).map(pinned).collect::<Result<_>>()?,
            descriptor: zeroed(&sizes.descriptor)?,
            arena: zeroed(&sizes.arena)?,
            states: sizes.states.iter().map(zeroed).collect::<Result<_>>()?,
            weights,
            cuda: cuda.clone(),
        };
        executor.plans =
            entry.plans.iter().map(|plan| executor.capture(&plan.launches)).collect::<Result<_>>()?;
        if !entry.commit.is_empty() {
            executor.commit = Some(executor.capture(&entry.commit)?);
        }
        Ok(executor)
    }

    fn capture(&self, launches: &[Launch]) -> Result<Graph> {
        let address = |arg: &Arg| match *arg {
            Arg::Descriptor => self.descriptor.address(0, 0),
            Arg::Weights(span) => self.weights.address + span.offset as u64,
            Arg::Arena(offset) => self.arena.address(offset, 0),
            Arg::State(index) => self.states[index].address(0, 0),
        };
        let kernels: Vec<_> =
            launches.iter().map(|launch| self.cuda.kernel(launch.kernel)).collect::<Result<_>>()?;
        let record = || {
            for (launch, kernel) in launches.iter().zip(&kernels) {
                let args = [&Arg::Descriptor].into_iter().chain(&launch.args).map(address).collect();
                // SAFETY: these are the launch's arguments, in memory that we own and sized as the
                // entry asks. The program checks each step before the graph is started.
                unsafe { kernel.function.start(kernel.blocks, args) }?;
            }
            Ok(())
        };
        self.cuda.gpu.capture(record).context("cannot build a CUDA graph")
    }

    fn describe_without_waiting(&mut self) -> Result<()> {
        let waits = self.cuda.gpu.waits();
        let bytes = self.host_descriptor.bytes();
        let used = self.described_bytes;
        let free = self.in_flight.iter().position(|copy| copy.waits_at_start < waits);
        let index = free.unwrap_or(self.in_flight.len());
        if free.is_none() {
            let descriptor = Pinned::zeroed(&self.cuda.gpu, bytes.len())?;
            self.in_flight.push(InFlight { descriptor, waits_at_start: waits });
        }
        let copy = &mut self.in_flight[index];
        copy.descriptor.bytes_mut()[..used].copy_from_slice(&bytes[..used]);
        copy.waits_at_start = waits;
        // SAFETY: the copy is not written again until the count of waits has grown.
        unsafe { self.descriptor.upload(&copy.descriptor, used) }
    }

    /// Starts the copies from the relay, then the plan, and then the copies to the relay.
    fn start(&self, plan: usize, relay: Option<&Buffer>, transfers: &[Transfer]) -> Result<()> {
        let Some(relay) = relay else { return self.plans[plan].start() };
        for &Transfer { direction, relay_offset, own_offset, len } in transfers {
            match direction {
                Direction::IntoDescriptor => self.descriptor.copy(own_offset, relay, relay_offset, len)?,
                Direction::IntoArena => self.arena.copy(own_offset, relay, relay_offset, len)?,
                Direction::OutOfArena => {}
            }
        }
        self.plans[plan].start()?;
        for &Transfer { direction, relay_offset, own_offset, len } in transfers {
            if direction == Direction::OutOfArena {
                relay.copy(relay_offset, &self.arena, own_offset, len)?;
            }
        }
        Ok(())
    }

    /// Sends the descriptor, has `body` start work, and waits for all of it even if that fails.
    fn described(&mut self, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        // SAFETY: we wait before we return.
        let sent = unsafe { self.descriptor.upload(&self.host_descriptor, self.described_bytes) };
        let started = sent.and_then(|()| body(self));
        self.cuda.gpu.wait().and(started).context(FAILED)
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
        if bytes.is_empty() { Ok(()) } else { self.arena.write(offset, bytes).context(FAILED) }
    }

    fn run(
        &mut self,
        plan: usize,
        results: &[Range<usize>],
        relay: Option<&mut Relay>,
        transfers: &[Transfer],
    ) -> Result<()> {
        let relay = Relay::buffer::<Buffer>(relay)?.map(|buffer| &*buffer);
        let has = |direction| transfers.iter().any(|transfer| transfer.direction == direction);
        if has(Direction::OutOfArena) {
            self.describe_without_waiting().context(FAILED)?;
            return self.start(plan, relay, transfers).context(FAILED);
        }
        self.described(|this| {
            this.start(plan, relay, transfers)?;
            if has(Direction::IntoDescriptor) {
                // SAFETY: `described` waits, and the stream has sent the descriptor by now.
                unsafe { this.descriptor.download(0, size_of::<Descriptor>(), &mut this.host_descriptor) }?;
            }
            for (range, host) in results.iter().zip(&mut this.host_results) {
                if !range.is_empty() {
                    // SAFETY: `described` waits.
                    unsafe { this.arena.download(range.start, range.len(), host) }?;
                }
            }
            Ok(())
        })
    }

    fn result(&self, index: usize, range: Range<usize>) -> &[u8] {
        &self.host_results[index].bytes()[..range.len()]
    }

    fn commit(&mut self, accepted: &[DescriptorWord]) -> Result<()> {
        let Some(graph) = &self.commit else { return Ok(()) };
        for &DescriptorWord { offset, value } in accepted {
            self.descriptor.set_word(offset, value).context(FAILED)?;
        }
        graph.start().context(FAILED)
    }

    fn read_state(&mut self, state: usize, range: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.resize(start + range.len(), 0);
        self.states[state].read(range.start, &mut out[start..]).context(FAILED)
    }

    fn write_state(&mut self, state: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        self.states[state].write(offset, bytes).context(FAILED)
    }

    fn fill_state(&mut self, state: usize, range: Range<usize>, source: Option<usize>) -> Result<()> {
        let filled = match source {
            Some(source) => self.states[state].copy(range.start, &self.states[state], source, range.len()),
            None => self.states[state].zero(range.start, range.len()),
        };
        filled.context(FAILED)
    }

    fn time(&mut self, launch: &Launch, repeats: u32) -> Result<Duration> {
        let graph = self.capture(&vec![launch.clone(); repeats as usize])?;
        self.described(|_| graph.prepare())?;
        let started = Instant::now();
        graph.start().and_then(|()| self.cuda.gpu.wait()).context(FAILED)?;
        Ok(started.elapsed())
    }
}
