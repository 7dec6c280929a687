//! Attention over the paged cache: partial softmaxes over shares of the keys, and their merging.
//!
//! Prefill has one share. With few rows, a row's keys are cut by its own position alone: the last 64 are its
//! window, and the rest are dealt out to splits in blocks. A tree's rows differ only within their windows,
//! which are gathered row by row. So they share every other read, and still sum exactly what plain decoding
//! would, in the same order.
//!
//! Windows always run on `mma.sync`. The splits run on tcgen05 where there is one, unless the scores are
//! capped, scaled in their own way or limited to the latest positions. Otherwise they run on `mma.sync` too. An FP8
//! cache is then `widened` once for a block where the hardware converts it, and else by each warp for its `fragments`.

mod fragments;
pub mod patches;
mod shares;
mod tensor_memory;
mod thread_softmax;
mod warp_softmax;
mod widened;
mod windows;

use eitri_ir::gpu::MatmulKind;
use eitri_ir::{Format, Signature};
use shares::Shares;

use super::{Bucket, Stages};
use crate::Checked;

pub fn stages(signature: &Signature, bucket: Bucket) -> Checked<Stages> {
    let shares = Shares::of(signature, bucket)?;
    let has_tcgen05 = bucket.gpu.matmul == MatmulKind::Tcgen05
        && tensor_memory::takes(shares.pages)
        && shares.scores.is_plain();
    let can_widen = bucket.gpu.has_narrow_conversions
        && shares.pages.format == Format::E4m3
        && windows::stage(shares, bucket).shared_bytes <= bucket.gpu.shared_bytes;
    let splits = match (has_tcgen05, can_widen) {
        (true, _) if bucket.is_prefill() => return Ok((vec![tensor_memory::stage(shares, bucket)], 0)),
        (true, _) => tensor_memory::stage(shares, bucket),
        (false, true) => widened::stage(shares, bucket),
        (false, false) => fragments::stage(shares, bucket)?,
    };
    let mut stages = vec![splits];
    // Only `fragments` computes the windows along with its splits.
    if shares.has_windows && (has_tcgen05 || can_widen) {
        stages.push(windows::stage(shares, bucket));
    }
    stages.push(shares.merge_stage(bucket));
    Ok((stages, shares.partials_bytes(bucket)))
}
