//! Tool calls, reasoning and constrained replies, from tiny-hybrid.

use std::fs;

use eitri_chat::Reasoning;
use eitri_chat::grammar::{Calls, Grammars, Shape};
use eitri_tests::api::*;
use eitri_tests::binaries::{Server, client, succeed};
use eitri_tests::engines::MLPERF_TREE;
use eitri_tests::fixtures::{self, SIXTEEN};
use eitri_tests::outputs::Output;
use serde_json::{Value, json};

use crate::text::text_files;

const IM_END: u32 = 2034;

fn task() -> Value {
    with(chat("List the tests."), json!({ "tools": [bash()], "max_tokens": 300 }))
}

fn thinking() -> Value {
    json!({ "chat_template_kwargs": { "enable_thinking": true }, "max_tokens": 600 })
}

/// The reply, which a stream must add up to.
fn ask(server: &Server, request: &Value) -> Value {
    let whole = said(&server.post(CHAT, request));
    assert_eq!(merged(&chunks(server, CHAT, request.clone())), whole);
    whole
}

fn arguments(said: &Value) -> Value {
    assert_eq!(said["finish_reason"], "tool_calls", "{said}");
    said["calls"][0]["arguments"].as_str().unwrap().parse().unwrap()
}

#[test]
fn the_openai_package_runs_a_streamed_tool_loop() {
    let server = serve(SIXTEEN, &["--reasoning", "off", "--api-key", "sesame"]);
    succeed(client("tool_loop.py").args([&server.url, "sesame"]));
}

#[test]
fn a_call_is_what_the_model_wrote_and_a_cut_one_is_never_complete() {
    let server = serve(SIXTEEN, &["--reasoning", "off"]);
    let reply = server.post(CHAT, &with(task(), json!({ "return_token_ids": true })));
    let raw = server.post(COMPLETIONS, &greedy(reply["prompt_token_ids"].clone(), token_ids(&reply).len()));
    let call = arguments(&ask(&server, &task()));
    let markup = format!(
        "<tool_call>\n<function=bash>\n<parameter=command>\n{}\n</parameter>\n</function>\n</tool_call>",
        call["command"].as_str().unwrap()
    );
    assert_eq!(
        (&raw["choices"][0]["text"], &reply["choices"][0]["message"]["content"]),
        (&json!(markup), &Value::Null)
    );

    let cut = with(task(), json!({ "max_tokens": token_ids(&reply).len() - 12 }));
    assert_eq!(
        said(&server.post(CHAT, &cut)),
        json!({ "content": "", "reasoning_content": "", "calls": [], "finish_reason": "length" })
    );
    let streamed = merged(&chunks(&server, CHAT, cut));
    assert!(
        streamed["finish_reason"] == "length"
            && streamed["calls"][0]["arguments"].as_str().unwrap().parse::<Value>().is_err()
    );

    let thought = ask(&server, &with(task(), thinking()));
    let reasoning = thought["reasoning_content"].as_str().unwrap();
    assert!(!reasoning.is_empty() && !reasoning.contains("think>") && thought["content"] == "", "{thought}");
}

/// The model knows only `bash`, so all else comes from the grammar.
#[test]
fn constrained_replies_fit_their_schemas_and_drafts_change_nothing() {
    let fields = json!({ "city": { "enum": ["Oslo", "Lima"] }, "days": { "type": "integer", "minimum": 1, "maximum": 9 },
        "note": { "type": "string", "maxLength": 12 }, "units": { "type": "array", "items": { "type": "boolean" }, "minItems": 1, "maxItems": 2 } });
    let weather = tool("weather", fields, &["city", "days", "note", "units"]);
    let schema = with(weather["function"]["parameters"].clone(), json!({ "additionalProperties": false }));
    let fits = |value: Value| {
        let note = value["note"].as_str().unwrap().chars().count();
        assert!(["Oslo", "Lima"].contains(&value["city"].as_str().unwrap()) && note <= 12, "{value}");
        assert!(
            (1..=9).contains(&value["days"].as_u64().unwrap()) && value["units"][0].is_boolean(),
            "{value}"
        );
    };
    let hermes = tempfile::NamedTempFile::new().unwrap();
    fs::write(&hermes, "{{ tools | tojson }} Write <tool_call>. {{ messages[0].content }}").unwrap();

    let replies = ["--draft off", MLPERF_TREE, "--draft-nodes 32"].map(|drafts| {
        let server = serve(SIXTEEN, &format!("--reasoning off {drafts}").split(' ').collect::<Vec<_>>());
        let mut replies = vec![];
let mut accepted = 0;
        for more in [json!({}), json!({ "temperature": 0.7, "seed": 5 }), thinking()] {
            let mut reply = |demand: Value| {
                let request = with(with(task(), more.clone()), demand);
                accepted += server.post(CHAT, &request)["usage"]["completion_tokens_details"]["accepted_prediction_tokens"].as_u64().unwrap();
                replies.push(ask(&server, &request));
                assert_eq!(replies[replies.len() - 1]["reasoning_content"] != "", more == thinking());
                replies[replies.len() - 1].clone()
            };
            fits(arguments(&reply(json!({ "tools": [bash(), weather], "tool_choice": { "type": "function", "function": { "name": "weather" } } }))));
            let required = reply(json!({ "tools": [weather], "tool_choice": "required", "parallel_tool_calls": false }));
            assert_eq!(required["calls"].as_array().unwrap().len(), 1);
            fits(arguments(&required));
            let json = reply(json!({ "tools": null, "response_format": { "type": "json_schema", "json_schema": { "name": "w", "schema": schema } } }));
            fits(json["content"].as_str().unwrap().parse().unwrap());
            let forbidden = reply(json!({ "tool_choice": "none" }));
            assert!(forbidden["calls"] == json!([]) && !forbidden["content"].as_str().unwrap().contains("<tool_call>"));
        }
        assert_eq!(accepted > 0, drafts != "--draft off");
        replies
    });
    assert!(replies[1] == replies[0] && replies[2] == replies[0]);

    let server = serve(SIXTEEN, &["--chat-template", hermes.path().to_str().unwrap()]);
    let tools = json!([{ "function": { "name": "weather", "parameters": schema } }]);
    fits(arguments(&ask(
        &server,
        &with(task(), json!({ "tools": tools, "tool_choice": "required", "parallel_tool_calls": false })),
    )));
}

#[test]
fn the_grammar_takes_well_formed_calls_in_any_order_and_no_others() {
    let (_, tokenizer) = text_files();
    let grammars = Grammars::new(&tokenizer, 2048, &[IM_END]).unwrap();
    let takes = |case: &Output, is_required: bool, text: &str| {
        let calls = Calls { tools: &case.tools(), is_required, is_single: false };
        let reasoning = if case.thinking_open { Reasoning::Open } else { Reasoning::Closed };
        let mut constraint = grammars
            .constraint(&Shape { reasoning, answer: None, dialect: case.format, calls: Some(calls) })
            .unwrap();
        let mut tokens = tokenizer.encode(text, false).unwrap().into_iter().chain([IM_END]);
        tokens.all(|token| {
            constraint.allowed().unwrap().is_allowed(token)
                && (token == IM_END || constraint.push(token).is_ok())
        })
    };
    // These leave a block open, or spell JSON in a way that the grammar does not.
    let sloppy =
        ["truncated", "think-unclosed", "xml-python-literals", "xml-array-and-object", "hermes-escapes"];
    for case in Output::all().iter().filter(|case| !sloppy.iter().any(|start| case.id.starts_with(start))) {
        assert!(takes(case, false, &case.output), "{}", case.id);
        assert_eq!(takes(case, true, &case.output), case.expect["content"].is_null(), "{}", case.id);
    }
    let case = Output::named("xml-optional-before-required");
    for (from, to) in [
        ("read_file", "read"),
        ("=limit", "=offset"),
        ("40", "forty"),
        ("<parameter=path>\nsrc/lib.rs\n</parameter>\n", ""),
    ] {
        assert!(!takes(&case, false, &case.output.replace(from, to)), "{to}");
    }
    for value in ["", "x", "x\n"] {
        let call = |rest: &str| {
            format!(
                "<tool_call>\n<function=write_file>\n<parameter=path>\n{value}</parameter>\n{rest}</function>\n</tool_call>"
            )
        };
        let case = Output::named("xml-edge-newlines");
        assert!(takes(&case, true, &call("<parameter=content>\n\n</parameter>\n")));
        assert!(!takes(
            &case,
            true,
            &(call("") + "\n</parameter>\n<parameter=content>\n\n</parameter>\n</function>\n</tool_call>")
        ));
    }
    let mut case = Output::named("xml-single-call");
    for (pattern, is_taken) in
        [("^git [a-z -]+$", true), ("status", true), ("^status", false), ("a/b", false)]
    {
        case.tools[0]["function"]["parameters"]["properties"]["command"]["pattern"] = pattern.into();
        assert_eq!(takes(&case, true, &case.output), is_taken, "{pattern}");
    }
}

#[test]
fn awkward_parameters_still_get_a_call_unless_the_tool_is_strict() {
    let server = serve(SIXTEEN, &["--reasoning", "off"]);
    let request = |schema: Value, is_strict: bool| {
        let mut tool = tool("bash", json!({ "command": schema }), &["command"]);
        tool["function"]["strict"] = is_strict.into();
        with(task(), json!({ "tools": [tool], "tool_choice": "required", "parallel_tool_calls": false }))
    };
    for (least, most) in [(0, 100), (1, 1), (1, 10_000), (3, 5)] {
        let reply = server
            .post(CHAT, &request(json!({ "type": "string", "minLength": least, "maxLength": most }), true));
        assert!(
            (least..=most).contains(&arguments(&said(&reply))["command"].as_str().unwrap().chars().count())
        );
    }
    for schema in [
        json!({ "type": "string", "pattern": "^(?!rm)" }),
        json!({ "type": "array", "maxItems": 0, "enum": ["a"] }),
    ] {
        let command = &arguments(&said(&server.post(CHAT, &request(schema.clone(), false))))["command"];
        assert_eq!(command.is_array(), schema["type"] == "array", "{command}");
        refusal(&server, CHAT, &request(schema, true).to_string(), "tool `bash` cannot be enforced");
    }
}

#[test]
fn templates_render_as_transformers_renders_them() {
    let folder = fixtures::path("tiny-hybrid");
    let templates = [folder.join("chat_template.jinja"), folder.join("../../clients/corners.jinja")];
    for template in templates.iter() {
        compare_with_transformers(template);
    }
}

#[test]
fn a_schema_that_is_loosened_is_logged() {
    let server = serve(fixtures::DEFAULT, &["--reasoning", "off"]);
    let impossible = tool("f", json!({ "n": { "type": "integer", "minimum": 2, "maximum": 1 } }), &["n"]);
    let demand = json!({ "tools": [impossible], "tool_choice": "required", "max_tokens": 4 });
    server.post(CHAT, &with(chat("hi"), demand));
    let line = server.log.lock().unwrap().recv().unwrap();
    assert!(line.starts_with("warning: a tool's schema cannot be enforced"), "{line}");
}

#[test]
fn a_tool_that_cannot_be_enforced_does_not_fail_a_strict_one_beside_it() {
    let server = serve(SIXTEEN, &["--reasoning", "off"]);
    let mut strict = bash();
    strict["function"]["strict"] = true.into();
    let mail = tool(
        "mail",
        json!({ "to": { "type": "string", "format": "email", "pattern": "^(?!\\.)[a-z.@]+$" } }),
        &["to"],
    );
    assert!(
        arguments(&ask(&server, &with(task(), json!({ "tools": [strict, mail] }))))["command"].is_string()
    );

    let only_wait =
        json!({ "mode": "required", "tools": [{ "type": "function", "function": { "name": "wait" } }] });
    let choice = json!({ "type": "allowed_tools", "allowed_tools": only_wait });
    let demand = json!({ "tools": [bash(), tool("wait", json!({}), &[])], "tool_choice": choice, "parallel_tool_calls": false });
    assert_eq!(ask(&server, &with(task(), demand))["calls"], json!([{ "name": "wait", "arguments": "{}" }]));
}

#[test]
fn an_answers_schema_is_refused_only_for_what_it_forbids() {
    let server = serve(SIXTEEN, &["--reasoning", "off"]);
    let request = |schema: &Value, is_strict: bool| {
        let format =
            json!({ "type": "json_schema", "json_schema": { "schema": schema, "strict": is_strict } });
        with(chat("Fill in the form."), json!({ "response_format": format, "max_tokens": 1 }))
    };
    let record = json!({ "type": "object", "propertyNames": { "type": "string" }, "additionalProperties": { "type": "integer", "format": "int32" } });
    let overlapping = json!({ "oneOf": [record, { "type": "object" }] });
    for request in [request(&record, true), request(&overlapping, false)] {
        assert!(said(&server.post(CHAT, &request))["content"].as_str().unwrap().starts_with('{'));
    }
    assert_eq!(
        refusal(&server, CHAT, &request(&overlapping, true).to_string(), "oneOf")["param"],
        "response_format"
    );
}
