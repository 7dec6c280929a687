//! Each CPU kernel against the interpreter, on random inputs, in ragged chains and trees.
//!
//! A region runs unfused and fused, on each instruction set. All must agree bit for bit, and with
//! the interpreter up to the order of sums.

use eitri::passes::quantize::Precision;
use eitri::{Options, WeightSource};
use eitri_ir::interp::{Interpreter, Rows};
use eitri_ir::number::{BLOCK, GROUP};
use eitri_ir::step::{Step, Top};
use eitri_ir::{Format, L2Norm, Module, Op, Rope, Slice, Type};
use eitri_tests::compare::{assert_same_bits, assert_within, errors, max_error};
use eitri_tests::fixtures::{self, DEFAULT, Golden, SIXTEEN, W4A4, W4A16, W8A8};
use eitri_tests::models;
use eitri_tests::properties::{kernels_are_right, snapshots_hold_their_rows};
use eitri_tests::random::RandomWeights;
use eitri_tests::regions::{
    Attention, DeltaNet, SCRIPT, foreign_ops, input, interpret, norm, play, region, rounded, swiglu,
};
use eitri_tests::runners::{Compiled, Runner, VOCABULARY, runnable_isas};

const ALL: [Precision; 6] =
    [DEFAULT, W4A4, W4A16, W8A8, SIXTEEN, Precision { activations: Format::Bf16, ..SIXTEEN }];

/// Where a computed value is then rounded, a last-bit difference now and then flips the rounding. So a
/// few numbers may exceed the usual error, though only by what one flip can explain.
#[derive(Clone, Copy)]
struct Tolerance {
    usual: f32,
    outlier_share: f32,
    /// An outlier may be off by this much, besides any flip of its own rounding.
    outlier: f32,
    is_rounded: bool,
}

const TIGHT: Tolerance = Tolerance { usual: 5e-5, outlier_share: 0.0, outlier: 5e-5, is_rounded: false };
const ROUNDED: Tolerance = Tolerance { outlier_share: 0.01, is_rounded: true, ..TIGHT };
/// A flipped key moves all that attends to it, a little.
const CACHED: Tolerance = Tolerance { usual: 5e-3, outlier_share: 0.002, outlier: 0.06, is_rounded: false };

/// Returns the widest gap between neighbouring numbers of a format, as a share of their block's largest.
fn widest_gap(format: Format) -> f32 {
    match format {
        Format::Nvfp4 => 2.0 / 6.0,
        Format::Fp8 | Format::BlockFp8 | Format::E4m3 => 1.0 / 8.0,
        Format::Int8 | Format::Int8x64 | Format::Bf16 => 1.0 / 127.0,
        Format::F16 => 1.0 / 1024.0,
        Format::F32 => 0.0,
    }
}

impl Tolerance {
    #[track_caller]
    fn assert_met(self, actual: &Rows, expected: &Rows, format: Format, what: &str) {
        let all = errors(actual, expected);
        let share = all.iter().filter(|&&error| error > self.usual).count() as f32 / all.len() as f32;
        assert!(share <= self.outlier_share, "{what}: {share} of the numbers are off");

        let gap = if self.is_rounded { widest_gap(format) } else { 0.0 };
        let is_grouped = format == Format::Int8 && expected[0].len().is_multiple_of(GROUP);
        let blocks = |rows: &Rows| -> Rows {
            rows.iter()
                .flat_map(|row| row.chunks(if is_grouped { GROUP } else { BLOCK }))
                .map(<[f32]>::to_vec)
                .collect()
        };
        for (actual, expected) in blocks(actual).into_iter().zip(blocks(expected)) {
            let largest = actual.iter().chain(&expected).fold(0.0, |largest, x| x.abs().max(largest));
            let error = max_error(&vec![actual], &vec![expected]);
            assert!(error <= self.outlier + gap * largest, "{what}: off by {error} beside {largest}");
        }
    }
}

fn check(definition: &Module, precision: Precision, kernels: &str, tolerance: Tolerance) {
    let optimise =
        |fuse| eitri::optimise(definition, Options { fuse, ..fixtures::options(precision) }).unwrap();
    let modules = [optimise(false), optimise(true)];
    let ops: Vec<&str> =
        modules.iter().flat_map(|module| &module.functions[0].nodes).map(|node| node.op.name()).collect();
    assert!(kernels.split(' ').all(|kernel| ops.contains(&kernel)), "{kernels} are not all in {ops:?}");

    let runs = modules.iter().flat_map(|module| runnable_isas().into_iter().map(move |isa| (module, isa)));
    let runs: Vec<Vec<Rows>> =
        runs.map(|(module, isa)| play(module, &mut Compiled::of_module(module, isa), &SCRIPT)).collect();
    for (index, expected) in interpret(&modules[0], &SCRIPT).iter().enumerate() {
        let what = format!("result {index} of {kernels} with {precision}");
        for run in runs.iter() {
            assert_same_bits(&run[index], &runs[0][index], &what);
        }
        tolerance.assert_met(&runs[0][index], expected, precision.activations, &what);
    }
}

#[test]
fn elementwise() {
    let module = region(|b| {
        let tokens = b.param(Type::Tokens);
        let table = b.weight("table", &[VOCABULARY as usize, 80]);
        let [x, y] = [96, 96].map(|width| input(b, width));
        let narrow = input(b, 6);
        let [a_log, bias] = ["a_log", "bias"].map(|name| b.weight(name, &[6]));
        let embedded = b.op(Op::Embed, &[tokens, table]);
        vec![
            b.add(x, y),
            b.mul(x, y),
            b.silu(x),
            b.sigmoid(narrow),
            b.op(Op::Decay, &[narrow, a_log, bias]),
            b.op(Op::Concat, &[embedded, x]),
            b.slice(x, Slice { start: 16, len: 32, period: 48 }),
            b.op(Op::Pick, &[y]),
        ]
    });
    check(&module, DEFAULT, "embed add mul silu sigmoid decay concat slice pick", TIGHT);
}

#[test]
fn the_ops_of_other_families() {
    check(&region(foreign_ops), DEFAULT, "gelu scale soft-cap layer-norm", TIGHT);
}

#[test]
fn activation_functions_hold_at_the_extremes() {
    let module = region(|b| {
        let x = input(b, 16);
        let [a_log, bias] = ["a_log", "bias"].map(|name| b.weight(name, &[16]));
        let mut results = vec![b.silu(x), b.sigmoid(x), b.op(Op::Decay, &[x, a_log, bias])];
        for op in [Op::Gelu { tanh: false }, Op::Gelu { tanh: true }, Op::SoftCap { limit: 30.0.into() }] {
            results.push(b.op(op, &[x]));
        }
        results
    });
    let magnitudes = [0.0, 1e-30, 0.3, 17.0, 86.9, 88.8, 200.0, 1e4];
    let step = Step::chain(0, &[0], false);
    let inputs = [vec![[magnitudes, magnitudes.map(|x| -x)].concat()]];
    let mut interpreter = Interpreter::new(&module, &module.functions[0], &RandomWeights).unwrap();
    let actual = Compiled::of_module(&module, runnable_isas()[0]).step(&step, &inputs);
    for (actual, expected) in actual.iter().zip(interpreter.step(&step, &inputs)) {
        assert_within(actual, &expected, 1e-5, "a function");
    }
}

/// The golden vectors sit on the ties, zeros and limits that random inputs miss.
#[test]
fn nvfp4_rounding_matches_modelopt() {
    let golden = Golden::open("quant");
    let definition = region(|b| {
        let x = input(b, 16);
        vec![rounded(b, x)]
    });
    let module = eitri::optimise(&definition, fixtures::options(W4A4)).unwrap();
    for isa in runnable_isas() {
        let mut compiled = Compiled::of_module(&module, isa);
        for case in ["ties", "scale_ties", "zeros", "saturation", "subnormal_scales"] {
            let [input, expected] =
                ["input", "modelopt.decoded"].map(|field| golden.rows(&format!("nvfp4.{case}.{field}")));
            let actual = compiled.step(&Step::chain(0, &vec![0; input.len()], false), &[input]).remove(0);
            let mut pairs = actual.iter().flatten().zip(expected.iter().flatten());
            assert!(
                pairs.all(|(actual, expected)| (actual - expected).abs() <= expected.abs() * 1e-6),
                "{case}: {actual:?}"
            );
        }
    }
}

#[test]
fn norms() {
    let module = region(|b| {
        let [x, y] = [5120; 2].map(|width| input(b, width));
        let sum = b.add(x, y);
        let l2 = Op::L2Norm(L2Norm { dim: 128, eps: 1e-6.into() });
        vec![
            sum,
            b.rms_norm("whole", sum, 5120, norm(1e-6, 1.0)),
            b.rms_norm("head", x, 256, norm(0.1, 0.0)),
            b.op(l2, &[y]),
        ]
    });
    check(&module, DEFAULT, "rms-norm l2-norm fused-norm", TIGHT);
}

#[test]
fn norms_that_round() {
    let module = region(|b| {
        let [x, y] = [208; 2].map(|width| input(b, width));
        let sum = b.add(x, y);
        let normed = [sum, x].map(|x| b.rms_norm("norm", x, 208, norm(1e-6, 1.0)));
        vec![sum, rounded(b, normed[0]), rounded(b, normed[1])]
    });
    for precision in ALL {
        check(&module, precision, "fused-norm quantize", ROUNDED);
    }
}

#[test]
fn linears_alone_and_merged() {
    let module = region(|b| {
        let [x, deep] = [272, 5120].map(|width| input(b, width));
        vec![b.linear("a", x, 200), b.linear("b", x, 6), b.linear("c", x, 48), b.linear("d", deep, 70)]
    });
    let heads = [DEFAULT, W4A16].map(|precision| Precision { weights: Format::Int8, ..precision });
    let blocks = Precision { weights: Format::BlockFp8, ..W4A16 };
    for precision in ALL.into_iter().chain(heads).chain([blocks]) {
        check(&module, precision, "quantize linear matmul", TIGHT);
    }
}

#[test]
fn matmul_epilogues() {
    let module = region(|b| {
        let [x, y, z] = [96; 3].map(|width| input(b, width));
        let unrounded = swiglu(b, [x; 2], 40);
        let gated = swiglu(b, [y; 2], 112);
        let plain = b.linear("plain", z, 48);
        vec![unrounded, rounded(b, gated), rounded(b, plain)]
    });
    for precision in ALL {
        check(&module, precision, "matmul", ROUNDED);
    }
}

/// Widths of whole groups make int8 activations `int8x64`. A head of 96 must be rounded by a launch of its own.
#[test]
fn every_op_that_rounds_to_whole_groups() {
    let module = region(|b| {
        let [x, y, z] = [192; 3].map(|width| input(b, width));
        let sum = b.add(x, y);
        let results = [
            b.rms_norm("whole", sum, 192, norm(1e-6, 1.0)),
            b.rms_norm("head", x, 96, norm(1e-6, 1.0)),
            swiglu(b, [y; 2], 320),
            b.linear("plain", z, 576),
            DeltaNet { value_dim: 64, ..DeltaNet::SMALL }.build(b)[0],
        ];
        results.map(|x| rounded(b, x)).into()
    });
    let fused = eitri::optimise(&module, fixtures::options(DEFAULT)).unwrap().to_string();
    assert!(fused.contains("int8x64[") && !fused.contains("int8["), "{fused}");
    check(&module, DEFAULT, "fused-norm matmul gated-delta quantize", ROUNDED);
}

/// A flipped rounding between an expert's two layers moves all of its result, a little.
#[test]
fn experts() {
    let module = region(|b| vec![eitri_tests::experts::block(b, [20, 3], [160, 96])]);
    let of_groups = region(|b| vec![eitri_tests::experts::block(b, [6, 3], [128, 192])]);
    let blocks = Precision { weights: Format::BlockFp8, ..SIXTEEN };
    for (module, precision) in
        [(&module, DEFAULT), (&module, SIXTEEN), (&module, blocks), (&of_groups, DEFAULT)]
    {
        let kernels = "route expert-linear combine mul-rows expert-swiglu fused-combine";
        check(
            module,
            precision,
            kernels,
            Tolerance { usual: 1e-3, outlier: 0.02, outlier_share: 0.002, ..TIGHT },
        );
    }
}

#[test]
fn head_and_top_k() {
    let module = region(|b| {
        let x = input(b, 64);
        let picked = b.op(Op::Pick, &[x]);
        let logits = b.linear("head", picked, 1001);
        vec![logits, b.op(Op::TopK { k: 8 }, &[logits])]
    });
    check(&module, DEFAULT, "linear top-k matmul", TIGHT);
    let fused = eitri::optimise(&module, fixtures::options(DEFAULT)).unwrap();
    let ids = |results: Vec<Rows>| -> Vec<Vec<u32>> {
        results[1].iter().map(|row| Top::from_words(row).tokens.to_vec()).collect()
    };
    assert_eq!(
        ids(play(&fused, &mut Compiled::of_module(&fused, runnable_isas()[0]), &SCRIPT)),
        ids(interpret(&fused, &SCRIPT))
    );
}

#[test]
fn top_k_breaks_ties_by_id_and_survives_nan() {
    let module = region(|b| {
        let x = input(b, 600);
        let picked = b.op(Op::Pick, &[x]);
        vec![b.op(Op::TopK { k: 5 }, &[picked])]
    });
    let mut compiled = Compiled::of_module(&module, runnable_isas()[0]);
    let mut top =
        |logits: Vec<f32>| compiled.step(&Step::chain(0, &[0], true), &[vec![logits]]).remove(0).remove(0);
    let tied = top((0..600).map(|id| if [599, 40, 41, 530].contains(&id) { -1.0 } else { -2.0 }).collect());
    assert_eq!(Top::from_words(&tied).tokens, [40, 41, 530, 599, 0]);
    let broken = top(vec![f32::NAN; 600]);
    assert!(
        Top::from_words(&broken).tokens.iter().all(|&id| id < 600)
            && !Top::from_words(&broken).log_sum_exp.is_finite()
    );
}

const ATTENTION: &str = "rope kv-append attention rope-append";

#[test]
fn attention_with_the_27b_heads() {
    let module = region(|b| vec![Attention::qwen(24, 4, 256).build(b)]);
    for precision in [DEFAULT, W4A4] {
        check(&module, precision, &format!("{ATTENTION} fused-attention"), CACHED);
    }
}

#[test]
fn attention_with_llama_heads() {
    let module = region(|b| vec![Attention::LLAMA.build(b)]);
    for kv in [Format::F16, Format::E4m3] {
        check(&module, Precision { kv, ..DEFAULT }, ATTENTION, CACHED);
    }
}

#[test]
fn attention_over_the_latest_positions() {
    for window in [1, 40, 100] {
        check(&region(|b| vec![Attention::sliding(window).build(b)]), DEFAULT, ATTENTION, CACHED);
    }
}

/// With nothing computed before the cache's rounding, no rounding can flip.
#[test]
fn attention_alone() {
    for (heads, kv_heads, dim) in [(24, 4, 256), (5, 5, 16)] {
        let module = region(|b| {
            let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| input(b, heads * dim));
            let cache = b.param(Type::Kv { format: Format::F32, heads: kv_heads, dim });
            let cache = b.op(Op::KvAppend, &[cache, k, v]);
            b.keep(cache);
            vec![b.attention(q, cache)]
        });
        for precision in [DEFAULT, W4A4] {
            check(&module, precision, "kv-append attention", TIGHT);
        }
    }
}

#[test]
fn rope_holds_at_far_positions() {
    let rope = Rope { dim: 256, rotary: 64, theta: 1e7.into(), scaling: None, axes: None };
    let module = region(|b| {
        let x = input(b, 512);
        vec![b.rope(x, rope)]
    });
    check(&module, DEFAULT, "rope", TIGHT);
    let step = Step::chain(262_100, &[0; 9], false);
    let inputs = [vec![vec![1.0; 512]; 9]];
    let mut interpreter = Interpreter::new(&module, &module.functions[0], &RandomWeights).unwrap();
    let actual = Compiled::of_module(&module, runnable_isas()[0]).step(&step, &inputs);
    assert_within(&actual[0], &interpreter.step(&step, &inputs)[0], 1e-6, "rope");
}

#[test]
fn attention_that_rounds() {
    let module = region(|b| {
        let mixed = Attention::qwen(4, 2, 64).build(b);
        vec![rounded(b, mixed)]
    });
    for precision in ALL {
        check(
            &module,
            precision,
            "fused-attention",
            Tolerance { outlier_share: 0.01, is_rounded: true, ..CACHED },
        );
    }
}

#[test]
fn delta_net_with_the_27b_heads() {
    let shape =
        DeltaNet { key_heads: 16, heads: 48, key_dim: 128, value_dim: 128, taps: 4, ..DeltaNet::SMALL };
    check(
        &region(|b| vec![shape.build(b)[0]]),
        DEFAULT,
        "conv delta-rule gated-delta",
        Tolerance { usual: 1e-3, outlier: 1e-3, ..TIGHT },
    );
}

#[test]
fn delta_net_that_rounds() {
    let module = region(|b| {
        let [mixed, _] = DeltaNet::SMALL.build(b);
        vec![rounded(b, mixed)]
    });
    for precision in ALL {
        check(&module, precision, "gated-delta", ROUNDED);
    }
}

#[test]
fn snapshots_are_taken_inside_a_chain() {
    let definition = region(|b| vec![DeltaNet::SMALL.build(b)[0]]);
    for fuse in [false, true] {
        let module = eitri::optimise(&definition, Options { fuse, ..fixtures::options(DEFAULT) }).unwrap();
        let mut compiled = Compiled::of_module(&module, runnable_isas()[0]);
        for rows in [7, 90] {
            snapshots_hold_their_rows(&module, &mut compiled, rows, 1e-3);
        }
    }
}

#[test]
fn the_checks_of_an_artifact_pass() {
    for (precision, fuse) in [(DEFAULT, false), (W4A4, true), (W8A8, true)] {
        let options = Options { fuse, ..fixtures::options(precision) };
        kernels_are_right(&models::compile(&models::odd_hybrid(), WeightSource::Absent, options), 70, 0);
    }
}
