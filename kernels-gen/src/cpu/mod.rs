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
mod int_group;
mod isa;
mod kv;
mod link;
mod matmul;
mod norm;
mod patch_attention;
mod rope;
mod route;
mod top_k;

pub(crate) use activations::row_bytes;
use eitri_ir::artifact::{Grid, Schedule, StateLayout};
use eitri_ir::layout::WeightLayout;
use eitri_ir::number::GROUP;
use eitri_ir::operands::{self, commit, kv_append};
use eitri_ir::{Format, Op, Signature, Type};
use frame::Frame;
pub use isa::Isa;

use crate::emit::Emitter;
use crate::{Checked, Code, Lowering, even_part, kernel_name, not_lowerable, packing, whole_blocks};

const MAX_ROWS: usize = 256;
/// The most rows of each plan. Few rows must be spread over the cores in other ways than many.
pub(crate) const BUCKETS: [usize; 2] = [8, MAX_ROWS];

/// A kernel that has not been compiled yet.
struct Stage {
    suffix: &'static str,
    grid: Grid,
    scratch_bytes: usize,
    body: Box<dyn Fn(&Frame) + Send + Sync>,
}

pub(crate) fn lower(
    signature: &Signature,
    isa: Isa,
    max_rows: usize,
    tied: Option<&WeightLayout>,
) -> Checked<Lowering> {
    let (stages, temporary_bytes) = stages(signature, max_rows, tied)?;
    let stages = stages.into_iter().map(|stage| stage.finish(signature.clone(), isa)).collect();
    Ok(Lowering {
        stages,
        temporary_bytes,
        packings: packing::of(signature, tied, |strips| Ok(WeightLayout::Lanes(strips)))?,
    })
}

/// Every op is named here, so that a new one does not compile until it has a kernel or a refusal.
fn stages(
    signature: &Signature,
    max_rows: usize,
    tied: Option<&WeightLayout>,
) -> Checked<(Vec<Stage>, usize)> {
    let inputs = &signature.inputs;
    let stage = match signature.op {
        Op::Linear | Op::Matmul(_) | Op::ExpertLinear | Op::ExpertSwiglu { .. } => {
            return matmul::stages(signature, max_rows);
        }
        Op::Attention(_) | Op::FusedAttention(_) => return attention::stages(signature, max_rows),
        Op::PatchAttention(op) => return Ok(patch_attention::stages(signature, op, max_rows)),
        Op::Route { .. } => return route::stages(signature, max_rows),
        Op::TopK { k } => return Ok(top_k::stages(inputs[0].width(), k, max_rows)),
        Op::RmsNorm(_)
        | Op::L2Norm(_)
        | Op::LayerNorm { .. }
        | Op::FusedNorm(_)
        | Op::FusedLayerNorm { .. } => norm::stage(signature),
        Op::Rope(_) | Op::RopeAppend(_) => rope::stage(signature, max_rows),
        Op::KvAppend => kv::append_stage(&inputs[kv_append::CACHE]),
        Op::Conv => conv::stage(&inputs[operands::conv::HISTORY]),
        Op::DeltaRule => delta::stage(signature),
        Op::GatedDelta(op) => delta::gated_stage(signature, op),
        Op::Commit => match &inputs[commit::STATE] {
            cache @ Type::Kv { .. } => kv::commit_stage(cache),
            history @ Type::Conv { .. } => conv::commit_stage(history),
            state => delta::commit_stage(state),
        },
        Op::Embed
        | Op::EmbedOrInput
        | Op::AddGrid
        | Op::Merge
        | Op::Add
        | Op::Bias
        | Op::Mul
        | Op::MulRows
        | Op::Silu
        | Op::Sigmoid
        | Op::Gelu { .. }
        | Op::Scale { .. }
        | Op::SoftCap { .. }
        | Op::Decay
        | Op::Concat
        | Op::Slice(_)
        | Op::Quantize { .. }
        | Op::Widen
        | Op::Combine
        | Op::FusedCombine
        | Op::Pick => elementwise::stage(signature, tied),
        Op::Weight { .. } | Op::Constant { .. } | Op::Call { .. } => not_lowerable(),
    };
    Ok((vec![stage?], 0))
}

/// A task that makes runs of `len` columns must have whole groups to round, if its result has any.
fn whole_groups(signature: &Signature, len: usize) -> Checked<()> {
    let has_groups = signature.outputs.iter().any(|result| result.format() == Format::Int8x64);
    if has_groups && !len.is_multiple_of(GROUP) {
        return Err(format!("it makes runs of {len} columns, and int8x64 needs multiples of {GROUP}"));
    }
    Ok(())
}

pub(crate) fn state_layout(state: &Type) -> Checked<StateLayout> {
    match state {
        Type::Kv { .. } => kv::Pages::of(state).map(kv::Pages::layout),
        Type::Conv { .. } => conv::Window::of(state).map(conv::Window::layout),
        _ => delta::Matrices::of(state).map(delta::Matrices::layout),
    }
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

    fn finish(self, signature: Signature, isa: Isa) -> crate::Stage {
        let Self { suffix, grid, scratch_bytes, body } = self;
        let name = kernel_name(&signature, suffix);
        let generate = move || {
            let body = |k: Emitter| body(&Frame::enter(k, isa, &signature, grid));
            link::flatten(&isa.machine().compile("kernel", Frame::function_type, body)?)
        };
        let schedule = Schedule::Cpu { grid, scratch_bytes: activations::STASH_BYTES + scratch_bytes };
        crate::Stage { name, schedule, prefetch: None, generate: Box::new(generate) }
    }
}
