//! What Eitri's compiler and runtime must agree on: the graph IR and its meaning, the number
//! formats, the step descriptor, weight layouts, the GPUs, the cost model and the artifact.
//!
//! This crate is internal to Eitri. Of what it defines, only the two file formats stay stable.

pub mod artifact;
pub mod cost;
pub mod experts;
pub mod files;
pub mod gpu;
mod graph;
pub mod image;
pub mod interp;
pub mod jinja;
pub mod layout;
pub mod number;
pub mod step;
pub mod tensor;
mod text;
pub mod visits;

pub use graph::*;
pub use text::ParseError;

/// A size as every message and report writes it, such as `1.5 MiB`.
pub fn human_bytes(bytes: usize) -> String {
    bytesize::ByteSize(bytes as u64).display().iec().to_string()
}

/// Joins items with commas, as IR text and its error messages list them.
fn list(items: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
