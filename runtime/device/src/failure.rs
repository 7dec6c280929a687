//! The ways in which a device stops working for the rest of a process.

use std::time::Duration;

use eitri_ir::artifact::Overwritten;

const GPU_REMEDY: &str = "restart, and run `eitri-runner verify` on the artifact to find the kernel";

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// It holds the driver's name for the error.
    #[error("the GPU failed ({}); {GPU_REMEDY}", self.cause())]
    Fault(String),
    /// It holds the deadline.
    #[error("the GPU failed ({}); {GPU_REMEDY}", self.cause())]
    Hang(Duration),
    /// The artifact is no longer the one that was opened.
    #[error(transparent)]
    Overwritten(#[from] Overwritten),
}

impl Failure {
    pub fn cause(&self) -> String {
        match self {
            Self::Fault(code) => code.clone(),
            Self::Hang(deadline) => format!("no end after {} s", deadline.as_secs()),
            Self::Overwritten(_) => "the artifact was overwritten".into(),
        }
    }
}

/// The context of an error that came while one kernel ran by itself. It holds that kernel's index.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("in kernel {0:03}")]
pub struct FailedKernel(pub usize);
