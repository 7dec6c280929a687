//! A functional PTX interpreter that is stricter than hardware, and a CUDA driver built on it.
//!
//! It is written from the PTX ISA and shares no code with the crates that it checks. Each layer uses only
//! those before it: `ptx` parses, `order` tracks what is ordered before what, `memory` checks each access
//! against that order, `state` is what instructions act on, `isa` gives each instruction its meaning, and
//! `machine` schedules warps.
//!
//! This library is internal to Eitri. The stable interface is the `gpu-sim` command.

mod arch;
pub mod description;
pub mod driver;
mod fault;
mod float;
mod isa;
mod kernel;
mod machine;
mod memory;
mod order;
mod ptx;
mod state;
mod tensor_map;

pub use arch::Arch;
pub use fault::{Fault, FaultKind};
pub use kernel::{Kernel, LoadError, Module};
pub use machine::{Gpu, Launch};
pub use memory::{Counters, Global, Traffic};
pub use tensor_map::{TensorMap, TensorMapFields};
