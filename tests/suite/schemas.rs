//! Tools' schemas, from the grammar that they make to the arguments that the parser reads.

use std::sync::LazyLock;

use eitri_chat::grammar::{Calls, Constraint, Grammars, Shape, Unenforceable};
use eitri_chat::parser::{Answer, Parser};
use eitri_chat::schema::Schema;
use eitri_chat::tokenizer::Tokenizer;
use eitri_chat::tools::Tool;
use eitri_chat::{Dialect, Reasoning};
use eitri_tests::api::with;
use eitri_tests::binaries::{client, succeed};
use eitri_tests::mutation::fuzz;
use eitri_tests::schemas::{self, END_OF_TURN};
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use crate::text::text_files;

const DIALECTS: [Dialect; 3] = [Dialect::QwenXml, Dialect::HermesJson, Dialect::Llama3Json];

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| text_files().1);
static GRAMMARS: LazyLock<Grammars> =
    LazyLock::new(|| Grammars::new(&TOKENIZER, 2048, &[END_OF_TURN]).unwrap());

fn tool(schema: &Value, is_strict: bool) -> Tool {
    Tool::new(&json!({ "name": "f", "parameters": schema, "strict": is_strict })).unwrap()
}

fn one_call(tool: &Tool, dialect: Dialect) -> Result<Constraint, Unenforceable> {
    let calls = Calls { tools: std::slice::from_ref(tool), is_required: true, is_single: true };
    GRAMMARS.constraint(&Shape { reasoning: Reasoning::Closed, answer: None, dialect, calls: Some(calls) })
}

/// Goes by the masks, as the engine does.
fn takes(mut constraint: Constraint, text: &str) -> bool {
    let mut tokens = TOKENIZER.encode(text, false).unwrap().into_iter().chain([END_OF_TURN]);
    tokens.all(|token| {
        constraint.allowed().unwrap().is_allowed(token)
            && (token == END_OF_TURN || constraint.push(token).is_ok())
    })
}

fn parsed_arguments(tool: &Tool, dialect: Dialect, text: &str) -> String {
    let mut parser = Parser::new(Reasoning::Closed, Some(dialect), [tool.clone()].into());
    let mut pieces = parser.push(text);
    pieces.extend(parser.finish(false));
    let Answer { mut calls, content, .. } = pieces.into_iter().collect();
    assert!(calls.len() == 1 && content.is_empty(), "{text:?} is not one call");
    calls.remove(0).1
}

/// A call as a model of the dialect writes it.
fn spelt(arguments: &Value, dialect: Dialect) -> String {
    let parameter = |(key, value): (&String, &Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        format!("<parameter={key}>\n{text}\n</parameter>\n")
    };
    match dialect {
        Dialect::QwenXml => {
            let parameters: String = arguments.as_object().unwrap().iter().map(parameter).collect();
            format!("<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>")
        }
        Dialect::Llama3Json => format!(r#"{{"name": "f", "parameters": {arguments}}}"#),
        _ => format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>"),
    }
}

/// In every dialect, each good call can be written and comes back as it was, and no bad one can be written.
#[track_caller]
fn check(schema: Value, is_strict: bool, good: Value, bad: Value) {
    let tool = tool(&schema, is_strict);
    for dialect in DIALECTS {
        let constraint = one_call(&tool, dialect).unwrap();
        for arguments in good.as_array().unwrap() {
            let text = spelt(arguments, dialect);
            assert!(takes(constraint.clone(), &text), "{dialect} cannot write {arguments}");
            assert_eq!(
                &parsed_arguments(&tool, dialect, &text).parse::<Value>().unwrap(),
                arguments,
                "{dialect}"
            );
        }
        for arguments in bad.as_array().unwrap() {
            assert!(
                !takes(constraint.clone(), &spelt(arguments, dialect)),
                "{dialect} can write {arguments}"
            );
        }
    }
}

fn of_v(schema: Value) -> Value {
    json!({ "type": "object", "properties": { "v": schema }, "required": ["v"] })
}

#[test]
fn a_strict_call_always_validates_or_its_tool_is_refused_by_name() {
    let mut records = vec![];
    let mut refused = 0;
    fuzz(400, |random| {
        let schema = schemas::of_a_tool(random);
        let dialect = *[Dialect::QwenXml, Dialect::QwenXml, Dialect::HermesJson, Dialect::Llama3Json]
            .choose(random)
            .unwrap();
        let strict = tool(&schema, true);
        match one_call(&strict, dialect) {
            Ok(constraint) => {
                for text in
                    (0..3).filter_map(|_| schemas::random_reply(constraint.clone(), &TOKENIZER, random))
                {
                    let json = parsed_arguments(&strict, dialect, &text);
                    records.push(json!({ "schema": schema, "json": json, "text": text }).to_string());
                }
            }
            Err(error) => {
                assert!(error.to_string().contains("tool `f`"), "{error} for {schema}");
                assert!(one_call(&tool(&schema, false), dialect).is_ok(), "{schema}");
                refused += 1;
            }
        }
    });
    assert!(records.len() > 3 * refused && refused > 10, "{} calls, and {refused} refusals", records.len());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, records.join("\n")).unwrap();
    succeed(client("validate.py").arg(file.path()));
}

#[test]
fn unions_intersections_and_references_hold_at_the_root() {
    let branch = |op: &str, value: Value| json!({ "properties": { "op": { "const": op }, "to": value }, "required": ["op", "to"] });
    let definitions = json!({ "name": branch("name", json!({ "type": "string" })), "count": branch("count", json!({ "type": "integer" })) });
    let union = json!({ "type": "object", "oneOf": [{ "$ref": "#/$defs/name" }, { "$ref": "#/$defs/count" }], "$defs": definitions });
    check(
        union,
        true,
        json!([{ "op": "name", "to": "12" }, { "op": "count", "to": 12 }]),
        json!([{}, { "op": "name" }, { "op": "count", "to": "many" }]),
    );

    let parts = [
        of_v(json!({ "type": "integer", "minimum": 2 })),
        json!({ "properties": { "v": { "maximum": 5 } }, "required": ["w"] }),
    ];
    check(
        json!({ "allOf": parts }),
        true,
        json!([{ "w": "x", "v": 5 }]),
        json!([{ "v": 5 }, { "v": 1, "w": "x" }, { "v": 6, "w": "x" }]),
    );

    let referred = json!({ "$ref": "#/definitions/a%20b", "definitions": { "a b": of_v(json!({ "type": "boolean" })) } });
    check(referred, true, json!([{ "v": true }]), json!([{}, { "v": 1 }]));
    let either = json!({ "properties": { "a": {}, "b": {} }, "anyOf": [{ "required": ["a"] }, { "required": ["b"] }] });
    check(either, true, json!([{ "a": 1 }, { "b": "x", "a": [] }]), json!([{}, { "c": 1 }]));
}

#[test]
fn objects_take_the_keys_that_their_keywords_allow() {
    let counts = json!({ "type": "object", "additionalProperties": { "type": "integer" }, "propertyNames": { "type": "string" } });
    check(counts, true, json!([{}, { "red apples": 1, "b": 2 }]), json!([{ "b": "x" }]));
    let patterned =
        json!({ "patternProperties": { "^n_": { "type": "integer" } }, "additionalProperties": false });
    check(patterned, true, json!([{ "n_a": 1 }]), json!([{ "n_a": "x" }, { "a": 1 }]));
    check(
        json!({ "properties": { "a": {}, "b": {} }, "minProperties": 1 }),
        true,
        json!([{ "b": 1 }]),
        json!([{}]),
    );

    let many: Value = (0..70).map(|index| (format!("p{index}"), json!(index))).collect();
    let keys: Vec<&String> = many.as_object().unwrap().keys().collect();
    let integers: Value = keys.iter().map(|&key| (key.clone(), json!({ "type": "integer" }))).collect();
    check(
        json!({ "properties": integers }),
        true,
        json!([many, { "p69": 1, "p0": 2 }]),
        json!([{ "p70": 1 }]),
    );
    check(json!({ "properties": integers, "required": keys }), true, json!([many]), json!([{ "p0": 1 }]));
}

#[test]
fn bare_text_is_read_as_what_its_schema_allows() {
    let values = |all: Value| all.as_array().unwrap().iter().map(|value| json!({ "v": value })).collect();
    for (schema, good, bad) in [
        (json!({ "type": ["string", "integer"] }), json!([1, "1.5", "12 Main St"]), json!([])),
        (
            json!({ "anyOf": [{ "type": "string" }, { "type": "integer", "minimum": 10 }] }),
            json!([12, "5"]),
            json!([]),
        ),
        (json!({ "enum": ["1", 2, "null"] }), json!(["1", 2, "null"]), json!([3, "x"])),
        (json!({ "type": ["string", "null"], "minLength": 5 }), json!([null, "hello"]), json!(["hi"])),
        (
            json!({ "type": "string", "allOf": [{ "pattern": "^a" }, { "maxLength": 2 }] }),
            json!(["ab"]),
            json!(["b", "abc"]),
        ),
        (json!({ "type": "string", "format": "date" }), json!(["2026-12-29"]), json!(["2026-13-01"])),
        (json!({ "type": "float", "format": "float" }), json!([1.5]), json!(["x"])),
        (json!({ "type": "integer", "minimum": 0, "exclusiveMinimum": true }), json!([1]), json!([0])),
        (json!({ "type": "string", "default": null }), json!(["null"]), json!([])),
    ] {
        check(of_v(schema), true, values(good), values(bad));
    }
}

#[test]
fn a_union_is_read_by_the_whole_call_in_any_order() {
    let branch =
        |op: &str, kind: &str| json!({ "properties": { "op": { "const": op }, "to": { "type": kind } } });
    let tool = tool(&json!({ "anyOf": [branch("name", "string"), branch("count", "integer")] }), false);
    for arguments in [json!({ "to": "12", "op": "name" }), json!({ "to": 12, "op": "count" })] {
        let parsed = parsed_arguments(&tool, Dialect::QwenXml, &spelt(&arguments, Dialect::QwenXml));
        assert_eq!(parsed.parse::<Value>().unwrap(), arguments);
    }
}

#[test]
fn a_null_default_allows_null_unless_the_tool_is_strict() {
    for schema in [json!({ "type": "string" }), json!({ "type": "string", "enum": ["nullable"] })] {
        let schema = of_v(with(schema, json!({ "default": null })));
        check(schema, false, json!([{ "v": null }, { "v": "nullable" }]), json!([{}]));
    }
    check(
        of_v(json!({ "type": "integer", "default": null })),
        true,
        json!([{ "v": 1 }]),
        json!([{ "v": null }]),
    );
}

#[test]
fn a_keyword_that_cannot_be_enforced_loosens_only_itself() {
    for (awkward, keyword, good, bad) in [
        (
            json!({ "type": "string", "maxLength": 3, "pattern": "^(?!rm)" }),
            "pattern",
            json!("rm"),
            json!("long"),
        ),
        (
            json!({ "type": "array", "items": { "type": "integer" }, "uniqueItems": true }),
            "uniqueItems",
            json!([1, 1]),
            json!(["x"]),
        ),
        (
            json!({ "type": "array", "items": { "type": "string" }, "enum": ["a"] }),
            "enum",
            json!(["b"]),
            json!([1]),
        ),
        (
            json!({ "type": "integer", "minimum": 2, "maximum": 1, "multipleOf": 2 }),
            "minimum",
            json!(8),
            json!(7),
        ),
        (json!({ "type": "integer", "$ref": "https://example.com/schema" }), "$ref", json!(1), json!("x")),
        (json!({ "oneOf": [{ "type": "integer" }, { "type": "number" }] }), "oneOf", json!(1), json!("x")),
        (json!({ "type": "integer", "not": { "const": 1 } }), "not", json!(1), json!("x")),
    ] {
        let schema = json!({ "properties": { "v": awkward, "n": { "type": "integer", "maximum": 9 } }, "required": ["n"] });
        let bad = json!([{ "v": bad, "n": 1 }, { "v": good, "n": 10 }, { "v": good }]);
        check(schema.clone(), false, json!([{ "v": good, "n": 9 }]), bad);
        let refusal = one_call(&tool(&schema, true), Dialect::QwenXml).err().unwrap().to_string();
        assert!(refusal.contains("tool `f`") && refusal.contains(keyword), "{refusal}");
    }
    // Only llguidance finds that these two contradict each other, so the one value is held to less.
    let impossible = json!({ "allOf": [{ "type": "integer", "minimum": 2 }, { "maximum": 1 }] });
    let schema = json!({ "properties": { "v": impossible, "n": { "type": "integer", "maximum": 9 } }, "required": ["v", "n"] });
    check(schema, false, json!([{ "v": 7, "n": 9 }]), json!([{ "v": 7, "n": 10 }, { "v": 7 }]));
}

#[test]
fn a_schema_that_multiplies_its_cases_ends_quickly() {
    let union = json!({ "anyOf": [{ "required": ["a"] }, { "required": ["b"] }] });
    for schema in
        [json!({ "allOf": vec![union; 60] }), json!({ "anyOf": [{ "$ref": "#" }, { "$ref": "#" }] })]
    {
        assert!(one_call(&tool(&schema, true), Dialect::QwenXml).is_err());
        assert!(one_call(&tool(&schema, false), Dialect::QwenXml).is_ok());
    }
}

#[test]
fn an_untagged_call_can_stand_beside_prose_or_a_json_answer() {
    let tools = [tool(&of_v(json!({ "type": "integer" })), true)];
    let person = Schema::exact(
        &json!({ "type": "object", "properties": { "name": { "type": "string" } }, "additionalProperties": false }),
    );
    for answer in [None, Some(&person)] {
        let calls = Some(Calls { tools: &tools, is_required: false, is_single: false });
        let shape = Shape { reasoning: Reasoning::Closed, answer, dialect: Dialect::Llama3Json, calls };
        let takes = |text: &str| takes(GRAMMARS.constraint(&shape).unwrap(), text);
        assert!(takes(r#"{"name": "f", "parameters": {"v": 1}}"#));
        assert!(takes(r#"{"name": "fred"}"#) && takes(r#"{"name": "Al"}"#));
        assert!(
            !takes(r#"{"name": "f", "parameters": {"v": "x"}}"#)
                && !takes(r#"{"parameters": {}, "name": "f"}"#)
        );
        assert_eq!(takes("Hello."), answer.is_none());
    }
}

#[test]
fn a_reply_may_end_after_a_call_and_a_line_end() {
    let tools = [tool(&of_v(json!({ "type": "integer" })), true)];
    for dialect in [Dialect::QwenXml, Dialect::HermesJson] {
        let [good, bad] =
            [json!({ "v": 1 }), json!({ "v": "x" })].map(|arguments| spelt(&arguments, dialect));
        for is_required in [false, true] {
            let calls = Some(Calls { tools: &tools, is_required, is_single: false });
            let shape = Shape { reasoning: Reasoning::Closed, answer: None, dialect, calls };
            let takes_after_a_call =
                |rest: &str| takes(GRAMMARS.constraint(&shape).unwrap(), &format!("{good}{rest}"));
            for gap in ["\n", "\n\n"] {
                assert!(takes_after_a_call(gap) && takes_after_a_call(&format!("{gap}{good}")), "{dialect}");
                assert!(!takes_after_a_call(&format!("{gap}{bad}")), "{dialect}");
            }
            assert!(takes_after_a_call(""));
            assert_eq!(takes_after_a_call(&format!("\nAnd {good} too.")), !is_required, "{dialect}");
        }
    }
}
