//! Attention over the paged cache: partial softmaxes over shares of the keys, and their merging.
//!
//! Prefill has one share. With few rows, a row's keys are cut by its own position alone: the last 64 are its
//! window, and the rest are dealt out to splits in blocks. A tree's rows differ only within their windows,
//! which are gathered row by row. So they share every other read, and still sum exactly what plain decoding
//! would, in the same order.
//!
//! Windows always run on `mma.sync`. The splits run on tcgen05 where there is one, unless the scores are
//! capped, scaled in their own way or limited to the latest positions.

mod fragments;
mod shares;
mod tensor_memory;
mod thread_softmax;
mod warp_softmax;
mod windows;

use eitri_ir::Signature;
use eitri_ir::gpu::MatmulKind;
use shares::Shares;

use super::{Bucket, Stages};
use crate::Checked;

pub fn stages(signature: &Signature, bucket: Bucket) -> Checked<Stages> {
    let shares = Shares::of(signature, bucket)?;
    let has_tcgen05 = bucket.gpu.matmul == MatmulKind::Tcgen05
        && tensor_memory::takes(shares.pages)
        && shares.scores.is_plain();
    let stages = match (has_tcgen05, bucket.is_prefill()) {
        (true, true) => return Ok((vec![tensor_memory::stage(shares, bucket)], 0)),
        (true, false) => vec![
            tensor_memory::stage(shares, bucket),
            windows::stage(shares, bucket),
            shares.merge_stage(bucket),
        ],
        (false, _) => vec![fragments::stage(shares, bucket)?, shares.merge_stage(bucket)],
    };
    Ok((stages, shares.partials_bytes(bucket)))
}
