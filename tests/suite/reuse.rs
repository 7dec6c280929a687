//! The prefix cache and the drafters together: they save work, and never change an answer.

use std::path::Path;

use eitri_chat::Prompt;
use eitri_chat::{Chat, Message, Role};
use eitri_engine::Finish;
use eitri_tests::binaries::{assert_refused, runner};
use eitri_tests::engines::{COLD, MLPERF_TREE, Served, greedy, ids};
use eitri_tests::fixtures::{self, Case, W4A4};
use eitri_tests::histories::Histories;
use rand::RngExt;
use tempfile::TempPath;

const CONTEXT: usize = 640;

fn hybrid() -> TempPath {
    fixtures::tiny_hybrid(fixtures::options(W4A4))
}

/// Each engine gets the same requests, of which some are cancelled.
fn compare_with_cold_runs(artifact: &Path, seed: u64, all_flags: &[&str]) {
    let load = |flags: &str| Served::load(artifact, &format!("{flags} --context {CONTEXT} --threads 1"));
    let mut cold = load(COLD);
    let mut warm = all_flags.iter().map(|flags| load(flags)).collect::<Vec<_>>();
    let mut histories = Histories::new(seed, CONTEXT);
    let mut savings = vec![(0, 0); warm.len()];
    for turn in 0..60 {
        let request = histories.next_request();
        let (expected, plain) = cold.ask(&request);
        assert_eq!((plain.cached_tokens, plain.drafted_tokens), (0, 0));
        let steps =
            if histories.random.random_bool(0.15) { histories.random.random_range(0..4) } else { usize::MAX };
        for ((served, flags), (cached, accepted)) in warm.iter_mut().zip(all_flags).zip(&mut savings) {
            let (actual, outcome) = served.ask_for_steps(&request, steps);
            let is_cut = outcome.finish == Finish::Cancelled && steps < usize::MAX;
            assert_eq!(
                actual,
                expected[..if is_cut { actual.len() } else { expected.len() }],
                "turn {turn} with {flags}"
            );
            assert!(is_cut || outcome.finish == plain.finish);
            *cached += outcome.cached_tokens;
            *accepted += outcome.accepted_tokens;
        }
        histories.answer(ids(&expected));
    }
    assert!(savings.iter().all(|&(cached, accepted)| cached > 300 && accepted > 20), "{savings:?}");
}

#[test]
fn a_hybrid_answers_any_history_as_a_cold_run_does() {
    // 1000 KiB is the least that holds the context: eleven pages and two slots.
    let tight = format!("{MLPERF_TREE} --cache-memory 1000K");
    let all_flags = [
        "",
        "--cache-memory 1.7M",
        &tight,
        "--draft mtp --cache-memory 2.4M",
        "--draft lookup",
        "--draft-steps 31 --draft-top-k 3",
    ];
    for seed in 0..2 {
        compare_with_cold_runs(&hybrid(), seed, &all_flags);
    }
}

#[test]
fn a_dense_model_answers_any_history_as_a_cold_run_does() {
    let artifact = fixtures::dense_with_a_tokenizer();
    compare_with_cold_runs(&artifact, 2, &["", "--cache-memory 440K", "--cache-memory 700K"]);
    assert_refused(
        runner().arg("serve").arg(&artifact).args(["--draft", "mtp"]),
        &["no MTP layer", "--draft lookup"],
    );
}

/// Wrong rows in the MTP layer's KV cache would change no answer, only what it guesses.
#[test]
fn the_head_guesses_the_same_from_the_cache_as_from_the_start() {
    let artifact = hybrid();
    let flags = format!("{MLPERF_TREE} --context {CONTEXT} --threads 1");
    let [mut warm, mut cold] =
        ["", "--no-prefix-cache"].map(|cache| Served::load(&artifact, &format!("{flags} {cache}")));
    let mut histories = Histories::new(3, CONTEXT);
    for _ in 0..40 {
        let request = histories.next_request();
        let [(drawn, reused), (_, fresh)] = [&mut warm, &mut cold].map(|served| served.ask(&request));
        assert_eq!(
            (reused.accepted_tokens, reused.drafted_tokens),
            (fresh.accepted_tokens, fresh.drafted_tokens)
        );
        histories.answer(ids(&drawn));
    }
}

#[test]
fn chats_resume_where_the_template_lets_them() {
    let mut served = Served::load(&hybrid(), "--reasoning off");
    let system = Message::new(Role::System, &"Answer with one shell command, and nothing else. ".repeat(6));
    let mut turn = |messages: &[Message]| {
        let prompt = served.model.chat_prompt(Chat::of(messages)).unwrap().0;
        let outcome = served.ask(&greedy(prompt.clone(), 12)).1;
        assert_eq!(outcome.prefill_steps, 1);
        [..outcome.cached_tokens, ..prompt.tokens.len()]
            .map(|part| served.model.tokenizer.decode(&prompt.tokens[part]).unwrap())
    };
    let mut messages = vec![system.clone(), Message::new(Role::User, "List the tests.")];
    assert_eq!(turn(&messages)[0], "");
    let first_question = "List the tests.\nassistant\n";
    assert!(turn(&messages)[0].ends_with(first_question));

    // Tool results keep the reasoning before them, and a new question takes it out.
    for result in ["a.py", "b.py"] {
        let before = turn(&messages)[1].clone();
        messages.extend([
            Message { reasoning_content: Some("Look.".into()), ..Message::new(Role::Assistant, "ls") },
            Message::new(Role::Tool, result),
        ]);
        assert!(turn(&messages)[0].len() >= before.len() - "<think>\n\n</think>\n\n".len());
    }
    messages.extend([Message::new(Role::Assistant, "Done."), Message::new(Role::User, "Thanks.")]);
    assert!(turn(&messages)[0].ends_with(first_question));
    assert!(turn(&[system, Message::new(Role::User, "Who are you?")])[0].ends_with("nothing else.\nuser\n"));
}

#[test]
fn raw_prompts_resume_after_a_repeat_a_reply_a_branch_and_a_cancel() {
    let mut served = Served::load(&hybrid(), "");
    let text = Case::named("long_agent").ids;
    let mut ask = |tokens: &[u32], steps| {
        let (drawn, outcome) = served.ask_for_steps(&greedy(Prompt::raw(tokens.into()), 10), steps);
        (ids(&drawn), outcome.cached_tokens)
    };
    assert_eq!(ask(&text[..900], 2).1, 0);
    let (reply, cached) = ask(&text[..900], usize::MAX);
    assert_eq!([cached, ask(&text[..900], usize::MAX).1], [512, 899]);
    assert_eq!(ask(&[&text[..900], &reply, &text[..9]].concat(), usize::MAX).1, 899 + reply.len());
    assert_eq!([7, 8].map(|token| ask(&[&text[..700], &[token; 5]].concat(), usize::MAX).1), [512, 700]);
}

#[test]
fn short_requests_do_not_cost_a_long_conversation_its_state() {
    let text = Case::named("long_agent").ids;
    for memory in ["1.4M", "2M", "3M"] {
        let mut served = Served::load(&hybrid(), &format!("--context 1400 --cache-memory {memory}"));
        let mut cached = |tokens: &[u32]| served.ask(&greedy(Prompt::raw(tokens.into()), 4)).1.cached_tokens;
        cached(&text[..900]);
        for (turn, len) in [900, 930, 960].into_iter().enumerate() {
            for side in 0..12 {
                cached(&text[20 * turn + side + 1..][..20]);
            }
            assert_eq!(cached(&text[..len + 30]), len - 1, "with {memory}");
        }
    }
}

#[test]
fn a_budget_that_is_too_small_or_misspelt_is_refused() {
    let artifact = hybrid();
    let refused = |flags: &str, phrases| {
        assert_refused(runner().arg("serve").arg(&artifact).args(flags.split(' ')), phrases)
    };
    refused("--cache-memory 1M --context 4096", &["4096 tokens needs", "1.0 MiB", "lower --context"]);
    refused("--cache-memory 10K", &["raise it"]);
    refused("--cache-memory lots", &["such as 512M"]);
    refused("--draft-steps 32", &["1..=31"]);
    assert_eq!(Served::load(&artifact, "--cache-memory 1000KiB").model.context, CONTEXT);
}
