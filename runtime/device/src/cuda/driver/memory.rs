//! Device memory, and page-locked host memory. Both wait for the stream before they are freed.

use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::{result, sys};

use super::{Gpu, Handle};

/// Device memory. Each method starts work on the stream, and panics on a range beyond the end.
pub struct Buffer {
    gpu: Arc<Gpu>,
    address: u64,
    len: usize,
}

impl Buffer {
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        // SAFETY: only the device ever reads it.
        Ok(Self { address: gpu.call(|_| unsafe { result::malloc_sync(len.max(1)) })?, gpu: gpu.clone(), len })
    }

    pub fn address(&self, offset: usize, len: usize) -> u64 {
        assert!(offset + len <= self.len, "{len} bytes at {offset} are beyond a buffer of {}", self.len);
        self.address + offset as u64
    }

    pub fn zero(&self, offset: usize, len: usize) -> Result<()> {
        // SAFETY: the range is checked.
        self.gpu.work(|stream| unsafe { result::memset_d8_async(self.address(offset, len), 0, len, stream) })
    }

    pub fn set_word(&self, offset: usize, word: u32) -> Result<()> {
        // SAFETY: the range is checked.
        self.gpu.work(|stream| {
            unsafe { sys::cuMemsetD32Async(self.address(offset, 4), word, 1, stream) }.result()
        })
    }

    pub fn copy(&self, to: usize, source: &Self, from: usize, len: usize) -> Result<()> {
        // SAFETY: the ranges are checked.
        self.gpu.work(|stream| unsafe {
            result::memcpy_dtod_async(self.address(to, len), source.address(from, len), len, stream)
        })
    }

    /// # Safety
    /// `from` must be pinned, and the host must not change it until the stream has been waited for.
    pub unsafe fn upload(&self, offset: usize, from: &[u8]) -> Result<()> {
        let address = self.address(offset, from.len());
        // SAFETY: the range is checked, and the caller vouches for the host's side.
        self.gpu.work(|stream| unsafe { result::memcpy_htod_async(address, from, stream) })
    }

    /// # Safety
    /// `to` must be pinned, and the host must not touch it until the stream has been waited for.
    pub unsafe fn download(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        let address = self.address(offset, to.len());
        // SAFETY: the range is checked, and the caller vouches for the host's side.
        self.gpu.work(|stream| unsafe { result::memcpy_dtoh_async(to, address, stream) })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the stream is done with it.
        _ = self.gpu.wait().and_then(|()| self.gpu.call(|_| unsafe { result::free_sync(self.address) }));
    }
}

/// Page-locked host memory, which the device copies to and from without the host waiting.
pub struct Pinned {
    gpu: Arc<Gpu>,
    start: Handle,
    len: usize,
}

impl Pinned {
    pub fn zeroed(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        // SAFETY: all of it is initialised before it can be read.
        let start = gpu.call(|_| unsafe {
            result::malloc_host(len.max(1), 0).inspect(|start| start.cast::<u8>().write_bytes(0, len))
        });
        let start = start.context("cannot lock host memory; stop other programs")?;
        Ok(Self { gpu: gpu.clone(), start: Handle::of(start), len })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: it is ours and initialised, and whoever starts a copy waits for it first.
        unsafe { std::slice::from_raw_parts(self.start.get(), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and this borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.get(), self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the stream is done with it.
        _ = self.gpu.wait().and_then(|()| self.gpu.call(|_| unsafe { result::free_host(self.start.get()) }));
    }
}
