//! What every target asks of an op's sizes.

use eitri_ir::number::BLOCK;
use eitri_ir::operands::{gated_delta, rope_append};
use eitri_ir::{Format, FusedAttention, GatedDelta, Op, Rope, Scores, Signature, Slice, Type};

use crate::{Checked, not_lowerable};

pub fn whole_blocks(what: &str, sizes: &[usize]) -> Checked<()> {
    match sizes.iter().find(|size| !size.is_multiple_of(BLOCK)) {
        Some(size) => Err(format!("{what} must be a multiple of {BLOCK}, and is {size}")),
        None => Ok(()),
    }
}

/// The largest power of two up to `limit`, itself a power of two, that divides `size`.
pub fn even_part(size: usize, limit: usize) -> usize {
    1 << (size | limit).trailing_zeros()
}

/// The format, the heads and the head size of a KV cache.
pub fn cache(ty: &Type) -> Checked<(Format, usize, usize)> {
    let Type::Kv { format: format @ (Format::F16 | Format::E4m3), heads, dim } = *ty else {
        return Err("a KV cache must be f16 or e4m3".into());
    };
    whole_blocks("the head size", &[dim])?;
    Ok((format, heads, dim))
}

/// The channels and the taps of a convolution.
pub fn window(ty: &Type, max_taps: usize) -> Checked<(usize, usize)> {
    match *ty {
        Type::Conv { channels, taps } if taps <= max_taps => {
            whole_blocks("the number of channels", &[channels]).map(|()| (channels, taps))
        }
        _ => Err(format!("a convolution has at most {max_taps} taps")),
    }
}

/// The columns of the gate, if the attention has one.
pub fn attention_gate(signature: &Signature) -> Checked<Option<Slice>> {
    let Op::FusedAttention(FusedAttention { gate: Some(gate), .. }) = signature.op else { return Ok(None) };
    check_slice(gate)?;
    Ok(Some(gate))
}

/// Multiplies `factor` by what the products of queries and keys are scaled by.
pub fn with_score_scale(factor: f32, scores: Scores, dim: usize) -> f32 {
    scores.scale.map_or(factor / (dim as f32).sqrt(), |scale| factor * scale.0 as f32)
}

/// The rotation of a `rope` or a `rope-append`.
pub fn rotation(signature: &Signature) -> Checked<Rope> {
    let rope = match signature.op {
        Op::Rope(rope) => rope,
        Op::RopeAppend(op) => {
            if let Some(query) = op.query {
                check_slice(query)?;
            }
            let cache_and_norms = &signature.inputs[rope_append::CACHE..];
            let cuts_a_head = op.query.is_some_and(|query| !query.len.is_multiple_of(op.rope.dim));
            if cuts_a_head || cache_and_norms.iter().any(|ty| ty.width() != op.rope.dim) {
                return Err(
                    "the slice, the norms, the rotation and the cache must agree on the head size".into()
                );
            }
            op.rope
        }
        _ => return not_lowerable(),
    };
    whole_blocks("the head size", &[rope.dim])?;
    if rope.rotary.is_multiple_of(4) { Ok(rope) } else { Err("`rotary` must be a multiple of 4".into()) }
}

/// The key heads of a `gated-delta`.
pub fn delta_key_heads(signature: &Signature, op: GatedDelta) -> Checked<usize> {
    use gated_delta::{NORM_WEIGHT, QKV, STATE, Z};
    let [qkv, state, z, norm_weight] = [QKV, STATE, Z, NORM_WEIGHT].map(|input| &signature.inputs[input]);
    if state.shape()[1..] != [op.l2.dim, norm_weight.width()] {
        return Err("each norm must span one head".into());
    }
    Ok(GatedDelta::columns(qkv.width(), z.width())[0].len / op.l2.dim)
}

pub fn check_slice(slice: Slice) -> Checked<()> {
    whole_blocks("each bound of a slice", &[slice.start, slice.len, slice.period])
}
