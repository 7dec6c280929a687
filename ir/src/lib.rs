//! What Eitri's compiler and runtime must agree on: the graph IR and its meaning, the number
//! formats, the step descriptor, weight layouts and the artifact.
//!
//! This crate is internal to Eitri. Of what it defines, only the two file formats stay stable.

pub mod artifact;
pub mod gpu;
mod graph;
pub mod interp;
pub mod layout;
pub mod number;
pub mod step;
pub mod tensor;
mod text;

pub use graph::*;
pub use text::ParseError;
