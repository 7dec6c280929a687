//! A functional PTX interpreter that is stricter than hardware, and a CUDA driver built on it.
//!
//! It is written from the PTX ISA and shares no code with the crates that it checks. `ptx` parses,
//! `isa` gives each instruction its meaning, `machine` schedules warps and tracks what is ordered
//! before what, and `memory` checks each access against that order.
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
mod ptx;
mod tensor_map;

pub use arch::Arch;
pub use fault::{Fault, FaultKind};
pub use kernel::{Kernel, LoadError, Module};
pub use machine::{Gpu, Launch};
pub use memory::{Counters, Global, Traffic};
pub use tensor_map::{TensorMap, TensorMapFields};
