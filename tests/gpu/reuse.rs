//! The prefix cache and the drafters on a GPU.

use eitri::passes::quantize::quantize;
use eitri_chat::Prompt;
use eitri_ir::STEP;
use eitri_ir::interp::Interpreter;
use eitri_tests::crowds::{self, Crowd, Visit};
use eitri_tests::engines::{COLD, MLPERF_TREE, Served, greedy, ids};
use eitri_tests::fixtures::{self, Case, W4A4};
use eitri_tests::histories::Histories;
use eitri_tests::runners::{CHUNK, Runner};
use tempfile::TempDir;

use crate::{Bench, SIXTEEN};

const CONTEXT: usize = 160;

/// All three engines cut their prompts alike, since they keep the same prefixes. The first goes without prefetches.
pub fn drafts_change_no_bit_of_any_history(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(W4A4));
    let mut engines = ["--draft off --no-prefetch", MLPERF_TREE, "--draft-nodes 12"]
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

/// Without a prefix cache, and with memory for all, each prompt is cut as it is alone.
pub fn company_changes_no_bit_of_any_reply(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(W4A4));
    let load = |flags: &str| Served::load(&artifact, &format!("{flags} --context 96 --cache-memory 8M"));
    let mut crowd = Crowd::new(&mut load(COLD), bench.seed, 6);
    for visit in &mut crowd.visits {
        visit.arrival = 0;
    }
    for drafts in [MLPERF_TREE, "--draft-nodes 12"] {
        let totals = crowd.check(&mut load(&format!("{drafts} --no-prefix-cache")), drafts);
        assert!(totals.widest >= 2 && totals.accepted > 5, "{totals:?}");
    }
}

pub fn state_comes_back_from_the_disk_with_the_same_bits(bench: Bench) {
    let artifact = fixtures::tiny_hybrid(bench.options(W4A4));
    let folder = TempDir::new().unwrap();
    let flags = format!("{MLPERF_TREE} --context {CONTEXT} --cache-dir {}", folder.path().display());
    let visit = [Visit::at(0, greedy(Prompt::raw(Case::named("unicode_tools").ids[..70].into()), 8))];
    let mut first = Served::load(&artifact, &flags);
    crowds::run(&mut first, &visit);
    let [from_memory, from_disk] = [first, Served::load(&artifact, &flags)]
        .map(|mut served| crowds::run(&mut served, &visit).0.remove(0));
    assert_eq!((from_memory.outcome.cached_tokens, from_disk.outcome.disk_tokens), (69, 69));
    assert_eq!(
        (from_disk.drawn, from_disk.outcome.accepted_tokens),
        (from_memory.drawn, from_memory.outcome.accepted_tokens)
    );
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
    let visits = [24, 12].map(|tokens| Visit::at(0, greedy(Prompt::raw(Case::named("short").ids), tokens)));
    let (seen, ticks) = crowds::run(&mut served, &visits);
    let requests: Vec<usize> = ticks.iter().flatten().map(|forest| forest.requests).collect();
    assert!(seen[0].outcome.accepted_tokens > 10 && requests.contains(&1) && requests.contains(&2));
    assert_eq!((served.engine.device.waits() - before) as usize, ticks.len());
}
