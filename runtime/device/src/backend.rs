//! What each kind of device implements.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use eitri_ir::artifact::{Entry, Launch, Span};
use eitri_ir::gpu::Product;
use memmap2::MmapMut;

use crate::cuda::{Code, Probes};
use crate::failure::Failure;
use crate::random_weights::RandomFills;
use crate::relay::{Relay, Transfer};

/// What a further row is taken to add to a step, until that has been measured.
#[derive(Clone, Copy)]
pub enum RowPrior {
    /// It adds this share of a step of one row.
    Share(f32),
    /// It adds the time of its products on this GPU's tensor cores.
    Modelled(&'static Product),
}

/// Packed weights in the host's memory.
pub trait WeightBytes: Send + Sync {
    fn bytes(&self) -> &[u8];

    /// Says that a GPU has its own copy of a range, so the host need not keep that in memory.
    fn release(&self, _range: Range<usize>) {}
}

impl WeightBytes for MmapMut {
    fn bytes(&self) -> &[u8] {
        self
    }
}

/// Packed weights where kernels can read them.
pub struct Weights {
    pub address: u64,
    /// Dropping it frees the weights.
    pub _memory: Box<dyn Send + Sync>,
}

/// The bytes that a program needs besides its weights.
pub struct Sizes {
    pub descriptor: usize,
    pub arena: usize,
    pub states: Vec<usize>,
}

/// A 32-bit word of the descriptor, so many bytes from its start.
#[derive(Clone, Copy)]
pub struct DescriptorWord {
    pub offset: usize,
    pub value: u32,
}

pub trait Backend: Send + Sync {
    fn name(&self) -> String;

    /// The size of the last cache before memory, if it is known.
    fn cache_bytes(&self) -> Option<usize>;

    fn row_prior(&self) -> RowPrior;

    /// What is left for weights and programs, if that is known.
    fn room(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Measures the bytes a second that can be read from memory, on far more than a cache holds.
    fn bandwidth(&self) -> Result<f64>;

    /// Measures a CPU's multiply-adds of bytes a second, with the instructions that the artifact may use.
    fn integer_peak(&self) -> Option<f64> {
        None
    }

    /// Only a GPU has these.
    fn probes(&self) -> Result<Option<Probes>> {
        Ok(None)
    }

    /// How a GPU got a kernel, once it has been loaded.
    fn code_of(&self, _kernel: usize) -> Option<Code> {
        None
    }

    /// Why the device can do no more work, if that is so.
    fn failure(&self) -> Option<Failure> {
        None
    }

    /// The clock by which the device's work is timed.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Refuses a program that needs more memory than there is, before any is taken.
    fn check_room(&self, weight_bytes: usize, sizes: &Sizes) -> Result<()>;

    fn place(&self, source: Box<dyn WeightBytes>) -> Result<Weights>;

    fn place_random(&self, weights: &RandomFills) -> Result<Weights>;

    fn relay(&self, bytes: usize) -> Result<Relay>;

    /// How often the host has waited for a GPU.
    fn waits(&self) -> u64;

    fn executor(
        self: Arc<Self>,
        entry: &Entry,
        sizes: &Sizes,
        weights: Arc<Weights>,
    ) -> Result<Box<dyn Executor>>;
}

/// One entry point's memory and launches. It trusts its `Program` to have checked each step.
pub trait Executor: Send {
    fn descriptor(&mut self) -> &mut [u8];

    /// Says how many of the descriptor's bytes the next step uses, so that no more need go to a GPU.
    fn resize_descriptor(&mut self, _bytes: usize) {}

    fn write_arena(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Runs a plan between its transfers. `results` has the range of the arena for each wanted result.
    ///
    /// It waits for the device unless `results` is `None`. After a wait, the descriptor has the tokens that came from
    /// the relay.
    fn run(
        &mut self,
        plan: usize,
        results: Option<&[Range<usize>]>,
        relay: Option<&mut Relay>,
        transfers: &[Transfer],
    ) -> Result<()>;

    /// Has a GPU read some weights into its cache whenever it would idle while the host takes a step's results.
    fn read_during_waits(&mut self, _weights: Span) -> Result<()> {
        Ok(())
    }

    /// While it is watched, an executor waits for each launch, so that a failure names its kernel.
    fn watch(&mut self, _is_watched: bool) {}

    /// The bytes of a result, given the range that it was run with.
    fn result(&self, index: usize, range: Range<usize>) -> &[u8];

    /// Sets these words of the last step's descriptor, and runs `commit`.
    fn commit(&mut self, accepted: &[DescriptorWord]) -> Result<()>;

    /// Runs the deferred part of the last `commit`.
    fn finish_commit(&mut self) -> Result<()>;

    /// Says which token's row goes to a place of a shortlist. Only a device that has no weights needs to know.
    fn note_listed(&mut self, _place: usize, _token: u32) {}

    /// Appends a range of a state to `out`.
    fn read_state(&mut self, state: usize, range: Range<usize>, out: &mut Vec<u8>) -> Result<()>;

    fn write_state(&mut self, state: usize, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Fills a range of a state from another offset, or with zeros.
    fn fill_state(&mut self, state: usize, range: Range<usize>, source: Option<usize>) -> Result<()>;

    /// How long it takes to repeat one launch with the present descriptor.
    fn time(&mut self, launch: &Launch, repeats: u32) -> Result<Duration>;
}
