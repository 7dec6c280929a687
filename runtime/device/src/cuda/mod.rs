//! The CUDA device: checks that the GPU suits the artifact, and loads its kernels and weights.

mod driver;
mod executor;
mod kernels;
mod probes;
mod reader;
mod room;
mod staging;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::CUdevice_attribute_enum::*;
use driver::{Buffer, Gpu};
use eitri_ir::artifact::{Artifact, Entry, GpuNeeds};
use eitri_ir::gpu::SM80;
use eitri_ir::human_bytes;
use executor::CudaExecutor;
pub use kernels::Code;
use kernels::Kernels;
pub use probes::Probes;
use room::Room;
use staging::{STAGING_BYTES, Staging};

use crate::backend::{Backend, Executor, GPU_ROW_COST_PRIOR, Sizes, WeightBytes, Weights};
use crate::failure::Failure;
use crate::random_weights::{Fill, RandomFills};
use crate::relay::Relay;

/// An upload of more than this says how far it is, at its start and then at this interval.
const QUIET_UPLOAD_BYTES: usize = 64 << 20;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

pub struct Cuda {
    gpu: Arc<Gpu>,
    name: String,
    /// Ten times the major compute capability, plus the minor.
    sm: usize,
    sm_count: usize,
    /// Whether the GPU shares the host's memory.
    is_integrated: bool,
    kernels: Kernels,
    staging: Mutex<Staging>,
}

impl Cuda {
    pub fn open(artifact: Arc<Artifact>, needs: GpuNeeds, deadline: Duration) -> Result<Self> {
        // What the most portable target needs is checked first, because the remedies differ.
        let portable = SM80.needs;
        let gpu = Gpu::open(portable.min_driver, deadline)?;
        let name = gpu.name()?;
        let major = gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = gpu.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let sm = 10 * major + minor;
        ensure!(
            sm >= portable.min_sm,
            "the GPU is {name} (sm_{sm}), and Eitri needs sm_{} or later; compile with --target cpu",
            portable.min_sm
        );
        ensure!(
            sm >= needs.min_sm && needs.max_sm.is_none_or(|max_sm| sm <= max_sm),
            "the artifact is for {} (sm_{}), and the GPU is {name} (sm_{sm}); compile with --target {}",
            artifact.manifest.roofline.as_ref().map_or("another GPU", |roofline| &roofline.device),
            needs.min_sm,
            SM80.target
        );
        driver::check_version(needs.min_driver)?;
        let sm_count = gpu.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Self {
            name,
            sm,
            sm_count,
            is_integrated: gpu.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            kernels: Kernels::new(artifact, gpu.clone(), sm, sm_count),
            staging: Mutex::new(Staging::new(&gpu)?),
            gpu,
        })
    }

    fn staging(&self) -> MutexGuard<'_, Staging> {
        self.staging.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::new(&self.gpu, bytes).with_context(|| room::allocation_refusal(bytes, self.is_integrated))
    }
}

impl Backend for Cuda {
    fn name(&self) -> String {
        format!("{}, sm_{}, {} SMs", self.name, self.sm, self.sm_count)
    }

    fn cache_bytes(&self) -> Option<usize> {
        self.gpu.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE).ok()
    }

    fn row_cost_prior(&self) -> f32 {
        GPU_ROW_COST_PRIOR
    }

    fn bandwidth(&self) -> Result<f64> {
        probes::memory_bandwidth(self)
    }

    fn probes(&self) -> Result<Option<Probes>> {
        Probes::take(self).map(Some)
    }

    fn code_of(&self, kernel: usize) -> Option<Code> {
        self.kernels.code_of(kernel)
    }

    fn failure(&self) -> Option<Failure> {
        self.gpu.failure().cloned()
    }

    fn check_room(&self, weight_bytes: usize, sizes: &Sizes) -> Result<()> {
        let room = Room::of_gpu(self.gpu.free_bytes()?, self.is_integrated);
        if let Some(doubt) = room.check(&self.name, weight_bytes, sizes)? {
            log::warn!("{doubt}");
        }
        Ok(())
    }

    fn place(&self, source: Box<dyn WeightBytes>) -> Result<Weights> {
        let bytes = source.bytes();
        let buffer = self.allocate(bytes.len())?;
        let mut reported: Option<Instant> = None;
        for (index, piece) in bytes.chunks(STAGING_BYTES).enumerate() {
            let offset = index * STAGING_BYTES;
            let is_due = reported.is_none_or(|time| time.elapsed() >= PROGRESS_INTERVAL);
            if is_due && bytes.len() > QUIET_UPLOAD_BYTES {
                log::info!("uploading the weights: {} of {}", human_bytes(offset), human_bytes(bytes.len()));
                reported = Some(Instant::now());
            }
            self.staging().write(&buffer, offset, piece).context("cannot copy the weights to the GPU")?;
            source.release(offset..offset + piece.len());
        }
        self.gpu.wait().context("cannot copy the weights to the GPU")?;
        Ok(Weights { address: buffer.address(0, 0), _memory: Box::new(buffer) })
    }

    fn place_random(&self, weights: &RandomFills) -> Result<Weights> {
        let buffer = self.allocate(weights.len)?;
        for fill in &weights.fills {
            match *fill {
                Fill::Bytes { to, ref bytes } => self.staging().write(&buffer, to, bytes)?,
                Fill::Copy { to, from, len } => buffer.copy(to, &buffer, from, len)?,
            }
        }
        self.gpu.wait()?;
        Ok(Weights { address: buffer.address(0, 0), _memory: Box::new(buffer) })
    }

    fn relay(&self, bytes: usize) -> Result<Relay> {
        Ok(Relay::new(self.allocate(bytes)?))
    }

    fn waits(&self) -> u64 {
        self.gpu.waits()
    }

    fn executor(
        self: Arc<Self>,
        entry: &Entry,
        sizes: &Sizes,
        weights: Arc<Weights>,
    ) -> Result<Box<dyn Executor>> {
        Ok(Box::new(CudaExecutor::new(self, entry, sizes, weights)?))
    }
}
