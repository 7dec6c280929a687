//! The CUDA device: checks that the GPU suits the artifact, and loads its kernels and weights.

mod driver;
mod executor;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys::CUdevice_attribute_enum::*;
use driver::{Buffer, Function, Gpu};
use eitri_ir::artifact::{Artifact, Entry, GpuNeeds, Schedule, symbol};
use eitri_ir::gpu::SM80;
use eitri_ir::human_bytes;
use executor::CudaExecutor;

use crate::backend::{Backend, Executor, Sizes, WeightBytes, Weights};
use crate::relay::Relay;

/// The driver stages an upload, so a large one goes in pieces.
const UPLOAD_BYTES: usize = 64 << 20;

pub struct Cuda {
    artifact: Arc<Artifact>,
    gpu: Arc<Gpu>,
    name: String,
    /// Ten times the major compute capability, plus the minor.
    sm: usize,
    sm_count: usize,
    /// Each is loaded when a program first needs it.
    kernels: Mutex<HashMap<usize, Arc<Kernel>>>,
    /// A driver that refuses one cubin refuses all, so only the first is reported.
    cubin_warning: Once,
}

struct Kernel {
    function: Function,
    blocks: usize,
}

impl Cuda {
    pub fn open(artifact: Arc<Artifact>, needs: GpuNeeds) -> Result<Self> {
        // What the most portable target needs is checked first, because the remedies differ.
        let portable = SM80.needs;
        let gpu = Gpu::open(portable.min_driver)?;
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
        Ok(Self { artifact, gpu, name, sm, sm_count, kernels: Mutex::default(), cubin_warning: Once::new() })
    }

    fn kernel(&self, index: usize) -> Result<Arc<Kernel>> {
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernel) = kernels.get(&index) {
            return Ok(kernel.clone());
        }
        let kernel = &self.artifact.manifest.kernels[index];
        let Schedule::Gpu { max_blocks, threads, shared_bytes, .. } = kernel.schedule else {
            bail!("the artifact mixes targets; compile it again");
        };
        let load = |image| {
            Function::load(
                &self.gpu,
                self.artifact.bytes(image),
                &symbol(&kernel.name),
                threads,
                shared_bytes,
            )
        };
        let own = format!("sm_{}", self.sm);
        let cubin = kernel.cubins.iter().find(|cubin| cubin.architecture.trim_end_matches('a') == own);
        let function = match cubin.map(|cubin| load(cubin.code)) {
            Some(Ok(function)) => Ok(function),
            // A driver that is older than the cubin can still compile the PTX.
            Some(Err(error)) => {
                self.cubin_warning.call_once(|| {
            log::warn!("the driver refused the cubins for {own} ({error}), so it compiles the PTX; upgrade the driver to start sooner");
        });
                load(kernel.code)
            }
            None => load(kernel.code),
        };
        let function = function
            .with_context(|| format!("the driver cannot load the kernel `{}`; upgrade it", kernel.name))?;
        let blocks = max_blocks.min(self.sm_count * function.blocks_per_sm()?).max(1);
        Ok(kernels.entry(index).or_insert(Arc::new(Kernel { function, blocks })).clone())
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::new(&self.gpu, bytes)
            .with_context(|| format!("cannot get {} of GPU memory; {MEMORY_REMEDY}", human_bytes(bytes)))
    }
}

const MEMORY_REMEDY: &str =
    "stop other programs, lower --context, --cache-memory or --parallel, or compile with --kv fp8";

impl Backend for Cuda {
    fn name(&self) -> String {
        format!("{}, sm_{}, {} SMs", self.name, self.sm, self.sm_count)
    }

    fn cache_bytes(&self) -> Option<usize> {
        self.gpu.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE).ok()
    }

    /// Tensor cores have arithmetic to spare, so rows are nearly free.
    fn row_cost_prior(&self) -> f32 {
        0.01
    }

    /// A copy reads half of the bytes and writes the other half.
    fn time_memory(&self, bytes: usize) -> Result<Duration> {
        let buffer = self.allocate(bytes)?;
        let half = bytes / 2;
        let mut least = Duration::MAX;
        buffer.zero(0, half)?;
        self.gpu.wait()?;
        for _ in 0..3 {
            let started = Instant::now();
            buffer.copy(half, &buffer, 0, half)?;
            self.gpu.wait()?;
            least = least.min(started.elapsed());
        }
        Ok(least)
    }

    fn check_room(&self, weight_bytes: usize, sizes: &Sizes) -> Result<()> {
        let is_integrated = self.gpu.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        let meminfo = if is_integrated { std::fs::read_to_string("/proc/meminfo").ok() } else { None };
        let free = available(self.gpu.free_bytes()?, meminfo.as_deref());
        let state = sizes.states.iter().fold(0, |sum: usize, &bytes| sum.saturating_add(bytes));
        let [weights, cache, activations] = [weight_bytes, state, sizes.arena].map(human_bytes);
        ensure!(
            state.saturating_add(weight_bytes + sizes.arena) <= free,
            "the model needs {weights} for weights, {cache} for its cache and {activations} for activations, and {} has {} free; {MEMORY_REMEDY}",
            self.name,
            human_bytes(free)
        );
        Ok(())
    }

    fn place(&self, bytes: WeightBytes) -> Result<Weights> {
        let bytes = (*bytes).as_ref();
        let buffer = self.allocate(bytes.len())?;
        for (index, piece) in bytes.chunks(UPLOAD_BYTES).enumerate() {
            buffer
                .write(index * UPLOAD_BYTES, piece)
                .and_then(|()| self.gpu.wait())
                .context("cannot copy the weights to the GPU")?;
        }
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

/// Where the GPU shares the host's memory, the driver counts the page cache as used. Linux knows
/// how much of that it can give back.
fn available(free: usize, meminfo: Option<&str>) -> usize {
    let line = meminfo.and_then(|text| text.lines().find_map(|line| line.strip_prefix("MemAvailable:")));
    let kibibytes = line.and_then(|line| line.trim_end_matches("kB").trim().parse::<usize>().ok());
    free.max(kibibytes.unwrap_or(0) << 10)
}

#[cfg(test)]
mod tests {
    use super::available;

    #[test]
    fn reclaimable_page_cache_counts_as_free() {
        let meminfo =
            "MemTotal:       128000000 kB\nMemFree:         2000000 kB\nMemAvailable:   90000000 kB\n";
        assert_eq!(available(2 << 30, Some(meminfo)), 90_000_000 * 1024);
        assert_eq!(available(2 << 30, Some("MemTotal: 1 kB")), 2 << 30);
        assert_eq!(available(2 << 30, None), 2 << 30);
    }
}
