//! The gated delta rule, and the DeltaNet mixer that is fused around it.
//!
//! With few rows the rule runs row by row, so that a tree repeats plain decoding's arithmetic.
//! Prefill takes 16 rows at a time on tensor cores. Both keep a head's matrix in registers.

mod chunks;
mod log;
mod mixer;
mod plain;
mod prepare;
mod rows;
mod rule;
mod state;

use eitri_ir::{GatedDelta, Signature};
use mixer::Mixer;
pub use plain::{commit_stage, stage};
pub use state::Matrices;

use super::{Bucket, Stages};
use crate::Checked;

pub fn gated_stages(signature: &Signature, op: GatedDelta, bucket: Bucket) -> Checked<Stages> {
    let mixer = Mixer::of(signature, op)?;
    Ok(if bucket.is_prefill() { chunks::stages(mixer, bucket) } else { rows::stages(mixer, bucket) })
}
