//! Whether, how hard and how long a model thinks, and the other options that steer its tokens.

use eitri_tests::api::*;
use eitri_tests::fixtures::{Case, SIXTEEN};
use serde_json::{Value, json};

const OPEN: &str = "<think>\n";
const CLOSED: &str = "</think>\n\n";

#[test]
fn the_request_decides_thinking_in_each_spelling() {
    let [on, off] = ["on", "off"].map(|switch| serve(SIXTEEN, &["--reasoning", switch]));
    let ask = |server, more: &Value| prompt_text(server, with(chat("Hi"), more.clone()));
    let neutral = json!({ "reasoning": { "summary": "auto" }, "output_config": { "effort": "high" } });
    assert!(ask(&on, &neutral).ends_with(OPEN) && ask(&off, &neutral).ends_with(CLOSED));
    let spellings = |is_on: bool| {
        let (effort, kind, budget) = if is_on { ("high", "enabled", 99) } else { ("none", "disabled", 0) };
        [
            json!({ "chat_template_kwargs": { "enable_thinking": is_on } }),
            json!({ "chat_template_kwargs": { "thinking": is_on } }),
            json!({ "enable_thinking": is_on, "reasoning_effort": if is_on { "none" } else { "low" } }),
            json!({ "think": is_on }),
            json!({ "think": effort }),
            json!({ "reasoning_effort": effort }),
            json!({ "reasoning": { "effort": effort } }),
            json!({ "reasoning": { "enabled": is_on } }),
            json!({ "thinking": { "type": kind } }),
            json!({ "thinking_budget": budget }),
        ]
    };
    for (asks, refuses) in spellings(true).iter().zip(&spellings(false)) {
        assert!(ask(&off, asks).ends_with(OPEN) && ask(&on, refuses).ends_with(CLOSED), "{asks}");
    }
    assert!(ask(&off, &json!({ "thinking": { "type": "adaptive" } })).ends_with(OPEN));
}

#[test]
fn an_effort_becomes_the_nearest_that_the_template_knows() {
    let refusing = "{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}";
    let ignoring =
        "{{ 'low' if reasoning_effort == 'low' else 'high' if reasoning_effort == 'high' else 'unset' }}";
    for (template, expected) in [
        (refusing, "low low medium xhigh xhigh xhigh"),
        (ignoring, "low low high high high high"),
        ("{{ reasoning_effort }}", "minimal low medium high xhigh max"),
    ] {
        let server = serve_with_template(template);
        let seen = ["minimal", "low", "medium", "high", "xhigh", "max"]
            .map(|effort| prompt_text(&server, with(chat("Hi"), json!({ "reasoning_effort": effort }))));
        assert_eq!(seen.join(" "), expected);
    }
}

fn task() -> Value {
    with(chat("List the tests."), json!({ "tools": [bash()], "max_tokens": 200, "return_token_ids": true }))
}

#[test]
fn a_budget_closes_the_think_block_and_the_reply_goes_on() {
    const LINE_END_AND_END_THINK: [u32; 2] = [198, 2040];
    let [drafting, plain] = ["auto", "off"].map(|drafts| serve(SIXTEEN, &["--draft", drafts]));
    let free = token_ids(&plain.post(CHAT, &task()));
    for demand in [json!({}), json!({ "tool_choice": "required", "parallel_tool_calls": false })] {
        let request =
            with(with(task(), demand), json!({ "thinking": { "type": "enabled", "budget_tokens": 3 } }));
        let reply = plain.post(CHAT, &request);
        assert_eq!(token_ids(&reply)[..5], [&free[..3], &LINE_END_AND_END_THINK].concat());
        assert_eq!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], 5);
        assert_eq!(said(&reply)["finish_reason"], "tool_calls");
        assert_eq!(token_ids(&drafting.post(CHAT, &request)), token_ids(&reply));
    }

    let always_thinks = serve_with_template(
        "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n<think>\n\n",
    );
    let request =
        with(chat("Hi"), json!({ "reasoning_effort": "none", "max_tokens": 4, "return_token_ids": true }));
    assert_eq!(token_ids(&always_thinks.post(CHAT, &request))[..2], LINE_END_AND_END_THINK);
}

#[test]
fn stop_strings_end_the_answer_and_not_the_reasoning() {
    let server = serve(SIXTEEN, &[]);
    let request = with(chat("List the tests."), json!({ "max_tokens": 200, "thinking_budget": 20 }));
    let free = said(&server.post(CHAT, &request));
    let (reasoning, answer) =
        (free["reasoning_content"].as_str().unwrap(), free["content"].as_str().unwrap());
    for stop in ["e", "\n"] {
        let stopped = said(&server.post(CHAT, &with(request.clone(), json!({ "stop": stop }))));
        assert!(reasoning.contains('e') && stopped["reasoning_content"] == reasoning, "{stopped}");
        assert_eq!(stopped["content"], answer.split_once(stop).unwrap().0);
    }
}

#[test]
fn biases_and_stop_tokens_steer_the_reply() {
    let server = serve(SIXTEEN, &[]);
    let case = Case::named("short");
    let golden = &case.greedy.first.ids;
    let ask = |more: Value| server.post(COMPLETIONS, &with(greedy(case.ids.clone(), 4), more));
    assert_eq!(token_ids(&ask(json!({ "logit_bias": { "77": 100 } }))), [77; 4]);
    assert_ne!(token_ids(&ask(json!({ "logit_bias": [[golden[0], false]] })))[0], golden[0]);
    // A bias just above the golden margin changes the token, and one just below it does not.
    let margin = case.greedy.first.margins[0];
    let first = |bias: f32| token_ids(&ask(json!({ "logit_bias": { golden[0].to_string(): -bias } })))[0];
    assert!(first(margin - 0.2) == golden[0] && first(margin + 0.2) != golden[0]);

    let stopped = ask(json!({ "stop_token_ids": [golden[1]] }));
    assert_eq!(token_ids(&stopped), golden[..2]);
    assert_eq!(
        [&stopped["choices"][0]["text"], &stopped["choices"][0]["finish_reason"]],
        ["<tool_call>", "stop"]
    );

    assert_eq!(token_ids(&ask(json!({ "max_tokens": null, "n_predict": 3 }))), golden[..3]);
    for option in [
        json!({ "top_n_sigma": 1 }),
        json!({ "repeat_last_n": 64, "repeat_penalty": 1.1 }),
        json!({ "stop_token_ids": [2048] }),
    ] {
        let name = option.as_object().unwrap().keys().next().unwrap().clone();
        refusal(&server, COMPLETIONS, &with(greedy("def", 1), option).to_string(), &name);
    }
}
