//! Anthropic's Messages and OpenAI's Responses, beside chat completions.

use eitri_tests::api::*;
use eitri_tests::binaries::{Server, client, succeed};
use eitri_tests::fixtures::SIXTEEN;
use eitri_tests::reciter::{self, ANSWER, CUE, THOUGHT};
use serde_json::{Value, json};

/// Each route, with one conversation as its clients send it.
pub fn one_conversation() -> [(&'static str, Value); 3] {
    let schema = &bash()["function"]["parameters"];
    let arguments = |command: &str| json!({ "command": command }).to_string();

    let call = |id: &str, command| json!({ "id": id, "type": "function", "function": { "name": "bash", "arguments": arguments(command) } });
    let chat = json!({ "max_tokens": 1, "tools": [{ "type": "function", "function": { "name": "bash", "description": "Runs it.", "parameters": schema } }], "messages": [
        { "role": "system", "content": "Be brief." },
        { "role": "user", "content": "How full are the tanks?" },
        { "role": "assistant", "reasoning_content": "Look.", "content": "One moment.", "tool_calls": [call("1", "cat north"), call("2", "cat south")] },
        { "role": "tool", "tool_call_id": "1", "content": "15" },
        { "role": "tool", "tool_call_id": "2", "content": "80" },
        { "role": "system", "content": "Use litres." },
    ] });

    let text = |text: &str| json!({ "type": "text", "text": text, "cache_control": { "type": "ephemeral" } });
    let call = |id: &str, command: &str| json!({ "type": "tool_use", "id": id, "name": "bash", "input": { "command": command } });
    let messages = json!({
        "max_tokens": 1,
        "system": [text("x-anthropic-billing-header: cc_version=2.1.358.640; cch=1f;"), text("Be brief.")],
        "tools": [{ "input_schema": schema, "name": "bash", "description": "Runs it." }, { "type": "web_search_20250305", "name": "web_search" }],
        "metadata": { "user_id": "1" },
        "context_management": { "edits": [] },
        "messages": [
            { "role": "user", "content": [text("How full are "), text("the tanks?")] },
            { "role": "assistant", "content": [
                { "type": "thinking", "thinking": "Look.", "signature": "" }, text("One moment."), call("1", "cat north"), call("2", "cat south"),
            ] },
            { "role": "user", "content": [
                { "type": "tool_result", "tool_use_id": "2", "content": [text("80")] },
                { "type": "tool_result", "tool_use_id": "1", "content": "15", "is_error": false },
            ] },
            { "role": "system", "content": [text("Use litres.")] },
        ],
    });

    let call = |id: &str, command| json!({ "type": "function_call", "call_id": id, "name": "bash", "namespace": "shell", "arguments": arguments(command) });
    let function = json!({ "type": "function", "name": "bash", "strict": false, "parameters": schema, "description": "Runs it." });
    let responses = json!({
        "max_output_tokens": 1,
        "instructions": "Be brief.",
        "tools": [{ "type": "namespace", "name": "shell", "tools": [function] }, { "type": "web_search" }],
        "store": false,
        "include": ["reasoning.encrypted_content"],
        "input": [
            { "role": "user", "content": "How full are the tanks?" },
            { "type": "reasoning", "summary": [], "content": [{ "type": "reasoning_text", "text": "Look." }], "encrypted_content": null },
            { "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": "One moment." }] },
            call("1", "cat north"),
            call("2", "cat south"),
            { "type": "function_call_output", "call_id": "2", "output": "80" },
            { "type": "function_call_output", "call_id": "1", "output": [{ "type": "input_text", "text": "15" }] },
            { "type": "message", "role": "developer", "content": [{ "type": "input_text", "text": "Use litres." }] },
        ],
    });
    [(CHAT, chat), (MESSAGES, messages), (RESPONSES, responses)]
}

fn stepper(flags: &[&str]) -> Server {
    reciter::serve(&reciter::calling("step", "place", "north"), flags)
}

/// A stream's events, each of which must be named by its type.
fn events(server: &Server, route: &str, body: &Value) -> Vec<Value> {
    let (status, text) = server.post_text(route, &with(body.clone(), json!({ "stream": true })).to_string());
    assert_eq!(status, 200, "{text}");
    let event = |block: &str| {
        let (name, data) = block.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let data: Value = data.parse().unwrap();
        assert_eq!(data["type"], name);
        data
    };
    text.split_terminator("\n\n").map(event).collect()
}

/// The types of events, or of their deltas, without repeats.
fn outline(events: &[Value]) -> String {
    let name = |event: &Value| {
        event["delta"]["type"].as_str().or(event["type"].as_str()).unwrap().replace("response.", "")
    };
    let mut names: Vec<String> = events.iter().map(name).collect();
    names.dedup();
    names.join(" ")
}

#[test]
fn one_conversation_has_one_prompt_and_one_cache() {
    let server = serve(SIXTEEN, &["--verbose"]);
    let [chat, messages, responses] = one_conversation().map(|(route, body)| {
        let usage = server.post(route, &body)["usage"].take();
        let prompt = server.next_line().split_once(" prompt: ").unwrap().1.to_string();
        server.next_line();
        (prompt, usage)
    });
    assert!(
        chat.0.contains(r"15\n</tool_response>\n<tool_response>\n80") && chat.0.contains("Look."),
        "{}",
        chat.0
    );
    assert_eq!([&messages.0, &responses.0], [&chat.0; 2]);

    let prompt = chat.1["prompt_tokens"].as_u64().unwrap();
    let cached = messages.1["cache_read_input_tokens"].as_u64().unwrap();
    assert!(cached + 4 >= prompt && messages.1["input_tokens"] == prompt - cached, "{}", messages.1);
    assert!(
        responses.1["input_tokens"] == prompt
            && responses.1["input_tokens_details"]["cached_tokens"] == cached
    );
    assert_eq!(
        server.post("/v1/messages/count_tokens?beta=true", &one_conversation()[1].1),
        json!({ "input_tokens": prompt })
    );
}

#[test]
fn a_deferred_tool_is_shown_where_it_is_loaded() {
    let server = stepper(&["--verbose"]);
    let search = json!({ "name": "search", "input_schema": {} });
    let step = json!({ "name": "step", "description": "WALKS", "input_schema": {}, "defer_loading": true });
    let ask = |tools: Value, messages: &[Value]| {
        let reply = server.post(MESSAGES, &json!({ "tools": tools, "messages": messages }));
        let prompt = server.next_line();
        server.next_line();
        (prompt, reply)
    };
    let mut messages = vec![json!({ "role": "user", "content": "Go." })];
    let (_, first) = ask(json!([search]), &messages);

    let call = json!({ "type": "tool_use", "id": "1", "name": "search", "input": {} });
    let reference = json!({ "type": "tool_reference", "tool_name": "step" });
    let result = json!({ "type": "tool_result", "tool_use_id": "1", "content": [reference, reference] });
    messages.push(json!({ "role": "assistant", "content": [call] }));
    messages.push(json!({ "role": "user", "content": [result] }));
    let (prompt, second) = ask(json!([step, search]), &messages);
    assert!(prompt.matches("WALKS").count() == 1 && prompt.find("WALKS") > prompt.find("Go."), "{prompt}");
    assert_eq!(second["content"][1]["name"], "step");
    let cached = second["usage"]["cache_read_input_tokens"].as_u64().unwrap();
    assert!(cached + 4 >= first["usage"]["input_tokens"].as_u64().unwrap(), "{second}");

    // Nothing could load it here, so it is offered from the start.
    let hosted = json!({ "type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex" });
    for tools in [json!([step, search, hosted]), json!([step])] {
        assert!(ask(tools, &messages[..1]).0.contains("WALKS"));
    }
}

#[test]
fn the_sdks_finish_their_tool_loops_from_the_cache() {
    const CONTEXT: &str = "8192";
    let server = stepper(&["--api-key", "sesame", "--context", CONTEXT]);
    let home = tempfile::TempDir::new().unwrap();
    let mut script = client("agent_loops.py");
    print!("{}", succeed(script.env("HOME", home.path()).args([&server.url, "sesame", CONTEXT])).0);
}

#[test]
fn a_message_streams_its_blocks_in_order() {
    let server = stepper(&[]);
    let ask = |text: &str, more: Value| {
        let body = json!({ "max_tokens": 32000, "tools": [{ "name": "step", "input_schema": {} }], "messages": [{ "role": "user", "content": text }] });
        with(body, more)
    };
    let streamed = events(&server, MESSAGES, &ask("Go.", json!({})));
    assert_eq!(
        outline(&streamed),
        "message_start content_block_start thinking_delta signature_delta content_block_stop \
         content_block_start input_json_delta content_block_stop message_delta message_stop"
    );
    let arguments: String =
        streamed.iter().filter_map(|event| event["delta"]["partial_json"].as_str()).collect();
    let whole = server.post(MESSAGES, &ask("Go.", json!({})));
    assert_eq!(
        [&arguments.parse().unwrap(), &whole["content"][1]["input"]],
        [&json!({ "place": "north" }); 2]
    );
    assert_eq!(
        (&whole["content"][0]["thinking"], &whole["stop_reason"]),
        (&json!(THOUGHT.trim()), &json!("tool_use"))
    );

    let ending = |text: &str, more: Value| {
        let reply =
            server.post(MESSAGES, &with(ask(text, more), json!({ "thinking": { "type": "disabled" } })));
        json!([reply["content"], reply["stop_reason"], reply["stop_sequence"]])
    };
    let text = |text: &str| json!([{ "type": "text", "text": text }]);
    assert_eq!(ending(CUE, json!({})), json!([text(&ANSWER.concat()), "end_turn", null]));
    assert_eq!(
        ending(CUE, json!({ "stop_sequences": [" are"] })),
        json!([text(ANSWER[0]), "stop_sequence", " are"])
    );
    assert_eq!(ending("Go.", json!({ "max_tokens": 2 })), json!([[], "max_tokens", null]));
    assert_eq!(ending(CUE, json!({ "tool_choice": { "type": "any" }, "max_tokens": 9 }))[1], "tool_use");
}

#[test]
fn a_response_streams_its_items_and_gives_calls_back_as_their_tools_came() {
    let server = reciter::serve(&reciter::calling("patch", "input", "*** Begin"), &[]);
    let function = json!({ "type": "function", "name": "patch" });
    let ask = |text: &str, tool: &Value| json!({ "input": text, "tools": [tool] });
    let output = |body: &Value| {
        let streamed = events(&server, RESPONSES, body);
        let done = streamed.iter().filter(|event| event["type"] == "response.output_item.done");
        let response = &streamed.last().unwrap()["response"];
        assert_eq!(done.map(|event| event["item"].clone()).collect::<Value>(), response["output"]);
        (outline(&streamed), response.clone())
    };
    let around = |middle: &str| {
        format!(
            "created in_progress output_item.added content_part.added reasoning_text.delta reasoning_text.done \
             content_part.done output_item.done output_item.added {middle} output_item.done completed"
        )
    };

    let (order, response) =
        output(&ask("Go.", &json!({ "type": "namespace", "name": "files", "tools": [function] })));
    assert_eq!(order, around("function_call_arguments.delta function_call_arguments.done"));
    let call = &response["output"][1];
    assert_eq!(
        json!([call["name"], call["namespace"], call["arguments"]]),
        json!(["patch", "files", r#"{"input": "*** Begin"}"#])
    );
    assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 2);

    let custom = json!({ "type": "custom", "name": "patch", "format": { "type": "grammar", "syntax": "lark", "definition": "start: /.+/" } });
    let (order, response) = output(&ask("Go.", &custom));
    assert_eq!(order, around("custom_tool_call_input.delta custom_tool_call_input.done"));
    assert_eq!(response["output"][1]["input"], "*** Begin");

    // The client sends the items back, and the history renders to what the cache holds.
    let result = json!({ "type": "custom_tool_call_output", "call_id": response["output"][1]["call_id"], "output": CUE });
    let input =
        json!([{ "role": "user", "content": "Go." }, response["output"][0], response["output"][1], result]);
    let (order, next) = output(&json!({ "input": input, "tools": [custom] }));
    assert_eq!(order, around("content_part.added output_text.delta output_text.done content_part.done"));
    assert_eq!(next["output"][1]["content"][0]["text"], ANSWER.concat());
    let earlier = response["usage"]["total_tokens"].as_u64().unwrap();
    assert_eq!(next["usage"]["input_tokens_details"]["cached_tokens"], earlier - 1);

    let (_, cut) = output(&with(ask("Go.", &function), json!({ "max_output_tokens": 5 })));
    assert_eq!((&cut["status"], cut["output"].as_array().unwrap().len()), (&json!("incomplete"), 1));
}

#[test]
fn tools_of_one_name_in_two_namespaces_stay_apart() {
    let server = reciter::serve(&reciter::calling("south.read", "path", "a"), &[]);
    let space = |name: &str| json!({ "type": "namespace", "name": name, "tools": [{ "type": "function", "name": "read" }] });
    let reply = server.post(RESPONSES, &json!({ "input": "Go.", "tools": [space("north"), space("south")] }));
    assert_eq!([&reply["output"][1]["namespace"], &reply["output"][1]["name"]], ["south", "read"]);
}

#[test]
fn each_protocol_has_its_own_errors_and_its_own_words_for_overflow() {
    let server = serve(SIXTEEN, &["--context", "200"]);
    let long = "word ".repeat(2000);
    let tokens = &server.post("/v1/messages/count_tokens", &chat(&*long))["input_tokens"];
    let (status, text) = server.post_text(MESSAGES, &chat(&*long).to_string());
    let body: Value = text.parse().unwrap();
    assert_eq!(
        json!([status, body["type"], body["error"]["type"]]),
        json!([400, "error", "invalid_request_error"])
    );
    assert!(
        body["error"]["message"]
            .as_str()
            .unwrap()
            .starts_with(&format!("prompt is too long: {tokens} tokens > 200 maximum"))
    );

    let request = json!({ "input": long });
    let error = refusal(
        &server,
        RESPONSES,
        &request.to_string(),
        "This model's maximum context length is 200 tokens",
    );
    let streamed = events(&server, RESPONSES, &request);
    assert_eq!(outline(&streamed), "created in_progress failed");
    assert_eq!([&error["code"], &streamed[2]["response"]["error"]["code"]], ["context_length_exceeded"; 2]);
    assert_eq!(server.metric("requests_total{outcome=\"400\"}"), 3.0);

    assert_eq!(server.get("/v1/messages/batches").1["error"]["type"], "not_found_error");
    for (route, body, phrase) in [
        (MESSAGES, json!({ "system": "Be brief." }), "`messages`"),
        (MESSAGES, chat(json!([{ "type": "image", "source": {} }])), "takes only text"),
        (MESSAGES, with(chat("hi"), json!({ "mcp_servers": [{}] })), "`mcp_servers`"),
        (MESSAGES, with(chat("hi"), json!({ "tools": [bash()] })), "`input_schema`"),
        (
            MESSAGES,
            with(chat("hi"), json!({ "tool_choice": { "type": "tool", "name": "f" } })),
            "not in `tools`",
        ),
        (RESPONSES, chat("hi"), "`input`"),
        (RESPONSES, json!({ "input": "hi", "previous_response_id": "resp_1" }), "send the whole history"),
        (RESPONSES, json!({ "input": "hi", "background": true }), "`background`"),
        (RESPONSES, json!({ "input": [{ "type": "item_reference", "id": "1" }] }), "item_reference"),
        (
            RESPONSES,
            json!({ "input": "hi", "text": { "format": { "type": "json_schema", "schema": { "not": { "type": "null" } } } } }),
            "`text.format`",
        ),
    ] {
        refusal(&server, route, &body.to_string(), phrase);
    }
}

#[test]
fn each_protocol_can_hold_the_answer_to_a_schema() {
    let server = serve(SIXTEEN, &["--reasoning", "off"]);
    let format = json!({ "type": "json_schema", "name": "n", "schema": { "enum": ["only"] } });
    let message = server.post(MESSAGES, &with(chat("hi"), json!({ "output_config": { "format": format } })));
    let response = server.post(RESPONSES, &json!({ "input": "hi", "text": { "format": format } }));
    assert_eq!(
        [&message["content"][0]["text"], &response["output"][0]["content"][0]["text"]],
        ["\"only\""; 2]
    );
}
