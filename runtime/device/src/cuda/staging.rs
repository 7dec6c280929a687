//! The pinned memory through which the host's bytes go to and from the GPU.
//!
//! The driver is never given other memory. It does not promise to have read a pageable source when an
//! asynchronous copy returns, and where the GPU shares the host's page tables, a copy from a mapped file can hang.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::driver::{Buffer, Gpu, Pinned};

pub const STAGING_BYTES: usize = 32 << 20;
/// Copies from aligned addresses are the fastest.
const ALIGNMENT: usize = 256;

pub struct Staging {
    gpu: Arc<Gpu>,
    memory: Pinned,
    /// The bytes at its start that uploads may still read.
    used: usize,
    /// The count of waits when the last upload started. Once that has grown, all uploads are done.
    waits_at_last_use: u64,
}

impl Staging {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            memory: Pinned::zeroed(gpu, STAGING_BYTES)?,
            used: 0,
            waits_at_last_use: 0,
        })
    }

    /// Takes `bytes` now, and waits only if earlier uploads leave no room for them.
    pub fn write(&mut self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        for (index, piece) in bytes.chunks(STAGING_BYTES).enumerate() {
            if self.gpu.waits() == self.waits_at_last_use && self.used + piece.len() > STAGING_BYTES {
                self.gpu.wait()?;
            }
            if self.gpu.waits() > self.waits_at_last_use {
                self.used = 0;
            }
            self.waits_at_last_use = self.gpu.waits();
            let staged = &mut self.memory.bytes_mut()[self.used..][..piece.len()];
            staged.copy_from_slice(piece);
            self.used += piece.len().next_multiple_of(ALIGNMENT);
            // SAFETY: these bytes are not written again until the count of waits has grown.
            unsafe { buffer.upload(offset + index * STAGING_BYTES, staged) }?;
        }
        Ok(())
    }

    /// Appends a range of `buffer` to `out`. It waits for the bytes, and so for all earlier work.
    pub fn read(&mut self, buffer: &Buffer, range: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        for start in range.clone().step_by(STAGING_BYTES) {
            let staged = &mut self.memory.bytes_mut()[..STAGING_BYTES.min(range.end - start)];
            // SAFETY: the stream does any uploads from here first, and we wait before we read.
            unsafe { buffer.download(start, staged) }?;
            self.gpu.wait()?;
            out.extend_from_slice(staged);
        }
        Ok(())
    }
}
