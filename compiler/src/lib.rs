//! The compiler: `checkpoint -> graph -> quantized graph -> fused graph -> plan -> kernels -> artifact`.
//!
//! This library is internal to Eitri. The stable interface is the `eitri` command.

mod assemble;
mod bundle;
mod cache;
mod calibrate;
mod choices;
pub mod cli;
mod compile;
mod eval;
pub mod fuse;
mod graph;
mod hub;
mod plan;
mod progress;
mod ptxas;
pub mod quantize;
mod source;

pub use compile::{Options, compile, compile_module, host_isa, optimise};
pub use source::{Extras, Numbers, Source};
