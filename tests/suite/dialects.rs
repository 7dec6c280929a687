//! Tools under templates other than Qwen's: Llama 3's, a named one, and one that has none.

use std::fs;

use eitri_chat::Dialect;
use eitri_chat::parser::Answer;
use eitri_tests::api::*;
use eitri_tests::binaries::{Server, client, runner, succeed};
use eitri_tests::fixtures::{self, SIXTEEN};
use eitri_tests::outputs::Output;
use eitri_tests::reciter::{self, ANSWER, CUE};
use serde_json::{Value, json};

use crate::histories::{calls, result};

const PLAIN: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n";

/// Like Llama 3's, it puts the tools into the first message, and takes one call a turn.
const LLAMA: &str = r#"{% if tools %}Environment: ipython {{ tools | tojson }} {% endif %}{{ messages[0].content }}
{% for m in messages[1:] %}
{% if m.tool_calls | length > 1 %}{{ raise_exception("one call at a time") }}{% endif %}
{% for call in m.tool_calls %}{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}{% endfor %}
[{{ m.role }}] {{ m.content }}
{% endfor %}"#;

fn reciting(phrases: &[&str], template: &str) -> (Server, String) {
    let folder = reciter::checkpoint(&reciter::saying(phrases));
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let artifact = fixtures::compile(folder.path(), fixtures::options(SIXTEEN));
    (Server::start(&artifact, &[]), succeed(runner().arg("inspect").arg(&artifact)).0)
}

fn with_bash(messages: Value) -> Value {
    json!({ "messages": messages, "tools": [bash()], "temperature": 0, "max_tokens": 60 })
}

fn call_of_ls() -> Value {
    json!([{ "name": "bash", "arguments": r#"{"command": "ls"}"# }])
}

#[test]
fn a_template_without_tools_gets_them_described_and_its_calls_constrained() {
    let call =
        ["<tool_call>", "\n{\"name\": \"bash\", \"arguments\": {\"command\": \"ls\"}}\n", "</tool_call>"];
    let (server, inspected) = reciting(&call, PLAIN);
    assert!(server.greeting.contains("described by Eitri") && inspected.contains("described by Eitri"));

    let question = json!({ "role": "user", "content": "Go." });
    let first = server.post(CHAT, &with_bash(json!([question])));
    assert_eq!(said(&first)["calls"], call_of_ls());
    let second =
        with_bash(json!([question, first["choices"][0]["message"], result("1", CUE), result("2", "more")]));
    let prompt = prompt_text(&server, second.clone());
    let history = format!(
        "{}<|im_end|>\n<|im_start|>user\n<tool_response>\n{CUE}\n</tool_response>\n<tool_response>\nmore\n",
        call.concat()
    );
    assert!(
        prompt.starts_with("<|im_start|>system\n")
            && prompt.contains(r#""name": "bash""#)
            && prompt.contains(&history),
        "{prompt}"
    );
    let second = server.post(CHAT, &second);
    assert_eq!(said(&second)["content"], ANSWER.concat());
    assert_eq!(
        second["usage"]["prompt_tokens_details"]["cached_tokens"],
        first["usage"]["total_tokens"].as_u64().unwrap() - 1
    );

    // The model wants `bash`, which is not offered.
    let other = json!({ "tools": [tool("wait", json!({}), &[])], "parallel_tool_calls": false });
    let held = said(&server.post(CHAT, &with(with_bash(json!([question])), other)));
    assert_eq!(held["calls"], json!([{ "name": "wait", "arguments": "{}" }]));
}

#[test]
fn a_line_end_after_a_call_forces_no_further_call() {
    let call = "\n{\"name\": \"bash\", \"arguments\": {\"command\": \"ls\"}}\n";
    let (server, _) = reciting(&["<tool_call>", call, "</tool_call>", "\nThat lists them."], PLAIN);
    let reply = said(&server.post(CHAT, &with_bash(json!([{ "role": "user", "content": "Go." }]))));
    assert_eq!(reply["calls"], call_of_ls());
    assert_eq!(reply["content"].as_str().map(str::trim), Some("That lists them."));
}

#[test]
fn a_template_that_demands_alternating_roles_still_takes_an_agents_history() {
    let server = serve_with_template(
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}[{{ m.content }}]{% endfor %}",
    );
    let history = json!([{ "role": "system", "content": "S" }, calls(&["a"]), result("a", "R"), { "role": "user", "content": "U" }]);
    let prompt = prompt_text(&server, with_bash(history));
    assert!(
        prompt.starts_with("[S\n\n")
            && prompt.ends_with("</tool_call>][<tool_response>\nR\n</tool_response>\n\nU]"),
        "{prompt}"
    );
}

#[test]
fn llama_3_calls_without_a_tag_and_one_at_a_time() {
    let (server, inspected) =
        reciting(&["{\"name\": \"bash\", \"parameters\": ", "{\"command\": \"ls\"}}"], LLAMA);
    assert!(server.greeting.contains("Llama 3's JSON") && inspected.contains("Llama 3's JSON"));
    let request = with_bash(json!([{ "role": "user", "content": "Go" }]));
    for demand in [json!({}), json!({ "tool_choice": "required" })] {
        let request = with(request.clone(), demand);
        assert_eq!(said(&server.post(CHAT, &request))["calls"], call_of_ls());
        assert_eq!(merged(&chunks(&server, CHAT, request))["calls"], call_of_ls());
    }
    let forbidden = said(&server.post(CHAT, &with(request, json!({ "tool_choice": "none" }))));
    assert!(!forbidden["content"].as_str().unwrap().contains("parameters"), "{forbidden}");

    let prompt =
        prompt_text(&server, with_bash(json!([calls(&["a", "b"]), result("b", "2"), result("a", "1")])));
    let turn = |id: &str, text: &str| {
        format!(
            "{{\"name\": \"bash\", \"parameters\": {{\"command\": \"{id}\"}}}}[assistant] \n[tool] {text}\n"
        )
    };
    assert!(prompt.ends_with(&(turn("a", "1") + &turn("b", "2"))), "{prompt}");
}

#[test]
fn an_untagged_object_is_a_call_only_if_it_is_one_of_an_offered_tool() {
    let mut case = Output { format: Dialect::Llama3Json, ..Output::named("xml-single-call") };
    let call = r#"{"name": "bash", "parameters": {"command": "a; b"}}"#;
    let parse = |case: &Output, text: &str| {
        let whole = case.parse([text]);
        assert_eq!(case.parse(text.split_inclusive(|_| true)), whole, "{text}");
        whole
    };
    for (text, count) in [
        (format!("\n{call}"), 1),
        (format!("{call}; {call}\n"), 2),
        (call.replacen('{', r#"{"type": "function", "#, 1), 1),
    ] {
        let calls = vec![("bash".into(), r#"{"command": "a; b"}"#.into()); count];
        assert_eq!(parse(&case, &text), Answer { calls, ..Answer::default() });
    }
    for text in [
        r#"{"name": "bash"}"#,
        &call.replace("bash", "Ada"),
        &format!("Write {call}"),
        " {not JSON",
        "<tool_call>",
    ] {
        assert_eq!(parse(&case, text), Answer { content: text.into(), ..Answer::default() });
    }
    case.is_cut = true;
    assert_eq!(parse(&case, r#"{"answer": [1,"#).content, r#"{"answer": [1,"#);
    assert_eq!(parse(&case, &call[..40]), Answer::default());
}

#[test]
fn a_template_named_tool_use_renders_the_chats_that_have_tools() {
    let default = "  {% macro said(m) %}({{ m.content }}){% endmacro %}\n{{ said(messages[-1]) }}\n  ";
    let for_tools =
        "\n{{ tools | tojson }} Write <tool_call>.\n  {% if true %}{{ messages[-1].content }}{% endif %}\n\n";
    for is_in_files in [false, true] {
        let folder = fixtures::copy_of("tiny-hybrid");
        let path = |name: &str| folder.path().join(name);
        if is_in_files {
            fs::create_dir(path("additional_chat_templates")).unwrap();
            fs::write(path("additional_chat_templates/tool_use.jinja"), for_tools).unwrap();
            fs::write(path("chat_template.jinja"), default).unwrap();
        } else {
            let named = json!([{ "name": "default", "template": default }, { "name": "tool_use", "template": for_tools }]);
            let settings =
                with(fixtures::json("tiny-hybrid/tokenizer_config.json"), json!({ "chat_template": named }));
            fs::write(path("tokenizer_config.json"), settings.to_string()).unwrap();
            fs::remove_file(path("chat_template.jinja")).unwrap();
        }
        let server = Server::start(&fixtures::compile(folder.path(), fixtures::options(SIXTEEN)), &[]);
        assert!(server.greeting.contains("tool calls in Hermes' JSON)"), "{}", server.greeting);
        succeed(client("named_templates.py").arg(&server.url).arg(folder.path()));
    }
}
