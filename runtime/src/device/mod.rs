//! Where an artifact's kernels run: this machine's cores, or a GPU.

mod cpu;
mod cuda;
mod program;
mod relay;

use std::num::NonZero;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
pub use cpu::check_host;
use eitri_ir::artifact::{Artifact, Entry, Launch, Limits, Manifest, Span};
pub use program::{Capacity, Program, Sequence};
use relay::Transfer;
pub use relay::{Links, Relay};

/// Packed weights in the host's memory.
pub(crate) type WeightBytes = Box<dyn AsRef<[u8]> + Send + Sync>;

/// Packed weights where kernels can read them.
struct Weights {
    address: u64,
    _memory: Box<dyn Send + Sync>,
}

/// The memory that a program needs besides its weights.
struct Sizes {
    descriptor: usize,
    arena: usize,
    states: Vec<usize>,
}

trait Backend: Send + Sync {
    fn name(&self) -> String;
    /// The size of the last cache before memory, if it is known.
    fn cache_bytes(&self) -> Option<usize>;
    /// The least time that memory took to move about `bytes`, in a few tries.
    fn time_memory(&self, bytes: usize) -> Result<Duration>;
    /// Refuses, before any is taken, more memory than there is.
    fn check_room(&self, weight_bytes: usize, sizes: &Sizes) -> Result<()>;
    fn place(&self, bytes: WeightBytes) -> Result<Weights>;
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

/// One entry point's memory and launches. It trusts [`Program`] to have checked each request.
trait Executor: Send {
    fn descriptor(&mut self) -> &mut [u8];
    fn write_arena(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Runs a plan between its transfers. Each result that is wanted has a range of the arena. It
    /// waits unless something goes out to the relay; the descriptor then has the tokens that came in.
    fn run(
        &mut self,
        plan: usize,
        results: &[Range<usize>],
        relay: Option<&mut Relay>,
        transfers: &[Transfer],
    ) -> Result<()>;
    /// The bytes of a result, given the range that it was run with.
    fn result(&self, index: usize, range: Range<usize>) -> &[u8];
    fn commit(&mut self, accepted: u32) -> Result<()>;
    /// Fills a range of a state from another offset, or with zeros.
    fn fill_state(&mut self, state: usize, range: Range<usize>, source: Option<usize>) -> Result<()>;
    /// How long it takes to repeat one launch with the present descriptor.
    fn time(&mut self, launch: &Launch, repeats: u32) -> Result<Duration>;
}

/// What the entry points of one artifact share.
pub struct Device {
    pub artifact: Arc<Artifact>,
    backend: Arc<dyn Backend>,
    weights: OnceLock<Arc<Weights>>,
}

impl Device {
    /// Only the CPU uses `threads`, which are one for each core by default.
    pub fn open(artifact: Artifact, threads: Option<NonZero<usize>>) -> Result<Self> {
        let artifact = Arc::new(artifact);
        let Manifest { limits, device: needs, .. } = &artifact.manifest;
        ensure!(
            limits.are_supported(),
            "the artifact is newer than this Eitri: its kernels have {limits:?}, and this runner has {:?}; upgrade Eitri",
            Limits::CURRENT
        );
        let backend: Arc<dyn Backend> = match needs.gpu {
            Some(gpu) => Arc::new(cuda::Cuda::open(artifact.clone(), gpu)?),
            None if needs.target == "cpu" => Arc::new(cpu::Cpu::open(artifact.clone(), threads)?),
            None => bail!(
                "the artifact is for the target `{}`, which this runner lacks; upgrade Eitri",
                needs.target
            ),
        };
        Ok(Self { artifact, backend, weights: OnceLock::new() })
    }

    pub fn name(&self) -> String {
        self.backend.name()
    }

    pub fn cache_bytes(&self) -> Option<usize> {
        self.backend.cache_bytes()
    }

    /// Bytes a second, measured on far more than a cache holds.
    pub(crate) fn bandwidth(&self) -> Result<f64> {
        const BYTES: usize = 1 << 30;
        Ok(BYTES as f64 / self.backend.time_memory(BYTES)?.as_secs_f64())
    }

    pub fn waits(&self) -> u64 {
        self.backend.waits()
    }

    pub fn relay(&self, bytes: usize) -> Result<Relay> {
        self.backend.relay(bytes)
    }

    /// Loads one of the model's entry points.
    pub fn program(&self, name: &str, capacity: Capacity) -> Result<Program> {
        let manifest = &self.artifact.manifest;
        let entry = manifest.entries.iter().find(|entry| entry.name == name);
        let entry = entry.with_context(|| format!("the artifact has no entry point `{name}`"))?;
        let (span, sizes) = (weights_of(&self.artifact)?, capacity.sizes(entry));
        self.backend.check_room(if self.weights.get().is_some() { 0 } else { span.len }, &sizes)?;
        let weights = match self.weights.get() {
            Some(weights) => weights,
            None => {
                let placed = self.backend.place(Box::new(InArtifact(self.artifact.clone(), span)))?;
                self.weights.get_or_init(|| Arc::new(placed))
            }
        };
        let executor = self.backend.clone().executor(entry, &sizes, weights.clone())?;
        Ok(Program::new(executor, entry, capacity, manifest.model.vocabulary))
    }

    /// Loads an entry point over weights of the caller's.
    pub(crate) fn program_with(
        &self,
        entry: &Entry,
        weights: WeightBytes,
        capacity: Capacity,
    ) -> Result<Program> {
        let sizes = capacity.sizes(entry);
        self.backend.check_room((*weights).as_ref().len(), &sizes)?;
        let executor =
            self.backend.clone().executor(entry, &sizes, Arc::new(self.backend.place(weights)?))?;
        Ok(Program::new(executor, entry, capacity, self.artifact.manifest.model.vocabulary))
    }
}

pub(crate) fn weights_of(artifact: &Artifact) -> Result<Span> {
    artifact.manifest.weights.context(
        "the artifact was compiled with --no-weights, so it can only be inspected and verified; compile it from a checkpoint",
    )
}

struct InArtifact(Arc<Artifact>, Span);

impl AsRef<[u8]> for InArtifact {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes(self.1)
    }
}
