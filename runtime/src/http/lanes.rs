//! The threads that turn requests into prompts and grammars.
//!
//! Images and grammars may take seconds, so they have threads of their own, and plain chats never wait for them.

use std::sync::Arc;

use eitri_api::ApiError;
use eitri_chat::Cancellation;
use tokio::sync::Semaphore;

pub const QUICK_THREADS: usize = 2;
pub const SLOW_THREADS: usize = 4;

pub struct Lane(Arc<Semaphore>);

struct CancelOnDrop(Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Lane {
    pub fn new(threads: usize) -> Self {
        Self(Arc::new(Semaphore::new(threads)))
    }

    /// A client that leaves drops this future. Its work then never starts, or learns that it is cancelled.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(Cancellation) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let thread = self.0.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let guard = CancelOnDrop(Cancellation::default());
        let cancellation = guard.0.clone();
        let working = tokio::task::spawn_blocking(move || {
            let _thread = thread;
            work(cancellation)
        });
        // A panic's text is for the log, where the hook has put it.
        working.await.map_err(|_| {
            ApiError::internal("reading the request hit a bug; please report the server's log")
        })?
    }
}
