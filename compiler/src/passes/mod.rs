//! The passes from a model's definition to its artifact. `compile` runs them in this order:
//! calibrate, quantize, fuse, plan and assemble.

pub(crate) mod assemble;
pub(crate) mod calibrate;
pub mod fuse;
mod plan;
pub mod quantize;
