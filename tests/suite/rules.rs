//! Each rule where it fires and where it declines. A rule counts as firing if taking it away
//! changes the result.

use eitri::passes::fuse::{Rule, fuse, rules};
use eitri::passes::quantize::{Recipe, quantize};
use eitri_ir::{Builder, Format, Module, Op, Rope, Type, Value, gpu};
use eitri_kernels_gen::Target;
use eitri_tests::compare::assert_same_bits;
use eitri_tests::fixtures::{DEFAULT, W4A4, options};
use eitri_tests::regions::{Attention, DeltaNet, input, interpret, norm, region, rounded, swiglu};

fn cpu() -> Target {
    options(DEFAULT).target
}

/// Every target and precision must agree on the answer, and fusion must change no bit.
fn fires(rule: &str, definition: &Module) -> bool {
    let mut others = rules();
    others.retain(|other| other.name != rule);
    assert_eq!(others.len() + 1, rules().len(), "there is no rule {rule}");
    let cases =
        [(cpu(), DEFAULT), (cpu(), W4A4), (Target::Gpu(gpu::THOR), W4A4), (Target::Gpu(gpu::SM80), W4A4)];
    let answers = cases.map(|(target, precision)| {
        let sixteen = if target == cpu() { Format::F16 } else { Format::Bf16 };
        let plain = Recipe { sixteen, ..Recipe::uniform(precision) }.apply(definition).unwrap();
        let fused = |rules: &[Rule]| fuse(&plain, rules, target).unwrap();
        let all = fused(&rules());
        let script = [(5, false), (4, true), (2, false)];
        for (actual, expected) in interpret(&all.module, &script).iter().zip(interpret(&plain, &script)) {
            assert_same_bits(actual, &expected, rule);
        }
        let has_fired = all.module != fused(&others).module;
        let mut ops = all.module.functions[0].nodes.iter().map(|node| &node.op);
        let is_credited = ops.any(|op| all.fusions.get(op).is_some_and(|names| names.contains(&rule)));
        assert_eq!(is_credited, has_fired, "the record of {rule} on {target:?}");
        has_fired
    });
    assert_eq!(answers, [answers[0]; 4]);
    answers[0]
}

/// `build` makes the region that the rule is for if it is given `true`, or else a near miss.
macro_rules! rule_tests {
    ($($rule:ident: $build:expr;)*) => {
        $(mod $rule {
            use super::*;

            fn fires_on(fits: bool) -> bool {
                let build: fn(&mut Builder, bool) -> Vec<Value> = $build;
                fires(&stringify!($rule).replace('_', "-"), &region(|b| build(b, fits)))
            }

            #[test]
            fn it_fires() {
                assert!(fires_on(true));
            }

            #[test]
            fn it_declines() {
                assert!(!fires_on(false));
            }
        })*

        #[test]
        fn every_rule_is_tested() {
            let names: Vec<String> = rules().iter().map(|rule| rule.name.replace('-', "_")).collect();
            assert_eq!(names, [$(stringify!($rule)),*]);
        }
    };
}

/// The rounding of `x`, or in a near miss of something made from it.
fn then_round(b: &mut Builder, x: Value, fits: bool) -> Vec<Value> {
    let x = if fits { x } else { b.sigmoid(x) };
    vec![rounded(b, x)]
}

/// One input twice, or in a near miss two.
fn two_inputs(b: &mut Builder, fits: bool) -> [Value; 2] {
    let x = input(b, 64);
    [x, if fits { x } else { input(b, 64) }]
}

/// `x` with only the bits that f16 has.
fn halved(b: &mut Builder, x: Value) -> Value {
    let rounded = b.op(Op::Quantize { to: Format::F16 }, &[x]);
    b.op(Op::Widen, &[rounded])
}

fn affine(b: &mut Builder, x: Value) -> Value {
    let product = b.linear("affine", x, 64);
    b.bias("affine", product)
}

fn qwen() -> Attention {
    Attention::qwen(4, 2, 32)
}

/// The routes of three of five experts.
fn routes(b: &mut Builder) -> Value {
    let logits = input(b, 5);
    b.op(Op::Route { chosen: 3 }, &[logits])
}

rule_tests! {
    add_norm: |b, fits| {
        let both = two_inputs(b, false);
        let x = b.op(if fits { Op::Add } else { Op::Mul }, &both);
        vec![x, b.rms_norm("norm", x, 64, norm(1e-6, 0.0))]
    };
    norm_quantize: |b, fits| {
        let x = input(b, 64);
        let y = b.rms_norm("norm", x, 64, norm(1e-6, 0.0));
        then_round(b, y, fits)
    };
    merge_linears: |b, fits| {
        let [x, y] = two_inputs(b, fits);
        vec![b.linear("a", x, 32), b.linear("b", y, 6)]
    };
    matmul_halves: |b, fits| {
        let x = input(b, 64);
        let [first, second] = ["a", "b"].map(|name| b.linear(name, x, 32));
        vec![halved(b, first), if fits { halved(b, second) } else { second }]
    };
    matmul_add: |b, fits| {
        let [x, residual] = two_inputs(b, false);
        let y = b.linear("a", x, 64);
        vec![b.op(if fits { Op::Add } else { Op::Mul }, &[residual, y])]
    };
    swiglu: |b, fits| {
        let inputs = two_inputs(b, fits);
        vec![swiglu(b, inputs, 48)]
    };
    matmul_quantize: |b, fits| {
        let inputs = two_inputs(b, true);
        let y = swiglu(b, inputs, 64);
        then_round(b, y, fits)
    };
    head_top_k: |b, fits| {
        let x = input(b, 64);
        let x = b.op(Op::Pick, &[x]);
        let logits = b.linear("head", x, 100);
        let ranked = if fits { logits } else { b.silu(logits) };
        vec![logits, b.op(Op::TopK { k: 2 }, &[ranked])]
    };
    rope_append: |b, fits| vec![Attention { thetas: [1e4, if fits { 1e4 } else { 1e5 }], ..Attention::LLAMA }.build(b)];
    qk_norm: |b, fits| vec![Attention { norms: Some([1e-6, if fits { 1e-6 } else { 1e-5 }].map(|eps| norm(eps, 1.0))), ..qwen() }.build(b)];
    // The target has no kernel for a slice that cuts heads in two.
    query_slice: |b, fits| vec![Attention { gate: Some((if fits { 32 } else { 16 }, || Op::Sigmoid)), ..qwen() }.build(b)];
    attention_gate: |b, fits| vec![Attention { gate: Some((32, if fits { || Op::Sigmoid } else { || Op::Silu })), ..qwen() }.build(b)];
    attention_quantize: |b, fits| {
        // A CPU rounds only heads of whole groups as it makes them.
        let y = Attention::qwen(2, 1, 64).build(b);
        then_round(b, y, fits)
    };
    gated_delta: |b, fits| vec![DeltaNet { keys_come_first: !fits, ..DeltaNet::SMALL }.build(b)[0]];
    delta_quantize: |b, fits| {
        // A GPU rounds only rows whose width is a multiple of 64, and a CPU only such heads.
        let [y, _] = DeltaNet { heads: 4, value_dim: 64, ..DeltaNet::SMALL }.build(b);
        then_round(b, y, fits)
    };
    read_halves: |b, fits| {
        let [q, k, v] = [(); 3].map(|()| input(b, 64));
        let [q, k] = [q, k].map(|x| b.rope(x, Rope { dim: 32, rotary: 32, theta: 1e4.into(), scaling: None, axes: None }));
        let v = halved(b, v);
        let v = if fits { v } else { b.sigmoid(v) };
        let cache = b.param(Type::Kv { format: Format::F32, heads: 2, dim: 32 });
        let cache = b.op(Op::KvAppend, &[cache, k, v]);
        b.keep(cache);
        vec![b.attention(q, cache)]
    };
    expert_swiglu: |b, fits| {
        let x = input(b, 64);
        let gate_routes = routes(b);
        let up_routes = if fits { gate_routes } else { routes(b) };
        let gate = b.expert_linear("gate.*", x, gate_routes, [32, 64]);
        let up = b.expert_linear("up.*", x, up_routes, [32, 64]);
        let gate = b.silu(gate);
        vec![b.mul(up, gate)]
    };
    combine_shared: |b, fits| {
        let [results, shared, gate, residual] = [96, 32, 1, 32].map(|width| input(b, width));
        let routes = routes(b);
        let routed = b.op(Op::Combine, &[results, routes]);
        let gate = if fits { b.sigmoid(gate) } else { b.silu(gate) };
        let shared = b.op(Op::MulRows, &[shared, gate]);
        let sum = b.add(routed, shared);
        vec![b.add(residual, sum)]
    };
    layer_norm_bias: |b, fits| {
        let x = input(b, 64);
        let weight = b.weight("norm.weight", &[64]);
        let normed = b.op(Op::LayerNorm { eps: 1e-6.into() }, &[x, weight]);
        let normed = if fits { normed } else { b.silu(normed) };
        vec![b.bias("norm", normed)]
    };
    matmul_bias: |b, fits| {
        let [x, y] = two_inputs(b, !fits);
        vec![affine(b, x), b.linear("other", y, 32)]
    };
    bias_add: |b, fits| {
        let [x, residual] = two_inputs(b, false);
        let y = affine(b, x);
        vec![b.op(if fits { Op::Add } else { Op::Mul }, &[residual, y])]
    };
    bias_gelu: |b, fits| {
        let x = input(b, 64);
        let y = affine(b, x);
        vec![b.op(if fits { Op::Gelu { tanh: true } } else { Op::Silu }, &[y])]
    };
}

#[test]
fn a_state_is_never_updated_twice() {
    assert!(!fires("gated-delta", &region(|b| DeltaNet::SMALL.build(b).into())));
}

#[test]
fn a_fusion_that_would_repeat_work_loses_on_cost() {
    let unrounded_is_needed_too = region(|b| {
        let x = input(b, 1024);
        let y = b.linear("wide", x, 256);
        vec![y, rounded(b, y)]
    });
    assert!(!fires("matmul-quantize", &unrounded_is_needed_too));
}

/// The gate of a SwiGLU is a result too. Fusing reads the gate's weights twice and saves a launch.
/// So it pays only on a target where a launch costs more than reading those weights.
#[test]
fn the_best_program_differs_by_target() {
    let program = |target: Target, gate_kilobytes: usize| {
        const DEPTH: usize = 4096;
        // NVFP4 takes 4.5 bits a weight.
        let width = (gate_kilobytes * 1000 * 16 / 9 / DEPTH).next_multiple_of(16);
        let definition = region(|b| {
            let x = input(b, DEPTH);
            let gate = b.linear("gate", x, width);
            let up = b.linear("up", x, width);
            let activated = b.silu(gate);
            vec![gate, b.mul(activated, up)]
        });
        let fused = fuse(&quantize(&definition, W4A4), &rules(), target).unwrap().module;
        let launched = fused.functions[0].nodes.iter().filter(|node| !node.op.is_leaf());
        launched.map(|node| node.op.name()).collect::<Vec<_>>().join(" ")
    };
    let merged = "quantize matmul silu mul";
    let swiglu = "quantize linear matmul";
    // A launch is worth 64 kB on a CPU, 460 kB on Orin and 780 kB on Thor.
    let targets = [cpu(), Target::Gpu(gpu::SM80), Target::Gpu(gpu::THOR)];
    assert_eq!(targets.map(|target| program(target, 300)), [merged, swiglu, swiglu]);
    assert_eq!(targets.map(|target| program(target, 3000)), [merged; 3]);
}

/// In a sparse layer with 16-bit weights, the router and the shared expert have one input and one format.
#[test]
fn the_linears_that_no_swiglu_takes_are_merged_beside_it() {
    let definition = region(|b| {
        let x = input(b, 64);
        vec![swiglu(b, [x; 2], 48), b.linear("a", x, 32), b.linear("b", x, 1)]
    });
    let module = eitri::optimise(&definition, options(DEFAULT)).unwrap();
    let launched = module.functions[0].nodes.iter().filter(|node| !node.op.is_leaf());
    assert_eq!(launched.map(|node| node.op.name()).collect::<Vec<_>>(), ["quantize", "matmul", "matmul"]);
}
