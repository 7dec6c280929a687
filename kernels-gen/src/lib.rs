//! Generates kernels through LLVM.
//!
//! A kernel is a skeleton, such as a matmul or attention, that is specialised to its op's sizes, formats
//! and epilogue. `emit` is the typed builder that all kernels are written in. `cpu` and `gpu` own their
//! skeletons and the layouts of their activations and states. The other modules are shared.
//!
//! This crate is internal to Eitri.

pub mod cpu;
mod elementwise;
mod emit;
mod epilogue;
mod gpu;
mod gpu_math;
mod math;
mod norm;
mod packing;
mod rounding;
mod routes;
mod shapes;
mod step;
mod tables;

use eitri_ir::artifact::{DeviceNeeds, Roofline, Schedule, StateLayout};
use eitri_ir::cost::CostModel;
use eitri_ir::gpu::GpuSpec;
use eitri_ir::layout::WeightLayout;
use eitri_ir::{Signature, Type};
pub use emit::CODE_CACHE_VARIABLE;
pub use gpu::probe::probe_ptx;
pub use packing::Packing;
use routes::route_layout;
use shapes::{even_part, whole_blocks};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Cpu(cpu::Isa),
    Gpu(&'static GpuSpec),
}

/// How one op runs: its launches in order, each with the same arguments. These are a pointer for
/// each input, one for each result that is not a state, and one to the temporary.
pub struct Lowering {
    pub stages: Vec<Stage>,
    /// Memory that carries results from one stage to the next.
    pub temporary_bytes: usize,
    pub packings: Vec<Packing>,
}

/// A kernel that has not been compiled yet.
pub struct Stage {
    pub name: String,
    pub schedule: Schedule,
    pub prefetch: Option<Prefetch>,
    pub generate: Box<dyn Fn() -> Result<Code, KernelError> + Send + Sync>,
}

/// Which later weights a kernel wants a span of, to bring into the L2 cache while memory would idle.
#[derive(Clone, Copy)]
pub enum Prefetch {
    /// The bytes that are needed first. It reads all of them.
    Next(usize),
    /// A span of a large matrix. It reads only stripes of that, so the matmul still keeps memory busy.
    Stripes(usize),
}

/// Position-independent machine code with its constants, or PTX.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Code {
    pub bytes: Vec<u8>,
    pub entry_offset: usize,
}

/// The error says why an op has no kernel.
type Checked<T> = Result<T, String>;

/// The reason for an op that reaches a skeleton that is not its own, or has none.
fn not_lowerable<T>() -> Checked<T> {
    Err("it is not lowerable: no kernel implements it".into())
}

impl Target {
    pub fn needs(self) -> DeviceNeeds {
        match self {
            Self::Cpu(isa) => isa.needs(),
            Self::Gpu(spec) => spec.device_needs(),
        }
    }

    pub fn roofline(self) -> Option<Roofline> {
        match self {
            Self::Cpu(_) => None,
            Self::Gpu(spec) => Some(spec.product.roofline()),
        }
    }

    pub fn cost_model(self) -> CostModel {
        match self {
            Self::Cpu(_) => CostModel::CPU,
            Self::Gpu(spec) => CostModel::of(&spec.product.roofline()),
        }
    }

    /// The most rows of each plan, fewest first.
    pub fn buckets(self) -> &'static [usize] {
        match self {
            Self::Cpu(_) => &cpu::BUCKETS,
            Self::Gpu(_) => &gpu::BUCKETS,
        }
    }

    /// Plans the launches of an op for steps of up to `max_rows` rows. This is cheap: it runs no LLVM.
    pub fn lower(self, signature: &Signature, max_rows: usize) -> Result<Lowering, KernelError> {
        self.lower_tied(signature, max_rows, None)
    }

    /// The same, where an embedding may have to read a weight in the layout that a matmul gives it.
    pub fn lower_tied(
        self,
        signature: &Signature,
        max_rows: usize,
        tied: Option<&WeightLayout>,
    ) -> Result<Lowering, KernelError> {
        let lowering = match self {
            Self::Cpu(isa) => cpu::lower(signature, isa, max_rows, tied),
            Self::Gpu(spec) => gpu::lower(signature, spec, max_rows, tied),
        };
        lowering.map_err(|reason| KernelError::Unsupported {
            target: self.needs().target,
            op: signature.to_string(),
            reason,
        })
    }

    /// Whether the kernels for trees apply the last tree's accepted rows to this state as they load it.
    pub fn defers_commit(self, state: &Type) -> bool {
        matches!(self, Self::Gpu(_)) && !matches!(state, Type::Kv { .. })
    }

    /// The memory of a state whose ops passed [`Target::lower`].
    pub fn state_layout(self, state: &Type) -> StateLayout {
        let layout = match self {
            Self::Cpu(_) => cpu::state_layout(state),
            Self::Gpu(_) => gpu::state_layout(state),
        };
        layout.expect("the state's ops were lowered")
    }

    /// The distance between rows of f32 activations, or of a `top` or `routes` value.
    pub fn row_bytes(self, ty: &Type) -> usize {
        if let Ok(routes) = route_layout(ty, 1) {
            return routes.row_bytes();
        }
        match self {
            Self::Cpu(_) => cpu::row_bytes(ty),
            Self::Gpu(_) => gpu::row_bytes(ty),
        }
    }

    /// The size of activations or such a value, in steps of up to `max_rows` rows.
    pub fn buffer_bytes(self, ty: &Type, max_rows: usize) -> usize {
        if let Ok(routes) = route_layout(ty, max_rows) {
            return routes.bytes();
        }
        match self {
            Self::Cpu(_) => ty.extent().most_rows(max_rows) * cpu::row_bytes(ty),
            Self::Gpu(spec) => gpu::buffer_bytes(ty, spec, max_rows),
        }
    }
}

/// `suffix` tells the stages of one op apart; the main one has none.
fn kernel_name(signature: &Signature, suffix: &str) -> String {
    if suffix.is_empty() { signature.op.name().into() } else { format!("{}.{suffix}", signature.op.name()) }
}

#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("the {target} target cannot run `{op}`: {reason}")]
    Unsupported { target: String, op: String, reason: String },
    #[error("code generation failed, which is a bug in Eitri: {0}")]
    Backend(String),
    #[error("cannot use the cache in {}: {cause}; set {CODE_CACHE_VARIABLE} to a writable folder, or unset it", folder.display())]
    Cache { folder: std::path::PathBuf, cause: std::io::Error },
}

impl KernelError {
    fn backend(cause: impl ToString) -> Self {
        Self::Backend(cause.to_string())
    }
}
