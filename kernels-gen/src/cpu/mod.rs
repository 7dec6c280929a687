//! The CPU target: one core to a task, with explicit vectors inside it.
//!
//! Every reduction has an order fixed by logical position, and everything outside the hot loops
//! works on blocks of 16 lanes. So a row's bits depend on neither tiling, threads nor the [`Isa`].

mod activations;
mod attention;
mod conv;
mod delta;
mod elementwise;
mod frame;
mod isa;
mod kv;
mod link;
mod matmul;
mod norm;
mod rope;
mod top_k;
mod weights;

use eitri_ir::artifact::{Grid, StateLayout};
use eitri_ir::number::BLOCK;
use eitri_ir::{Op, Type};

use crate::{KernelError, Signature};
pub use activations::row_bytes;
use frame::Frame;
pub use isa::Isa;
pub use weights::{Packing, WeightLayout};

pub const TARGET: &str = "cpu";
/// The most rows of each plan. Few rows must be spread over the cores in other ways than many.
pub const BUCKETS: [usize; 2] = [8, eitri_ir::step::MAX_ROWS];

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
    /// Tells the stages of one op apart; the main one has none.
    pub suffix: &'static str,
    pub grid: Grid,
    pub scratch_bytes: usize,
    body: Box<dyn Fn(&Frame) + Send + Sync>,
}

/// Position-independent machine code with its constants.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Code {
    pub bytes: Vec<u8>,
    pub entry_offset: usize,
}

/// Why an op has no kernel.
type Checked<T> = Result<T, String>;

/// Plans the launches of an op for steps of up to `max_rows` rows. This is cheap: it runs no LLVM.
pub fn lower(signature: &Signature, max_rows: usize) -> Result<Lowering, KernelError> {
    let planned = || {
        let (stages, temporary_bytes) = stages(signature, max_rows)?;
        Ok(Lowering { stages, temporary_bytes, packings: weights::packings(signature)? })
    };
    planned().map_err(|reason| signature.unsupported(TARGET, reason))
}

fn stages(signature: &Signature, max_rows: usize) -> Checked<(Vec<Stage>, usize)> {
    let stage = match (&signature.op, &signature.inputs[..]) {
        (Op::Linear | Op::Matmul(_), _) => return matmul::stages(signature, max_rows),
        (Op::Attention | Op::FusedAttention(_), _) => return attention::stages(signature, max_rows),
        (Op::TopK { k }, [logits]) => return Ok(top_k::stages(logits.width(), *k, max_rows)),
        (Op::RmsNorm(_) | Op::L2Norm(_) | Op::FusedNorm(_), _) => norm::stage(signature),
        (Op::Rope(_) | Op::RopeAppend(_), _) => rope::stage(signature),
        (Op::KvAppend, [cache, ..]) => kv::append_stage(cache),
        (Op::Conv, [.., history]) => conv::stage(history),
        (Op::DeltaRule, _) => delta::stage(signature),
        (Op::GatedDelta(op), _) => delta::gated_stage(signature, *op),
        (Op::Commit, [cache @ Type::Kv { .. }]) => kv::commit_stage(cache),
        (Op::Commit, [history @ Type::Conv { .. }]) => conv::commit_stage(history),
        (Op::Commit, [state]) => delta::commit_stage(state),
        _ => elementwise::stage(signature),
    };
    Ok((vec![stage?], 0))
}

/// The memory of a state whose ops passed [`lower`].
pub fn state_layout(state: &Type) -> StateLayout {
    let layout = match state {
        Type::Kv { .. } => kv::Pages::of(state).map(kv::Pages::layout),
        Type::Conv { .. } => conv::Window::of(state).map(conv::Window::layout),
        _ => delta::Matrices::of(state).map(delta::Matrices::layout),
    };
    layout.expect("the state's ops were lowered")
}

impl Stage {
    fn new(grid: Grid, body: impl Fn(&Frame) + Send + Sync + 'static) -> Self {
        Self { suffix: "", grid, scratch_bytes: 0, body: Box::new(body) }
    }

    fn with_scratch(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }

    fn named(self, suffix: &'static str) -> Self {
        Self { suffix, ..self }
    }

    pub fn compile(&self, signature: &Signature, isa: Isa) -> Result<Code, KernelError> {
        let body = |k: crate::emit::Emitter| (self.body)(&Frame::enter(k, isa, signature, self.grid));
        link::flatten(&isa.machine().compile("kernel", Frame::function_type, body)?)
    }
}

fn whole_blocks(what: &str, sizes: &[usize]) -> Checked<()> {
    match sizes.iter().find(|size| !size.is_multiple_of(BLOCK)) {
        Some(size) => Err(format!("{what} must be a multiple of {BLOCK}, and is {size}")),
        None => Ok(()),
    }
}

/// The largest power of two up to `limit`, itself a power of two, that divides `size`.
fn even_part(size: usize, limit: usize) -> usize {
    1 << (size | limit).trailing_zeros()
}
