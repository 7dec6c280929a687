//! Memory through which one step's results reach a later step without the host seeing them.

use super::cuda::Buffer;

pub struct Relay(pub(super) Memory);

pub(super) enum Memory {
    Host(Vec<u8>),
    Gpu(Buffer),
}

/// What a step takes from a relay and leaves there, by offsets in bytes.
pub struct Links<'a> {
    pub(super) relay: &'a mut Relay,
    pub(super) tokens: &'a [(usize, usize)],
    pub(super) input: Option<usize>,
    pub(super) kept: &'a [(usize, usize)],
}

impl<'a> Links<'a> {
    pub fn new(relay: &'a mut Relay) -> Self {
        Self { relay, tokens: &[], input: None, kept: &[] }
    }

    /// Where some rows' tokens lie, which must be ids that the device chose, and the step's one
    /// row of input.
    pub fn taking(self, tokens: &'a [(usize, usize)], input: Option<usize>) -> Self {
        Self { tokens, input, ..self }
    }

    /// Where the last rows of some results go. The host then gets no results, and does not wait.
    pub fn keeping(self, kept: &'a [(usize, usize)]) -> Self {
        Self { kept, ..self }
    }
}

/// A copy between a relay and a program's own memory.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub kind: Direction,
    pub relayed: usize,
    pub own: usize,
    pub len: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    IntoDescriptor,
    IntoArena,
    OutOfArena,
}
