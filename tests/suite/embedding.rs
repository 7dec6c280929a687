//! The Rust interface that programs may rely on.

use std::ops::ControlFlow;

use eitri_runtime::{Options, Runner};
use eitri_tests::api::*;
use eitri_tests::binaries::{Server, example, succeed};
use eitri_tests::fixtures::{self, Case, SIXTEEN};
use serde_json::json;

#[test]
fn a_runner_answers_as_the_goldens_and_the_server_do() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(SIXTEEN));
    let options = Options::default().context(2048).threads(2).cache_memory(64 << 20);
    let mut runner = Runner::open(&artifact, options).unwrap();
    let case = Case::named("short");
    assert_eq!(token_ids(&runner.complete(&greedy(&case.ids[..], 24)).unwrap()), case.greedy.first.ids[..24]);

    let tools = json!({ "tools": [bash()], "tool_choice": "required", "reasoning_effort": "none", "max_tokens": 200 });
    let request = with(chat("List the tests."), tools);
    let served = said(&Server::start(&artifact, &[]).post(CHAT, &request));
    assert_eq!(served["calls"][0]["name"], "bash");
    let mut chunks = vec![];
    let keep = |chunk| {
        chunks.push(chunk);
        ControlFlow::Continue(())
    };
    runner.stream_chat(&request, keep).unwrap();
    assert_eq!(merged(&chunks), served);
    let again = runner.chat(&with(request, json!({ "stream": true }))).unwrap();
    assert_eq!(said(&again), served);
    assert!(again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 100);

    let (answer, _) = succeed(example("ask").arg(&artifact).arg("List the tests."));
    assert!(answer.starts_with(&case.greedy.first.text[..40]), "{answer}");
}

#[test]
fn a_runner_outlives_refusals_and_cancelled_replies() {
    let missing = Runner::open("missing.eitri", Options::default()).unwrap_err();
    assert!(missing.to_string().contains("cannot open missing.eitri"), "{missing}");

    let mut runner =
        Runner::open(fixtures::path("formats/v1.eitri"), Options::default().context(262_144)).unwrap();
    assert!(runner.chat(&json!([])).unwrap_err().to_string().contains("JSON object"));
    assert_eq!(
        runner.complete(&greedy(vec![1; 262_144], 1)).unwrap_err().code(),
        Some("context_length_exceeded")
    );
    let before = runner.complete(&greedy("def", 8)).unwrap();
    // Left to run, this would take far longer than any test.
    let endless = with(chat("Go on."), json!({ "ignore_eos": true }));
    runner.stream_chat(&endless, |_| ControlFlow::Break(())).unwrap();
    let after = std::thread::spawn(move || runner.complete(&greedy("def", 8))).join().unwrap().unwrap();
    assert_eq!(before["choices"], after["choices"]);
}
