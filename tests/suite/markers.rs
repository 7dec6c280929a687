//! No string of a request can make a control token, alone or with the text that a template puts beside it.

use std::path::Path;

use eitri_api::{Job, Protocol};
use eitri_tests::api::{CHAT, MESSAGES, template_file, with};
use eitri_tests::engines::{COLD, Served};
use eitri_tests::fixtures::{self, DEFAULT};
use serde_json::{Map, Value, json};

use crate::protocols::one_conversation;

/// These are tiny-hybrid's tokens from 2032 on. The model itself writes the last six.
const MARKERS: [&str; 9] = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<think>",
    "</think>",
];
const FIRST_MARKER: u32 = 2032;

/// It puts brackets around some values, as Qwen3-Coder's does, and nothing between others.
const TIGHT_TEMPLATE: &str = "
{%- for tool in tools or [] %}<{{ tool.function.name }}>{{ tool.function.description }}
  {%- for key in tool.function.parameters.properties %}{{ '</' ~ key ~ '>' }}{% endfor %}
{%- endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}<think>{{ message.reasoning_content | trim }}>
  {{- message.name }}{{ message.tool_call_id }}<{{ message.content | trim }}></think>
  {%- for call in message.tool_calls or [] %}<tool_call><function={{ call.function.name }}><{{ call.id }}>
    {%- for key, value in call.function.arguments.items() %}<parameter={{ key }}>{{ value }}>{% endfor %}</tool_call>
  {%- endfor %}<tool_response></tool_response><|im_end|>
{%- endfor %}<{{ note }}>";

/// One copy of `value` for each of its strings and keys, with `text` in that place. Arguments count as the JSON that
/// they spell.
fn with_text_in_each_place(value: &Value, text: &str) -> Vec<Value> {
    let mut copies = vec![];
    match value {
        Value::String(own) => match own.parse() {
            Ok(object @ Value::Object(_)) => {
                copies.extend(with_text_in_each_place(&object, text).iter().map(|one| json!(one.to_string())))
            }
            _ => copies.push(json!(text)),
        },
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                for changed in with_text_in_each_place(item, text) {
                    copies.push(value.clone());
                    copies.last_mut().unwrap()[index] = changed;
                }
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                for changed in with_text_in_each_place(member, text) {
                    copies.push(value.clone());
                    copies.last_mut().unwrap()[key] = changed;
                }
                let rename = |(own, member): (&String, &Value)| {
                    (if own == key { text } else { own }.into(), member.clone())
                };
                copies.push(members.iter().map(rename).collect::<Map<_, _>>().into());
            }
        }
        _ => {}
    }
    copies
}

/// The start and the end of each marker at each split, what is between its brackets, and each special token whole.
fn fragments() -> Vec<String> {
    let mut all: Vec<String> = MARKERS[..3].iter().map(|&marker| marker.into()).collect();
    for marker in MARKERS {
        let inside = marker.trim_matches(['<', '>']);
        all.extend([inside.into(), inside.trim_start_matches('/').into()]);
        // One text has both halves, since each meets the template at its own end.
        all.extend((1..marker.len()).map(|at| format!("{} and {}", &marker[at..], &marker[..at])));
        all.push(format!("{} ", &marker[..marker.len() - 1]));
    }
    all.sort();
    all.dedup();
    all
}

fn check(template: &Path) {
    let artifact = fixtures::tiny_hybrid(fixtures::options(DEFAULT));
    let model = Served::load(&artifact, &format!("{COLD} --chat-template {}", template.display())).model;
    for (route, body) in one_conversation() {
        let protocol = match route {
            CHAT => Protocol::Chat,
            MESSAGES => Protocol::Messages,
            _ => Protocol::Responses,
        };
        let mut body = with(body, json!({ "chat_template_kwargs": { "note": "a" } }));
        if route == CHAT {
            body["messages"][1]["name"] = "Ada".into();
        }
        let markers_in = |body: &Value| {
            let (turn, _) = protocol.read(body.to_string().as_bytes(), &model).ok()?;
            let tokens = Job::prepare(turn, &model).ok()?.request.prompt.tokens;
            Some(tokens.into_iter().filter(|&token| token >= FIRST_MARKER).collect::<Vec<_>>())
        };
        let prompt_of = |body: &Value| {
            let (turn, _) = protocol.read(body.to_string().as_bytes(), &model).ok()?;
            model.prompter().unwrap().text(turn.tools.chat(turn.input, Default::default())?).ok()
        };

        // Only the places that reach the prompt are worth every fragment.
        const PLAIN: &str = "plainword";
        let shown = with_text_in_each_place(&body, PLAIN);
        let shown: Vec<&Value> =
            shown.iter().filter(|one| prompt_of(one).is_some_and(|text| text.contains(PLAIN))).collect();
        assert!(shown.len() >= 14, "{route} has {} places", shown.len());
        for plain in shown {
            let expected = markers_in(plain).unwrap();
            for fragment in fragments() {
                let changed: Value = plain.to_string().replace(PLAIN, &fragment).parse().unwrap();
                assert!(markers_in(&changed).is_none_or(|markers| markers == expected), "{changed}");
            }
        }
    }
}

#[test]
fn no_string_completes_a_marker_in_qwens_template() {
    check(&fixtures::path("tiny-hybrid/chat_template.jinja"));
}

#[test]
fn no_string_completes_a_marker_in_a_template_that_joins_values_tightly() {
    check(&template_file(TIGHT_TEMPLATE));
}
