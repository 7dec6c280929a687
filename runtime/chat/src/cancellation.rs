//! Tells the work on a prompt that nobody waits for it any more.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::prompt::PromptError;

/// Its copies share one flag.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<(), PromptError> {
        if self.0.load(Ordering::Relaxed) { Err(PromptError::Cancelled) } else { Ok(()) }
    }
}
