//! Runs an artifact's kernels on this machine's cores or on a GPU.
//!
//! A [`Device`] loads an entry point as a [`Program`], which runs steps. This layer knows rows, pages
//! and slots, and nothing of text or requests.
//!
//! This crate is internal to Eitri.

mod backend;
mod cpu;
mod cuda;
mod device;
mod program;
mod relay;
pub mod verify;

pub use cpu::check_host;
pub use device::{Device, weights_of};
pub use program::{Capacity, Part, Place, Program, Sequence};
pub use relay::{KeptOutput, Links, Relay, RelayOffset, RowLink};
