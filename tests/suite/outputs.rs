//! The parser of reasoning and tool calls.

use eitri_chat::parser::{Answer, Piece};
use eitri_chat::tokenizer::Decoder;
use eitri_tests::outputs::Output;
use serde_json::{Value, json};

use crate::text::text_files;

fn calls(answer: &Answer) -> Value {
    answer
        .calls
        .iter()
        .map(|(name, arguments)| json!({ "name": name, "arguments": arguments.parse::<Value>().unwrap() }))
        .collect()
}

/// Bytes reach the parser as they would from a model: as tokens of one byte, through the decoder.
#[test]
fn every_case_passes_whole_by_bytes_and_split_at_every_offset() {
    let (_, tokenizer) = text_files();
    let spellings = tokenizer.spellings().unwrap();
    let tokens: Vec<u32> = (0..=255)
        .map(|byte| spellings.iter().position(|spelling| *spelling == [byte]).unwrap() as u32)
        .collect();
    for case in Output::all() {
        let whole = case.parse([&case.output]);
        let expected = |key: &str| case.expect[key].as_str().unwrap_or_default();
        let actual = (&*whole.content, &*whole.reasoning, &calls(&whole));
        assert_eq!(
            actual,
            (expected("content"), expected("reasoning_content"), &case.expect["tool_calls"]),
            "{}",
            case.id
        );

        let mut decoder = Decoder::new(&tokenizer, &[]).unwrap();
        let bytes: Vec<String> = case
            .output
            .bytes()
            .map(|byte| decoder.push(&tokenizer, tokens[usize::from(byte)]).unwrap())
            .collect();
        assert_eq!(case.parse(&bytes), whole, "{}", case.id);
        for offset in 0..bytes.len() {
            assert_eq!(
                case.parse([bytes[..offset].concat(), bytes[offset..].concat()]),
                whole,
                "{} at {offset}",
                case.id
            );
        }
    }
}

#[test]
fn arguments_stream_as_they_come_and_close_only_with_their_call() {
    for (id, end, expected) in [
        ("xml-single-call", "git sta", r#"{"command": "git sta"#),
        ("xml-single-call", "</param", r#"{"command": "git status --short"#),
        ("xml-single-call", "</function", r#"{"command": "git status --short"#),
        ("hermes-text-and-parallel", "\"a.r", r#"{"path": "a.r"#),
        ("hermes-text-and-parallel", "20}", r#"{"path": "a.rs", "limit": 20"#),
    ] {
        let case = Output::named(id);
        let mut parser = case.parser();
        let pieces = parser.push(&case.output[..case.output.find(end).unwrap() + end.len()]);
        let arguments = |piece: Piece| if let Piece::Arguments(text) = piece { text } else { String::new() };
        assert_eq!(pieces.into_iter().map(arguments).collect::<String>(), expected);
        assert_eq!(parser.finish(true), []);
    }
}

#[test]
fn slips_that_leave_no_doubt_still_make_a_call() {
    let call = |body: &str| format!("<tool_call>\n<function=f>\n{body}</function>\n</tool_call>");
    let one = |key: &str, value: &str| call(&format!("<parameter={key}>\n{value}\n</parameter>\n"));
    let mut case = Output::named("xml-single-call");
    let properties = json!({ "s": { "type": "string" }, "i": { "type": "integer" }, "o": { "type": "dict" }, "any": {},
        "maybe": { "type": ["string", "null"] }, "either": { "oneOf": [{ "type": "string" }, { "type": "number" }] }, "cycle": { "$ref": "#/properties/cycle" } });
    case.tools = vec![json!({ "function": { "name": "f", "parameters": { "properties": properties } } })];
    for (text, arguments) in [
        (call("<parameter=s>\nx\n</parameter>\n</parameter>\n"), r#"{"s": "x"}"#),
        (call("<parameter=s>x</parameter><parameter=i>5</parameter>"), r#"{"s": "x", "i": 5}"#),
        (call("<parameter=s>\nx</parameter>\n"), r#"{"s": "x"}"#),
        (one("s", "x").replace("\n</tool_call>", ""), r#"{"s": "x"}"#),
        (one("s", "x").replace("</function>\n", ""), r#"{"s": "x"}"#),
        (one("s", "a\n</parameter>\nb"), r#"{"s": "a\n</parameter>\nb"}"#),
        (one("i", ""), "{}"),
        (one("i", "many"), r#"{"i": "many"}"#),
        (one("i", "123456789012345678901234567890"), r#"{"i": 123456789012345678901234567890}"#),
        (
            one("o", r#"{'a': (True, None), 'it\'s': "True"}"#),
            r#"{"o": {"a": [true, null], "it's": "True"}}"#,
        ),
        (one("any", "[1]"), r#"{"any": [1]}"#),
        (one("any", "1 + 1"), r#"{"any": "1 + 1"}"#),
        (one("maybe", "None"), r#"{"maybe": null}"#),
        (one("maybe", "None left"), r#"{"maybe": "None left"}"#),
        (one("either", "1.5"), r#"{"either": 1.5}"#),
        (one("either", "true"), r#"{"either": "true"}"#),
        (one("cycle", "1"), r#"{"cycle": 1}"#),
        (one("unknown", "1"), r#"{"unknown": "1"}"#),
    ] {
        assert_eq!(
            case.parse([&text]),
            Answer { calls: vec![("f".into(), arguments.into())], ..Answer::default() },
            "{text}"
        );
    }
    for object in [
        r#"{"arguments": {"a":1}, "name": "f"}"#,
        r#"{"name": "f", "parameters": {"a":1}}"#,
        r#"{"name": "f", "arguments": "{\"a\":1}"}"#,
    ] {
        let answer = Output::named("hermes-tag-inside-string").parse(["<tool_call>", object]);
        assert_eq!(answer.calls, [("f".into(), r#"{"a":1}"#.into())]);
    }
}

#[test]
fn malformed_calls_come_back_as_text_and_spoil_no_later_call() {
    let xml = [
        "",
        "\nls\n</tool_call>",
        "\n<function=>\n</function>",
        "\n<function=bash\n",
        "\n<function=bash>\nls\n</function>\n</tool_call>",
    ];
    let hermes = [
        "\n{}\n</tool_call>",
        "\n{\"name\": \"bash\", \"arguments\": {}\n</tool_call>",
        "{\"name\": \"bash\", \"arguments\": {\"a\": b}}",
        "{\"name\": \"a\nb\"",
    ];
    for (id, faults) in [("xml-single-call", &xml[..]), ("hermes-tag-inside-string", &hermes)] {
        let case = Output::named(id);
        for text in faults.iter().map(|fault| format!("So:\n\n<tool_call>{fault}")) {
            assert_eq!(case.parse([&text]), Answer { content: text.clone(), ..Answer::default() });
            let answer = case.parse([&text, "\n", &case.output]);
            assert_eq!((&*answer.content, &calls(&answer)), (text.trim_end(), &case.expect["tool_calls"]));
        }
    }
    let unclosed = "<tool_call>\n<function=bash>\n<parameter=command>\nls";
    assert_eq!(
        Output::named("xml-single-call").parse([unclosed]),
        Answer { content: unclosed.into(), ..Answer::default() }
    );
}

#[test]
fn a_call_that_is_only_thought_of_is_not_made() {
    let case = Output::named("xml-single-call");
    let answer = case.parse(["\n<think>\nMaybe\n", &case.output, "\n</think>\n\nNo.\n"]);
    assert_eq!(
        answer,
        Answer { reasoning: format!("Maybe\n{}", case.output), content: "No.\n".into(), calls: vec![] }
    );
}

#[test]
fn markup_that_the_limit_cuts_is_not_content() {
    let mut case = Output::named("truncated-second-call");
    case.output = Output::named("xml-parallel-calls").output;
    assert!(
        ("<tool_call>".len()..case.output.len())
            .all(|end| case.parse([&case.output[..end]]).content.is_empty())
    );
}
