//! What a client asks and is told, apart from how it travels.
//!
//! A protocol, such as [`openai`], reads a request's body into a [`Turn`]. [`Job::prepare`] turns that
//! into tokens for one model, and [`Job::run`] generates the reply as [`Event`]s, which the protocol
//! writes in its own shapes. Nothing here opens a socket.
//!
//! This crate is internal to Eitri.

mod error;
mod event;
mod fields;
mod job;
pub mod openai;
mod turn;

pub use error::{ApiError, ErrorKind};
pub use event::{Client, Ending, Event, FinishReason};
pub use job::{Job, TurnError};
pub use turn::{Input, ToolChoice, ToolConfig, Turn};
