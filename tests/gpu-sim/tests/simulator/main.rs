//! The interpreter: against other compilers' kernels, against the ISA, and on kernels that are broken on purpose.

mod conversions;
mod copies;
mod faults;
mod harness;
mod instructions;
mod loading;
mod rounding;
mod warps;
mod witnesses;
