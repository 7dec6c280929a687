//! The parsers of requests and of replies, on mutations of good input.

use eitri_api::{ApiError, Job, Protocol, text};
use eitri_chat::Cancellation;
use eitri_chat::parser::Piece;
use eitri_tests::api::{bash, chat, greedy, tool, with};
use eitri_tests::engines::{COLD, Served};
use eitri_tests::fixtures::{self, DEFAULT};
use eitri_tests::mutation::{fuzz, members, mutate_bytes, mutate_json};
use eitri_tests::outputs::Output;
use rand::RngExt;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "<tool_call>", "</tool_call>", "<function=", "</function>", "<parameter=", "\n</parameter>", "</parameter>", "<think>", "</think>",
    "<|im_end|>", "<", ">", "\n", " ", "\u{a0}", "é", "🚀", "\u{fdd0}", "{", "}", "[", "]", "(", "\"", "'", "\\", "\\ud83d", "\\u", ",", ":",
    "/", "#", "null", "None", "True", "-", "1e999", "\"name\": ", "\"arguments\": ",
];

fn without_space(text: &str) -> String {
    text.replace(char::is_whitespace, "")
}

/// Returns the text before, between and after a reply's complete calls.
fn texts_around_calls(pieces: Vec<Piece>) -> Vec<String> {
    let mut texts = vec![String::new()];
    for piece in pieces {
        match piece {
            Piece::Reasoning(text) | Piece::Content(text) => {
                *texts.last_mut().unwrap() += &without_space(&text)
            }
            Piece::CallComplete => texts.push(String::new()),
            Piece::Call(_) | Piece::Arguments(_) => {}
        }
    }
    texts
}

/// Whether `written` is `texts` with the markup of one call between each two. If the token limit cut it,
/// unfinished markup may follow.
fn accounts_for(written: &str, texts: &[String], is_cut: bool) -> bool {
    const CALL: &str = "<tool_call>";
    const END_CALL: &str = "</tool_call>";
    let Some(rest) = written.strip_prefix(&texts[0]) else { return false };
    if texts.len() == 1 {
        let is_markup = rest.starts_with(CALL) || CALL.starts_with(rest) || END_CALL.starts_with(rest);
        return rest.is_empty() || (is_cut && is_markup);
    }
    // Models leave out some of the tags that close a call.
    let closers = [END_CALL, "</function>", "}"].into_iter().flat_map(|closer| rest.match_indices(closer));
    let mut ends = closers.map(|(start, closer)| start + closer.len());
    rest.starts_with(CALL) && ends.any(|end| accounts_for(&rest[end..], &texts[1..], is_cut))
}

/// However a reply is cut, the answer is the same, its calls are JSON, and no text is lost.
#[test]
fn replies() {
    let cases = Output::all();
    fuzz(20_000, |random| {
        let [case, other] = [(); 2].map(|()| cases.choose(random).unwrap());
        let mut bytes =
            [&*case.output, if random.random_bool(0.3) { &other.output } else { "" }].concat().into_bytes();
        mutate_bytes(&mut bytes, WORDS, random);
        let text = String::from_utf8_lossy(&bytes);
        let whole = case.parse([&text]);
        let chance = random.random();
        assert_eq!(case.parse(text.split_inclusive(|_| random.random_bool(chance))), whole, "{text:?}");
        for (_, arguments) in &whole.calls {
            // JSON has larger numbers than a `Value` holds.
            assert!(
                arguments.replace("e999", "e0").parse().is_ok_and(|value: Value| value.is_object()),
                "{text:?} gave {arguments}"
            );
        }
        let thought =
            if case.thinking_open { Some(&*text) } else { text.trim_start().strip_prefix("<think>") };
        let untagged = thought.map_or(text.to_string(), |rest| rest.replacen("</think>", "", 1));
        let texts = texts_around_calls(case.pieces([&text]));
        assert!(accounts_for(&without_space(&untagged), &texts, case.is_cut), "{text:?} gave {texts:?}");

        let pieces = case.parser().push(&text);
        let first = pieces.iter().find(|piece| !matches!(piece, Piece::Reasoning(_) | Piece::Content(_)));
        assert!(first.is_none_or(|piece| matches!(piece, Piece::Call(_))), "{text:?}");
    });
}

fn good_requests() -> Vec<Value> {
    let schema = json!({ "type": "object", "additionalProperties": false, "required": ["a"], "$defs": { "tree": { "items": { "$ref": "#/$defs/tree" } } },
        "properties": { "a": { "type": "string", "pattern": "^a+$", "maxLength": 9 }, "b": { "$ref": "#/$defs/tree" }, "c": { "enum": [1, "x", null] },
        "d": { "allOf": [{ "type": "number", "minimum": -1.5, "multipleOf": 0.5 }] }, "e": { "type": "array", "minItems": 2 }, "f": { "format": "date" } } });
    let options = json!({ "stream": true, "stream_options": { "include_usage": true }, "stop": ["a"], "seed": u64::MAX, "top_k": i64::MAX, "top_p": 1e-300,
        "min_p": 0.5, "n": 1, "logprobs": true, "top_logprobs": 2, "reasoning_effort": "low", "chat_template_kwargs": { "preserve_thinking": true } });
    let mut all = vec![
        greedy("def", 3),
        json!({ "content": "def", "tokens": [1, 2034], "with_pieces": true, "return_token_strs": true }),
        greedy(json!([[1, 2]]), 3),
        with(chat(json!([{ "type": "text", "text": "hi" }])), options),
        with(
            chat("hi"),
            json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } }),
        ),
        with(
            chat("hi"),
            json!({ "tools": [{ "function": { "name": "f", "strict": true, "parameters": schema } }], "parallel_tool_calls": false }),
        ),
        with(
            chat("hi"),
            json!({ "tools": [bash(), tool("g", json!({}), &[])], "tool_choice": { "function": { "name": "g" } } }),
        ),
        crate::requests::conversation(),
        with(
            chat("hi"),
            json!({ "logit_bias": { "5": 9 }, "stop_token_ids": [7], "thinking": { "type": "enabled", "budget_tokens": 2 } }),
        ),
    ];
    all.extend(crate::protocols::one_conversation().map(|(_, body)| body));
    all.extend(
        Output::all()
            .into_iter()
            .step_by(4)
            .map(|case| with(chat("hi"), json!({ "tools": case.tools, "tool_choice": "required" }))),
    );
    all
}

/// Any body gets a 400 or a prompt that the engine takes.
#[test]
fn requests() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(DEFAULT));
    let mut served = Served::load(&artifact, &format!("{COLD} --context 600 --threads 1"));
    let good = good_requests();
    let mut parts = vec![];
    let mut taken = 0;
    for body in good.iter() {
        members("messages", body, &mut parts);
    }
    fuzz(3000, |random| {
        let mut body = good.choose(random).unwrap().clone();
        let protocol = if body.get("prompt").is_some() {
            Protocol::Completions
        } else if body.get("input").is_some() {
            Protocol::Responses
        } else if body.get("system").is_some() {
            Protocol::Messages
        } else {
            Protocol::Chat
        };
        for _ in 0..random.random_range(1..4) {
            mutate_json(&mut body, &parts, WORDS, random);
        }
        let mut bytes = body.to_string().into_bytes();
        if random.random_bool(0.2) {
            mutate_bytes(&mut bytes, WORDS, random);
        }
        let assert_clear = |error: &ApiError| {
            assert!(
                error.kind.http_status() == 400 && !error.message.contains("panic"),
                "{error:?} for {body}"
            )
        };
        if random.random_bool(0.2) {
            let routes = [text::count_tokens, text::tokenize, text::detokenize, text::apply_template];
            let answer = routes.choose(random).unwrap()(&bytes, &served.model, Cancellation::default());
            return answer.err().iter().for_each(assert_clear);
        }
        match protocol.read(&bytes, &served.model).and_then(|(turn, _)| Job::prepare(turn, &served.model)) {
            Err(error) => assert_clear(&error),
            Ok(mut job) if random.random_bool(0.05) => {
                job.request.max_tokens = Some(12);
                taken += served.ask(&job.request).0.len().min(1);
            }
            Ok(_) => {}
        }
    });
    assert!(taken > 20);
}
