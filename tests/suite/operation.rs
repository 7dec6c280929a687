//! The server as its operator meets it: the key, the queue, connections, signals, the log and metrics.

use std::io::{BufRead, BufReader, Read};

use eitri_tests::api::*;
use eitri_tests::fixtures::{Case, SIXTEEN};
use eitri_tests::sockets::{LONG_CONTEXT, connect, endless, send};
use serde_json::json;

#[test]
fn all_but_health_needs_the_key() {
    let server = serve(SIXTEEN, &["--api-key", "sesame"]);
    assert!(server.url.starts_with("http://127.0.0.1:"));
    assert_eq!(["/health", "/metrics", "/v1/models"].map(|route| server.get(route).0), [200, 401, 401]);
    assert_eq!(
        refusal(&server, CHAT, &chat("a".repeat(1 << 22)).to_string(), "Bearer")["code"],
        "invalid_api_key"
    );
    let status = |header| {
        let request =
            server.agent.post(format!("{}{COMPLETIONS}", server.url)).header("Authorization", header);
        request.send(greedy("def", 1).to_string()).unwrap().status().as_u16()
    };
    assert_eq!(
        ["Bearer sesame", "bearer  sesame", "Bearer sesam", "Bearer sesame2", "sesame"].map(status),
        [200, 200, 401, 401, 401]
    );
}

#[test]
fn a_full_queue_answers_429_until_a_client_leaves() {
    let server = serve(SIXTEEN, &[&LONG_CONTEXT[..], &["--max-queue", "1", "--parallel", "1"]].concat());
    let running = send(connect(&server), &endless(true));
    server.await_metric("requests_running", 1.0);
    let waiting = send(connect(&server), &endless(false));
    server.await_metric("requests_waiting", 1.0);
    let refused =
        server.agent.post(format!("{}{COMPLETIONS}", server.url)).send(greedy("def", 2).to_string()).unwrap();
    assert_eq!((refused.status().as_u16(), refused.headers()["retry-after"].as_bytes()), (429, &b"1"[..]));

    drop((waiting, running));
    server.await_metric("requests_total{outcome=\"cancelled\"}", 2.0);
    server.await_metric("requests_running", 0.0);
    assert_eq!(
        token_ids(&server.post(COMPLETIONS, &greedy("def", 2))),
        Case::named("one_token").greedy.first.ids[..2]
    );
}

#[test]
fn a_client_that_leaves_during_prefill_frees_the_engine() {
    let server = serve(SIXTEEN, &LONG_CONTEXT);
    for is_streamed in [true, false] {
        let client =
            send(connect(&server), &with(greedy(vec![7; 260_000], 1), json!({ "stream": is_streamed })));
        server.await_metric("requests_running", 1.0);
        drop(client);
        let line = server.next_line();
        assert!(line.contains(" cancelled; ") && line.ends_with("reply: 0 tokens"), "{line}");
    }
}

#[test]
fn a_connection_stays_open_after_a_stream_and_after_an_error() {
    let server = serve(SIXTEEN, &[]);
    let mut client = connect(&server);
    let streamed = with(greedy("def", 3), json!({ "stream": true }));
    for (body, status, end) in
        [(&streamed, "200", "\r\n0\r\n\r\n"), (&json!({}), "400", "}}"), (&streamed, "200", "\r\n0\r\n\r\n")]
    {
        client = send(client, body);
        let mut text = vec![];
        while !text.ends_with(end.as_bytes()) {
            text.push(0);
            client.read_exact(text.last_chunk_mut::<1>().unwrap()).unwrap();
        }
        assert!(text.starts_with(format!("HTTP/1.1 {status}").as_bytes()));
    }
}

#[test]
fn sigterm_lets_running_and_waiting_requests_finish() {
    let mut server = serve(SIXTEEN, &[&LONG_CONTEXT[..], &["--parallel", "1"]].concat());
    let running = send(connect(&server), &endless(true));
    let _idle = connect(&server);
    server.await_metric("requests_running", 1.0);
    let mut waiting = send(connect(&server), &greedy("def", 5));
    server.await_metric("requests_waiting", 1.0);
    server.terminate();
    assert!(server.next_line().starts_with("finishing"));

    let events =
        BufReader::new(running).lines().map(Result::unwrap).filter(|line| line.starts_with("data: {"));
    assert!(events.take(200).count() == 200 && server.process.try_wait().unwrap().is_none());
    let mut reply = String::new();
    waiting.read_to_string(&mut reply).unwrap();
    assert!(reply.contains("\"completion_tokens\":5") && server.process.wait().unwrap().success(), "{reply}");
}

#[test]
fn a_second_signal_stops_at_once() {
    let mut server = serve(SIXTEEN, &LONG_CONTEXT);
    let _running = send(connect(&server), &endless(false));
    server.await_metric("requests_running", 1.0);
    server.terminate();
    server.next_line();
    server.terminate();
    assert_eq!(server.process.wait().unwrap().code(), Some(1));
}

#[test]
fn the_log_and_the_metrics_count_each_request_without_its_text() {
    let server = serve(SIXTEEN, &["--draft", "mtp"]);
    let long = with(chat("List the secret tests. ".repeat(420)), json!({ "max_tokens": 30 }));
    let usages = [(); 2].map(|()| server.post(CHAT, &long)["usage"].clone());
    refusal(&server, CHAT, &json!({ "messages": [{ "role": "secret" }] }).to_string(), "secret");
    let lines = [(); 3].map(|()| server.next_line());
    let prompt = usages[1]["prompt_tokens"].as_u64().unwrap();
    let cached = usages[1]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!(
        prompt > 2500
            && cached + 8 >= prompt
            && lines[1].contains(&format!("{prompt} tokens ({cached} cached)")),
        "{lines:?}"
    );
    assert!(
        lines[1].contains("drafted were accepted")
            && lines[2].starts_with(
                "refused POST /v1/chat/completions (400 Bad Request): `messages[0].role` must be"
            )
            && !lines.concat().contains("secret")
    );

    let accepted: f64 = usages
        .iter()
        .map(|usage| usage["completion_tokens_details"]["accepted_prediction_tokens"].as_f64().unwrap())
        .sum();
    let names = [
        "prompt_tokens_total",
        "cached_tokens_total",
        "accepted_tokens_total",
        "requests_total{outcome=\"400\"}",
        "decode_seconds_count",
    ];
    assert_eq!(
        names.map(|name| server.metric(name)),
        [2.0 * prompt as f64, cached as f64, accepted, 1.0, 2.0]
    );
    assert!(accepted > 0.0 && server.log.lock().unwrap().try_recv().is_err());
}
