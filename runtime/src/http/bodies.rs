//! Reads requests' bodies, and bounds the memory that all bodies and whole replies take together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use eitri_api::{ApiError, ErrorKind};
use eitri_ir::human_bytes;
use futures_util::StreamExt;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout, timeout_at};

/// A body may have this much besides images. Those cost little to parse, so they may bring it to the larger size.
const MAX_TEXT_BYTES: usize = 8 << 20;
const MAX_BYTES_WITH_IMAGES: usize = 64 << 20;
/// A run of base64's characters this long is taken for an image. Text that only looks so is refused for its tokens.
const MIN_IMAGE_BYTES: usize = 1024;
const MAX_SILENCE: Duration = Duration::from_secs(30);
const MAX_UPLOAD_TIME: Duration = Duration::from_secs(300);
/// What all requests may hold together, without and with a vision tower.
const MAX_HELD_BYTES: usize = 64 << 20;
const MAX_HELD_BYTES_WITH_IMAGES: usize = 256 << 20;
/// Each request may hold this much without counting, so that large ones keep no small one out.
const FREE_BYTES: usize = 64 << 10;

pub struct Bodies {
    max_bytes: usize,
    max_held_bytes: usize,
    held_bytes: AtomicUsize,
}

/// One request's share of the memory, from its first byte to its reply's last.
pub struct Share {
    bodies: Arc<Bodies>,
    counted_bytes: usize,
}

impl Bodies {
    pub fn new(takes_images: bool) -> Arc<Self> {
        Arc::new(Self {
            max_bytes: if takes_images { MAX_BYTES_WITH_IMAGES } else { MAX_TEXT_BYTES },
            max_held_bytes: if takes_images { MAX_HELD_BYTES_WITH_IMAGES } else { MAX_HELD_BYTES },
            held_bytes: AtomicUsize::new(0),
        })
    }

    pub fn share(self: &Arc<Self>) -> Share {
        Share { bodies: self.clone(), counted_bytes: 0 }
    }
}

impl Share {
    /// Counts `bytes` in place of what it counted before, even beyond the limit.
    pub fn set(&mut self, bytes: usize) {
        let counted = bytes.saturating_sub(FREE_BYTES);
        self.bodies.held_bytes.fetch_sub(self.counted_bytes, Ordering::Relaxed);
        self.bodies.held_bytes.fetch_add(counted, Ordering::Relaxed);
        self.counted_bytes = counted;
    }

    /// The same within the limit. A refusal gives the whole share back, so that the others can finish.
    pub fn try_set(&mut self, bytes: usize) -> Result<(), ApiError> {
        self.set(bytes);
        let limit = self.bodies.max_held_bytes;
        if self.counted_bytes == 0 || self.bodies.held_bytes.load(Ordering::Relaxed) <= limit {
            return Ok(());
        }
        self.set(0);
        let message = format!(
            "the server holds {} of requests and replies already; try again later",
            human_bytes(limit)
        );
        Err(ApiError::new(ErrorKind::Busy { retry_seconds: 1 }, message))
    }

    pub async fn read(&mut self, mut body: Body) -> Result<Bytes, ApiError> {
        let bytes = self.read_within_limits(&mut body).await.inspect_err(|_| discard(body))?;
        if bytes.len() > MAX_TEXT_BYTES && text_bytes(&bytes) > MAX_TEXT_BYTES {
            let message =
                format!("a body may have {} besides its images; send less", human_bytes(MAX_TEXT_BYTES));
            return Err(ApiError::new(ErrorKind::TooLarge, message));
        }
        Ok(bytes.into())
    }

    async fn read_within_limits(&mut self, body: &mut Body) -> Result<Vec<u8>, ApiError> {
        let max_bytes = self.bodies.max_bytes;
        let announced = body.size_hint().lower() as usize;
        let deadline = Instant::now() + MAX_UPLOAD_TIME;
        let mut chunks = BodyExt::into_data_stream(body);
        let mut bytes = vec![];
        while announced.max(bytes.len()) <= max_bytes {
            self.try_set(bytes.len())?;
            match timeout_at(deadline.min(Instant::now() + MAX_SILENCE), chunks.next()).await {
                Ok(Some(Ok(chunk))) => bytes.extend_from_slice(&chunk),
                Ok(Some(Err(error))) => {
                    return Err(ApiError::invalid(format_args!("cannot read the body: {error}")));
                }
                Ok(None) => return Ok(bytes),
                Err(_) => {
                    let [pause, whole] = [MAX_SILENCE, MAX_UPLOAD_TIME].map(|time| time.as_secs());
                    let message = format!(
                        "the body paused for {pause} s, or took over {whole} s; send the request again"
                    );
                    return Err(ApiError::new(ErrorKind::Timeout, message));
                }
            }
        }
        let message = format!("a body may have {}; send less", human_bytes(max_bytes));
        Err(ApiError::new(ErrorKind::TooLarge, message))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// JSON may have base64's slashes and line ends as escapes.
fn text_bytes(body: &[u8]) -> usize {
    let runs = body.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/-_\\".contains(byte));
    body.len() - runs.map(<[u8]>::len).filter(|&len| len >= MIN_IMAGE_BYTES).sum::<usize>()
}

/// Reads and drops a body that is not wanted, since most clients read the answer only once they have sent everything.
pub fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    tokio::spawn(timeout(MAX_SILENCE, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}
