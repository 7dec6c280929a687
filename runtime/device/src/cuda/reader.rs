//! A kernel that reads memory and does nothing with it, which measures the memory or fills the L2 cache.

use anyhow::Result;

use super::Cuda;
use super::driver::{Buffer, Function};

/// `eitri_kernels_gen::probe_ptx` makes it, and says what it takes.
const PTX: &[u8] = include_bytes!("probe.ptx");
const THREADS: usize = 256;
const SHARED_BYTES: usize = 32 << 10;
pub const VECTOR_BYTES: usize = 16;

pub struct Reader {
    // It comes first, since dropping it waits for any work that uses the sizes.
    function: Function,
    sizes: Buffer,
    sm_count: usize,
    blocks: usize,
}

impl Reader {
    pub fn load(cuda: &Cuda) -> Result<Self> {
        let function = Function::load(&cuda.gpu, PTX, "probe", THREADS, SHARED_BYTES)?;
        Ok(Self { function, sizes: cuda.allocate(2 * size_of::<u32>())?, sm_count: cuda.sm_count, blocks: 0 })
    }

    /// Later launches read `bytes`, and go round and round if their buffer has fewer. That must then be a power of two.
    pub fn set_sizes(&mut self, buffer_bytes: usize, bytes: usize) -> Result<()> {
        self.blocks =
            if bytes == 0 { self.sm_count } else { self.sm_count * self.function.blocks_per_sm()? };
        self.sizes.set_word(0, (buffer_bytes.next_power_of_two() / VECTOR_BYTES) as u32)?;
        self.sizes.set_word(size_of::<u32>(), (bytes / VECTOR_BYTES) as u32)
    }

    /// # Safety
    /// A buffer of the size that was set must lie at `address`, and outlive the work.
    pub unsafe fn start(&self, address: u64) -> Result<()> {
        // SAFETY: these are the kernel's arguments, and it stays within the buffer.
        unsafe { self.function.start(self.blocks, vec![address, self.sizes.address(0, 0)]) }
    }
}
