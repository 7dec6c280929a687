//! Writes what a reply may be, in llguidance's dialect of Lark.

use std::collections::HashMap;

use eitri_ir::artifact::ToolCallDialect;
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use crate::markup::{CALL, END_CALL, END_THINK};
use crate::tools::{Kind, Tool, choices, is_name};

const ANY_TEXT: &str = "/(?s:.*)/";
const END_VALUE: &str = "\n</parameter>\n";
/// A Lark rule's parameter has this many bits, and each of a function's parameters takes one.
const MAX_UNORDERED: usize = 64;
/// References can make a grammar far larger than its schemas.
const MAX_GRAMMAR_BYTES: usize = 2 << 20;

pub struct Shape<'a> {
    /// Whether the reply starts in a think block, which is not constrained.
    pub is_reasoning: bool,
    /// The schema of an answer that is not a call. Without one, it is any text with no call in it.
    pub answer: Option<&'a Value>,
    pub calls: Option<Calls<'a>>,
}

pub struct Calls<'a> {
    pub dialect: ToolCallDialect,
    pub tools: &'a [Tool],
    pub is_required: bool,
    pub is_single: bool,
}

impl Shape<'_> {
    /// If it `is_loose`, parameters may have any values. There is no grammar if it would be too large.
    pub(super) fn lark(&self, is_loose: bool) -> Option<String> {
        let mut rules = Rules { is_loose, ..Rules::default() };
        let mut replies = vec![];
        if self.calls.as_ref().is_none_or(|calls| !calls.is_required) {
            let prose = || format!("{ANY_TEXT} & ~/(?s:.*){CALL}(?s:.*)/");
            replies.push(match self.answer {
                Some(schema) => rules.json(schema.clone(), false),
                None => rules.terminal(&prose()),
            });
        }
        if let Some(Calls { dialect, tools, is_required, is_single }) = self.calls {
            let functions: Vec<String> = tools.iter().map(|tool| rules.function(dialect, tool)).collect();
            let call = rules.add(
                "",
                &format!("\"\\n\" ({}) {}", functions.join(" | "), literal(&format!("\n{END_CALL}"))),
            );
            let opening = if is_required || self.answer.is_some() {
                literal(CALL)
            } else {
                rules.until(ANY_TEXT, CALL)
            };
            let more = if is_single {
                String::new()
            } else {
                format!("({} {call})*", literal(&format!("\n{CALL}")))
            };
            replies.push(format!("{opening} {call} {more}"));
        }
        let thought =
            if self.is_reasoning { rules.until(ANY_TEXT, END_THINK) + " /\\n\\n?/?" } else { String::new() };
        if rules.is_full() {
            return None;
        }
        Some(format!("start: {thought} ({})\n{}", replies.join(" | "), rules.text))
    }
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// Each method adds rules, and returns what refers to them.
#[derive(Default)]
struct Rules {
    text: String,
    /// Each definition gets one name, since tools have many parameters that are alike.
    names: HashMap<String, String>,
    /// This counts the bytes of every definition, repeats included.
    written: usize,
    is_loose: bool,
}

impl Rules {
    fn is_full(&self) -> bool {
        self.written > MAX_GRAMMAR_BYTES
    }

    fn next_name(&self, letter: char) -> String {
        format!("{letter}{}", self.names.len())
    }

    fn define(&mut self, letter: char, definition: String) -> String {
        let name = self.next_name(letter);
        self.written += definition.len();
        let add = |definition: &String| {
            self.text += &format!("{name}{definition}\n");
            name
        };
        self.names.entry(definition).or_insert_with_key(add).clone()
    }

    fn add(&mut self, options: &str, body: &str) -> String {
        self.define('r', format!("{options} : {body}"))
    }

    fn terminal(&mut self, body: &str) -> String {
        self.define('T', format!(": {body}"))
    }

    /// Text that matches `body`, and then the first `end`.
    fn until(&mut self, body: &str, end: &str) -> String {
        let body = self.terminal(body);
        self.add(&format!("[suffix={}]", literal(end)), &body)
    }

    /// JSON that fits a schema. It is on one line, since a model can be caught in free white space. Where it `is_lenient`, as for
    /// tools, a keyword that cannot be enforced is skipped.
    fn json(&mut self, mut schema: Value, is_lenient: bool) -> String {
        schema["x-guidance"] = json!({
            "whitespace_flexible": false,
            "item_separator": ", ?",
            "key_separator": ": ?",
            "coerce_one_of": true,
            "lenient": is_lenient,
        });
        self.add("", &format!("%json {schema}"))
    }

    fn function(&mut self, dialect: ToolCallDialect, tool: &Tool) -> String {
        match dialect {
            ToolCallDialect::HermesJson => {
                let mut schema = if self.is_loose { json!({}) } else { tool.parameters.clone() };
                schema["type"] = "object".into();
                let head = literal(&format!("{{\"name\": {}, \"arguments\": ", literal(&tool.name)));
                format!("{head} {} \"}}\"", self.json(schema, true))
            }
            ToolCallDialect::QwenXml => {
                let mut lists = vec![];
                for object in tool.alternatives(&tool.parameters) {
                    if !self.is_full() {
                        lists.push(self.parameters(tool, object));
                    }
                }
                if lists.is_empty() {
                    lists.push(literal(""));
                }
                format!(
                    "{} ({}) \"</function>\"",
                    literal(&format!("<function={}>\n", tool.name)),
                    lists.join(" | ")
                )
            }
        }
    }

    /// An object's parameters, each at most once and in any order. A bit records each that has come.
    fn parameters(&mut self, tool: &Tool, object: &Value) -> String {
        let required =
            |key: &str| object["required"].as_array().is_some_and(|all| all.iter().any(|one| one == key));
        let mut all: Vec<(bool, String)> = vec![];
        for (key, schema) in
            object["properties"].as_object().into_iter().flatten().filter(|(key, _)| is_name(key))
        {
            all.push((
                required(key),
                format!("{} ({})", literal(&format!("<parameter={key}>\n")), self.value(tool, schema)),
            ));
        }
        all.sort_by_key(|&(is_required, _)| !is_required);
        let (unordered, ordered) = all.split_at(all.len().min(MAX_UNORDERED));
        let mut list = literal("");
        if !unordered.is_empty() {
            let name = self.next_name('r');
            let mut ways = vec![match unordered.partition_point(|&(is_required, _)| is_required) {
                0 => literal(""),
                count => format!("\"\" %if is_ones([0:{count}])"),
            }];
            let next = |(bit, (_, one)): (usize, &(bool, String))| {
                format!("{one} {name}::set_bit({bit}) %if bit_clear({bit})")
            };
            ways.extend(unordered.iter().enumerate().map(next));
            list = self.add("::_", &ways.join("\n | ")) + "::0x0";
        }
        list.extend(
            ordered
                .iter()
                .map(|(is_required, one)| format!(" ({one}){}", if *is_required { "" } else { "?" })),
        );
        self.add("", &list)
    }

    /// A string is bare text, and anything else is JSON.
    fn value(&mut self, tool: &Tool, schema: &Value) -> String {
        let alternatives = if self.is_loose || self.is_full() { vec![] } else { tool.alternatives(schema) };
        let is_string = |schema: &&Value| Kind::allowed_by(schema).contains(&Kind::String);
        if alternatives.is_empty() {
            return self.text_value(&Value::Null);
        }
        if !alternatives.iter().any(is_string) {
            return self.json_value(tool, schema);
        }
        let spell = |choice: &Value| {
            literal(&(choice.as_str().map_or_else(|| choice.to_string(), String::from) + END_VALUE))
        };
        let ways = alternatives.into_iter().map(|one| match choices(one) {
            _ if self.is_full() => String::new(),
            Some(choices) => self.terminal(&choices.iter().map(spell).collect::<Vec<_>>().join(" | ")),
            None if is_string(&one) => self.text_value(one),
            None => self.json_value(tool, one),
        });
        ways.collect::<Vec<_>>().join(" | ")
    }

    /// A string must end where the parser of replies will end it, and the parser does not need the newline.
    fn text_value(&mut self, schema: &Value) -> String {
        const ENDS_IN_NEWLINE: &str = r"/(?s:.*)\n/";
        const HAS_CLOSING_TAG: &str = r"/(?s:.*<\/parameter>([\s<].*)?)/";
        let least = schema["minLength"].as_u64().unwrap_or(0);
        let most = schema["maxLength"].as_u64();
        let body = match (schema["pattern"].as_str(), most) {
            // The lexer cannot intersect with a long counted repeat, so this forbids a tag from starting
            // early instead.
            (None, Some(most)) => match least {
                0 => format!(r"/(?s:.{{0,{most}}})\n?/"),
                1 if most > 1 => format!(r"/(?s:[^<\n].?|<[^\/])(?s:.{{0,{}}})\n?/", most - 2),
                _ => format!(r"/[^<]{{{}}}[^<\n](?s:.{{0,{}}})\n?/", least - 1, most.saturating_sub(least)),
            },
            (pattern, _) => {
                let length =
                    format!("/(?s:.{{{least},{}}})/", most.map_or(String::new(), |most| most.to_string()));
                let text = self.terminal(
                    &pattern.map_or(length.clone(), |pattern| format!("{length} & {}", searching(pattern))),
                );
                format!(r#"({text} "\n" | {text} & ~{ENDS_IN_NEWLINE}) & ~{HAS_CLOSING_TAG}"#)
            }
        };
        self.until(&body, END_VALUE.trim_start())
    }

    /// The schemas that references may point at are copied along, under `$defs/root`.
    fn json_value(&mut self, tool: &Tool, schema: &Value) -> String {
        let mut rooted = json!({ "allOf": [schema] });
        for key in ["$defs", "definitions", "properties"] {
            if let Some(part) = tool.parameters.get(key).filter(|_| schema.to_string().contains("\"$ref\"")) {
                rooted["$defs"]["root"][key] = part.clone();
            }
        }
        move_references(&mut rooted);
        format!("{} {}", self.json(rooted, true), literal(END_VALUE))
    }
}

fn move_references(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(move_references),
        Value::Object(members) => {
            for (key, member) in members.iter_mut() {
                match member {
                    Value::String(uri) if key == "$ref" && uri.starts_with('#') => {
                        uri.insert_str(1, "/$defs/root")
                    }
                    _ => move_references(member),
                }
            }
        }
        _ => {}
    }
}

/// JSON Schema's patterns match anywhere, unless they are anchored.
fn searching(pattern: &str) -> String {
    let (before, pattern) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |rest| ("", rest));
    let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
    let (after, pattern) = anchored.map_or(("(?s:.*)", pattern), |rest| ("", rest));
    format!("/{before}(?:{}){after}/", regex_to_lark(pattern, "dw"))
}
