//! Each fused op, defined in plain ops. Its types and its meaning both follow from the definition.

use super::{
    Builder, Epilogue, Format, Function, FusedAttention, FusedNorm, GatedDelta, Matmul, Module, Op, Real,
    RopeAppend, Slice, Type, Value,
};

impl Op {
    /// The plain function that a fused op stands for, or `None` if the op is plain.
    pub fn definition(&self, inputs: &[Type]) -> Option<Result<Function, String>> {
        type Expand<'a> = &'a dyn Fn(&mut Builder, &[Value]) -> Option<Vec<Value>>;
        let (to, expand): (Format, Expand) = match self {
            Op::FusedNorm(op) => (op.to, &|b, inputs| norm(b, op, inputs)),
            Op::FusedLayerNorm { eps, to } => (*to, &|b, inputs| layer_norm(b, *eps, inputs)),
            Op::Matmul(op) => (op.to, &|b, inputs| matmul(b, op, inputs)),
            Op::RopeAppend(op) => (Format::F32, &|b, inputs| rope_append(b, op, inputs)),
            Op::FusedAttention(op) => (op.to, &|b, inputs| attention(b, op, inputs)),
            Op::GatedDelta(op) => (op.to, &|b, inputs| gated_delta(b, op, inputs)),
            Op::ExpertSwiglu { to } => (*to, &expert_swiglu),
            Op::FusedCombine => (Format::F32, &combine),
            _ => return None,
        };
        let mut module = Module::default();
        let mut b = Builder::new(&mut module, self.name());
        let params: Vec<Value> = inputs.iter().map(|ty| b.param(ty.clone())).collect();
        let is_matmul = matches!(self, Op::Matmul(_) | Op::ExpertSwiglu { .. });
        let params = if is_matmul { params } else { widen_halves(&mut b, params) };
        let (operands, scale) =
            params.split_at(params.len().saturating_sub(usize::from(to.has_tensor_scale())));
        let Some(mut results) = expand(&mut b, operands) else {
            return Some(Err(self.refusal(inputs)));
        };
        if let Some(last) = results.iter_mut().rfind(|result| !b.ty(**result).is_state()) {
            *last = round(&mut b, *last, to, scale);
        }
        Some(b.finish(results).map_err(|error| error.cause))
    }
}

fn widen_halves(b: &mut Builder, values: Vec<Value>) -> Vec<Value> {
    let widen = |x: Value| match b.ty(x) {
        Type::Rows { format: Format::F16, .. } => b.op(Op::Widen, &[x]),
        _ => x,
    };
    values.into_iter().map(widen).collect()
}

fn round(b: &mut Builder, x: Value, to: Format, scale: &[Value]) -> Value {
    match to {
        Format::F32 => x,
        _ => b.op(Op::Quantize { to }, &[&[x], scale].concat()),
    }
}

fn norm(b: &mut Builder, op: &FusedNorm, inputs: &[Value]) -> Option<Vec<Value>> {
    match (op.add, inputs) {
        (false, &[x, w]) => Some(vec![b.op(Op::RmsNorm(op.norm), &[x, w])]),
        (true, &[residual, x, w]) => {
            let sum = b.add(residual, x);
            Some(vec![sum, b.op(Op::RmsNorm(op.norm), &[sum, w])])
        }
        _ => None,
    }
}

fn layer_norm(b: &mut Builder, eps: Real, inputs: &[Value]) -> Option<Vec<Value>> {
    let &[x, w, bias] = inputs else { return None };
    let normed = b.op(Op::LayerNorm { eps }, &[x, w]);
    Some(vec![b.op(Op::Bias, &[normed, bias])])
}

fn biased_matmul(b: &mut Builder, epilogue: Epilogue, inputs: &[Value]) -> Option<Value> {
    let &[x, w, ref residual @ .., bias] = inputs else { return None };
    let product = b.op(Op::Linear, &[x, w]);
    let biased = b.op(Op::Bias, &[product, bias]);
    match (epilogue, residual) {
        (Epilogue::Bias, []) => Some(biased),
        (Epilogue::BiasAdd, &[residual]) => Some(b.add(residual, biased)),
        (Epilogue::BiasGelu { tanh }, []) => Some(b.op(Op::Gelu { tanh }, &[biased])),
        _ => None,
    }
}

fn matmul(b: &mut Builder, op: &Matmul, inputs: &[Value]) -> Option<Vec<Value>> {
    if op.epilogue.bias().is_some() {
        return Some(vec![biased_matmul(b, op.epilogue, inputs)?]);
    }
    if let (Epilogue::Add, &[x, w, residual]) = (op.epilogue, inputs) {
        let product = b.op(Op::Linear, &[x, w]);
        return Some(vec![b.add(residual, product)]);
    }
    let (&x, weights) = inputs.split_first()?;
    let products: Vec<Value> = weights.iter().map(|&w| b.op(Op::Linear, &[x, w])).collect();
    match (op.epilogue, &products[..]) {
        (Epilogue::Split, [_, ..]) => Some(products),
        (Epilogue::Halves, [_, ..]) => {
            Some(products.into_iter().map(|x| round(b, x, Format::F16, &[])).collect())
        }
        (Epilogue::Swiglu, &[gate, up]) => {
            let gate = b.silu(gate);
            Some(vec![b.mul(gate, up)])
        }
        (Epilogue::TopK(k), &[logits]) => Some(vec![logits, b.op(Op::TopK { k }, &[logits])]),
        _ => None,
    }
}

fn rope_append(b: &mut Builder, op: &RopeAppend, inputs: &[Value]) -> Option<Vec<Value>> {
    let (&[q, k, v, cache], weights) = inputs.split_first_chunk()?;
    let q = op.query.map_or(q, |columns| b.slice(q, columns));
    let [q, k] = match (op.norm, weights) {
        (None, []) => [q, k],
        (Some(norm), &[q_weight, k_weight]) => {
            [[q, q_weight], [k, k_weight]].map(|x| b.op(Op::RmsNorm(norm), &x))
        }
        _ => return None,
    };
    let [q, k] = [q, k].map(|x| b.rope(x, op.rope));
    let format = b.ty(cache).format();
    let [k, v] = [k, v].map(|x| round(b, x, format, &[]));
    Some(vec![q, b.op(Op::KvAppend, &[cache, k, v])])
}

fn attention(b: &mut Builder, op: &FusedAttention, inputs: &[Value]) -> Option<Vec<Value>> {
    let (operands, gate) = inputs.split_at_checked(2)?;
    let mixed = b.op(Op::Attention(op.scores), operands);
    match (op.gate, gate) {
        (None, []) => Some(vec![mixed]),
        (Some(columns), &[gate]) => {
            let gate = b.slice(gate, columns);
            let gate = b.sigmoid(gate);
            Some(vec![b.mul(mixed, gate)])
        }
        _ => None,
    }
}

fn gated_delta(b: &mut Builder, op: &GatedDelta, inputs: &[Value]) -> Option<Vec<Value>> {
    let &[qkv, conv_weight, history, a, a_log, bias, beta, state, z, norm_weight] = inputs else {
        return None;
    };
    let [mixed, history] = b.apply(Op::Conv, &[qkv, conv_weight, history]);
    let mixed = b.silu(mixed);
    let [q, k, v] = GatedDelta::columns(b.width(qkv), b.width(z)).map(|columns| b.slice(mixed, columns));
    let [q, k] = [q, k].map(|x| b.op(Op::L2Norm(op.l2), &[x]));
    let decay = b.op(Op::Decay, &[a, a_log, bias]);
    let beta = b.sigmoid(beta);
    let [out, state] = b.apply(Op::DeltaRule, &[q, k, v, decay, beta, state]);
    let out = b.op(Op::RmsNorm(op.norm), &[out, norm_weight]);
    let gate = b.silu(z);
    Some(vec![b.mul(out, gate), history, state])
}

fn expert_swiglu(b: &mut Builder, inputs: &[Value]) -> Option<Vec<Value>> {
    let &[x, gate, up, routes] = inputs else { return None };
    let [gate, up] = [gate, up].map(|stack| b.op(Op::ExpertLinear, &[x, stack, routes]));
    let gate = b.silu(gate);
    Some(vec![b.mul(gate, up)])
}

fn combine(b: &mut Builder, inputs: &[Value]) -> Option<Vec<Value>> {
    let &[results, routes, shared, gate, residual] = inputs else { return None };
    let routed = b.op(Op::Combine, &[results, routes]);
    let gate = b.sigmoid(gate);
    let shared = b.op(Op::MulRows, &[shared, gate]);
    let sum = b.add(routed, shared);
    Some(vec![b.add(residual, sum)])
}

impl GatedDelta {
    /// Where q, k and v lie among `channels` columns, of which the values take `value_width`.
    pub fn columns(channels: usize, value_width: usize) -> [Slice; 3] {
        let keys = channels.saturating_sub(value_width) / 2;
        [(0, keys), (keys, keys), (2 * keys, value_width)].map(|(start, len)| Slice {
            start,
            len,
            period: channels,
        })
    }
}
