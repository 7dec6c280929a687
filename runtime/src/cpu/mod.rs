//! The CPU device: runs an artifact's generated code on a pool of threads.

mod host;
mod native;
mod pool;
mod program;

use std::num::NonZero;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use eitri_ir::artifact::Artifact;

pub use host::check_host;
use native::Kernels;
use pool::Pool;
pub use program::{Capacity, Program, Sequence};

/// What the entry points of one artifact share.
pub struct Device {
    pub artifact: Artifact,
    kernels: Kernels,
    pool: Mutex<Pool>,
}

impl Device {
    pub fn load(artifact: Artifact, threads: NonZero<usize>) -> Result<Arc<Self>> {
        check_host(&artifact.manifest.device)?;
        let kernels = Kernels::load(&artifact, threads.get())
            .context("cannot map the artifact's code for execution")?;
        let pool = Pool::new(threads.get())
            .with_context(|| format!("cannot start {threads} threads; lower --threads"))?;
        Ok(Arc::new(Self { artifact, kernels, pool: Mutex::new(pool) }))
    }
}
