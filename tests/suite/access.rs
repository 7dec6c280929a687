//! Who may call the server and how, what it says of those that may not, and its routes for text.

use eitri_tests::api::*;
use eitri_tests::binaries::{Server, assert_refused, runner};
use eitri_tests::fixtures::{self, Case, SIXTEEN};
use serde_json::{Value, json};
use ureq::http::Response;

const PAGE: &str = "http://localhost:5173";

fn post_with(server: &Server, route: &str, headers: &[(&str, &str)]) -> Response<ureq::Body> {
    let request = server.agent.post(format!("{}{route}", server.url));
    let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    request.send(with(chat("hi"), json!({ "max_tokens": 1 })).to_string()).unwrap()
}

fn preflight(server: &Server, origin: &str) -> Response<ureq::Body> {
    let request = server.agent.options(format!("{}{CHAT}", server.url)).header("Origin", origin);
    let request = request.header("Access-Control-Request-Method", "POST");
    request.header("Access-Control-Request-Headers", "authorization,x-stainless-os").call().unwrap()
}

fn status_and_origin(response: &Response<ureq::Body>) -> (u16, Option<&str>) {
    let origin = response.headers().get("access-control-allow-origin");
    (response.status().as_u16(), origin.map(|origin| origin.to_str().unwrap()))
}

#[test]
fn only_pages_of_the_named_origins_may_read_replies() {
    let closed = serve(SIXTEEN, &[]);
    assert_eq!(status_and_origin(&preflight(&closed, PAGE)), (403, None));
    assert!(closed.next_line().contains("--cors-origin"));
    assert_eq!(status_and_origin(&post_with(&closed, CHAT, &[("Origin", PAGE)])), (200, None));

    let flags = [
        "--cors-origin",
        "HTTP://localhost:5173/",
        "--cors-origin",
        "https://a.example:443",
        "--api-key",
        "sesame",
    ];
    let open = serve(SIXTEEN, &flags);
    let answer = preflight(&open, PAGE);
    assert_eq!(status_and_origin(&answer), (204, Some(PAGE)));
    assert_eq!(answer.headers()["access-control-allow-headers"], "authorization,x-stainless-os");
    let others = ["https://a.example", "http://localhost:5174", "https://a.example.b.example"];
    assert_eq!(others.map(|origin| preflight(&open, origin).status().as_u16()), [204, 403, 403]);
    assert_eq!(status_and_origin(&post_with(&open, CHAT, &[("Origin", PAGE)])), (401, Some(PAGE)));

    assert_eq!(
        status_and_origin(&preflight(&serve(SIXTEEN, &["--cors-origin", "*"]), PAGE)),
        (204, Some(PAGE))
    );
    let mut command = runner();
    command.arg("serve").arg(fixtures::path("formats/v1.eitri")).args(["--cors-origin", "localhost:5173"]);
    assert_refused(&mut command, &["such as http://localhost:5173"]);
}

#[test]
fn either_header_may_have_the_key_and_no_encoding_is_taken() {
    let server = serve(SIXTEEN, &["--api-key", "sesame"]);
    let key = ("x-api-key", "sesame");
    let error_of = |headers: &[(&str, &str)]| {
        let mut response = post_with(&server, MESSAGES, headers);
        let body: Value = response.body_mut().read_to_string().unwrap().parse().unwrap();
        (response.status().as_u16(), body["error"].clone())
    };
    assert_eq!(error_of(&[key, ("Authorization", "Bearer other"), ("Content-Encoding", "identity")]).0, 200);
    let (status, error) = error_of(&[("x-api-key", "other")]);
    assert_eq!((status, &error["type"]), (401, &json!("authentication_error")));
    let (status, error) = error_of(&[key, ("Content-Encoding", "zstd")]);
    assert!(status == 415 && error["message"].as_str().unwrap().contains("`zstd`"), "{error}");
}

#[test]
fn the_log_explains_each_refusal_and_quotes_a_request_only_when_verbose() {
    let template = template_file(
        "{% if 'secret' in messages[0].content %}{{ raise_exception(messages[0].content) }}{% endif %}{{ messages[0].content }}",
    );
    for is_verbose in [false, true] {
        let flags = ["--chat-template", template.to_str().unwrap(), "--verbose"];
        let server = serve(SIXTEEN, &flags[..2 + usize::from(is_verbose)]);
        server.get("/api/tags?key=secret");
        assert!(
            server
                .next_line()
                .starts_with("refused GET /api/tags (404 Not Found): there is no route /api/tags;")
        );
        server.post_text(RESPONSES, &json!({ "input": [{ "type": "a\nb" }] }).to_string());
        assert!(
            server
                .next_line()
                .starts_with(r"refused POST /v1/responses (400 Bad Request): `input[0]` has the type `a\nb`")
        );

        server.post_text(CHAT, &chat("a secret").to_string());
        let line = server.next_line();
        assert!(
            line.contains("the chat template refused") && line.contains("secret") == is_verbose,
            "{line}"
        );
        server.post(CHAT, &with(chat("two\nlines\x1b"), json!({ "max_tokens": 1 })));
        assert_eq!(server.next_line().ends_with(r" prompt: two\nlines\u{1b}"), is_verbose);
    }
}

#[test]
fn text_and_tokens_convert_in_both_peers_spellings() {
    let server = serve(SIXTEEN, &["--reasoning", "off", "--context", "8"]);
    let case = Case::named("short");
    for body in [json!({ "content": case.text }), json!({ "prompt": case.text }), chat("List the tests.")] {
        assert_eq!(
            server.post("/tokenize", &body),
            json!({ "tokens": case.ids, "count": case.ids.len(), "max_model_len": 8 })
        );
    }
    assert_eq!(
        server.post("/detokenize", &json!({ "tokens": case.ids })),
        json!({ "content": case.text, "prompt": case.text })
    );
    assert_eq!(prompt_text(&server, chat("List the tests.")), case.text);
    let pieces = server.post("/tokenize", &json!({ "content": "<think>", "with_pieces": true }));
    assert_eq!(pieces["tokens"], json!([{ "id": 2039, "piece": "<think>" }]));
    refusal(&server, "/detokenize", r#"{"tokens": [5, 2048]}"#, "`tokens[1]`");
    refusal(&server, "/tokenize", "{}", "`content`");
}
