//! Several requests at once: they share steps and prefixes, take turns fairly, and never change each other's tokens.

use std::path::Path;

use eitri_chat::{Chat, Message, Prompt, Role};
use eitri_engine::{Request, Scheduler};
use eitri_tests::api::{self, CHAT, COMPLETIONS, MESSAGES, chat, chunks, refusal, with};
use eitri_tests::binaries::{Server, assert_refused, runner};
use eitri_tests::crowds::{self, Crowd, Totals, Visit};
use eitri_tests::engines::{COLD, MLPERF_TREE, Recorder, Served, greedy};
use eitri_tests::fixtures::{self, Case, SIXTEEN, W4A4};
use serde_json::{Value, json};
use tempfile::TempPath;

const CONTEXT: usize = 640;

fn hybrid() -> TempPath {
    fixtures::tiny_hybrid(fixtures::options(W4A4))
}

fn endless(tokens: &[u32], max_tokens: usize) -> Request {
    Request { ignore_eos: true, ..greedy(Prompt::raw(tokens.into()), max_tokens) }
}

fn check_crowd<const N: usize>(artifact: &Path, seed: u64, all_flags: [&str; N]) -> [Totals; N] {
    let load = |flags: &str| Served::load(artifact, &format!("{flags} --context {CONTEXT} --threads 1"));
    let crowd = Crowd::new(&mut load(COLD), seed, 50);
    all_flags.map(|flags| crowd.check(&mut load(flags), flags))
}

#[test]
fn a_hybrid_gives_each_of_a_crowd_what_it_gets_alone() {
    // The default three contexts have too few pages for eight requests, and 2.4 MiB has only four slots.
    let tight = format!("{MLPERF_TREE} --cache-memory 2.4M");
    let wide = format!("{MLPERF_TREE} --parallel 9");
    let all_flags = [
        "--draft-nodes 64 --parallel 8",
        &wide,
        &tight,
        "--draft off --parallel 8",
        "--no-prefix-cache --draft mtp",
    ];
    let mut set_aside = 0;
    for seed in 0..2 {
        let totals = check_crowd(&hybrid(), seed, all_flags);
        // Turns go by time, so these bounds leave room for a busy machine.
        let [adaptive, fixed, tight, _, uncached] = &totals;
        assert!(adaptive.widest >= 3 && fixed.widest >= 3 && tight.widest == 2, "{totals:?}");
        assert!(adaptive.accepted > 500 && fixed.accepted > 500 && fixed.cancelled > 0, "{totals:?}");
        assert!(adaptive.cached > 2000 && tight.cached > 1000 && uncached.cached == 0, "{totals:?}");
        set_aside += totals.iter().map(|one| one.set_aside).sum::<usize>();
    }
    assert!(set_aside > 0);
}

#[test]
fn a_dense_model_gives_each_of_a_crowd_what_it_gets_alone() {
    let totals = check_crowd(
        &fixtures::dense_with_a_tokenizer(),
        2,
        ["--parallel 6", "--cache-memory 500K", "--cache-memory 700K"],
    );
    assert!(totals[0].widest >= 3 && totals.iter().all(|one| one.cached > 1000), "{totals:?}");
    assert!(totals.iter().any(|one| one.set_aside > 0), "{totals:?}");
}

#[test]
fn a_version_1_artifact_takes_a_crowd_one_sequence_a_step() {
    let artifact = fixtures::path("formats/v1.eitri");
    let totals = check_crowd(&artifact, 3, ["--draft-nodes 8", MLPERF_TREE]);
    assert!(totals.iter().all(|one| one.widest == 1 && one.accepted > 100), "{totals:?}");

    let text = Case::named("long_agent").ids;
    let visits = [0, 1, 2].map(|start| Visit::at(0, endless(&text[start..][..9], 40)));
    let (seen, _) = crowds::run(&mut Served::load(&artifact, "--draft off"), &visits);
    // They take turns, so they end together.
    assert!(seen.iter().all(|one| one.last_tick >= 3 * 40 - 3));
}

/// A fault in the MTP layer's shared passes would change no answer, only what it guesses.
#[test]
fn the_head_guesses_as_well_in_company_as_alone() {
    let text = Case::named("long_agent").ids;
    let visits = [17, 100, 63, 110].map(|len| Visit::at(0, endless(&text[text.len() - len..], 200)));
    let counts = |flags: &str| {
        let mut served = Served::load(&hybrid(), flags);
        let (seen, forests) = crowds::run(&mut served, &visits);
        assert_eq!(forests.iter().flatten().any(|forest| forest.requests > 1), served.model.parallel > 1);
        seen.iter().map(|one| one.outcome.accepted_tokens).collect::<Vec<_>>()
    };
    assert_eq!(counts(MLPERF_TREE), counts(&format!("{MLPERF_TREE} --parallel 1")));
    let adaptive = "--draft mtp --draft-nodes 16";
    for (together, alone) in counts(adaptive).into_iter().zip(counts(&format!("{adaptive} --parallel 1"))) {
        assert!(alone > 50 && together * 10 >= alone * 8, "{together} against {alone}");
    }
}

/// Each of five fills a context, and the pool holds three, or one.
#[test]
fn replies_that_outgrow_the_memory_are_set_aside_and_resumed() {
    let text = Case::named("long_agent").ids;
    let visits = [0, 1, 2, 3, 4].map(|start| Visit::at(0, endless(&text[start..][..100], CONTEXT)));
    let load = |flags: &str| Served::load(&hybrid(), &format!("{flags} --context {CONTEXT} --threads 1"));
    let mut cold = load(COLD);
    let expected = visits.each_ref().map(|visit| cold.ask(&visit.request).0);
    for flags in ["--draft-steps 2 --draft-top-k 1 --parallel 5", "--no-prefix-cache --draft off"] {
        let (seen, _) = crowds::run(&mut load(flags), &visits);
        assert!(seen.iter().map(|one| &one.drawn).eq(&expected), "{flags}");
        let set_aside: Vec<usize> = seen.iter().map(|one| one.outcome.times_set_aside).collect();
        assert!(set_aside[0] == 0 && set_aside.iter().any(|&times| times > 0), "{set_aside:?} with {flags}");
    }
}

#[test]
fn a_short_request_starts_between_a_long_ones_chunks_and_decodes_during_them() {
    let long = endless(&Case::named("long_agent").ids.repeat(3)[..4096], 1);
    let mut served = Served::load(&hybrid(), COLD);
    assert_eq!(served.ask(&long).1.prefill_steps, 4096 / 256);
    let visits = [Visit::at(0, long.clone()), Visit::at(3, endless(&Case::named("short").ids, 1))];
    let (seen, _) = crowds::run(&mut served, &visits);
    assert_eq!((seen[1].first_token_tick, seen[0].outcome.prefill_steps), (3, 4096 / 256));

    let mut scheduler = Scheduler::new(&mut served.engine);
    scheduler.submit(long, Recorder::new(0, usize::MAX));
    for _ in 0..3 {
        scheduler.tick();
    }
    scheduler.submit(endless(&Case::named("short").ids, 25_000), Recorder::new(1, usize::MAX));
    let mut chunks_in_a_row = 0;
    let long = loop {
        let mut tick = scheduler.tick();
        chunks_in_a_row = if tick.forest.is_some() { 0 } else { chunks_in_a_row + 1 };
        // The first two are the short prompt's and one of the long one's.
        assert!(chunks_in_a_row <= 2);
        if let Some(ended) = tick.ended.pop() {
            break ended.result.unwrap();
        }
    };
    assert_eq!((long.prompt_tokens, long.prefill_steps), (4096, 3 + (4096 - 3 * 256) / 128));
}

#[test]
fn a_stream_of_short_prompts_starves_neither_a_long_one_nor_a_reply() {
    let text = Case::named("long_agent").ids;
    let mut visits = vec![Visit::at(0, endless(&text[..9], 12)), Visit::at(1, endless(&text[1..1025], 1))];
    visits.extend((0..400).map(|tick| Visit::at(1 + tick, endless(&text[2 + tick..][..70], 1))));
    let (seen, _) = crowds::run(&mut Served::load(&hybrid(), COLD), &visits);
    assert!(seen[0].last_tick < 60 && seen[1].last_tick < 60, "{} {}", seen[0].last_tick, seen[1].last_tick);
}

#[test]
fn requests_that_arrive_together_compute_their_system_prompt_once() {
    for artifact in [hybrid(), fixtures::dense_with_a_tokenizer()] {
        let mut served = Served::load(&artifact, "--reasoning off");
        let system =
            Message::new(Role::System, &"Answer with one shell command, and nothing else. ".repeat(30));
        let chats = ["List the tests.", "Who are you?", "Show the log.", "Count to ten."].map(|question| {
            let messages = [system.clone(), Message::new(Role::User, question)];
            served.model.chat_prompt(Chat::of(&messages)).unwrap().0
        });
        // Nothing marks where raw prompts will part.
        let text = Case::named("long_agent").ids;
        let raw = [7, 8, 9, 10].map(|token| Prompt::raw([&text[..333], &[token; 20]].concat()));
        for prompts in [chats, raw] {
            let (seen, _) = crowds::run(&mut served, &prompts.map(|prompt| Visit::at(0, greedy(prompt, 8))));
            let computed: Vec<usize> =
                seen.iter().map(|one| one.outcome.prompt_tokens - one.outcome.cached_tokens).collect();
            assert!(computed[0] > 300 && computed[1..].iter().all(|&tokens| tokens <= 24), "{computed:?}");
        }
    }
}

#[test]
fn a_request_that_waits_for_a_shared_prefix_outlives_the_one_that_computes_it() {
    let text = Case::named("long_agent").ids;
    let visits = [
        Visit { patience: 2, ..Visit::at(0, endless(&text[..1200], 5)) },
        Visit::at(0, endless(&text[..1100], 5)),
    ];
    let (seen, _) = crowds::run(&mut Served::load(&hybrid(), ""), &visits);
    assert_eq!((seen[0].drawn.len(), seen[1].outcome.cached_tokens), (0, 512));
    assert_eq!(seen[1].drawn, Served::load(&hybrid(), COLD).ask(&visits[1].request).0);
}

#[test]
fn n_choices_are_the_replies_of_consecutive_seeds() {
    let server = api::serve(SIXTEEN, &["--reasoning", "off", "--parallel", "2"]);
    let options = json!({ "temperature": 1.5, "max_tokens": 20, "return_token_ids": true, "logprobs": true });
    let request = with(chat("List the tests, and say what each of them does. ".repeat(9)), options);
    let seeded = |seed: u64, n: usize| with(request.clone(), json!({ "seed": seed, "n": n }));

    let together = server.post(CHAT, &seeded(5, 3));
    assert_eq!(together["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    let prompt_tokens = together["usage"]["prompt_tokens"].as_f64().unwrap();
    assert!(server.metric("cached_tokens_total") >= 2.0 * (prompt_tokens - 8.0));
    assert!(server.metric("step_requests_sum") > server.metric("step_requests_count"));

    let streamed =
        chunks(&server, CHAT, with(seeded(5, 3), json!({ "stream_options": { "include_usage": true } })));
    let mut tokens = 0;
    for index in 0..3 {
        let alone = server.post(CHAT, &seeded(5 + index as u64, 1));
        assert_eq!(together["choices"][index], with(alone["choices"][0].clone(), json!({ "index": index })));
        let own: Vec<Value> =
            streamed.iter().filter(|chunk| chunk["choices"][0]["index"] == index).cloned().collect();
        assert_eq!(
            (api::merged(&own), &own[0]["choices"][0]["delta"]["role"]),
            (api::said(&alone), &json!("assistant"))
        );
        tokens += alone["usage"]["completion_tokens"].as_u64().unwrap();
    }
    assert_ne!(together["choices"][0]["token_ids"], together["choices"][1]["token_ids"]);
    for usage in [&together["usage"], &streamed[streamed.len() - 1]["usage"]] {
        assert_eq!(
            (usage["prompt_tokens"].as_f64(), &usage["completion_tokens"]),
            (Some(prompt_tokens), &json!(tokens))
        );
    }

    let completed = server.post(COMPLETIONS, &with(api::greedy("def", 3), json!({ "n": 2 })));
    assert_eq!(completed["choices"][1]["text"].as_str().unwrap(), completed["choices"][0]["text"]);
    refusal(&server, CHAT, &seeded(0, 0).to_string(), "from 1 to 128");
    refusal(&server, MESSAGES, &with(chat("Hi"), json!({ "n": 2 })).to_string(), "`n` is not supported");
}

#[test]
fn parallel_is_lowered_to_what_the_cache_holds() {
    let artifact = hybrid();
    assert!(Server::start(&artifact, &[]).greeting.contains("4 at a time"));
    let lowered =
        Server::start(&artifact, &["--parallel", "8", "--context", "640", "--cache-memory", "2.4M"]);
    assert!(lowered.greeting.contains("2 at a time") && lowered.warnings[0].contains("8 is lowered to 2"));
    for count in ["0", "65"] {
        assert_refused(runner().arg("serve").arg(&artifact).args(["--parallel", count]), &["from 1 to 64"]);
    }
}
