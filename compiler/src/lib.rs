//! The compiler: `checkpoint -> graph -> quantized graph -> fused graph -> plan -> kernels -> artifact`.
//!
//! This library is internal to Eitri. The stable interface is the `eitri` command.

pub mod commands;
mod compile;
pub mod passes;
mod progress;
mod source;
mod tune;

pub use compile::{Options, compile, compile_module, host_isa, optimise};
pub use source::{Extras, Source, WeightSource};
