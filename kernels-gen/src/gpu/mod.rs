//! The GPU targets: PTX for Thor, and for any GPU from sm_80 on.
//!
//! Every kernel loops over its tasks, so a launch may have any number of blocks, and the runner
//! gives it as many as the device holds at once. No result depends on that number.
//!
//! Steps of up to 64 rows share their arithmetic, with each sum ordered by logical position, so a
//! row of a tree or a forest has the bits that plain decoding would give it. Longer steps are prefill,
//! which may round differently.

mod activations;
mod attention;
mod conv;
mod delta;
mod frame;
mod handover;
mod kv;
mod matmul;
mod pipeline;
mod prefetch;
pub(crate) mod probe;
pub(crate) mod ptx;
mod rope;
mod route;
mod rowwise;
mod target;
mod team;
mod top_k;

pub(crate) use activations::{buffer_bytes, row_bytes};
use eitri_ir::artifact::{Schedule, StateLayout};
use eitri_ir::gpu::GpuSpec;
use eitri_ir::layout::WeightLayout;
use eitri_ir::operands::{self, commit, kv_append};
use eitri_ir::step::{MAX_ROWS, MAX_SEGMENTS, MAX_TREE_ROWS};
use eitri_ir::{Extent, Op, Signature, Type};
use frame::{Frame, Params};

use crate::emit::Int;
use crate::step::SegmentView;
use crate::{Checked, Code, KernelError, Lowering, Prefetch, not_lowerable, packing};

/// The most rows of each plan: the usual tree, the largest, and prefill.
pub(crate) const BUCKETS: [usize; 3] = [16, MAX_TREE_ROWS, MAX_ROWS];

/// What a kernel is specialised to besides its op.
#[derive(Clone, Copy)]
struct Bucket {
    gpu: &'static GpuSpec,
    max_rows: usize,
}

impl Bucket {
    fn rows(self, extent: Extent) -> usize {
        extent.most_rows(self.max_rows)
    }

    fn is_prefill(self) -> bool {
        self.max_rows > MAX_TREE_ROWS
    }

    fn max_segments(self) -> usize {
        if self.is_prefill() { 1 } else { self.max_rows.min(MAX_SEGMENTS) }
    }
}

/// A kernel that has not been compiled yet.
struct Stage {
    suffix: &'static str,
    /// The most blocks that can have work.
    max_blocks: usize,
    threads: usize,
    /// ptxas keeps to so few registers that an SM holds this many blocks.
    resident_blocks: usize,
    shared_bytes: usize,
    tensor_teraflops: Option<u32>,
    prefetch: Option<Prefetch>,
    body: Box<dyn Fn(&Frame) + Send + Sync>,
}

/// An op's stages, and the bytes of its temporary.
type Stages = (Vec<Stage>, usize);

impl Stage {
    fn new(max_blocks: usize, threads: usize, body: impl Fn(&Frame) + Send + Sync + 'static) -> Self {
        Self {
            suffix: "",
            max_blocks,
            threads,
            resident_blocks: 1,
            shared_bytes: 0,
            tensor_teraflops: None,
            prefetch: None,
            body: Box::new(body),
        }
    }

    /// A kernel in which each thread takes items of its own.
    fn of_items(max_items: usize, body: impl Fn(&Frame) + Send + Sync + 'static) -> Self {
        const THREADS: usize = 128;
        Self::new(max_items.div_ceil(THREADS), THREADS, body)
    }

    /// A kernel in which each thread takes items of its own, of which each segment has `items`.
    fn by_segments(
        items: usize,
        bucket: Bucket,
        body: impl for<'k> Fn(&Frame<'k>, SegmentView<'k>, Int<'k>) + Send + Sync + 'static,
    ) -> Self {
        Self::of_items(bucket.max_segments() * items, move |f| {
            f.each_item(f.segment_count() * items, |item| body(f, f.segment(item / items), item % items));
        })
    }

    /// The same for `commit`, which passes over chains, since they have committed themselves.
    fn by_trees(
        items: usize,
        bucket: Bucket,
        body: impl for<'k> Fn(&Frame<'k>, SegmentView<'k>, Int<'k>) + Send + Sync + 'static,
    ) -> Self {
        Self::by_segments(items, bucket, move |f, segment, item| {
            f.k.when(segment.is_tree(), || body(f, segment, item));
        })
    }

    fn with_shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    fn with_resident_blocks(self, resident_blocks: usize) -> Self {
        Self { resident_blocks, ..self }
    }

    fn on_tensor_cores(self, teraflops: u32) -> Self {
        Self { tensor_teraflops: Some(teraflops), ..self }
    }

    fn prefetching(self, prefetch: Prefetch, bucket: Bucket) -> Self {
        Self { prefetch: bucket.gpu.prefetches().then_some(prefetch), ..self }
    }

    fn named(self, suffix: &'static str) -> Self {
        Self { suffix, ..self }
    }

    fn finish(self, signature: &Signature, bucket: Bucket, has_temporary: bool) -> Checked<crate::Stage> {
        let Self {
            suffix,
            max_blocks,
            threads,
            resident_blocks,
            shared_bytes,
            tensor_teraflops,
            prefetch,
            body,
        } = self;
        let limit = bucket.gpu.shared_bytes;
        if shared_bytes > limit {
            return Err(format!(
                "its sizes need {shared_bytes} bytes of shared memory, and a block has {limit}"
            ));
        }
        let name = crate::kernel_name(signature, suffix);
        let signature = signature.clone();
        let symbol = eitri_ir::artifact::symbol(&name);
        let generate = move || {
            let params = Params::of(&signature, has_temporary, prefetch);
            let bytes = target::compile(
                bucket.gpu,
                &symbol,
                [threads, resident_blocks],
                |context| frame::function_type(context, params.count()),
                |k| body(&Frame::enter(k, &signature, params, bucket, threads)),
            )?;
            Ok::<_, KernelError>(Code { bytes, entry_offset: 0 })
        };
        let schedule = Schedule::Gpu { max_blocks, threads, shared_bytes, tensor_teraflops };
        Ok(crate::Stage { name, schedule, prefetch, generate: Box::new(generate) })
    }
}

pub(crate) fn lower(
    signature: &Signature,
    gpu: &'static GpuSpec,
    max_rows: usize,
    tied: Option<&WeightLayout>,
) -> Checked<Lowering> {
    let bucket = Bucket { gpu, max_rows };
    signature.inputs.iter().chain(&signature.outputs).try_for_each(|ty| activations::check(ty, max_rows))?;
    let (stages, temporary_bytes) = stages(signature, bucket, tied)?;
    let stages = stages.into_iter().map(|stage| stage.finish(signature, bucket, temporary_bytes > 0));
    let packings = packing::of(signature, tied, |strips| matmul::weight_layout(signature, gpu, strips))?;
    Ok(Lowering { stages: stages.collect::<Checked<_>>()?, temporary_bytes, packings })
}

/// Every op is named here, so that a new one does not compile until it has a kernel or a refusal.
fn stages(signature: &Signature, bucket: Bucket, tied: Option<&WeightLayout>) -> Checked<Stages> {
    let inputs = &signature.inputs;
    let stage = match signature.op {
        Op::Linear | Op::Matmul(_) | Op::ExpertLinear | Op::ExpertSwiglu { .. } => {
            return matmul::stages(signature, bucket);
        }
        Op::Attention(_) | Op::FusedAttention(_) => return attention::stages(signature, bucket),
        Op::GatedDelta(op) => return delta::gated_stages(signature, op, bucket),
        Op::PatchAttention(op) => return attention::patches::stages(signature, op, bucket),
        Op::Route { .. } => return route::stages(signature, bucket),
        Op::TopK { k } => return Ok(top_k::stages(inputs[0].width(), k, bucket)),
        Op::RmsNorm(_)
        | Op::L2Norm(_)
        | Op::LayerNorm { .. }
        | Op::FusedNorm(_)
        | Op::FusedLayerNorm { .. } => rowwise::norm_stage(signature, bucket),
        Op::Rope(_) | Op::RopeAppend(_) => rope::stage(signature, bucket),
        Op::KvAppend => kv::append_stage(&inputs[kv_append::CACHE], bucket),
        Op::Conv => conv::stage(&inputs[operands::conv::HISTORY], bucket),
        Op::DeltaRule => delta::stage(signature, bucket),
        Op::Commit => match &inputs[commit::STATE] {
            cache @ Type::Kv { .. } => kv::commit_stage(cache, bucket),
            history @ Type::Conv { .. } => conv::commit_stage(history, bucket),
            state => delta::commit_stage(state, bucket),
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
        | Op::Pick => rowwise::elementwise_stage(signature, bucket, tied),
        Op::Weight { .. } | Op::Constant { .. } | Op::Call { .. } => not_lowerable(),
    };
    Ok((vec![stage?], 0))
}

pub(crate) fn state_layout(state: &Type) -> Checked<StateLayout> {
    match state {
        Type::Kv { .. } => kv::Pages::of(state).map(kv::Pages::layout),
        Type::Conv { .. } => conv::Window::of(state).map(conv::Window::layout),
        _ => delta::Matrices::of(state).map(delta::Matrices::layout),
    }
}
