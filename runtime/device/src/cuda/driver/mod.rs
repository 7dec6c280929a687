//! The CUDA driver, through cudarc, as owned handles over one context and one stream.
//!
//! Everything here makes the context current first, so any thread may use it. An error in the stream's
//! work sticks until the process ends, so after the first one no call is made any more.
//!
//! cudarc's safe types do not fit a step that must wait only once. Its pinned memory records an event
//! for each copy, and waits for that event whenever the host reads it.

mod function;
mod memory;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
pub use function::Function;
pub use memory::{Buffer, Pinned};

use crate::failure::Failure;

/// A wait spins, as the driver's own does, until it has lasted so long that a nap adds little to it.
const SPIN: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_millis(1);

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
pub fn version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().map_err(named)?;
    Ok(version)
}

pub fn version_name(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

pub fn check_version(min_version: i32) -> Result<()> {
    let version = version()?;
    let [found, needed] = [version, min_version].map(version_name);
    ensure!(
        version >= min_version,
        "the driver is for CUDA {found}, and the artifact needs {needed}; upgrade the driver or JetPack"
    );
    Ok(())
}

/// A GPU, as far as it can be known without a context.
#[derive(Clone, Copy)]
pub struct Card(sys::CUdevice);

impl Card {
    /// cudarc panics on a call that the driver lacks, so the driver's version is checked first.
    pub fn first(min_version: i32) -> Result<Self> {
        // SAFETY: this runs the driver library's initialisers, as any CUDA program does.
        ensure!(
            unsafe { sys::is_culib_present() },
            "there is no CUDA driver (libcuda.so); install NVIDIA's driver or JetPack, or compile with --target cpu"
        );
        check_version(min_version)?;
        match result::init().and_then(|()| result::device::get(0)) {
            Ok(device) => Ok(Self(device)),
            Err(error) => bail!(
                "the CUDA driver finds no usable GPU ({}); check nvidia-smi and CUDA_VISIBLE_DEVICES",
                named(error)
            ),
        }
    }

    pub fn name(self) -> Result<String> {
        result::device::get_name(self.0).map_err(named)
    }

    pub fn attribute(self, attribute: CUdevice_attribute) -> Result<usize> {
        // SAFETY: the device exists.
        unsafe { result::device::get_attribute(self.0, attribute) }.map(|value| value as usize).map_err(named)
    }

    pub fn memory_bytes(self) -> Result<usize> {
        // SAFETY: the device exists.
        unsafe { result::device::total_mem(self.0) }.map_err(named)
    }
}

/// A GPU with a context.
pub struct Gpu {
    card: Card,
    context: Handle,
    stream: Handle,
    event: Handle,
    waits: AtomicU64,
    /// Work that takes longer than this counts as hung.
    deadline: Duration,
    failure: OnceLock<Failure>,
}

impl Gpu {
    pub fn open(card: Card, deadline: Duration) -> Result<Arc<Self>> {
        let start = || {
            // SAFETY: the device exists, and the context is retained until we are dropped.
            let context = unsafe { result::primary_ctx::retain(card.0) }?;
            unsafe { result::ctx::set_current(context) }?;
            let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
            let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
            Ok(Arc::new(Self {
                card,
                context: Handle::of(context),
                stream: Handle::of(stream),
                event: Handle::of(event),
                waits: AtomicU64::new(0),
                deadline,
                failure: OnceLock::new(),
            }))
        };
        start().map_err(|error| {
            named(error).context("cannot start CUDA; check that no other program holds the GPU")
        })
    }

    fn call<T>(&self, body: impl FnOnce(sys::CUstream) -> Result<T, DriverError>) -> Result<T> {
        if let Some(failure) = self.failure() {
            bail!(failure.clone());
        }
        // SAFETY: we hold the context.
        unsafe { result::ctx::set_current(self.context.get()) }
            .and_then(|()| body(self.stream.get()))
            .map_err(named)
    }

    /// Makes a call that starts or polls the stream's work, whose errors are the GPU's end.
    fn work<T>(&self, body: impl FnOnce(sys::CUstream) -> Result<T, DriverError>) -> Result<T> {
        self.call(body).map_err(|error| self.fail(Failure::Fault(error.to_string())))
    }

    pub fn fail(&self, failure: Failure) -> anyhow::Error {
        self.failure.get_or_init(|| failure).clone().into()
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.get()
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.call(|_| result::mem_get_info()).map(|(free, _)| free)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        self.poll(|stream| unsafe { sys::cuStreamQuery(stream) })
    }

    /// Starts some more work, and waits only for that which came before.
    pub fn wait_during(&self, start: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: the event and the stream are ours.
        self.work(|stream| unsafe { result::event::record(self.event.get(), stream) })?;
        start()?;
        // SAFETY: as above.
        self.poll(|_| unsafe { sys::cuEventQuery(self.event.get()) })
    }

    /// The driver's own waits have no deadline.
    fn poll(&self, query: impl Fn(sys::CUstream) -> CUresult) -> Result<()> {
        let is_done = |stream| match query(stream) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => code.result().map(|()| true),
        };
        let started = Instant::now();
        while !self.work(is_done)? {
            match started.elapsed() {
                waited if waited > self.deadline => return Err(self.fail(Failure::Hang(self.deadline))),
                waited if waited > SPIN => thread::sleep(NAP),
                _ => thread::yield_now(),
            }
        }
        self.waits.fetch_add(1, Ordering::Relaxed);
        Ok(())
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
            result::event::destroy(self.event.get())
                .and(result::stream::destroy(stream))
                .and(result::primary_ctx::release(self.card.0))
        });
    }
}

/// Work that may be started many times. The memory that it uses must outlive it.
pub struct Graph {
    gpu: Arc<Gpu>,
    executable: Handle,
}

impl Graph {
    /// Runs the graph by itself. It is uploaded first, so that its start does not have to do that.
    pub fn time(&self) -> Result<Duration> {
        // SAFETY: the graph is ours.
        self.gpu.work(|stream| unsafe { result::graph::upload(self.executable.get(), stream) })?;
        self.gpu.wait()?;
        let started = Instant::now();
        self.start()?;
        self.gpu.wait()?;
        Ok(started.elapsed())
    }

    pub fn start(&self) -> Result<()> {
        // SAFETY: the graph is ours.
        self.gpu.work(|stream| unsafe { result::graph::launch(self.executable.get(), stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours; the driver lets a launch in flight finish.
        _ = self.gpu.call(|_| unsafe { result::graph::exec_destroy(self.executable.get()) });
    }
}
