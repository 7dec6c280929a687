//! Loads each kernel when a program first needs it: from its cubin if the driver takes that, and else from its PTX.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use anyhow::{Result, anyhow, bail};
use eitri_ir::artifact::{Artifact, Schedule, symbol};
use serde::{Deserialize, Serialize};

use super::driver::{Function, Gpu};

/// What a kernel was loaded from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Cubin,
    /// The artifact has no cubin for this GPU.
    Ptx,
    PtxAfterRefusedCubin,
}

pub struct Kernel {
    pub function: Function,
    pub blocks: usize,
    code: Code,
}

pub struct Kernels {
    artifact: Arc<Artifact>,
    gpu: Arc<Gpu>,
    sm: usize,
    sm_count: usize,
    loaded: Mutex<HashMap<usize, Arc<Kernel>>>,
    /// A driver that refuses one cubin refuses all, so only the first is reported.
    cubin_warning: Once,
}

impl Kernels {
    pub fn new(artifact: Arc<Artifact>, gpu: Arc<Gpu>, sm: usize, sm_count: usize) -> Self {
        Self { artifact, gpu, sm, sm_count, loaded: Mutex::default(), cubin_warning: Once::new() }
    }

    pub fn get(&self, index: usize) -> Result<Arc<Kernel>> {
        let mut loaded = self.loaded();
        if let Some(kernel) = loaded.get(&index) {
            return Ok(kernel.clone());
        }
        // A vision tower's kernels are loaded long after the start.
        let check_artifact = || self.artifact.check_unchanged().map_err(|error| self.gpu.fail(error.into()));
        check_artifact()?;
        let kernel = Arc::new(self.load(index)?);
        check_artifact()?;
        loaded.insert(index, kernel.clone());
        Ok(kernel)
    }

    pub fn code_of(&self, index: usize) -> Option<Code> {
        self.loaded().get(&index).map(|kernel| kernel.code)
    }

    fn loaded(&self) -> MutexGuard<'_, HashMap<usize, Arc<Kernel>>> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn load(&self, index: usize) -> Result<Kernel> {
        let kernel = &self.artifact.manifest.kernels[index];
        let Schedule::Gpu { max_blocks, threads, shared_bytes, .. } = kernel.schedule else {
            bail!("the artifact mixes targets; compile it again");
        };
        let name = &kernel.name;
        let sm = self.sm;
        let load = |image| {
            Function::load(&self.gpu, self.artifact.bytes(image), &symbol(name), threads, shared_bytes)
        };
        let refusal = |causes: String| {
            anyhow!(
                "the driver cannot load the kernel `{name}` ({causes}); upgrade the driver, or report this"
            )
        };
        let (function, code) = match kernel.cubin_for(sm).map(|cubin| load(cubin.code)) {
            Some(Ok(function)) => (function, Code::Cubin),
            // A driver that is older than the cubin can still compile the PTX.
            Some(Err(first)) => {
                let function = load(kernel.code)
                    .map_err(|second| refusal(format!("its cubin: {first}; its PTX: {second}")))?;
                let remedy = "upgrade the driver to start sooner";
                self.cubin_warning.call_once(|| {
                    log::warn!(
                        "the driver refused the cubins for sm_{sm} ({first}), so it compiles the PTX; {remedy}"
                    );
                });
                (function, Code::PtxAfterRefusedCubin)
            }
            None => (load(kernel.code).map_err(|error| refusal(format!("its PTX: {error}")))?, Code::Ptx),
        };
        let blocks = max_blocks.min(self.sm_count * function.blocks_per_sm()?).max(1);
        Ok(Kernel { function, blocks, code })
    }
}
