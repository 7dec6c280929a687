//! Matrix multiplication: the choice of skeleton, and the epilogue that both share.
//!
//! A row's sum has the same order in every bucket up to 64 rows.

mod fragments;
mod slabs;

use eitri_ir::gpu::{GpuSpec, MatmulKind};
use eitri_ir::layout::fragments::DEPTH;
use eitri_ir::layout::{STRIP, Strips, WeightLayout};
use eitri_ir::operands::matmul::{RESIDUAL, WEIGHTS, X};
use eitri_ir::{Epilogue, Format, Matmul, Signature};

use super::activations::{Floats, Rows};
use super::frame::Frame;
use super::top_k::Summaries;
use super::{Bucket, Stages, target};
use crate::emit::{Float, Int, Integer, Operand, Ptr};
use crate::routes::Routing;
use crate::{Checked, epilogue, not_lowerable};

/// A strip's sums are transposed in shared memory, in rows that start in different banks.
const STAGED_ROW_BYTES: usize = (STRIP + 4) * size_of::<f32>();

/// Blackwell multiplies operands of one format as they are stored. Other weights are decoded in registers to meet
/// bf16. So are Thor's experts, whose rows are too few to keep tcgen05 busy.
pub fn weight_layout(signature: &Signature, gpu: &'static GpuSpec, strips: Strips) -> Checked<WeightLayout> {
    let x = signature.inputs[X].format();
    let is_known = |format| matches!(format, Format::Nvfp4 | Format::Fp8 | Format::Bf16);
    if !is_known(x) || !(is_known(strips.format) || strips.format == Format::BlockFp8) {
        return Err("its operands must be nvfp4, fp8 or bf16".into());
    }
    let is_padded = strips.format == Format::Bf16 && !signature.op.reads_experts();
    if !is_padded && !strips.depth.is_multiple_of(DEPTH) {
        return Err(format!("its inputs must come in multiples of {DEPTH}, and there are {}", strips.depth));
    }
    let takes_slabs = match gpu.matmul {
        MatmulKind::Tcgen05 => !signature.op.reads_experts(),
        MatmulKind::BlockScaledMma => true,
        MatmulKind::MmaSync => false,
    };
    match target::storage(gpu, x) {
        stored if takes_slabs && stored == strips.format => Ok(WeightLayout::Slabs(strips)),
        Format::Bf16 => Ok(WeightLayout::Fragments(strips)),
        _ if !takes_slabs => Err("experts need bf16 activations".into()),
        _ => Err(format!("{x} activations need {x} weights")),
    }
}

pub fn stages(signature: &Signature, bucket: Bucket) -> Checked<Stages> {
    let Some((op, strips)) = Strips::of(signature) else { return not_lowerable() };
    let top = match op.epilogue {
        Epilogue::TopK(k) => Some((Summaries { width: signature.outputs[0].width() }, k)),
        _ => None,
    };
    let finish = Finish { strips: strips.clone(), op, summaries: top.map(|(summaries, _)| summaries) };
    let routing = Routing::of(signature, &strips, bucket.max_rows)?;
    let product = match weight_layout(signature, bucket.gpu, strips)? {
        WeightLayout::Slabs(_) => slabs::stage(finish, routing, &signature.inputs[X], bucket),
        _ => fragments::stage(finish, routing, &signature.inputs[X], bucket),
    };
    Ok(match top {
        Some((summaries, k)) => {
            (vec![product, summaries.select_stage(k, true, bucket)], summaries.bytes(bucket))
        }
        None => (vec![product], 0),
    })
}

/// The epilogue: tensor scales, then SwiGLU, the bias, GELU, the residual, rounding and the first stage of
/// top-k as the op asks.
struct Finish {
    strips: Strips,
    op: Matmul,
    summaries: Option<Summaries>,
}

impl Finish {
    /// Whether each result is one of the scaled sums, with no regard to the others.
    fn is_plain(&self) -> bool {
        self.op.to == Format::F32
            && matches!(self.op.epilogue, Epilogue::Split | Epilogue::Halves | Epilogue::Add)
    }

    fn residual<'k>(&self, f: &Frame<'k>) -> Option<Rows<'k>> {
        self.op.epilogue.has_residual().then(|| f.input(RESIDUAL))
    }

    /// Where the tensor scale of one of the merged weights' rows lies.
    fn weight_scale<'k>(matrix: Ptr<'k>, strip: Int<'k>, column: impl Operand<'k, Integer>) -> Ptr<'k> {
        matrix.words(strip * STRIP + column)
    }

    /// One thread finishes the scaled sums of one row of one strip. The results start at `first_column`.
    fn run<'k>(
        &self,
        f: &Frame<'k>,
        strip: Int<'k>,
        [row, first_column]: [Int<'k>; 2],
        sums: [Float<'k>; 2],
    ) {
        epilogue::finish(&self.strips, strip, sums, |result, column, block| {
            let block = epilogue::activate(self.op.epilogue, block, column, |input| f.pointer(input));
            let block = self.residual(f).map_or(block, |residual| residual.load(row, column) + block);
            f.output(result).store(row, first_column + column, block)
        });
        if let Some(summaries) = self.summaries {
            summaries.record(f, row, strip, sums);
        }
    }
}

fn staged(base: Ptr<'_>) -> Floats<'_> {
    Floats { base, stride: STAGED_ROW_BYTES }
}
