//! Generates a reply to a tokenized prompt, with prefix reuse and speculative decoding.
//!
//! [`load`] gives a [`Model`], which any thread may use to make prompts, and an [`Engine`], which
//! takes one [`Request`] at a time. This layer knows no protocol and no command line.
//!
//! This crate is internal to Eitri.

mod cache;
pub mod draft;
mod engine;
mod load;
mod model;
mod reply;
mod request;
mod sampling;
mod sizing;

pub use engine::Engine;
pub use load::{LoadOptions, MAX_THREADS, load};
pub use model::Model;
pub use request::{Finish, Listener, Outcome, Request, Token};
pub use sampling::Sampling;
pub use sizing::Sizing;
