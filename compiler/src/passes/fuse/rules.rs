//! The fusions. Each rule takes one step, and later rules grow what earlier ones made.

use eitri_ir::{Epilogue, Format, FusedAttention, FusedNorm, GatedDelta, Matmul, Op, RopeAppend};

use super::graph::Application;
use super::rule::{Match, Proposal, Rule};

pub fn rules() -> Vec<Rule> {
    vec![
        add_norm(),
        norm_quantize(),
        merge_linears(),
        matmul_halves(),
        matmul_add(),
        swiglu(),
        matmul_quantize(),
        head_top_k(),
        rope_append(),
        qk_norm(),
        query_slice(),
        attention_gate(),
        attention_quantize(),
        gated_delta(),
        delta_quantize(),
        read_halves(),
        expert_swiglu(),
        combine_shared(),
        layer_norm_bias(),
        matmul_bias(),
        bias_add(),
        bias_gelu(),
    ]
}

/// The sum stays a result, because the next residual add reads it.
fn add_norm() -> Rule {
    Rule::new("add-norm", ["?sum = (add ?residual ?x), ?y = (rms-norm ?norm ?sum ?w)"], |m| {
        let &Op::RmsNorm(norm) = m.op("norm") else { return vec![] };
        m.fuse(Op::FusedNorm(FusedNorm { add: true, norm, to: Format::F32 }), "residual x w", "sum y")
    })
}

fn norm_quantize() -> Rule {
    Rule::new("norm-quantize", QUANTIZE, |m| {
        round_in_producer(m, |producer, to| match *producer {
            Op::RmsNorm(norm) => Some(Op::FusedNorm(FusedNorm { add: false, norm, to })),
            Op::FusedNorm(op) => Some(Op::FusedNorm(FusedNorm { to, ..op })),
            Op::FusedLayerNorm { eps, .. } => Some(Op::FusedLayerNorm { eps, to }),
            _ => None,
        })
    })
}

/// Merges all the linears of one input and one format at once, or all that no SwiGLU takes. Merging pairs would
/// create every order and subset.
fn merge_linears() -> Rule {
    Rule::new("merge-linears", ["?y = (linear ?x ?w)"], |m| {
        let x = m.class("x");
        let format = m.ty(m.class("w")).format();
        let all = m.all_ops();
        let is_in_swiglu = |linear: &Application| {
            let is_swiglu =
                |a: &&Application| matches!(a.op, Op::Matmul(Matmul { epilogue: Epilogue::Swiglu, .. }));
            all.iter().filter(is_swiglu).any(|swiglu| swiglu.inputs.contains(&linear.inputs[1]))
        };
        let mut linears = all.clone();
        linears.retain(|a| a.op == Op::Linear && a.inputs[0] == x && m.ty(a.inputs[1]).format() == format);
        linears.sort_by_key(|linear| linear.inputs[1]);
        let mut others = linears.clone();
        others.retain(|linear| !is_in_swiglu(linear));
        let merge = |linears: Vec<Application>| {
            let fused = Application {
                op: Op::Matmul(Matmul { epilogue: Epilogue::Split, to: Format::F32 }),
                inputs: [x].into_iter().chain(linears.iter().map(|linear| linear.inputs[1])).collect(),
                results: linears.iter().map(|linear| linear.results[0]).collect(),
            };
            Proposal { fused, grown_from: None }
        };
        [linears, others].into_iter().filter(|linears| linears.len() > 1).map(merge).collect()
    })
}

/// Merged linears round their results themselves, if all are rounded to f16.
fn matmul_halves() -> Rule {
    Rule::new("matmul-halves", ["?y = (quantize ?to (linear ?x ?w))"], |m| {
        let all = m.all_ops();
        let halved = |result| {
            let rounding =
                all.iter().find(|a| a.op == Op::Quantize { to: Format::F16 } && a.inputs == [result]);
            rounding.map(|rounding| rounding.results[0])
        };
        let absorb = |merged: &Application| {
            let Op::Matmul(op @ Matmul { epilogue: Epilogue::Split, to: Format::F32 }) = merged.op else {
                return None;
            };
            let fused = Application {
                op: Op::Matmul(Matmul { epilogue: Epilogue::Halves, ..op }),
                inputs: merged.inputs.clone(),
                results: merged.results.iter().copied().map(halved).collect::<Option<_>>()?,
            };
            Some(Proposal { fused, grown_from: Some(merged.op.clone()) })
        };
        all.iter().filter_map(absorb).collect()
    })
}

/// A mixer widens f16 as it reads it.
fn read_halves() -> Rule {
    Rule::new("read-halves", ["?y = (widen ?x)"], |m| {
        let all = m.all_ops();
        let narrow = |&input: &_| {
            let widening = all.iter().find(|a| a.op == Op::Widen && a.results == [input]);
            widening
                .map(|widening| widening.inputs[0])
                .filter(|&x| m.ty(x).format() == Format::F16)
                .unwrap_or(input)
        };
        let absorb = |mixer: &Application| {
            let is_mixer = matches!(mixer.op, Op::RopeAppend(_) | Op::FusedAttention(_) | Op::GatedDelta(_));
            let fused = Application { inputs: mixer.inputs.iter().map(narrow).collect(), ..mixer.clone() };
            (is_mixer && fused.inputs != mixer.inputs)
                .then(|| Proposal { fused, grown_from: Some(mixer.op.clone()) })
        };
        all.iter().filter_map(absorb).collect()
    })
}

/// The product joins the residual stream before it leaves the tile.
fn matmul_add() -> Rule {
    Rule::new("matmul-add", ["?sum = (add ?residual (linear ?x ?w))"], |m| {
        m.fuse(Op::Matmul(Matmul { epilogue: Epilogue::Add, to: Format::F32 }), "x w residual", "sum")
    })
}

/// Packing interleaves gate and up, so that their product never leaves the tile.
fn swiglu() -> Rule {
    Rule::new("swiglu", product("", "(silu (linear ?x ?gate))", "(linear ?x ?up)"), |m| {
        m.fuse(Op::Matmul(Matmul { epilogue: Epilogue::Swiglu, to: Format::F32 }), "x gate up", "y")
    })
}

fn matmul_quantize() -> Rule {
    Rule::new("matmul-quantize", QUANTIZE, |m| {
        round_in_producer(m, |producer, to| match *producer {
            Op::Linear => Some(Op::Matmul(Matmul { epilogue: Epilogue::Split, to })),
            Op::Matmul(op @ Matmul { epilogue: Epilogue::Swiglu | Epilogue::BiasGelu { .. }, .. }) => {
                Some(Op::Matmul(Matmul { to, ..op }))
            }
            Op::ExpertSwiglu { .. } => Some(Op::ExpertSwiglu { to }),
            _ => None,
        })
    })
}

/// The first stage of top-k reads the logits while they are still in the tile.
fn head_top_k() -> Rule {
    Rule::new("head-top-k", ["?logits = (linear ?x ?w), ?top = (top-k ?k ?logits)"], |m| {
        let &Op::TopK { k } = m.op("k") else { return vec![] };
        m.fuse(Op::Matmul(Matmul { epilogue: Epilogue::TopK(k), to: Format::F32 }), "x w", "logits top")
    })
}

/// Queries and keys share their sines and cosines, and keys go straight to the cache.
fn rope_append() -> Rule {
    let pattern = "?mixed = (attention ?scores ?turned ?next), ?turned = (rope ?rope ?q),
                   ?next = (kv-append ?cache (quantize ?to (rope ?rope ?k)) (quantize ?to ?v))";
    Rule::new("rope-append", [pattern], |m| {
        let &Op::Rope(rope) = m.op("rope") else { return vec![] };
        m.fuse(Op::RopeAppend(RopeAppend { query: None, norm: None, rope }), "q k v cache", "turned next")
    })
}

fn qk_norm() -> Rule {
    let pattern = "?both = (rope-append ?op (rms-norm ?norm ?q ?qw) (rms-norm ?norm ?k ?kw) ?v ?cache)";
    Rule::new("qk-norm", [pattern], |m| match (m.op("op"), m.op("norm")) {
        (&Op::RopeAppend(op @ RopeAppend { query: None, .. }), &Op::RmsNorm(norm)) => {
            m.fuse(Op::RopeAppend(RopeAppend { norm: Some(norm), ..op }), "q k v cache qw kw", "both")
        }
        _ => vec![],
    })
}

/// Queries are read where their projection left them, between the gates.
fn query_slice() -> Rule {
    let pattern = |weights| format!("?both = (rope-append ?op (slice ?columns ?q) ?k ?v ?cache {weights})");
    Rule::new("query-slice", ["", "?qw ?kw"].map(pattern), |m| match (m.op("op"), m.op("columns")) {
        (&Op::RopeAppend(op @ RopeAppend { query: None, .. }), &Op::Slice(columns)) => {
            m.fuse(Op::RopeAppend(RopeAppend { query: Some(columns), ..op }), "q k v cache qw kw", "both")
        }
        _ => vec![],
    })
}

fn attention_gate() -> Rule {
    Rule::new(
        "attention-gate",
        product("", "(attention ?scores ?q ?cache)", "(sigmoid (slice ?columns ?gate))"),
        |m| {
            let (&Op::Slice(columns), &Op::Attention(scores)) = (m.op("columns"), m.op("scores")) else {
                return vec![];
            };
            m.fuse(
                Op::FusedAttention(FusedAttention { gate: Some(columns), scores, to: Format::F32 }),
                "q cache gate",
                "y",
            )
        },
    )
}

fn attention_quantize() -> Rule {
    Rule::new("attention-quantize", QUANTIZE, |m| {
        round_in_producer(m, |producer, to| match *producer {
            Op::Attention(scores) => Some(Op::FusedAttention(FusedAttention { gate: None, scores, to })),
            Op::FusedAttention(op) => Some(Op::FusedAttention(FusedAttention { to, ..op })),
            _ => None,
        })
    })
}

/// Everything between DeltaNet's projections is local to one key head.
fn gated_delta() -> Rule {
    let mixer = "?conv = (conv ?qkv ?filter ?history), ?mixed = (silu (get0 ?conv)), ?next_history = (get1 ?conv),
                 ?rule = (delta-rule (l2-norm ?l2 (slice ?q ?mixed)) (l2-norm ?l2 (slice ?k ?mixed)) (slice ?v ?mixed)
                                     (decay ?a ?a_log ?bias) (sigmoid ?b) ?state),
                 ?next_state = (get1 ?rule),";
    Rule::new("gated-delta", product(mixer, "(rms-norm ?norm (get0 ?rule) ?w)", "(silu ?z)"), |m| {
        let (&Op::L2Norm(l2), &Op::RmsNorm(norm)) = (m.op("l2"), m.op("norm")) else { return vec![] };
        let [channels, values] = ["qkv", "z"].map(|x| m.ty(m.class(x)).width());
        if ["q", "k", "v"].map(|slice| m.op(slice).clone())
            != GatedDelta::columns(channels, values).map(Op::Slice)
        {
            return vec![];
        }
        let op = Op::GatedDelta(GatedDelta { l2, norm, to: Format::F32 });
        m.fuse(op, "qkv filter history a a_log bias b state z w", "y next_history next_state")
    })
}

fn delta_quantize() -> Rule {
    Rule::new("delta-quantize", QUANTIZE, |m| {
        round_in_producer(m, |producer, to| match *producer {
            Op::GatedDelta(op) => Some(Op::GatedDelta(GatedDelta { to, ..op })),
            _ => None,
        })
    })
}

/// Each expert's gate and up are interleaved as a dense MLP's are.
fn expert_swiglu() -> Rule {
    let patterns = product("", "(silu (expert-linear ?x ?gate ?routes))", "(expert-linear ?x ?up ?routes)");
    Rule::new("expert-swiglu", patterns, |m| {
        m.fuse(Op::ExpertSwiglu { to: Format::F32 }, "x gate up routes", "y")
    })
}

/// The routed experts and the shared one join the residual stream in one pass.
fn combine_shared() -> Rule {
    let pattern = "?y = (add ?residual (add (combine ?results ?routes) (mul-rows ?shared (sigmoid ?gate))))";
    Rule::new("combine-shared", [pattern], |m| {
        m.fuse(Op::FusedCombine, "results routes shared gate residual", "y")
    })
}

fn layer_norm_bias() -> Rule {
    Rule::new("layer-norm-bias", ["?y = (bias (layer-norm ?norm ?x ?w) ?bias)"], |m| {
        let &Op::LayerNorm { eps } = m.op("norm") else { return vec![] };
        m.fuse(Op::FusedLayerNorm { eps, to: Format::F32 }, "x w bias", "y")
    })
}

/// Linears that share their input gain more from being merged, so they keep their biases apart.
fn matmul_bias() -> Rule {
    Rule::new("matmul-bias", ["?y = (bias (linear ?x ?w) ?bias)"], |m| {
        let reads_x = |a: &&Application| a.op == Op::Linear && a.inputs[0] == m.class("x");
        if m.all_ops().iter().filter(reads_x).count() > 1 {
            return vec![];
        }
        m.fuse(Op::Matmul(Matmul { epilogue: Epilogue::Bias, to: Format::F32 }), "x w bias", "y")
    })
}

fn bias_add() -> Rule {
    Rule::new("bias-add", ["?sum = (add ?residual (matmul ?op ?x ?w ?bias))"], |m| match m.op("op") {
        &Op::Matmul(op @ Matmul { epilogue: Epilogue::Bias, .. }) => {
            m.fuse(Op::Matmul(Matmul { epilogue: Epilogue::BiasAdd, ..op }), "x w residual bias", "sum")
        }
        _ => vec![],
    })
}

fn bias_gelu() -> Rule {
    Rule::new("bias-gelu", ["?y = (gelu ?gelu (matmul ?op ?x ?w ?bias))"], |m| {
        match (m.op("op"), m.op("gelu")) {
            (&Op::Matmul(op @ Matmul { epilogue: Epilogue::Bias, .. }), &Op::Gelu { tanh }) => {
                m.fuse(Op::Matmul(Matmul { epilogue: Epilogue::BiasGelu { tanh }, ..op }), "x w bias", "y")
            }
            _ => vec![],
        }
    })
}

/// Spells the pattern `?y = a * b` in both orders, after the clauses of `context`.
fn product(context: &str, a: &str, b: &str) -> [String; 2] {
    [(a, b), (b, a)].map(|(a, b)| format!("{context} ?y = (mul {a} {b})"))
}

const QUANTIZE: [&str; 2] = ["?y = (quantize ?to ?x)", "?y = (quantize ?to ?x ?scale)"];

/// Moves a matched `quantize` into each op whose last activation it rounds, as `rounding` rewrites it.
fn round_in_producer(m: &Match, rounding: fn(&Op, Format) -> Option<Op>) -> Vec<Proposal> {
    let &Op::Quantize { to } = m.op("to") else { return vec![] };
    let absorb = |mut producer: Application| {
        let last = producer.results.iter_mut().rfind(|result| !m.ty(**result).is_state())?;
        if *last != m.class("x") {
            return None;
        }
        *last = m.class("y");
        producer.inputs.extend(m.classes("scale"));
        let fused = Application { op: rounding(&producer.op, to)?, ..producer };
        Some(Proposal { fused, grown_from: Some(producer.op) })
    };
    m.all_ops().into_iter().filter_map(absorb).collect()
}
