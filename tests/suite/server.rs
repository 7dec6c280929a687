//! The HTTP routes, served by `eitri-runner`.

use std::{fs, thread};

use eitri_tests::api::*;
use eitri_tests::binaries::{Server, assert_refused, runner};
use eitri_tests::fixtures::{self, Case, SIXTEEN, W4A4};
use serde_json::{Value, json};

#[test]
fn completions_give_the_golden_tokens() {
    let server = serve(SIXTEEN, &[]);
    assert_eq!(server.get("/health").0, 200);
    assert_eq!(server.get("/v1/models").1["data"][0]["id"], "tiny-hybrid");
    for case in Case::all() {
        // Logits may be off by 0.1, so a closer call than twice that proves nothing.
        let certain = case.greedy.first.margins.iter().take_while(|&&margin| margin > 0.2).count();
        for prompt in [json!(case.text), json!(case.ids), json!([case.ids])] {
            let reply = server.post(COMPLETIONS, &greedy(prompt, certain));
            assert_eq!(reply["prompt_token_ids"], json!(case.ids));
            assert_eq!(token_ids(&reply), case.greedy.first.ids[..certain], "{}", case.name);
            assert_eq!(reply["choices"][0]["finish_reason"], "length");
            assert_eq!(reply["usage"]["total_tokens"], case.ids.len() + certain);
        }
    }
}

#[test]
fn a_chat_uses_the_template_and_streams_what_it_would_send_whole() {
    let server = serve(SIXTEEN, &["--reasoning", "off"]);
    let case = Case::named("short");
    let whole = server.post(CHAT, &with(chat("List the tests."), json!({ "return_token_ids": true })));
    let content = whole["choices"][0]["message"]["content"].as_str().unwrap();
    assert_eq!(whole["prompt_token_ids"], json!(case.ids));
    assert!(
        content.starts_with(&case.greedy.first.text[..40]) && content.ends_with("</tool_call>"),
        "{content}"
    );
    assert_eq!(
        (&whole["object"], &whole["choices"][0]["finish_reason"]),
        (&json!("chat.completion"), &json!("stop"))
    );

    let parts = json!([{ "type": "text", "text": "List the " }, { "type": "text", "text": "tests." }]);
    let mut chunks =
        chunks(&server, CHAT, with(chat(parts), json!({ "stream_options": { "include_usage": true } })));
    assert_eq!(chunks.pop().unwrap()["usage"]["completion_tokens"], whole["usage"]["completion_tokens"]);
    assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "stop");
    assert_eq!(merged(&chunks), said(&whole));
}

#[test]
fn stop_strings_and_the_context_end_a_reply() {
    let server = serve(SIXTEEN, &["--context", "40"]);
    let case = Case::named("short");
    let stopped = with(greedy(case.text.clone(), 99), json!({ "stop": ["nothing", "on=ba"] }));
    let reply = server.post(COMPLETIONS, &stopped);
    assert_eq!(
        (&reply["choices"][0]["text"], &reply["choices"][0]["finish_reason"]),
        (&json!("<tool_call>\n<functi"), &json!("stop"))
    );
    let streamed: String = chunks(&server, COMPLETIONS, stopped)
        .iter()
        .map(|chunk| chunk["choices"][0]["text"].as_str().unwrap())
        .collect();
    assert_eq!(streamed, "<tool_call>\n<functi");

    let reply = server.post(COMPLETIONS, &greedy(case.text, 99));
    assert_eq!(
        (&reply["usage"]["total_tokens"], &reply["choices"][0]["finish_reason"]),
        (&json!(40), &json!("length"))
    );
}

#[test]
fn a_reused_prefix_never_changes_the_reply() {
    let cached = serve(W4A4, &[]);
    let fresh = serve(W4A4, &["--no-prefix-cache"]);
    let ids = Case::named("long_agent").ids;
    let check = |prompt: &[u32], expected_cached: usize| {
        let body = with(greedy(prompt, 20), json!({ "temperature": 1.5, "seed": 3 }));
        let replies = [&cached, &fresh].map(|server| server.post(COMPLETIONS, &body));
        assert_eq!(token_ids(&replies[0]), token_ids(&replies[1]));
        assert_eq!(
            replies.each_ref().map(|reply| reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone()),
            [expected_cached, 0]
        );
        token_ids(&replies[0])
    };
    let reply = check(&ids[..100], 0);
    let followed_up = [&ids[..100], &reply, &ids[..30]].concat();
    check(&followed_up, 119);
    check(&[&followed_up[..], &[1, 2, 3]].concat(), 149);
    // Recurrent state cannot be cut back to before the snapshot.
    check(&ids[..90], 0);
    check(&ids[..400], 99);
}

#[test]
fn a_seed_repeats_a_sampled_reply_and_clients_are_served_in_turn() {
    let server = serve(SIXTEEN, &[]);
    let sample = |seed: i64| {
        token_ids(&server.post(
            COMPLETIONS,
            &with(greedy("def", 30), json!({ "temperature": 1, "top_p": 0.95, "seed": seed })),
        ))
    };
    let replies = thread::scope(|scope| {
        [1, -2, 1, -2].map(|seed| scope.spawn(move || sample(seed))).map(|client| client.join().unwrap())
    });
    assert!(replies[0] == replies[2] && replies[1] == replies[3] && replies[0] != replies[1]);
}

#[test]
fn another_template_can_be_given_and_may_refuse_a_chat() {
    let template = tempfile::NamedTempFile::new().unwrap();
    let text = "{% if messages[0].content == 'no' %}{{ raise_exception('say yes') }}{% endif %}\r\n{{ messages[0].content.strip() }}";
    fs::write(&template, text).unwrap();
    let server = serve(SIXTEEN, &["--chat-template", template.path().to_str().unwrap()]);
    let reply = server
        .post(CHAT, &with(chat(" def "), json!({ "max_completion_tokens": 1, "return_token_ids": true })));
    assert_eq!(reply["prompt_token_ids"], json!(Case::named("one_token").ids));
    let (status, text) =
        server.post_text(CHAT, &json!({ "messages": [{ "role": "user", "content": "no" }] }).to_string());
    assert!(status == 400 && text.contains("say yes"), "{text}");

    let port = server.url.rsplit(':').next().unwrap();
    assert_refused(
        runner().arg("serve").arg(fixtures::path("formats/v1.eitri")).args(["--port", port]),
        &["cannot listen", "--port"],
    );
}

#[test]
fn logprobs_are_those_of_transformers_whole_and_streamed() {
    let server = serve(SIXTEEN, &["--reasoning", "off"]);
    let case = Case::named("short");
    let request = with(
        chat("List the tests."),
        json!({ "max_tokens": 6, "logprobs": true, "top_logprobs": 3, "return_token_ids": true }),
    );
    let reply = server.post(CHAT, &request);
    let entries = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
    let bytes: Vec<u8> = entries
        .iter()
        .flat_map(|entry| serde_json::from_value::<Vec<u8>>(entry["bytes"].clone()).unwrap())
        .collect();
    assert_eq!(bytes, reply["choices"][0]["message"]["content"].as_str().unwrap().as_bytes());
    for (entry, margin) in entries.iter().zip(&case.greedy.first.margins) {
        let top = [0, 1, 2].map(|rank| entry["top_logprobs"][rank]["logprob"].as_f64().unwrap());
        assert!(
            entry["logprob"] == top[0]
                && top[2] <= top[1]
                && (top[0] - top[1] - f64::from(*margin)).abs() < 0.05,
            "{entry}"
        );
        assert!((0.5..1.0001).contains(&top.iter().map(|logprob| logprob.exp()).sum::<f64>()));
    }
    let streamed = chunks(&server, CHAT, request);
    let streamed: Vec<_> = streamed
        .iter()
        .filter_map(|chunk| chunk["choices"][0]["logprobs"]["content"].get(0).cloned())
        .collect();
    assert_eq!(&streamed, entries);

    let legacy = &server.post(COMPLETIONS, &with(greedy(case.text, 6), json!({ "logprobs": 2 })))["choices"]
        [0]["logprobs"];
    assert_eq!(
        legacy["token_logprobs"],
        entries.iter().map(|entry| entry["logprob"].clone()).collect::<Value>()
    );
    assert_eq!(
        (legacy["top_logprobs"][5].as_object().unwrap().len(), &legacy["text_offset"][1]),
        (2, &json!("<tool_call>".len()))
    );
}

#[test]
fn the_checkpoint_gives_the_defaults_and_the_stop_tokens() {
    let folder = fixtures::copy_of("tiny-hybrid");
    let case = Case::named("short");
    let golden = case.greedy.first.ids;
    let defaults = json!({ "eos_token_id": [2034, golden[2]], "temperature": 50.0, "top_k": 1 });
    fs::write(folder.path().join("generation_config.json"), defaults.to_string()).unwrap();
    let server = Server::start(&fixtures::compile(folder.path(), fixtures::options(SIXTEEN)), &[]);
    let request = json!({ "prompt": case.ids, "return_token_ids": true, "seed": 1 });
    assert_eq!(token_ids(&server.post(COMPLETIONS, &request)), golden[..3]);
    assert_ne!(token_ids(&server.post(COMPLETIONS, &with(request, json!({ "top_k": 0 }))))[..2], golden[..2]);
}
