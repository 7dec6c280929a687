//! Opens the device that an artifact is for, and loads the artifact's entry points onto it.

use std::num::NonZero;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use eitri_ir::artifact::{Artifact, Check, Entry, Limits, Manifest, Span};
use eitri_ir::{DRAFT, ENCODE, STEP};

use crate::backend::{Backend, Executor, RowPrior, WeightBytes, Weights};
use crate::check_weights::CheckWeights;
use crate::cuda::{Code, Probes};
use crate::encoder::Encoder;
use crate::failure::Failure;
use crate::program::{Capacity, Cut, Program};
use crate::random_weights::RandomFills;
use crate::relay::Relay;
use crate::{cpu, cuda};

/// No step takes nearly so long, even on the slowest GPU at the longest context.
const USUAL_DEADLINE: Duration = Duration::from_secs(600);

/// What the entry points of one artifact share.
pub struct Device {
    pub artifact: Arc<Artifact>,
    backend: Arc<dyn Backend>,
    /// Whether the programs that are loaded from now on bring later weights into a GPU's L2 cache.
    pub prefetches: bool,
    weights: OnceLock<Arc<Weights>>,
}

impl Device {
    /// Only the CPU uses `threads`, which are one for each core by default.
    pub fn open(artifact: Artifact, threads: Option<NonZero<usize>>) -> Result<Self> {
        Self::open_with_deadline(artifact, threads, USUAL_DEADLINE)
    }

    /// A GPU has failed if it is waited for for longer than `deadline`.
    pub fn open_with_deadline(
        artifact: Artifact,
        threads: Option<NonZero<usize>>,
        deadline: Duration,
    ) -> Result<Self> {
        let artifact = Arc::new(artifact);
        let Manifest { limits, device: needs, .. } = &artifact.manifest;
        ensure!(
            limits.are_supported(),
            "the artifact is newer than this Eitri: its kernels have {limits:?}, and this runner has {:?}; upgrade Eitri",
            Limits::CURRENT
        );
        let backend: Arc<dyn Backend> = match needs.gpu {
            Some(gpu) => Arc::new(cuda::Cuda::open(artifact.clone(), gpu, deadline)?),
            None if needs.target == "cpu" => Arc::new(cpu::Cpu::open(artifact.clone(), threads)?),
            None => bail!(
                "the artifact is for the target `{}`, which this runner lacks; upgrade Eitri",
                needs.target
            ),
        };
        Ok(Self::with_backend(artifact, backend))
    }

    pub fn with_backend(artifact: Arc<Artifact>, backend: Arc<dyn Backend>) -> Self {
        Self { artifact, backend, prefetches: true, weights: OnceLock::new() }
    }

    pub fn clock(&self) -> Clock {
        Clock(self.backend.clone())
    }

    /// Once there is one, only a new process can use the device. Even a GPU goes on reading the artifact's file.
    pub fn failure(&self) -> Option<Failure> {
        self.backend.failure().or_else(|| self.artifact.check_unchanged().err().map(Failure::from))
    }

    pub fn probes(&self) -> Result<Option<Probes>> {
        self.backend.probes()
    }

    pub fn code_of(&self, kernel: usize) -> Option<Code> {
        self.backend.code_of(kernel)
    }

    pub fn name(&self) -> String {
        self.backend.name()
    }

    pub fn cache_bytes(&self) -> Option<usize> {
        self.backend.cache_bytes()
    }

    pub fn row_prior(&self) -> RowPrior {
        self.backend.row_prior()
    }

    /// The bytes that are left for weights and programs, if that is known.
    pub fn room(&self) -> Result<Option<usize>> {
        self.backend.room()
    }

    /// Measures the memory's bytes a second, on far more than a cache holds.
    pub fn bandwidth(&self) -> Result<f64> {
        self.backend.bandwidth()
    }

    pub fn integer_peak(&self) -> Option<f64> {
        self.backend.integer_peak()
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
        let entry = self.entry(name)?;
        let entry = if self.prefetches { entry } else { &entry.without_prefetches() };
        let mut loaded = entry.clone();
        // The MTP layer often runs for less than all its results, and so do a prompt's chunks before its last. A GPU's
        // chunks are too long for that to be worth more graphs.
        let has_cuts = name == DRAFT || (name == STEP && manifest.device.gpu.is_none());
        if has_cuts {
            loaded.plans = Cut::all_of(&loaded.plans, &manifest.kernels)?;
        }
        Ok(Program::new(self.executor(&loaded, capacity)?, entry, capacity, manifest, has_cuts))
    }

    /// Loads the vision tower, for images of up to `max_patches`.
    pub fn encoder(&self, max_patches: usize) -> Result<Encoder> {
        Encoder::load(self.entry(ENCODE)?, max_patches, |entry| self.executor(entry, Capacity::STATELESS))
    }

    /// Loads a check over weights that were packed for it.
    pub fn check_program(
        &self,
        check: &Check,
        weights: &CheckWeights,
        capacity: Capacity,
    ) -> Result<Program> {
        let executor = self.executor_with(&check.entry, Box::new(weights.clone()), capacity)?;
        Ok(Program::new(executor, &check.entry, capacity, &self.artifact.manifest, false))
    }

    /// The same for a check whose rows are patches.
    pub(crate) fn check_encoder(
        &self,
        check: &Check,
        weights: CheckWeights,
        max_patches: usize,
    ) -> Result<Encoder> {
        let executor = |entry: &Entry| self.executor_with(entry, Box::new(weights), Capacity::STATELESS);
        Encoder::load(&check.entry, max_patches, executor)
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.artifact
            .manifest
            .entry(name)
            .with_context(|| format!("the artifact has no entry point `{name}`"))
    }

    /// It runs over the model's weights. An artifact without weights gets random ones.
    fn executor(&self, entry: &Entry, capacity: Capacity) -> Result<Box<dyn Executor>> {
        let manifest = &self.artifact.manifest;
        let sizes = capacity.sizes(entry);
        self.backend
            .check_room(if self.weights.get().is_some() { 0 } else { manifest.weight_bytes() }, &sizes)?;
        let weights = match self.weights.get() {
            Some(weights) => weights,
            None => {
                let placed = match manifest.weights {
                    Some(span) => self.backend.place(Box::new(InArtifact(self.artifact.clone(), span)))?,
                    None => self.backend.place_random(&RandomFills::of(manifest)?)?,
                };
                self.artifact.check_unchanged()?;
                self.weights.get_or_init(|| Arc::new(placed))
            }
        };
        let loaded = if self.prefetches { entry } else { &entry.without_prefetches() };
        self.backend.clone().executor(loaded, &sizes, weights.clone())
    }

    fn executor_with(
        &self,
        entry: &Entry,
        weights: Box<dyn WeightBytes>,
        capacity: Capacity,
    ) -> Result<Box<dyn Executor>> {
        let sizes = capacity.sizes(entry);
        self.backend.check_room(weights.bytes().len(), &sizes)?;
        self.backend.clone().executor(entry, &sizes, Arc::new(self.backend.place(weights)?))
    }
}

/// The clock by which a device's work is timed. A model of a device has its own.
#[derive(Clone)]
pub struct Clock(Arc<dyn Backend>);

impl Clock {
    pub fn now(&self) -> Instant {
        self.0.now()
    }

    pub fn since(&self, start: Instant) -> Duration {
        self.now() - start
    }
}

pub fn weights_of(artifact: &Artifact) -> Result<Span> {
    artifact.manifest.weights.context(
        "the artifact was compiled with --no-weights, so it can only be inspected, verified and timed; compile it from a checkpoint",
    )
}

struct InArtifact(Arc<Artifact>, Span);

impl WeightBytes for InArtifact {
    fn bytes(&self) -> &[u8] {
        self.0.bytes(self.1)
    }

    fn release(&self, range: Range<usize>) {
        self.0.release(Span { offset: self.1.offset + range.start, len: range.len() });
    }
}
