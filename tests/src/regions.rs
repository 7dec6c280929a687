//! Small graphs of plain ops, for testing rules and kernels, and a script of steps to run them on.

use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::{
    Builder, Format, GatedDelta, L2Norm, Module, Op, RmsNorm, Rope, STEP, Scores, Slice, Type, Value,
};
use rand::RngExt;

use crate::random::{self, IDENTITY, RandomWeights};
use crate::runners::{Runner, VOCABULARY};

pub fn region(body: impl FnOnce(&mut Builder) -> Vec<Value>) -> Module {
    let mut module = Module::default();
    module.define(STEP, body).unwrap();
    module
}

pub fn input(b: &mut Builder, width: usize) -> Value {
    b.param(Type::rows(width))
}

/// `x` as a linear sees it, after the quantization pass has rounded it.
pub fn rounded(b: &mut Builder, x: Value) -> Value {
    b.linear(IDENTITY, x, b.width(x))
}

pub fn norm(eps: f64, offset: f64) -> RmsNorm {
    RmsNorm { eps: eps.into(), offset: offset.into() }
}

/// The elementwise ops and the norm that only other families' definitions use.
pub fn foreign_ops(b: &mut Builder) -> Vec<Value> {
    let x = input(b, 1344);
    let large = b.op(Op::Scale { factor: 3.0.into() }, &[x]);
    let offset = b.weight("offset", &[1344]);
    let shifted = b.op(Op::Bias, &[large, offset]);
    let [whole, head] = [1344, 48].map(|len| b.weight(&format!("norm{len}"), &[len]));
    vec![
        b.op(Op::Gelu { tanh: false }, &[large]),
        b.op(Op::Gelu { tanh: true }, &[large]),
        b.op(Op::SoftCap { limit: 5.0.into() }, &[large]),
        b.op(Op::LayerNorm { eps: 1e-5.into() }, &[shifted, whole]),
        b.op(Op::LayerNorm { eps: 0.1.into() }, &[shifted, head]),
    ]
}

pub fn swiglu(b: &mut Builder, [x, y]: [Value; 2], width: usize) -> Value {
    let gate = b.linear("gate", x, width);
    let gate = b.silu(gate);
    let up = b.linear("up", y, width);
    b.mul(up, gate)
}

#[derive(Clone, Copy)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    pub rotary: usize,
    /// The first theta is for the queries, and the second for the keys.
    pub thetas: [f64; 2],
    pub norms: Option<[RmsNorm; 2]>,
    /// How many query columns alternate with as many of the gate, and the gate's function.
    pub gate: Option<(usize, fn() -> Op)>,
    pub scores: Scores,
}

impl Attention {
    pub const LLAMA: Self = Self {
        heads: 6,
        kv_heads: 2,
        dim: 48,
        rotary: 48,
        thetas: [1e5; 2],
        norms: None,
        gate: None,
        scores: Scores { window: None, scale: None, cap: None },
    };

    pub fn qwen(heads: usize, kv_heads: usize, dim: usize) -> Self {
        let norms = Some([norm(1e-6, 1.0); 2]);
        let gate = Some((dim, (|| Op::Sigmoid) as fn() -> Op));
        Self { heads, kv_heads, dim, rotary: dim / 4, thetas: [1e7; 2], norms, gate, ..Self::LLAMA }
    }

    /// Heads whose scores have every attribute. The cap is low enough to bite.
    pub fn sliding(window: usize) -> Self {
        let scores = Scores { window: Some(window), scale: Some(0.2.into()), cap: Some(1.5.into()) };
        Self { scores, ..Self::LLAMA }
    }

    pub fn build(self, b: &mut Builder) -> Value {
        let Self { heads, kv_heads, dim, rotary, .. } = self;
        let projected = input(b, heads * dim * if self.gate.is_some() { 2 } else { 1 });
        let [k, v] = [(); 2].map(|()| input(b, kv_heads * dim));
        let part = |b: &mut Builder, index: usize, len: usize| {
            b.slice(projected, Slice { start: index * len, len, period: 2 * len })
        };
        let q = self.gate.map_or(projected, |(len, _)| part(b, 0, len));
        let [q, k] = [(0, "q", q), (1, "k", k)].map(|(index, name, x)| {
            let x = self.norms.map_or(x, |norms| b.rms_norm(name, x, dim, norms[index]));
            b.rope(x, Rope { dim, rotary, theta: self.thetas[index].into(), scaling: None, axes: None })
        });
        let cache = b.param(Type::Kv { format: Format::F32, heads: kv_heads, dim });
        let cache = b.op(Op::KvAppend, &[cache, k, v]);
        b.keep(cache);
        let mixed = b.op(Op::Attention(self.scores), &[q, cache]);
        self.gate.map_or(mixed, |(len, function)| {
            let gate = part(b, 1, len);
            let gate = b.op(function(), &[gate]);
            b.mul(mixed, gate)
        })
    }
}

#[derive(Clone, Copy)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub taps: usize,
    pub keys_come_first: bool,
}

impl DeltaNet {
    pub const SMALL: Self =
        Self { key_heads: 2, heads: 6, key_dim: 32, value_dim: 48, taps: 3, keys_come_first: false };

    /// Returns the mixer's result, and the convolution's.
    pub fn build(self, b: &mut Builder) -> [Value; 2] {
        let Self { key_heads, heads, key_dim, value_dim, taps, .. } = self;
        let channels = 2 * key_heads * key_dim + heads * value_dim;
        let [qkv, z, a, beta] = [channels, heads * value_dim, heads, heads].map(|width| input(b, width));
        let filter = b.weight("filter", &[channels, 1, taps]);
        let history = b.param(Type::Conv { channels, taps });
        let [convolved, history] = b.apply(Op::Conv, &[qkv, filter, history]);
        let mixed = b.silu(convolved);
        let [q, k, v] =
            GatedDelta::columns(channels, heads * value_dim).map(|columns| b.slice(mixed, columns));
        let [q, k] = if self.keys_come_first { [k, q] } else { [q, k] };
        let [q, k] = [q, k].map(|x| b.op(Op::L2Norm(L2Norm { dim: key_dim, eps: 1e-6.into() }), &[x]));
        let [a_log, bias] = ["a_log", "bias"].map(|name| b.weight(name, &[heads]));
        let decay = b.op(Op::Decay, &[a, a_log, bias]);
        let beta = b.sigmoid(beta);
        let state = b.param(Type::Recurrent { heads, key_dim, value_dim });
        let [out, state] = b.apply(Op::DeltaRule, &[q, k, v, decay, beta, state]);
        for state in [history, state] {
            b.keep(state);
        }
        let out = b.rms_norm("norm", out, value_dim, norm(1e-6, 0.0));
        let gate = b.silu(z);
        [b.mul(out, gate), convolved]
    }
}

/// Row counts, and whether each step is a tree. They meet both buckets, every register tile, trees
/// that cross a page's end, and more pages than attention has splits.
pub const SCRIPT: [(usize, bool); 13] = [
    (3, true),
    (1, false),
    (7, false),
    (41, false),
    (64, true),
    (2, false),
    (8, true),
    (131, false),
    (13, false),
    (45, true),
    (70, false),
    (5, true),
    (1, false),
];

/// Runs the same random steps on any runner of `module`, and returns each result's rows.
pub fn play(module: &Module, runner: &mut dyn Runner, script: &[(usize, bool)]) -> Vec<Rows> {
    let entry = module.function(STEP).unwrap();
    let inputs: Vec<Type> =
        entry.types(&entry.params).into_iter().filter(|ty| matches!(ty, Type::Rows { .. })).collect();
    let mut source = random::seeded("script");
    let mut committed = 0;
    let mut all = Vec::<Rows>::new();
    for &(rows, is_tree) in script {
        let step = random::step(&mut source, committed, rows, is_tree, VOCABULARY);
        let inputs: Vec<Rows> = inputs.iter().map(|ty| random::rows(&mut source, rows, ty.width())).collect();
        let results = runner.step(&step, &inputs);
        all.resize(results.len(), vec![]);
        for (all, rows) in all.iter_mut().zip(results) {
            all.extend(rows);
        }
        let accepted = if is_tree { source.random_range(rows / 2..rows) } else { rows - 1 };
        if is_tree {
            runner.commit(&step, accepted);
        }
        committed += step.lineage(accepted).count();
    }
    all
}

pub fn interpret(module: &Module, script: &[(usize, bool)]) -> Vec<Rows> {
    play(
        module,
        &mut Interpreter::new(module, module.function(STEP).unwrap(), &RandomWeights).unwrap(),
        script,
    )
}
