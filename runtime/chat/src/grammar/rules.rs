//! Collects the rules of a grammar, in llguidance's dialect of Lark.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::schema::cost::{hidden_steps, steps_for_classes};
use crate::schema::{Work, pattern};

pub const ANY_TEXT: &str = "/(?s:.*)/";
/// A model may leave out the space after JSON's punctuation.
pub const COMMA: &str = ", ?";
pub const COLON: &str = ": ?";
/// References can make a grammar far larger than its schemas. Each of its bytes counts as a step.
pub const MAX_GRAMMAR_STEPS: usize = 2 << 20;
pub const TOO_LARGE: &str = "its grammar is too large";

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// Each method adds rules, and returns what refers to them.
pub struct Rules<'w> {
    text: String,
    /// Each definition gets one name, since tools have many parameters that are alike.
    names: HashMap<String, String>,
    /// This counts every definition, repeats included.
    pub work: &'w Work,
}

impl<'w> Rules<'w> {
    pub fn new(work: &'w Work) -> Self {
        Self { text: String::new(), names: HashMap::new(), work }
    }

    pub fn is_full(&self) -> bool {
        self.work.is_spent()
    }

    /// The texts that a schema's pattern matches.
    pub fn pattern(&self, text: &str) -> String {
        self.work.count(steps_for_classes(text));
        pattern::to_lark(text)
    }

    /// The whole grammar.
    pub fn starting_with(self, start: &str) -> String {
        format!("start: {start}\n{}", self.text)
    }

    /// The name that the next new rule gets, so that it can refer to itself.
    pub fn next_rule(&self) -> String {
        format!("r{}", self.names.len())
    }

    fn define(&mut self, name: String, definition: String) -> String {
        self.work.count(definition.len());
        let add = |definition: &String| {
            self.text += &format!("{name}{definition}\n");
            name
        };
        self.names.entry(definition).or_insert_with_key(add).clone()
    }

    pub fn rule(&mut self, options: &str, body: &str) -> String {
        self.define(self.next_rule(), format!("{options} : {body}"))
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.define(format!("T{}", self.names.len()), format!(": {body}"))
    }

    /// Text that matches `body`, and then the first `end`.
    pub fn until(&mut self, body: &str, end: &str) -> String {
        let body = self.terminal(body);
        self.rule(&format!("[suffix={}]", literal(end)), &body)
    }

    /// JSON that fits a cleaned schema. It is on one line, since a model can be caught in free white space.
    pub fn json(&mut self, mut schema: Value, is_strict: bool) -> String {
        self.work.count(hidden_steps(&schema));
        schema["x-guidance"] = json!({
            "whitespace_flexible": false,
            "item_separator": COMMA,
            "key_separator": COLON,
            // Cleaning has judged whether the branches are disjoint.
            "coerce_one_of": true,
            // Whether llguidance can count an object's members depends on its other keywords.
            "lenient": !is_strict,
        });
        self.rule("", &format!("%json {schema}"))
    }
}
