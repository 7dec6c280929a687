//! Generates replies to tokenized prompts, with continuous batching, prefix reuse and speculative decoding.
//!
//! [`load`] gives a [`Model`], which any thread may use to make prompts, and an [`Engine`], on which
//! a [`Scheduler`] runs [`Request`]s side by side. This layer knows no protocol and no command line.
//!
//! This crate is internal to Eitri.

mod cache;
mod disk;
pub mod draft;
mod engine;
mod load;
mod model;
mod reply;
mod request;
mod sampling;
mod scheduler;
mod sizing;
mod tower;

pub use disk::{DiskOptions, DiskUse};
pub use engine::Engine;
pub use load::{LoadOptions, MAX_THREADS, load, load_on};
pub use model::Model;
pub use request::{Ended, Finish, Listener, Outcome, Request, Token};
pub use sampling::Sampling;
pub use scheduler::{Forest, Scheduler, Tick};
pub use sizing::Sizing;
