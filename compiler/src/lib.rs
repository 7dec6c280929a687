//! The compiler: `checkpoint -> graph -> quantized graph -> fused graph -> plan -> kernels -> artifact`.
//!
//! This library is internal to Eitri. The stable interface is the `eitri` command.

mod assemble;
mod cache;
mod choices;
pub mod cli;
mod compile;
pub mod fuse;
mod hub;
mod plan;
mod progress;
mod ptxas;
pub mod quantize;
mod source;

pub use compile::{Options, compile, compile_module, host_isa, optimise};
pub use source::{Numbers, Source};
