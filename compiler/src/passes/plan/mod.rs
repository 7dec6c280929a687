//! Turns an entry point into a straight line of ops, and places their buffers.

mod arena;
mod order;

pub use arena::{Buffer, place};
pub use order::ordered;
