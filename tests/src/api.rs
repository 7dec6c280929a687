//! Requests to a server of tiny-hybrid, and what clients make of the replies.

use std::path::Path;

use eitri::passes::quantize::Precision;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempPath};

use crate::binaries::{Server, client, succeed};
use crate::fixtures;

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";

pub fn serve(precision: Precision, flags: &[&str]) -> Server {
    Server::start(&fixtures::tiny_hybrid(fixtures::options(precision)), flags)
}

pub fn template_file(source: &str) -> TempPath {
    let path = NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, source).unwrap();
    path
}

pub fn serve_with_template(source: &str) -> Server {
    serve(fixtures::SIXTEEN, &["--chat-template", template_file(source).to_str().unwrap()])
}

pub fn prompt_text(server: &Server, chat: Value) -> String {
    server.post("/apply-template", &chat)["prompt"].as_str().unwrap().into()
}

pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

pub fn greedy(prompt: impl Into<Value>, max_tokens: usize) -> Value {
    json!({ "prompt": prompt.into(), "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true, "return_token_ids": true })
}

pub fn chat(content: impl Into<Value>) -> Value {
    json!({ "model": "any", "messages": [{ "role": "user", "content": content.into() }], "temperature": 0 })
}

pub fn token_ids(reply: &Value) -> Vec<u32> {
    serde_json::from_value(reply["choices"][0]["token_ids"].clone()).unwrap()
}

pub fn chunks(server: &Server, route: &str, body: Value) -> Vec<Value> {
    let (status, text) = server.post_text(route, &with(body, json!({ "stream": true })).to_string());
    assert_eq!(status, 200, "{text}");
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}

/// A streamed chat's choice as it would be whole, merged as clients merge it. Calls lose their ids.
pub fn merged(chunks: &[Value]) -> Value {
    let append = |text: &mut Value, more: &Value| {
        *text = [&*text, more].map(|part| part.as_str().unwrap_or_default()).concat().into()
    };
    let mut message = json!({ "content": "", "reasoning_content": "" });
    let mut calls = vec![];
    for delta in chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]) {
        for key in ["content", "reasoning_content"] {
            append(&mut message[key], &delta[key]);
        }
        for call in delta["tool_calls"].as_array().into_iter().flatten() {
            let index = call["index"].as_u64().unwrap() as usize;
            assert_eq!(call["id"].is_string(), index == calls.len());
            assert!(index < calls.len() || call["function"]["arguments"] == "");
            calls.resize(index + 1, json!({}));
            for key in ["name", "arguments"] {
                append(&mut calls[index][key], &call["function"][key]);
            }
        }
    }
    let reason = chunks.iter().find_map(|chunk| chunk["choices"][0]["finish_reason"].as_str());
    with(message, json!({ "calls": calls, "finish_reason": reason }))
}

/// A whole reply's choice in the same shape.
pub fn said(reply: &Value) -> Value {
    let choice = &reply["choices"][0];
    let message = &reply["choices"][0]["message"];
    let calls: Value =
        message["tool_calls"].as_array().into_iter().flatten().map(|call| call["function"].clone()).collect();
    let text = |key: &str| message[key].as_str().unwrap_or_default();
    json!({ "content": text("content"), "reasoning_content": text("reasoning_content"), "calls": calls, "finish_reason": choice["finish_reason"] })
}

pub fn tool(name: &str, properties: Value, required: &[&str]) -> Value {
    json!({ "type": "function", "function": { "name": name, "parameters": { "type": "object", "properties": properties, "required": required } } })
}

pub fn bash() -> Value {
    tool("bash", json!({ "command": { "type": "string" } }), &["command"])
}

/// Asserts a 4xx in OpenAI's shape, whose message has `phrase`, and returns the error.
#[track_caller]
pub fn refusal(server: &Server, route: &str, body: &str, phrase: &str) -> Value {
    let (status, text) = server.post_text(route, body);
    assert!((400..500).contains(&status), "{body:.200}: {status} {text}");
    let error = serde_json::from_str::<Value>(&text).unwrap()["error"].clone();
    assert!(
        error["type"] == "invalid_request_error" && error["message"].as_str().unwrap().contains(phrase),
        "{body:.200}: {text}"
    );
    error
}

/// Has transformers render some awkward chats with a template, and compares a server's prompts.
pub fn compare_with_transformers(template: &Path) {
    let server = serve(fixtures::DEFAULT, &["--chat-template", template.to_str().unwrap()]);
    succeed(client("templates.py").arg(&server.url).arg(fixtures::path("tiny-hybrid")).arg(template));
}
