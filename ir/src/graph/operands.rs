//! The position of each input, by name, for the ops that have more than a value and a weight.
//!
//! An op that rounds its result to a format with a tensor scale takes that scale after these.

/// These positions hold for `linear` and `matmul`, and for the experts' two, whose routes follow their weights.
pub mod matmul {
    pub const X: usize = 0;
    /// The first of the weights, which are packed as one.
    pub const WEIGHTS: usize = 1;
    /// Only the epilogues `add` and `bias-add` have it.
    pub const RESIDUAL: usize = 2;
}

/// A `fused-combine` begins with the same two operands as a `combine`.
pub mod combine {
    pub const RESULTS: usize = 0;
    pub const ROUTES: usize = 1;
    pub const SHARED: usize = 2;
    pub const GATE: usize = 3;
    pub const RESIDUAL: usize = 4;
}

pub mod kv_append {
    pub const CACHE: usize = 0;
    pub const KEYS: usize = 1;
    pub const VALUES: usize = 2;
}

pub mod rope_append {
    pub const QUERIES: usize = 0;
    pub const KEYS: usize = 1;
    pub const VALUES: usize = 2;
    pub const CACHE: usize = 3;
    /// The two norms' weights are there only if the op has a norm.
    pub const QUERY_NORM: usize = 4;
    pub const KEY_NORM: usize = 5;
}

/// These positions hold for both `attention` and `fused-attention`.
pub mod attention {
    pub const QUERIES: usize = 0;
    pub const CACHE: usize = 1;
    /// It is there only if the op has a gate.
    pub const GATE: usize = 2;
}

/// A `gated-delta` begins with the same three operands as a `conv`.
pub mod conv {
    pub const X: usize = 0;
    pub const FILTER: usize = 1;
    pub const HISTORY: usize = 2;
}

pub mod delta_rule {
    pub const QUERIES: usize = 0;
    pub const KEYS: usize = 1;
    pub const VALUES: usize = 2;
    pub const DECAY: usize = 3;
    pub const BETA: usize = 4;
    pub const STATE: usize = 5;
}

pub mod gated_delta {
    pub use super::conv::{FILTER, HISTORY, X as QKV};
    pub const A: usize = 3;
    pub const A_LOG: usize = 4;
    pub const BIAS: usize = 5;
    pub const B: usize = 6;
    pub const STATE: usize = 7;
    pub const Z: usize = 8;
    pub const NORM_WEIGHT: usize = 9;
}

pub mod commit {
    pub const STATE: usize = 0;
}
