//! The CUDA driver, through cudarc, as owned handles over one context and one stream.
//!
//! Everything here makes the context current first, so any thread may use it. Memory waits for the
//! stream before it is freed.
//!
//! cudarc's safe types do not fit a step that must wait only once. Its pinned memory records an event
//! for each copy, and waits for that event whenever the host reads it.

use std::ffi::{CString, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, anyhow, bail, ensure};
use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute};

/// A pointer that only the driver follows.
#[derive(Clone, Copy)]
struct Handle(usize);

impl Handle {
    fn of<T>(pointer: *mut T) -> Self {
        Self(pointer.expose_provenance())
    }

    fn get<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

fn named(error: DriverError) -> anyhow::Error {
    anyhow!("{:?}", error.0)
}

/// The driver must be present.
pub fn check_version(min_version: i32) -> Result<()> {
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().map_err(named)?;
    let [found, needed] =
        [version, min_version].map(|version| format!("{}.{}", version / 1000, version % 1000 / 10));
    ensure!(
        version >= min_version,
        "the driver is for CUDA {found}, and the artifact needs {needed}; upgrade the driver or JetPack"
    );
    Ok(())
}

/// The first GPU that the driver shows.
pub struct Gpu {
    device: sys::CUdevice,
    context: Handle,
    stream: Handle,
    waits: AtomicU64,
}

impl Gpu {
    /// cudarc panics on a call that the driver lacks, so the driver's version is checked first.
    pub fn open(min_version: i32) -> Result<Arc<Self>> {
        // SAFETY: this runs the driver library's initialisers, as any CUDA program does.
        ensure!(
            unsafe { sys::is_culib_present() },
            "there is no CUDA driver (libcuda.so); install NVIDIA's driver or JetPack, or compile with --target cpu"
        );
        check_version(min_version)?;
        let device = match result::init().and_then(|()| result::device::get(0)) {
            Ok(device) => device,
            Err(error) => bail!(
                "the CUDA driver finds no usable GPU ({}); check nvidia-smi and CUDA_VISIBLE_DEVICES",
                named(error)
            ),
        };
        let start = || {
            // SAFETY: the device exists, and the context is retained until we are dropped.
            let context = unsafe { result::primary_ctx::retain(device) }?;
            unsafe { result::ctx::set_current(context) }?;
            let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
            Ok(Arc::new(Self {
                device,
                context: Handle::of(context),
                stream: Handle::of(stream),
                waits: AtomicU64::new(0),
            }))
        };
        start().map_err(|error| {
            named(error).context("cannot start CUDA; check that no other program holds the GPU")
        })
    }

    fn call<T>(&self, body: impl FnOnce(sys::CUstream) -> Result<T, DriverError>) -> Result<T> {
        // SAFETY: we hold the context.
        unsafe { result::ctx::set_current(self.context.get()) }
            .and_then(|()| body(self.stream.get()))
            .map_err(named)
    }

    pub fn name(&self) -> Result<String> {
        self.call(|_| result::device::get_name(self.device))
    }

    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<usize> {
        // SAFETY: the device exists.
        self.call(|_| unsafe { result::device::get_attribute(self.device, attribute) })
            .map(|value| value as usize)
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.call(|_| result::mem_get_info()).map(|(free, _)| free)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        let waited = self.call(|stream| unsafe { result::stream::synchronize(stream) });
        self.waits.fetch_add(1, Ordering::Relaxed);
        waited
    }

    pub fn waits(&self) -> u64 {
        self.waits.load(Ordering::Relaxed)
    }

    /// Records the work that `body` starts, without running it.
    pub fn capture(self: &Arc<Self>, body: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is ours, and the capture ends below whatever `body` gives.
        self.call(|stream| unsafe { result::stream::begin_capture(stream, mode) })?;
        let recorded = body();
        // SAFETY: the graph is the capture's, and is destroyed once it has been instantiated.
        let executable = self.call(|stream| unsafe {
            let graph = result::stream::end_capture(stream)?;
            let executable = result::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0));
            result::graph::destroy(graph).and(executable)
        });
        recorded
            .and(executable.map(|executable| Graph { gpu: self.clone(), executable: Handle::of(executable) }))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: all else that used them held us, and is gone.
        _ = self.call(|stream| unsafe {
            result::stream::destroy(stream).and(result::primary_ctx::release(self.device))
        });
    }
}

/// Work that may be started many times. The memory that it uses must outlive it.
pub struct Graph {
    gpu: Arc<Gpu>,
    executable: Handle,
}

impl Graph {
    /// Uploads the graph, so that its first start does not have to.
    pub fn prepare(&self) -> Result<()> {
        // SAFETY: the graph is ours.
        self.gpu.call(|stream| unsafe { result::graph::upload(self.executable.get(), stream) })
    }

    pub fn start(&self) -> Result<()> {
        // SAFETY: the graph is ours.
        self.gpu.call(|stream| unsafe { result::graph::launch(self.executable.get(), stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours; the driver lets a launch in flight finish.
        _ = self.gpu.call(|_| unsafe { result::graph::exec_destroy(self.executable.get()) });
    }
}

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
        self.gpu.call(|stream| unsafe { result::memset_d8_async(self.address(offset, len), 0, len, stream) })
    }

    pub fn set_word(&self, offset: usize, word: u32) -> Result<()> {
        // SAFETY: the range is checked.
        self.gpu.call(|stream| {
            unsafe { sys::cuMemsetD32Async(self.address(offset, 4), word, 1, stream) }.result()
        })
    }

    pub fn copy(&self, to: usize, source: &Self, from: usize, len: usize) -> Result<()> {
        // SAFETY: the ranges are checked.
        self.gpu.call(|stream| unsafe {
            result::memcpy_dtod_async(self.address(to, len), source.address(from, len), len, stream)
        })
    }

    /// `bytes` must not be pinned, so that the driver has taken them when this returns.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range is checked.
        self.gpu.call(|stream| unsafe {
            result::memcpy_htod_async(self.address(offset, bytes.len()), bytes, stream)
        })
    }

    /// It waits for the bytes, and so for all earlier work.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let address = self.address(offset, bytes.len());
        // SAFETY: the range is checked, and we wait before `bytes` can be touched.
        let started = self.gpu.call(|stream| unsafe { result::memcpy_dtoh_async(bytes, address, stream) });
        self.gpu.wait().and(started)
    }

    /// # Safety
    /// The host must not change `from` until the stream has been waited for.
    pub unsafe fn upload(&self, from: &Pinned, len: usize) -> Result<()> {
        // SAFETY: the range is checked, and the caller vouches for the host's side.
        self.gpu.call(|stream| unsafe {
            result::memcpy_htod_async(self.address(0, len), &from.bytes()[..len], stream)
        })
    }

    /// # Safety
    /// The host must not touch `to` until the stream has been waited for.
    pub unsafe fn download(&self, offset: usize, len: usize, to: &mut Pinned) -> Result<()> {
        // SAFETY: the ranges are checked, and the caller vouches for the host's side.
        self.gpu.call(|stream| unsafe {
            result::memcpy_dtoh_async(&mut to.bytes_mut()[..len], self.address(offset, len), stream)
        })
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
        })?;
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
        let image = [image, &[0]].concat();
        let name = CString::new(name)?;
        // SAFETY: the image ends in a zero, as PTX must. An artifact is trusted like any other program.
        let module = gpu.call(|_| unsafe { result::module::load_data(image.as_ptr().cast()) })?;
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
        self.gpu.call(|stream| unsafe {
            result::launch_kernel(self.function.get(), grid, block, self.shared_bytes, stream, &mut params)
        })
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
