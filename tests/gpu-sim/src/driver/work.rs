//! What a stream carries.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::Handle;
use super::host::Buffer;
use crate::Launch;

/// A place in a stream: after its first `position` pieces of work.
#[derive(Clone, Copy, PartialEq)]
pub struct Mark {
    pub stream: Handle,
    pub position: u64,
}

#[derive(Clone)]
pub enum Work {
    Launch(Launch),
    /// Bytes that were taken from pageable memory at the call.
    Staged {
        to: u64,
        bytes: Vec<u8>,
    },
    Upload {
        to: u64,
        from: Buffer,
        len: usize,
    },
    /// The source is pageable, and the program may have changed or freed it since the call.
    LateUpload {
        to: u64,
        from: Buffer,
        len: usize,
    },
    Download {
        to: Buffer,
        from: u64,
        len: usize,
    },
    Copy {
        to: u64,
        from: u64,
        len: usize,
    },
    Fill {
        to: u64,
        pattern: Vec<u8>,
        count: usize,
    },
    Free(u64),
    Graph(Arc<[Work]>),
    Record(Arc<OnceLock<Instant>>),
    After(Mark),
}
