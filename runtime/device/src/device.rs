//! Opens the device that an artifact is for, and loads the artifact's entry points onto it.

use std::num::NonZero;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use eitri_ir::artifact::{Artifact, Entry, Limits, Manifest, Span};

use crate::backend::{Backend, WeightBytes, Weights};
use crate::program::{Capacity, Program};
use crate::relay::Relay;
use crate::{cpu, cuda};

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

    /// What a further row adds to a step of one row, as a share of it, until that has been measured.
    pub fn row_cost_prior(&self) -> f32 {
        self.backend.row_cost_prior()
    }

    /// Measures the memory's bytes a second, on far more than a cache holds.
    pub fn bandwidth(&self) -> Result<f64> {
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
        let entry =
            manifest.entry(name).with_context(|| format!("the artifact has no entry point `{name}`"))?;
        let span = weights_of(&self.artifact)?;
        let sizes = capacity.sizes(entry);
        self.backend.check_room(if self.weights.get().is_some() { 0 } else { span.len }, &sizes)?;
        let weights = match self.weights.get() {
            Some(weights) => weights,
            None => {
                let placed = self.backend.place(Box::new(InArtifact(self.artifact.clone(), span)))?;
                self.weights.get_or_init(|| Arc::new(placed))
            }
        };
        let executor = self.backend.clone().executor(entry, &sizes, weights.clone())?;
        Ok(Program::new(executor, entry, capacity, manifest))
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
        Ok(Program::new(executor, entry, capacity, &self.artifact.manifest))
    }
}

pub fn weights_of(artifact: &Artifact) -> Result<Span> {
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
