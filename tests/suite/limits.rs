//! Small input never buys large work, and each refusal gives its cause once.

use std::ops::ControlFlow;
use std::time::Duration;
use std::{fs, thread};

use eitri_api::{Job, Protocol};
use eitri_chat::{Chat, ChatTemplate, Message, Prompt, Role};
use eitri_engine::{Listener, Request, Scheduler, Token};
use eitri_ir::artifact::ChatInfo;
use eitri_tests::api::*;
use eitri_tests::binaries::{assert_refused, eitri, runner, succeed};
use eitri_tests::engines::{self, Served};
use eitri_tests::fixtures::{self, DEFAULT};
use serde_json::{Map, Value, json};

fn answering(schema: Value) -> String {
    let format = json!({ "type": "json_schema", "json_schema": { "schema": schema } });
    with(chat("Hi"), json!({ "max_tokens": 1, "response_format": format })).to_string()
}

fn offering(schemas: Vec<Value>, choice: &str) -> String {
    let tool = |(index, schema)| json!({ "function": { "name": format!("f{index}"), "parameters": schema } });
    let tools: Value = schemas.into_iter().enumerate().map(tool).collect();
    with(chat("Hi"), json!({ "max_tokens": 1, "tools": tools, "tool_choice": choice })).to_string()
}

#[test]
fn too_many_json_values_are_refused_wherever_they_hide() {
    let server = serve(DEFAULT, &[]);
    let many = |count: usize| format!("{{\"x\":[{}]}}", vec!["0"; count].join(","));
    for route in [CHAT, MESSAGES, RESPONSES, "/tokenize", "/apply-template", "/v1/messages/count_tokens"] {
        let (status, text) = server.post_text(route, &many(200_000));
        assert!(status == 400 && text.contains("may have 200000 JSON values"), "{route}: {text}");
    }
    refusal(&server, CHAT, &many(199_998), "`messages`");
    refusal(&server, COMPLETIONS, &greedy(vec![1; 300_000], 1).to_string(), "maximum context length");

    let call = |arguments: Value| json!({ "function": { "name": "f", "arguments": arguments } });
    let calls = [call(json!(many(110_000))), call(json!(json!(many(110_000)).to_string()))];
    let history = json!({ "messages": [{ "role": "assistant", "tool_calls": calls }] });
    refusal(&server, CHAT, &history.to_string(), "JSON values");
    let namespace = json!({ "type": "namespace", "name": "a".repeat(1025), "tools": [] });
    refusal(&server, RESPONSES, &json!({ "input": "Hi", "tools": [namespace] }).to_string(), "1024 bytes");
    // Commas in text are no values.
    server.post("/apply-template", &chat("\",".repeat(200_000)));
}

#[test]
fn costly_schemas_are_refused_or_loosened_and_real_patterns_are_kept() {
    let server = serve(DEFAULT, &["--reasoning", "off"]);
    let string = |pattern: &str| json!({ "type": "string", "pattern": pattern });
    let costly = string(&format!("(?i){}", r"[\x00-\x{10FFFF}]".repeat(13_000)));
    refusal(&server, CHAT, &answering(costly.clone()), "take too much work");
    let in_a_tool = json!({ "properties": { "a": costly } });
    refusal(&server, CHAT, &offering(vec![in_a_tool; 6], "auto"), "take too much work");

    // Each spelling of a reference would get a copy of what it names.
    let spelling = |index: usize| -> String {
        let letter = |bit: usize| if index >> bit & 1 == 1 { "%61" } else { "a" };
        (0..12).map(letter).collect()
    };
    let references: Value =
        (0..2000).map(|index| json!({ "$ref": format!("#/$defs/{}", spelling(index)) })).collect();
    let large = json!({ "enum": (0..4000).collect::<Vec<_>>() });
    let copied = json!({ "anyOf": references, "$defs": { spelling(0): large } });
    refusal(&server, CHAT, &answering(copied), "take too much work");

    // Each branch would compile the pattern again.
    let lengths: Value = (0..2000).map(|length| json!({ "maxLength": length })).collect();
    let branched = with(string(r"(?i)[\s\S]"), json!({ "anyOf": lengths }));
    refusal(&server, CHAT, &answering(branched), "take too much work");

    let patterns: Value = (0..64).map(|index| json!({ "pattern": format!("a{index}") })).collect();
    let divisors = [9973, 9967].map(|divisor| json!({ "multipleOf": divisor }));
    for crowded in [json!({ "allOf": patterns }), json!({ "allOf": divisors })] {
        refusal(&server, CHAT, &answering(crowded.clone()), "take too much work");
        let loosened = offering(vec![json!({ "properties": { "a": crowded } })], "required");
        assert_eq!(server.post_text(CHAT, &loosened).0, 200);
    }

    // Patterns of different members never meet, and unions elsewhere do not multiply them.
    let field = |index: usize| json!({ "properties": { format!("a{index}"): string(&format!(r"^\p{{L}}{index}$")) } });
    let optional =
        |index: usize| (format!("b{index}"), json!({ "anyOf": [{ "type": "string" }, { "type": "null" }] }));
    let apart = json!({ "allOf": (0..12).map(field).collect::<Value>(), "properties": (0..200).map(optional).collect::<Map<_, _>>() });
    assert_eq!(server.post_text(CHAT, &answering(apart)).0, 200);

    let key_patterns: Map<_, _> = (0..500).map(|index| (format!("^p{index}$"), json!({}))).collect();
    let keys: Map<_, _> = (0..500).map(|index| (format!("k{index}"), json!({}))).collect();
    let crossed = json!({ "properties": keys, "patternProperties": key_patterns });
    assert_eq!(server.post_text(CHAT, &offering(vec![crossed], "required")).0, 200);

    for pattern in
        [r"(?i)^[a-z0-9._%+-]+@[a-z0-9.-]+\.[a-z]{2,}$", r"^[\p{L}\p{N} ]+$", r"(?i)^select[\s\S]*$"]
    {
        assert_eq!(server.post_text(CHAT, &answering(string(pattern))).0, 200, "{pattern}");
    }
}

#[test]
fn a_schemas_refusal_is_in_our_own_words() {
    let server = serve(DEFAULT, &["--reasoning", "off"]);
    for (schema, phrase) in [
        (json!({ "type": "string", "pattern": "(?=a)b" }), "no grammar can hold a value to its `pattern`"),
        (json!({ "$ref": "#" }), "no value can fit it"),
    ] {
        refusal(&server, CHAT, &answering(schema), phrase);
    }
    // llguidance's product of these two overflows.
    let huge = json!({ "allOf": [{ "multipleOf": 0.0001 }, { "multipleOf": 499_999 }] });
    let error = refusal(&server, CHAT, &answering(huge), "beyond what a grammar can hold");
    assert!(!error.to_string().contains("panic"), "{error}");
}

/// It stands for a grammar that takes this long for each token.
struct Dawdler(Duration);

impl Listener for Dawdler {
    fn token(&mut self, _: Token) -> ControlFlow<()> {
        thread::sleep(self.0);
        ControlFlow::Continue(())
    }

    fn has_left(&self) -> bool {
        false
    }
}

#[test]
fn a_reply_whose_draws_are_slow_sits_out_steps_while_another_goes_on() {
    let mut served =
        Served::load(&fixtures::tiny_hybrid(fixtures::options(DEFAULT)), "--draft off --threads 1");
    let mut scheduler = Scheduler::new(&mut served.engine);
    for delay in [Duration::from_millis(200), Duration::ZERO] {
        let request = Request { ignore_eos: true, ..engines::greedy(Prompt::raw(vec![1, 2]), 5) };
        scheduler.submit(request, Dawdler(delay));
    }
    let mut ended = vec![];
    let mut forests = 0;
    while !scheduler.is_idle() {
        let tick = scheduler.tick();
        forests += usize::from(tick.forest.is_some());
        ended.extend(
            tick.ended.into_iter().map(|one| (one.listener.0.is_zero(), one.result.unwrap().reply_tokens)),
        );
    }
    // Side by side, the two would end together after four forests.
    assert!(ended == [(true, 5), (false, 5)] && forests > 4, "{ended:?} after {forests}");
}

#[test]
fn a_reply_lists_at_most_a_million_tokens() {
    let served = Served::load(&fixtures::tiny_hybrid(fixtures::options(DEFAULT)), "");
    let body = with(chat("Hi"), json!({ "n": 128, "logprobs": true, "top_logprobs": 15 })).to_string();
    let (turn, _) = Protocol::Chat.read(body.as_bytes(), &served.model).unwrap();
    let job = Job::prepare(turn, &served.model).unwrap();
    assert_eq!(job.request.max_tokens, Some(512));
}

fn render(source: &str, messages: usize) -> Result<String, String> {
    let info = ChatInfo { template: Some(source.into()), ..ChatInfo::default() };
    let chat = Chat::of(&vec![Message::new(Role::User, "Hi"); messages]);
    ChatTemplate::new(&info, None)
        .and_then(|template| template.render(&chat))
        .map_err(|error| format!("{error:#}"))
}

#[test]
fn a_template_that_runs_on_or_holds_itself_is_stopped() {
    let looped = |body: &str| {
        format!("{{% set n = namespace(s='a') %}}{{% for i in range(900) %}}{body}{{% endfor %}}")
    };
    for (source, phrase) in [
        (looped("{% for j in range(99999) %}{% endfor %}"), "too many steps"),
        (looped("{% set n.s = n.s ~ n.s %}"), "too many steps"),
        (looped("{% set n.s = n %}{{ n ~ '' }}"), "holds itself"),
        (looped("{% set i, n.s = 1, [n] -%}{{ [n] | join }}"), "holds itself"),
        (looped("{% set n.s = [n.s] %}"), "too deep"),
        (looped("{% set n.s = [n.s, n.s] %}"), "too large"),
        (format!("{{% set a = 1 %}}{}{{{{ a | tojson }}}}", "{% set a = [a, a] %}".repeat(60)), "too large"),
        (format!("{{{{ {}1 }}}}", "1 + ".repeat(30_000)), "over 500 names and operators"),
    ] {
        let error = render(&source, 1).unwrap_err();
        assert!(error.contains(phrase), "{source:.200}: {error}");
    }
    let artifact = fixtures::tiny_hybrid(fixtures::options(DEFAULT));
    assert_refused(
        runner().arg("run").arg(&artifact).args(["--chat-template", "/dev/zero"]),
        &["longer than the 1.0 MiB"],
    );
}

#[test]
fn the_limits_leave_a_templates_text_alone_and_grow_with_the_chat() {
    let spaced = "{% set n = namespace() %}a {%- set n.s = '%}' -%} b {% set n.s = n.s ~ 1 %}\nc {% set n.t %}d{% endset %}{{ n.s }}{{ n.t }}";
    assert_eq!(render(spaced, 1).unwrap(), "ab c %}1d");
    let looks_ahead = "{% for a in messages %}{% for b in messages %}{% if b.role == 'tool' %}!{% endif %}{% endfor %}.{% endfor %}";
    assert_eq!(render(looks_ahead, 400).unwrap(), ".".repeat(400));
}

#[test]
fn impossible_config_values_are_refused_once_by_their_key() {
    let folder = fixtures::copy_of("tiny-hybrid");
    let refusal = |file: &str, pointer: &str, value: Value| {
        let path = folder.path().join(file);
        let sound = fs::read(&path).unwrap();
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        fixtures::edit_json(&path, |json| json.pointer_mut(parent).unwrap()[key] = value);
        let output = eitri().arg("compile").arg(folder.path()).arg("--dry-run").output().unwrap();
        fs::write(&path, sound).unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && said.matches(&format!("`{key}`")).count() == 1,
            "{key}: {said}"
        );
        assert!(said.contains(file), "{said}");
    };
    for (key, value) in [
        ("num_hidden_layers", json!(1 << 20)),
        ("head_dim", json!(1 << 20)),
        ("rms_norm_eps", json!(-1)),
        ("num_key_value_heads", json!(4)),
        ("linear_num_key_heads", json!(5)),
        ("vocab_size", json!(1)),
        ("max_position_embeddings", json!(0)),
        ("rope_parameters/rope_theta", json!(0)),
        ("rope_parameters/partial_rotary_factor", json!(-1)),
    ] {
        refusal("config.json", &format!("/text_config/{key}"), value);
    }
    refusal("generation_config.json", "/top_p", json!(7));
}

#[test]
fn ir_text_that_would_take_long_is_refused_or_left_unfused() {
    let folder = fixtures::copy_of("tiny-gemma3_text");
    let compile = |before: &str, layers: &str| {
        let text = format!(
            r#"eitri-ir 2
            {before}
            func @step(%tokens: tokens) {{
              %x0 = embed(%tokens, "table"[64 x 64])
              {layers}
              %picked = pick(%y)
              %logits = linear(%picked, "head"[64 x 64])
              %top = top-k(%logits) {{k=8}}
              return(%y, %logits, %top)
            }}"#
        );
        let path = folder.path().join("model.ir");
        fs::write(&path, text).unwrap();
        let mut command = eitri();
        command.arg("compile").arg(folder.path()).args(["--no-weights", "--dry-run", "--graph"]).arg(path);
        command
    };
    let repeated = |body: &str| format!(r#"%y = repeat i < 512 in "*." (%x = %x0) {{ {body} }}"#);
    let call = |depth: usize| {
        format!(
            r#"func @f{}() {{ %c = call {{function="f{depth}", scope=""}} : f32[1] return() }}"#,
            depth + 1
        )
    };
    let nested: String = (0..70).map(call).collect();
    for (before, layers, phrase) in [
        (format!("let a = 'a'\n{}", "let a = a ~ a\n".repeat(60)), String::new(), "over 2000 steps"),
        (format!("let a = 1\n{}", "let a = [a, a]\n".repeat(60)), String::new(), "too large"),
        (format!("let a = {}1", "1 + ".repeat(50_000)), String::new(), "over 500 names and operators"),
        (nested, String::new(), "calls may nest 64 deep"),
        (String::new(), repeated(&format!("#{}\n return(%x)", " ".repeat(40_000))), "longer than 16.0 MiB"),
        (
            String::new(),
            format!(r#"%y = linear(%x0, "{}"[64 x 64])"#, "a".repeat(1025)),
            "may have 1024 bytes",
        ),
        (String::new(), "%y = rope(%x0) {dim=1048576, rotary=2, theta=10}".into(), "may have 4096 columns"),
        (String::new(), r#"%y = rms-norm(%x0, "w"[64]) {eps=-1, offset=0}"#.into(), "must not be negative"),
    ] {
        assert_refused(&mut compile(&before, &layers), &["line ", phrase]);
    }
    let widths =
        r#"%a = linear(%x, "a"[$(16 * i + 16) x 64]) %b = linear(%a, "b"[64 x $(16 * i + 16)]) return(%b)"#;
    assert_refused(
        compile("", &repeated(widths)).arg("--no-fuse"),
        &["different kernels, and may have 2000"],
    );

    let chain: String = (0..300).map(|index| format!("%x{} = silu(%x{index})\n", index + 1)).collect();
    let (_, said) = succeed(&mut compile("", &(chain + "%y = silu(%x300)")));
    assert!(said.contains("@step is too large to fuse"), "{said}");
}
