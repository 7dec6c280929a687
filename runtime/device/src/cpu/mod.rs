//! The CPU device: runs an artifact's generated code on a pool of threads.

mod bandwidth;
mod executor;
mod host;
mod native;
mod pool;

use std::num::NonZero;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use eitri_ir::artifact::{Artifact, Entry};
use executor::CpuExecutor;
pub use host::check_host;
use native::Kernels;
use pool::Pool;

use crate::backend::{Backend, Executor, Sizes, WeightBytes, Weights};
use crate::relay::Relay;

pub struct Cpu {
    artifact: Arc<Artifact>,
    threads: usize,
    kernels: Kernels,
    pool: Mutex<Pool>,
}

impl Cpu {
    pub fn open(artifact: Arc<Artifact>, threads: Option<NonZero<usize>>) -> Result<Self> {
        check_host(&artifact.manifest.device)?;
        let threads = threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
        let kernels =
            Kernels::load(&artifact, threads).context("cannot map the artifact's code for execution")?;
        let pool =
            Pool::new(threads).with_context(|| format!("cannot start {threads} threads; lower --threads"))?;
        Ok(Self { artifact, threads, kernels, pool: Mutex::new(pool) })
    }
}

impl Backend for Cpu {
    fn name(&self) -> String {
        format!("{} CPU, {} threads", std::env::consts::ARCH, self.threads)
    }

    fn cache_bytes(&self) -> Option<usize> {
        None
    }

    /// A CPU soon runs out of arithmetic, so rows are dear.
    fn row_cost_prior(&self) -> f32 {
        0.2
    }

    fn time_memory(&self, bytes: usize) -> Result<Duration> {
        bandwidth::time_reading(&mut self.pool.lock().unwrap_or_else(PoisonError::into_inner), bytes)
            .context("cannot reserve memory to measure its bandwidth; stop other programs")
    }

    /// Weights are read in place, and other memory takes room only once it is touched.
    fn check_room(&self, _: usize, _: &Sizes) -> Result<()> {
        Ok(())
    }

    fn place(&self, bytes: WeightBytes) -> Result<Weights> {
        Ok(Weights {
            address: (*bytes).as_ref().as_ptr().expose_provenance() as u64,
            _memory: Box::new(bytes),
        })
    }

    fn relay(&self, bytes: usize) -> Result<Relay> {
        Ok(Relay::new(vec![0u8; bytes]))
    }

    fn waits(&self) -> u64 {
        0
    }

    fn executor(
        self: Arc<Self>,
        entry: &Entry,
        sizes: &Sizes,
        weights: Arc<Weights>,
    ) -> Result<Box<dyn Executor>> {
        Ok(Box::new(CpuExecutor::new(self, entry, sizes, weights)?))
    }
}
