//! Each GPU kernel against the interpreter.

use eitri::{Options, WeightSource};
use eitri_ir::artifact::ModelInfo;
use eitri_ir::interp::Interpreter;
use eitri_ir::step::{Step, Top};
use eitri_ir::{Format, Module, Op, STEP, Type};
use eitri_tests::api::with;
use eitri_tests::compare::{assert_within, errors};
use eitri_tests::fixtures::{Golden, W4A4, W8A8};
use eitri_tests::models::{compile, odd_hybrid, odd_llama, slice_of_the_27b};
use eitri_tests::properties::{kernels_are_right, snapshots_hold_their_rows};
use eitri_tests::random::RandomWeights;
use eitri_tests::regions::{
    Attention, DeltaNet, SCRIPT, foreign_ops, input, interpret, play, region, rounded,
};
use eitri_tests::runners::{Compiled, Runner};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{Bench, SIXTEEN, W4A16, W8A16};

fn compiled(definition: &Module, options: Options) -> (Module, Compiled) {
    let module = eitri::optimise(definition, options).unwrap();
    let compiled = Compiled::of_module(&module, options.target);
    (module, compiled)
}

/// The kernels run with 70, 41, 16 and 1 rows. Each size of `changes` replaces the 27B's.
fn check_the_27b_with(changes: Value, bench: Bench) {
    let config = with(slice_of_the_27b(), changes);
    kernels_are_right(&compile(&config, WeightSource::Absent, bench.options(W4A4)), 70, bench.seed);
}

/// Every matrix has the hidden size on one side. The next two tests each shrink one side, and so run each
/// of the 27B's sizes as a depth and as a width in a small part of this test's time.
pub fn at_the_27b_dimensions(bench: Bench) {
    check_the_27b_with(json!({}), bench);
}

pub fn with_the_27b_mixers_and_mlp(bench: Bench) {
    check_the_27b_with(json!({ "hidden_size": 128 }), bench);
}

pub fn with_the_27b_hidden_size(bench: Bench) {
    let others = json!({
        "vocab_size": 200, "intermediate_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    });
    check_the_27b_with(others, bench);
}

pub fn in_every_format(bench: Bench) {
    for (config, precision) in
        [(odd_hybrid(), W8A8), (odd_hybrid(), SIXTEEN), (odd_llama(), W4A16), (odd_llama(), W8A16)]
    {
        kernels_are_right(&compile(&config, WeightSource::Absent, bench.options(precision)), 75, bench.seed);
    }
}

/// Between them, the formats give a head each layout that the target has.
pub fn a_tied_embedding_reads_the_heads_weights(bench: Bench) {
    const SHAPE: [usize; 2] = [300, 192];
    let definition = region(|b| {
        let tokens = b.param(Type::Tokens);
        let [table, head] = [(); 2].map(|()| b.weight("table", &SHAPE));
        let embedded = b.op(Op::Embed, &[tokens, table]);
        vec![embedded, b.op(Op::Linear, &[embedded, head])]
    });
    let step = Step::chain(0, &[0, 7, 8, 31, 37, 127, 128, 213, 299], false);
    for precision in [W4A4, W4A16, W8A8, W8A16, SIXTEEN] {
        let options = bench.options(precision);
        let module = eitri::optimise(&definition, options).unwrap();
        let path = NamedTempFile::new().unwrap().into_temp_path();
        let model = ModelInfo { vocabulary: SHAPE[0], ..ModelInfo::default() };
        eitri::compile_module(&module, Some(&RandomWeights), model, options.target, &path).unwrap();
        let mut compiled = Compiled::load(&path, STEP, 1);
        let mut interpreter = Interpreter::new(&module, &module.functions[0], &RandomWeights).unwrap();
        let what = format!("the embeddings with {precision}");
        assert_within(&compiled.step(&step, &[])[0], &interpreter.step(&step, &[])[0], 1e-7, &what);
        let launches = &compiled.program.plan().launches;
        assert_eq!(
            launches[0].weights().next(),
            launches[launches.len() - 1].weights().next(),
            "{precision}"
        );
    }
}

pub fn under_each_schedule(bench: Bench) {
    kernels_are_right(&compile(&odd_hybrid(), WeightSource::Absent, bench.options(W4A4)), 197, bench.seed);
}

pub fn unfused(bench: Bench) {
    let options = Options { fuse: false, ..bench.options(W4A4) };
    kernels_are_right(&compile(&odd_hybrid(), WeightSource::Absent, options), 67, bench.seed);
}

/// Rings and accumulators go round several times, and the last tile is ragged both ways.
pub fn a_block_goes_through_many_tiles(bench: Bench) {
    let definition = region(|b| {
        let x = input(b, 320);
        vec![b.linear("w", x, 3400)]
    });
    let (module, mut compiled) = compiled(&definition, bench.options(W4A4));
    let script = [(401, false)];
    assert_within(
        &play(&module, &mut compiled, &script)[0],
        &interpret(&module, &script)[0],
        1e-4,
        "the product",
    );
}

/// The steps start from an empty sequence, and some trees cross a page's end.
pub fn attention_and_delta_net_in_ragged_chains_and_trees(bench: Bench) {
    let attention = |shape: Attention| region(|b| vec![shape.build(b)]);
    let delta_net = region(|b| vec![DeltaNet::SMALL.build(b)[0]]);
    for (definition, precision) in [
        (attention(Attention::LLAMA), W4A16),
        (attention(Attention::qwen(6, 1, 64)), W4A4),
        (attention(Attention::sliding(20)), W4A16),
        (attention(Attention::sliding(100)), W4A4),
        (delta_net, W4A4),
    ] {
        let (module, mut compiled) = compiled(&definition, bench.options(precision));
        let mut errors = errors(&play(&module, &mut compiled, &SCRIPT)[0], &interpret(&module, &SCRIPT)[0]);
        errors.sort_by(f32::total_cmp);
        // The worst errors come from a key whose rounding flipped.
        let usual = errors[errors.len() * 99 / 100];
        let worst = errors[errors.len() - 1];
        println!("99% within {usual}, and all within {worst}");
        assert!(usual < 4e-3 && worst < 0.06);
    }
}

pub fn the_ops_of_other_families(bench: Bench) {
    let (module, mut compiled) = compiled(&region(foreign_ops), bench.options(W4A16));
    let script = [(70, false), (5, true)];
    for (actual, expected) in play(&module, &mut compiled, &script).iter().zip(interpret(&module, &script)) {
        assert_within(actual, &expected, 1e-4, "a result");
    }
}

pub fn snapshots_are_taken_inside_a_chain(bench: Bench) {
    let definition = region(|b| vec![DeltaNet::SMALL.build(b)[0]]);
    for fuse in [false, true] {
        let (module, mut compiled) = compiled(&definition, Options { fuse, ..bench.options(W4A4) });
        for rows in [7, 40, 90] {
            snapshots_hold_their_rows(&module, &mut compiled, rows, 0.01);
        }
    }
}

/// The golden vectors sit on the ties, zeros and limits that random inputs miss.
pub fn nvfp4_rounding_matches_modelopt(bench: Bench) {
    let definition = region(|b| {
        let x = input(b, 64);
        vec![rounded(b, x)]
    });
    let (module, mut compiled) = compiled(&definition, bench.options(W4A4));
    let golden = Golden::open("quant");
    assert!(module.functions[0].nodes.iter().any(|node| node.op == Op::Quantize { to: Format::Nvfp4 }));
    for case in ["ties", "scale_ties", "zeros", "saturation", "subnormal_scales"] {
        let [input, expected] = ["input", "modelopt.decoded"].map(|field| {
            golden.rows(&format!("nvfp4.{case}.{field}")).iter().map(|row| row.repeat(4)).collect::<Vec<_>>()
        });
        let actual = compiled.step(&Step::chain(0, &vec![0; input.len()], false), &[input]).remove(0);
        let mut pairs = actual.iter().flatten().zip(expected.iter().flatten());
        assert!(
            pairs.all(|(actual, expected)| (actual - expected).abs() <= expected.abs() * 1e-6),
            "{case}: {actual:?}"
        );
    }
}

pub fn top_k_breaks_ties_by_id_and_survives_nan(bench: Bench) {
    const WIDTH: u32 = 20_010;
    let definition = region(|b| {
        let x = input(b, WIDTH as usize);
        let picked = b.op(Op::Pick, &[x]);
        vec![b.op(Op::TopK { k: 5 }, &[picked])]
    });
    let (_, mut compiled) = compiled(&definition, bench.options(W4A4));
    let mut top =
        |logits: Vec<f32>| compiled.step(&Step::chain(0, &[0], true), &[vec![logits]]).remove(0).remove(0);
    let tied = top((0..WIDTH)
        .map(|id| if [WIDTH - 1, 40, 41, 17_000].contains(&id) { -1.0 } else { -2.0 })
        .collect());
    assert_eq!(Top::from_words(&tied).tokens, [40, 41, 17_000, WIDTH - 1, 0]);
    let broken = top(vec![f32::NAN; WIDTH as usize]);
    assert!(
        Top::from_words(&broken).tokens.iter().all(|&id| id < WIDTH)
            && !Top::from_words(&broken).log_sum_exp.is_finite()
    );
}
