//! The CPU device: runs an artifact's generated code on a pool of threads.

mod bandwidth;
mod executor;
mod host;
mod native;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod peak;
mod pool;

use std::num::NonZero;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, ensure};
use eitri_ir::artifact::{Artifact, Entry};
use eitri_ir::human_bytes;
use executor::CpuExecutor;
pub use host::check_host;
use memmap2::MmapMut;
use native::Kernels;
use pool::Pool;

use crate::backend::{Backend, Executor, RowPrior, Sizes, WeightBytes, Weights};
use crate::failure::Failure;
use crate::host_memory::HostMemory;
use crate::random_weights::{Fill, RandomFills};
use crate::relay::Relay;

pub struct Cpu {
    artifact: Arc<Artifact>,
    threads: usize,
    kernels: Kernels,
    pool: Mutex<Pool>,
    failure: OnceLock<Failure>,
}

impl Cpu {
    pub fn open(artifact: Arc<Artifact>, threads: Option<NonZero<usize>>) -> Result<Self> {
        check_host(&artifact.manifest.device)?;
        let threads = threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
        let kernels =
            Kernels::load(&artifact, threads).context("cannot map the artifact's code for execution")?;
        let pool =
            Pool::new(threads).with_context(|| format!("cannot start {threads} threads; lower --threads"))?;
        Ok(Self { artifact, threads, kernels, pool: Mutex::new(pool), failure: OnceLock::new() })
    }
}

impl Backend for Cpu {
    fn name(&self) -> String {
        format!("{} CPU, {} threads", std::env::consts::ARCH, self.threads)
    }

    fn cache_bytes(&self) -> Option<usize> {
        None
    }

    /// Kernels read the weights from the artifact's file, so they are right only while that stays as it is.
    fn failure(&self) -> Option<Failure> {
        if let Err(error) = self.artifact.check_unchanged() {
            _ = self.failure.set(error.into());
        }
        self.failure.get().cloned()
    }

    /// A CPU soon runs out of arithmetic, so rows are dear.
    fn row_prior(&self) -> RowPrior {
        RowPrior::Share(0.2)
    }

    fn bandwidth(&self) -> Result<f64> {
        const BYTES: usize = 1 << 30;
        let time =
            bandwidth::time_reading(&mut self.pool.lock().unwrap_or_else(PoisonError::into_inner), BYTES)
                .context("cannot reserve memory to measure its bandwidth; stop other programs")?;
        Ok(BYTES as f64 / time.as_secs_f64())
    }

    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn integer_peak(&self) -> Option<f64> {
        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        Some(peak::multiply_adds_per_second(&mut pool, self.threads, &self.artifact.manifest.device.features))
    }

    /// Linux can drop a mapped file's pages and read them again, so the weights always have room.
    fn room(&self) -> Result<Option<usize>> {
        Ok(HostMemory::room().map(|room| room + self.artifact.manifest.weight_bytes()))
    }

    /// Memory takes room only once it is touched, so whoever will fill it must heed `room`.
    fn check_room(&self, _: usize, _: &Sizes) -> Result<()> {
        Ok(())
    }

    fn place(&self, source: Box<dyn WeightBytes>) -> Result<Weights> {
        Ok(Weights { address: source.bytes().as_ptr().expose_provenance() as u64, _memory: Box::new(source) })
    }

    /// Unlike a mapped file's, these pages cannot be given back, so they must all fit.
    fn place_random(&self, weights: &RandomFills) -> Result<Weights> {
        let needed = human_bytes(weights.len);
        if let Some(HostMemory { available, .. }) = HostMemory::read() {
            ensure!(
                weights.len <= available,
                "random weights for this model take {needed}, and {} of memory are free; stop other programs",
                human_bytes(available)
            );
        }
        let mut memory =
            MmapMut::map_anon(weights.len).with_context(|| format!("cannot reserve {needed}"))?;
        for fill in &weights.fills {
            match *fill {
                Fill::Bytes { to, ref bytes } => memory[to..][..bytes.len()].copy_from_slice(bytes),
                Fill::Copy { to, from, len } => memory.copy_within(from..from + len, to),
            }
        }
        self.place(Box::new(memory))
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
