//! Kernels: loading them, and starting them.

use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;

use anyhow::{Result, bail};
use cudarc::driver::result;
use cudarc::driver::sys::{self, CUfunction_attribute, CUjit_option};

use super::{Gpu, Handle};

/// A kernel in a module of its own, with the size of its blocks.
pub struct Function {
    gpu: Arc<Gpu>,
    module: Handle,
    function: Handle,
    threads: u32,
    shared_bytes: u32,
}

impl Function {
    /// `image` is a cubin or PTX.
    pub fn load(
        gpu: &Arc<Gpu>,
        image: &[u8],
        name: &str,
        threads: usize,
        shared_bytes: usize,
    ) -> Result<Self> {
        let name = CString::new(name)?;
        let module = load_module(gpu, image)?;
        let threads = threads as u32;
        let shared_bytes = shared_bytes as u32;
        let mut loaded =
            Self { gpu: gpu.clone(), module: Handle::of(module), function: Handle(0), threads, shared_bytes };
        let opt_in = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the function is its own.
        loaded.function = Handle::of(gpu.call(|_| unsafe {
            let function = result::module::get_function(module, name)?;
            result::function::set_function_attribute(function, opt_in, shared_bytes as i32).map(|()| function)
        })?);
        Ok(loaded)
    }

    pub fn blocks_per_sm(&self) -> Result<usize> {
        let threads = self.threads as i32;
        let shared_bytes = self.shared_bytes as usize;
        // SAFETY: the function is ours.
        let blocks = self.gpu.call(|_| unsafe {
            result::occupancy::max_active_block_per_multiprocessor(self.function.get(), threads, shared_bytes)
        });
        blocks.map(|blocks| blocks as usize)
    }

    /// # Safety
    /// `args` must be the kernel's, and address memory that fits it and outlives the work.
    pub unsafe fn start(&self, blocks: usize, mut args: Vec<u64>) -> Result<()> {
        let mut params: Vec<*mut c_void> =
            args.iter_mut().map(|arg| std::ptr::from_mut(arg).cast()).collect();
        let grid = (blocks as u32, 1, 1);
        let block = (self.threads, 1, 1);
        // SAFETY: the driver copies the parameters now, and the caller vouches for their values.
        self.gpu.work(|stream| unsafe {
            result::launch_kernel(self.function.get(), grid, block, self.shared_bytes, stream, &mut params)
        })
    }
}

/// An error has what the driver's compiler said, if anything.
fn load_module(gpu: &Gpu, image: &[u8]) -> Result<sys::CUmodule> {
    let image = [image, &[0]].concat();
    let mut log = vec![0u8; 4096];
    let mut options =
        [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(log.len())];
    let mut module = std::ptr::null_mut();
    // SAFETY: the image ends in a zero, as PTX must, and the log has the size that we give. An artifact is
    // trusted like any other program.
    let loaded = gpu.call(|_| unsafe {
        sys::cuModuleLoadDataEx(
            &raw mut module,
            image.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr(),
        )
        .result()
    });
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    match loaded {
        Err(error) if !log.trim().is_empty() => bail!("{error}: {}", log.trim()),
        loaded => loaded.map(|()| module),
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the stream is done with it.
        _ = self
            .gpu
            .wait()
            .and_then(|()| self.gpu.call(|_| unsafe { result::module::unload(self.module.get()) }));
    }
}
