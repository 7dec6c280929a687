//! What Eitri's compiler and runtime must agree on: the graph IR and its meaning, the number
//! formats, the step descriptor, weight layouts and the artifact.
//!
//! This crate is internal to Eitri. The stable interfaces are the commands, the HTTP routes and
//! the two file formats.

pub mod artifact;
mod graph;
pub mod interp;
pub mod layout;
pub mod number;
pub mod step;
pub mod tensor;
mod text;

pub use graph::*;
pub use text::ParseError;
