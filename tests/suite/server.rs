//! The HTTP routes, served by `eitri-runner`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::{fs, thread};

use eitri::quantize::Precision;
use eitri_tests::binaries::{Server, assert_refused, runner};
use eitri_tests::fixtures::{self, Case, SIXTEEN, W4A4};
use serde_json::{Value, json};

const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";

fn serve(precision: Precision, flags: &[&str]) -> Server {
    Server::start(&fixtures::compile(&fixtures::path("tiny-hybrid"), fixtures::options(precision)), flags)
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn greedy(prompt: impl Into<Value>, max_tokens: usize) -> Value {
    json!({ "prompt": prompt.into(), "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true, "return_token_ids": true })
}

fn chat(content: impl Into<Value>) -> Value {
    json!({ "model": "any", "messages": [{ "role": "user", "content": content.into() }], "temperature": 0 })
}

fn token_ids(reply: &Value) -> Vec<u32> {
    serde_json::from_value(reply["choices"][0]["token_ids"].clone()).unwrap()
}

fn chunks(server: &Server, route: &str, body: Value) -> Vec<Value> {
    let (status, text) = server.post_text(route, &with(body, json!({ "stream": true })).to_string());
    assert_eq!(status, 200, "{text}");
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}

#[test]
fn completions_give_the_golden_tokens() {
    let server = serve(SIXTEEN, &[]);
    assert_eq!(server.get("/health").0, 200);
    assert_eq!(server.get("/v1/models").1["data"][0]["id"], "tiny-hybrid");
    for case in Case::all() {
        // Logits may be off by 0.1, so a closer call than twice that proves nothing.
        let certain = case.greedy.bf16.margins.iter().take_while(|&&margin| margin > 0.2).count();
        for prompt in [json!(case.text), json!(case.ids), json!([case.ids])] {
            let reply = server.post(COMPLETIONS, &greedy(prompt, certain));
            assert_eq!(reply["prompt_token_ids"], json!(case.ids));
            assert_eq!(token_ids(&reply), case.greedy.bf16.ids[..certain], "{}", case.name);
            assert_eq!(reply["choices"][0]["finish_reason"], "length");
            assert_eq!(reply["usage"]["total_tokens"], case.ids.len() + certain);
        }
    }
}

#[test]
fn a_chat_uses_the_template_and_streams_what_it_would_send_whole() {
    let (server, case) = (serve(SIXTEEN, &["--reasoning", "off"]), Case::named("short"));
    let whole = server.post(CHAT, &with(chat("List the tests."), json!({ "return_token_ids": true })));
    let content = whole["choices"][0]["message"]["content"].as_str().unwrap();
    assert_eq!(whole["prompt_token_ids"], json!(case.ids));
    assert!(
        content.starts_with(&case.greedy.bf16.text[..40]) && content.ends_with("</tool_call>"),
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
    assert_eq!(
        chunks
            .iter()
            .map(|chunk| chunk["choices"][0]["delta"]["content"].as_str().unwrap())
            .collect::<String>(),
        content
    );
}

#[test]
fn stop_strings_and_the_context_end_a_reply() {
    let (server, case) = (serve(SIXTEEN, &["--context", "40"]), Case::named("short"));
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
    let (cached, fresh) = (serve(W4A4, &[]), serve(W4A4, &["--no-prefix-cache"]));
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
fn a_client_that_leaves_frees_the_engine() {
    // Left to run, either reply would take far longer than any test.
    let server = serve(SIXTEEN, &["--context", "262144"]);
    for is_streamed in [true, false] {
        let body = with(greedy("def", 262_000), json!({ "stream": is_streamed })).to_string();
        let mut client = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        write!(
            client,
            "POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        if is_streamed {
            client.read_exact(&mut [0; 600]).unwrap()
        } else {
            assert_eq!(server.get("/health").0, 200)
        }
        drop(client);
        assert_eq!(
            token_ids(&server.post(COMPLETIONS, &greedy("def", 2))),
            Case::named("one_token").greedy.bf16.ids[..2]
        );
    }
}

#[test]
fn bad_requests_get_an_openai_error_and_the_server_goes_on() {
    let server = serve(SIXTEEN, &["--context", "64"]);
    let refused = |route: &str, body: String, phrase: &str| {
        let (status, text) = server.post_text(route, &body);
        let error = serde_json::from_str::<Value>(&text).unwrap()["error"].clone();
        assert!(status == 400 && error["type"] == "invalid_request_error", "{body}: {status} {text}");
        assert!(error["message"].as_str().unwrap().contains(phrase), "{body}: {text}");
    };
    refused(COMPLETIONS, "{\"prompt\": ".into(), "JSON");
    refused(COMPLETIONS, "[]".into(), "JSON object");
    refused(COMPLETIONS, "{}".into(), "`prompt`");
    for (change, phrase) in [
        (json!({ "prompt": "" }), "empty"),
        (json!({ "prompt": [5, 2048] }), "2048"),
        (json!({ "prompt": ["a", "b"] }), "one text"),
        (json!({ "prompt": vec![5; 64] }), "context of 64"),
        (json!({ "temperature": "hot" }), "temperature"),
        (json!({ "top_p": 2 }), "`top_p`"),
        (json!({ "max_tokens": 0 }), "max_tokens"),
        (json!({ "n": 2 }), "`n`"),
    ] {
        refused(COMPLETIONS, with(greedy("def", 1), change).to_string(), phrase);
    }
    refused(CHAT, json!({ "messages": [] }).to_string(), "`messages`");
    refused(CHAT, with(chat("hi"), json!({ "functions": [{}] })).to_string(), "`functions`");
    refused(CHAT, chat(json!([{ "type": "image_url" }])).to_string(), "image_url");
    refused(CHAT, json!({ "messages": [{ "role": "wizard", "content": "hi" }] }).to_string(), "wizard");
    assert_eq!([server.get("/v2").0, server.get(CHAT).0], [404, 405]);
    server
        .post(CHAT, &with(chat("hi"), json!({ "n": 1, "user": "x", "stop": null, "presence_penalty": 0.0 })));
}

#[test]
fn another_template_can_be_given_and_may_refuse_a_chat() {
    let template = tempfile::NamedTempFile::new().unwrap();
    let text = "{% if messages[0].role != 'user' %}{{ raise_exception('users first') }}{% endif %}\r\n{{ messages[0].content.strip() }}";
    fs::write(&template, text).unwrap();
    let server = serve(SIXTEEN, &["--chat-template", template.path().to_str().unwrap()]);
    let reply = server
        .post(CHAT, &with(chat(" def "), json!({ "max_completion_tokens": 1, "return_token_ids": true })));
    assert_eq!(reply["prompt_token_ids"], json!(Case::named("one_token").ids));
    let (status, text) =
        server.post_text(CHAT, &json!({ "messages": [{ "role": "system", "content": "" }] }).to_string());
    assert!(status == 400 && text.contains("users first"), "{text}");

    let port = server.url.rsplit(':').next().unwrap();
    assert_refused(
        runner().arg("serve").arg(fixtures::path("formats/v1.eitri")).args(["--port", port]),
        &["cannot listen", "--port"],
    );
}
