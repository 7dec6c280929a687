//! All that the blocks of one launch share.

use std::collections::HashMap;

use crate::memory::{AccessLog, Global};

pub struct GridState<'g> {
    pub params: &'g [u8],
    pub is_cooperative: bool,
    pub rounds_loosely: bool,
    pub global: &'g mut Global,
    pub accesses: AccessLog,
    /// The block that last changed each address with a strong write.
    pub strong_writers: HashMap<u64, u64>,
    /// Counts the changes to global memory that could end a spin.
    pub events: u64,
}
