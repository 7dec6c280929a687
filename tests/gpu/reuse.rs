//! The prefix cache and the drafters on a GPU.

use eitri::passes::quantize::quantize;
use eitri_chat::Prompt;
use eitri_ir::STEP;
use eitri_ir::interp::Interpreter;
use eitri_tests::engines::{MLPERF_TREE, Served, greedy, ids};
use eitri_tests::fixtures::{self, Case, W4A4};
use eitri_tests::histories::Histories;
use eitri_tests::runners::{CHUNK, Runner};

use crate::{Bench, SIXTEEN};

const CONTEXT: usize = 160;

/// All three engines cut their prompts alike, since they keep the same prefixes.
pub fn drafts_change_no_bit_of_any_history(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(W4A4));
    let mut engines = ["--draft off", MLPERF_TREE, "--draft-nodes 12"]
        .map(|flags| Served::load(&artifact, &format!("{flags} --context {CONTEXT}")));
    let mut histories = Histories::new(bench.seed, CONTEXT);
    let mut cached = 0;
    let mut accepted = [0; 2];
    for _ in 0..8 {
        let request = histories.next_request();
        let [(expected, plain), drafted @ ..] = engines.each_mut().map(|served| served.ask(&request));
        for ((actual, outcome), accepted) in drafted.into_iter().zip(&mut accepted) {
            assert_eq!((actual, outcome.cached_tokens), (expected.clone(), plain.cached_tokens));
            *accepted += outcome.accepted_tokens;
        }
        cached += plain.cached_tokens;
        histories.answer(ids(&expected));
    }
    assert!(cached > 100 && accepted.iter().all(|&accepted| accepted > 10), "{cached} {accepted:?}");
}

/// It resumes from a snapshot inside a prefill chunk, from the end of a drafted reply, and from a branch.
pub fn restored_state_is_the_interpreters(bench: Bench) {
    let text = Case::named("len65_thinking").ids;
    let mut served = Served::load(
        &fixtures::tiny_hybrid(bench.options(SIXTEEN)),
        &format!("{MLPERF_TREE} --context {CONTEXT}"),
    );
    let (definition, checkpoint) = fixtures::definition(&fixtures::path("tiny-hybrid"));
    let module = quantize(&definition, SIXTEEN);
    let mut ask = |tokens: Vec<u32>, cached: usize| {
        let (drawn, outcome) = served.ask(&greedy(Prompt::raw(tokens.clone()), 6));
        let sequence = [tokens.clone(), ids(&drawn)].concat();
        let positions = (tokens.len() - 1..).take(drawn.len()).collect::<Vec<_>>();
        let mut interpreter = Interpreter::new(&module, module.function(STEP).unwrap(), &checkpoint).unwrap();
        for (&(id, actual), logits) in
            drawn.iter().zip(interpreter.prefill(&sequence, &[CHUNK], &positions).1)
        {
            let expected = logits[id as usize] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            assert!((actual - expected).abs() < 0.02, "{actual} and {expected} after {cached} cached tokens");
        }
        assert_eq!(outcome.cached_tokens, cached);
        sequence
    };
    let answered = ask(text.clone(), 0);
    ask([&text[..64], &text[..9]].concat(), 64);
    ask([&answered[..], &text[..9]].concat(), answered.len() - 1);
    ask([&text[..41], &text[..30]].concat(), 0);
    ask([&text[..41], &text[5..9]].concat(), 41);
}

pub fn a_round_of_fixed_shape_waits_once(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(W4A4));
    let mut served = Served::load(&artifact, &format!("{MLPERF_TREE} --context {CONTEXT} --no-prefix-cache"));
    let before = served.engine.device.waits();
    let (_, outcome) = served.ask(&greedy(Prompt::raw(Case::named("short").ids), 24));
    assert!(outcome.accepted_tokens > 10 && outcome.decode_steps > 1);
    assert_eq!(
        (served.engine.device.waits() - before) as usize,
        outcome.prefill_steps + outcome.decode_steps
    );
}
