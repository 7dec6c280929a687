//! The ways in which a GPU stops working for the rest of a process.

use std::time::Duration;

#[derive(Clone, Debug, thiserror::Error)]
#[error("the GPU failed ({}); restart, and run `eitri-runner verify` on the artifact to find the kernel", self.cause())]
pub enum Failure {
    /// It holds the driver's name for the error.
    Fault(String),
    /// It holds the deadline.
    Hang(Duration),
}

impl Failure {
    pub fn cause(&self) -> String {
        match self {
            Self::Fault(code) => code.clone(),
            Self::Hang(deadline) => format!("no end after {} s", deadline.as_secs()),
        }
    }
}

/// The context of an error that came while one kernel ran by itself. It holds that kernel's index.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("in kernel {0:03}")]
pub struct FailedKernel(pub usize);
