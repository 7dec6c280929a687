//! What a client asks and is told, apart from how it travels.
//!
//! A [`Protocol`] reads a request's body into a [`Turn`]. [`Job::prepare`] turns that into tokens for one
//! model, and a [`Batch`] generates the reply as [`Event`]s, which the protocol's [`Writer`] puts into its own
//! shapes. Nothing here opens a socket.
//!
//! This crate is internal to Eitri.

mod batch;
mod blocks;
mod demands;
mod error;
mod event;
mod fields;
mod job;
mod json;
mod messages;
pub mod openai;
mod protocol;
mod read;
mod responses;
pub mod text;
mod turn;

pub use batch::{Answered, Batch};
pub use error::{ApiError, ErrorKind};
pub use event::{Client, Ending, Event, FinishReason};
pub use job::Job;
pub use protocol::{Protocol, Writer, unix_time};
pub use turn::{AnswerSchema, Input, ToolChoice, ToolConfig, Turn};
