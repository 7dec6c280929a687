//! Runs an artifact's kernels on this machine's cores or on a GPU.
//!
//! A [`Device`] loads an entry point as a [`Program`], which runs steps. This layer knows rows, pages
//! and slots, and nothing of text or requests.
//!
//! This crate is internal to Eitri.

pub mod backend;
mod check_weights;
mod cpu;
mod cuda;
mod device;
mod encoder;
mod failure;
mod host_memory;
mod program;
mod random_weights;
mod relay;
mod shortlist;
pub mod verify;

pub use check_weights::CheckWeights;
pub use cpu::check_host;
pub use cuda::{Code, LocalGpu, Probes};
pub use device::{Clock, Device, weights_of};
pub use encoder::Encoder;
pub use failure::{FailedKernel, Failure};
pub use program::{Capacity, Cut, Part, Place, Program, Sequence};
pub use random_weights::RandomFills;
pub use relay::{Direction, KeptOutput, Links, Relay, RelayOffset, RowLink, Transfer};
pub use shortlist::ShortHead;
