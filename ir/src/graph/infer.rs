//! The typing rule of each op.

use super::verify::{MAX_DIMENSION, MAX_HEAD_DIM};
use super::{Extent, Format, Op, RmsNorm, Type};
use crate::experts::MAX_EXPERTS;
use crate::image::GROUP_PATCHES;

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*));
        }
    };
}

impl Op {
    /// The result types for these input types, or why they do not fit.
    /// Leaves and calls have no rule: their types are declared.
    pub fn infer(&self, inputs: &[Type]) -> Result<Vec<Type>, String> {
        if let Some(definition) = self.definition(inputs) {
            return definition.map(|function| function.types(&function.results));
        }
        let resized = |x: &Type, width: usize| Type::Rows { format: Format::F32, extent: x.extent(), width };
        let result = match (self, inputs) {
            (Op::Embed, [Type::Tokens, table]) => Type::rows(weight::<2>(table)?[1]),
            (Op::EmbedOrInput, [Type::Tokens, table, x]) => {
                every_row(x, weight::<2>(table)?[1], Format::F32)?;
                x.clone()
            }
            (Op::Linear, [x @ Type::Rows { .. }, w]) => {
                let [outputs, depth] = weight(w)?;
                require!(depth == x.width(), "the weight {w} does not take {x}");
                resized(x, outputs)
            }
            (Op::RmsNorm(RmsNorm { eps, .. }) | Op::LayerNorm { eps }, [x, w]) => {
                require!(eps.0 >= 0.0, "`eps` must not be negative");
                in_runs_of(x, weight::<1>(w)?[0])?
            }
            (Op::L2Norm(norm), [x]) => {
                require!(norm.eps.0 >= 0.0, "`eps` must not be negative");
                in_runs_of(x, norm.dim)?
            }
            (Op::Add | Op::Mul, [a, b]) => {
                require!(a == b, "the operands differ: {a} and {b}");
                unrounded(a)?
            }
            (Op::MulRows, [x, factors]) => {
                require!(*factors == resized(x, 1), "{factors} must have one number for each row of {x}");
                unrounded(x)?
            }
            (Op::Bias, [x, w]) => {
                require!(weight(w)? == [x.width()], "{w} must be as wide as {x}");
                unrounded(x)?
            }
            (Op::Silu | Op::Sigmoid | Op::Gelu { .. } | Op::Scale { .. }, [x]) => unrounded(x)?,
            (Op::SoftCap { limit }, [x]) => {
                require!(limit.0 > 0.0, "`limit` must be positive");
                unrounded(x)?
            }
            (Op::Decay, [x, a_log, bias]) => {
                require!(
                    [weight(a_log)?, weight(bias)?] == [[x.width()]; 2],
                    "{a_log} and {bias} must be as wide as {x}"
                );
                unrounded(x)?
            }
            (Op::Concat, [a, b]) => {
                require!(unrounded(a)?.extent() == unrounded(b)?.extent(), "{a} and {b} have different rows");
                resized(a, a.width() + b.width())
            }
            (Op::Slice(slice), [x]) => {
                in_runs_of(x, slice.period)?;
                require!(
                    slice.len > 0 && slice.start.saturating_add(slice.len) <= slice.period,
                    "the columns must lie within the period"
                );
                resized(x, x.width() / slice.period * slice.len)
            }
            (Op::Rope(rope), [x]) => {
                check_head(rope.dim)?;
                rope.check()?;
                every_row(x, x.width(), Format::F32)?;
                in_runs_of(x, rope.dim)?
            }
            (Op::Quantize { to }, [x, scale @ ..]) => {
                require!(*to != Format::BlockFp8, "only weights can be {to}");
                require!(
                    scale.len() == usize::from(to.has_tensor_scale()),
                    "nvfp4 and fp8 take a tensor scale, and other formats take none"
                );
                require!(scale.iter().all(|scale| weight(scale) == Ok([1])), "a tensor scale is one number");
                in_runs_of(x, to.scaled_run())?.with_format(*to)
            }
            (Op::Widen, [x @ Type::Rows { .. }]) => x.with_format(Format::F32),
            (Op::KvAppend, [cache @ Type::Kv { format, heads, dim }, k, v]) => {
                every_row(k, heads * dim, *format)?;
                every_row(v, heads * dim, *format)?;
                cache.clone()
            }
            (Op::Attention(scores), [q, Type::Kv { heads, dim, .. }]) => {
                require!(
                    scores.window.is_none_or(|window| (1..=MAX_DIMENSION).contains(&window)),
                    "`window` must be between 1 and {MAX_DIMENSION}"
                );
                require!(
                    [scores.scale, scores.cap].iter().flatten().all(|number| number.0 > 0.0),
                    "`scale` and `cap` must be positive"
                );
                check_head(*dim)?;
                every_row(q, q.width(), Format::F32)?;
                in_runs_of(q, heads * dim)?
            }
            (Op::Conv, [x, w, history @ Type::Conv { channels, taps }]) => {
                every_row(x, *channels, Format::F32)?;
                require!(weight(w)? == [*channels, 1, *taps], "the weight {w} does not fit {history}");
                return Ok(vec![x.clone(), history.clone()]);
            }
            (
                Op::DeltaRule,
                [q, k, v, decay, beta, state @ Type::Recurrent { heads, key_dim, value_dim }],
            ) => {
                let key_heads = in_runs_of(k, *key_dim)?.width() / key_dim;
                require!(heads % key_heads == 0, "{key_heads} key heads cannot serve {heads} value heads");
                for (x, width) in
                    [(q, k.width()), (k, k.width()), (v, heads * value_dim), (decay, *heads), (beta, *heads)]
                {
                    every_row(x, width, Format::F32)?;
                }
                return Ok(vec![v.clone(), state.clone()]);
            }
            (Op::Route { chosen }, [logits]) => {
                let experts = logits.width();
                every_row(logits, experts, Format::F32)?;
                require!(experts <= MAX_EXPERTS, "there may be {MAX_EXPERTS} experts, not {experts}");
                require!((1..=experts).contains(chosen), "`chosen` must be between 1 and {experts}");
                Type::Routes { experts, chosen: *chosen }
            }
            (Op::ExpertLinear, [x, stack, routes @ Type::Routes { experts, chosen }]) => {
                let [count, outputs, depth] = weight(stack)?;
                every_row(x, x.width(), x.format())?;
                require!(count == *experts, "the stack {stack} does not go with {routes}");
                require!([depth, chosen * depth].contains(&x.width()), "the stack {stack} does not take {x}");
                Type::rows(chosen * outputs)
            }
            (Op::Combine, [results, Type::Routes { chosen, .. }]) => {
                every_row(results, results.width(), Format::F32)?;
                Type::rows(in_runs_of(results, *chosen)?.width() / chosen)
            }
            (Op::AddGrid, [x, table]) => {
                let [points, width] = weight(table)?;
                require!(points.isqrt().pow(2) == points, "the rows of {table} must make a square");
                every_row(x, width, Format::F32)?;
                x.clone()
            }
            (Op::PatchAttention(op), [qkv]) => {
                require!(
                    op.dim.is_multiple_of(4) && op.theta.0 > 0.0,
                    "`dim` must be a multiple of 4, and `theta` must be positive"
                );
                check_head(op.dim)?;
                every_row(qkv, qkv.width(), Format::F32)?;
                Type::rows(in_runs_of(qkv, op.dim.saturating_mul(3))?.width() / 3)
            }
            (Op::Merge, [x]) => {
                every_row(x, x.width(), Format::F32)?;
                Type::Rows { format: Format::F32, extent: Extent::Groups, width: GROUP_PATCHES * x.width() }
            }
            (Op::Pick, [x]) => {
                every_row(x, x.width(), Format::F32)?;
                Type::Rows { format: Format::F32, extent: Extent::Picked, width: x.width() }
            }
            (Op::TopK { k }, [x]) => {
                require!(unrounded(x)?.extent() == Extent::Picked, "expected picked rows, found {x}");
                require!((1..=x.width()).contains(k), "`k` must be between 1 and {}", x.width());
                Type::Top { k: *k }
            }
            (Op::Commit, [state]) if state.is_state() => state.clone(),
            _ => return Err(self.refusal(inputs)),
        };
        Ok(vec![result])
    }

    pub(super) fn refusal(&self, inputs: &[Type]) -> String {
        format!("`{}` does not take ({})", self.name(), crate::list(inputs))
    }
}

fn check_head(dim: usize) -> Result<(), String> {
    require!(dim <= MAX_HEAD_DIM, "an attention head may have {MAX_HEAD_DIM} columns, not {dim}");
    Ok(())
}

fn weight<const RANK: usize>(ty: &Type) -> Result<[usize; RANK], String> {
    match ty {
        Type::Weight { shape, .. } => shape[..].try_into().ok(),
        _ => None,
    }
    .ok_or_else(|| format!("expected a weight of {RANK} dimensions, found {ty}"))
}

fn unrounded(ty: &Type) -> Result<Type, String> {
    require!(matches!(ty, Type::Rows { format: Format::F32, .. }), "expected f32 activations, found {ty}");
    Ok(ty.clone())
}

fn in_runs_of(ty: &Type, run: usize) -> Result<Type, String> {
    require!(run > 0 && ty.width().is_multiple_of(run), "the width of {ty} is not a multiple of {run}");
    unrounded(ty)
}

fn every_row(ty: &Type, width: usize, format: Format) -> Result<(), String> {
    let expected = Type::rows(width).with_format(format);
    require!(*ty == expected, "expected {expected}, found {ty}");
    Ok(())
}
