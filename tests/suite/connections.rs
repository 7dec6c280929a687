//! Clients that stay silent, send too much, or leave in unusual ways.

use std::io::{Read, Write};
use std::net::TcpStream;

use eitri_tests::api::*;
use eitri_tests::binaries::{Server, limited, runner};
use eitri_tests::fixtures::{self, SIXTEEN};
use eitri_tests::sockets::{LONG_CONTEXT, connect, endless, head, send, status};
use serde_json::json;

#[test]
fn silent_connections_make_room_and_a_running_request_keeps_its_place() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(SIXTEEN));
    let flags = [&LONG_CONTEXT[..], &["--threads", "1"]].concat();
    let server = Server::start_with(limited("-n 64", &runner()), &artifact, &flags);
    let _running = send(connect(&server), &endless(false));
    server.await_metric("requests_running", 1.0);

    let starts = ["", "POST /v1/completions HTTP/1.1\r\nHo", &head(COMPLETIONS, 10)];
    let silent = |start: &&str| {
        let mut client = connect(&server);
        client.write_all(start.as_bytes()).unwrap();
        client
    };
    let mut clients: Vec<TcpStream> = starts.iter().cycle().take(70).map(silent).collect();
    assert_eq!(status(&mut send(connect(&server), &greedy("def", 1))), 200);
    assert_eq!(server.metric("requests_running"), 1.0);
    // The oldest of each kind has gone without a word. A body that had only timed out would have had a 408.
    for client in &mut clients[..starts.len()] {
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn a_head_has_a_limit_of_size() {
    let server = serve(SIXTEEN, &[]);
    for (bytes, expected) in [(60_000, 200), (70_000, 431)] {
        let mut client = connect(&server);
        let request = format!("GET /health HTTP/1.1\r\nHost: test\r\nCookie: {}\r\n\r\n", "a".repeat(bytes));
        client.write_all(request.as_bytes()).unwrap();
        assert_eq!(status(&mut client), expected);
    }
}

#[test]
fn a_client_that_leaves_after_stray_bytes_frees_the_engine() {
    let server = serve(SIXTEEN, &LONG_CONTEXT);
    for stray in ["\r\n", "GET /health HTTP/1.1\r\nHost: test\r\n\r\n"] {
        let mut client = connect(&server);
        let body = endless(false).to_string();
        client.write_all([&head(COMPLETIONS, body.len()), &body, stray].concat().as_bytes()).unwrap();
        server.await_metric("requests_running", 1.0);
        drop(client);
        assert!(server.next_line().contains(" cancelled; "));
    }
}

#[test]
fn bodies_beyond_the_memory_for_them_get_a_429_and_small_ones_pass() {
    const BODY_BYTES: usize = 8 << 20;
    let server = serve(SIXTEEN, &[]);
    let unfinished = |route: &str| {
        let mut client = connect(&server);
        client.write_all(head(route, BODY_BYTES).as_bytes()).unwrap();
        client.write_all(&vec![b' '; BODY_BYTES - 1]).unwrap();
        client
    };
    // A request for the health holds nothing, since it needs no key.
    assert_eq!(status(&mut unfinished("/health")), 405);
    assert!(server.next_line().contains("(405 "));

    let held: Vec<TcpStream> =
        ["/tokenize", CHAT, "/nowhere"].repeat(3).into_iter().map(unfinished).collect();
    let line = server.next_line();
    assert!(line.contains("(429 ") && line.contains("holds 64.0 MiB"), "{line}");
    server.post(COMPLETIONS, &greedy("def", 1));

    drop(held);
    let large = with(greedy("def", 1), json!({ "padding": " ".repeat(BODY_BYTES - 1000) })).to_string();
    assert!((0..100).any(|_| server.post_text(COMPLETIONS, &large).0 == 200));
}
