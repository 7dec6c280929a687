//! The Jetson AGX Thor target: PTX for sm_110a.
//!
//! It has one kernel, the NVFP4 matmul with a quantizing epilogue. The tests assemble it with
//! ptxas; nothing executes it.

mod matmul;
mod ptx;
mod slabs;

use inkwell::AddressSpace;
use inkwell::context::Context;
use inkwell::targets::FileType;
use inkwell::types::FunctionType;

use crate::emit::Machine;
use crate::{KernelError, Signature};

pub const TARGET: &str = "thor";
pub const ARCHITECTURE: &str = "sm_110a";
const KERNEL_CALLING_CONVENTION: u32 = 71;
const GLOBAL_MEMORY: u16 = 1;

/// A kernel that takes `(descriptor, activations, weights, result, the result's tensor scale)`.
pub struct Kernel {
    pub ptx: String,
    /// Blocks over the columns, and over the rows.
    pub grid: [usize; 2],
    pub threads: usize,
    pub shared_bytes: usize,
}

/// Generates the kernel of an op for steps of up to `max_rows` rows.
pub fn compile(signature: &Signature, max_rows: usize) -> Result<Kernel, KernelError> {
    let matmul =
        matmul::Schedule::of(signature, max_rows).map_err(|reason| signature.unsupported(TARGET, reason))?;
    let machine = Machine {
        triple: "nvptx64-nvidia-cuda",
        cpu: ARCHITECTURE,
        features: "+ptx90",
        attributes: &[("nvvm.reqntid", &matmul::THREADS.to_string())],
        calling_convention: KERNEL_CALLING_CONVENTION,
        output: FileType::Assembly,
    };
    let text = machine.compile("matmul", function_type, |k| matmul.emit(k))?;
    let ptx = String::from_utf8(text).map_err(KernelError::backend)?.trim_end_matches('\0').into();
    Ok(Kernel { ptx, grid: matmul.grid(), threads: matmul::THREADS, shared_bytes: matmul.shared_bytes() })
}

fn function_type(context: &Context) -> FunctionType<'_> {
    context.void_type().fn_type(&[context.ptr_type(AddressSpace::from(GLOBAL_MEMORY)).into(); 5], false)
}
