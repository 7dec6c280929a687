//! JSON Schemas, read as the specification means them.
//!
//! [`clean`] brings a client's schema into a small vocabulary, and notes each keyword that has no place in
//! it. A [`Reader`] then resolves references, unions and intersections into [`Case`]s, from which both the
//! grammar and the parser of replies work.

mod case;
mod clean;
pub mod cost;
mod crowding;
mod disjoint;
mod fits;
mod kind;
pub mod pattern;
mod reader;
mod work;

use std::collections::BTreeSet;

pub use case::Case;
pub use kind::Kind;
pub use reader::Reader;
use serde_json::{Value, json};
pub use work::Work;

/// A cleaned `$ref` is this and an index into the definitions.
const DEFINITIONS: &str = "#/$defs/";

/// This gap stands for the patterns, divisors and references that would have taken too much work.
pub const TOO_COSTLY: &str = "(too costly)";

#[derive(Clone)]
pub struct Schema {
    root: Value,
    definitions: Vec<Value>,
    /// The keywords that cannot be enforced. The schema is looser than the client's by just these.
    pub gaps: BTreeSet<&'static str>,
    /// The work that it took to read it.
    pub steps: usize,
}

impl Schema {
    /// What fits the result also validates against `sent`, unless there are gaps.
    pub fn exact(sent: &Value) -> Self {
        Self::new(sent, false)
    }

    /// Also takes `default: null` to allow null, as tools that were described from Python code mean it.
    pub fn as_intended(sent: &Value) -> Self {
        Self::new(sent, true)
    }

    fn new(sent: &Value, allows_null_defaults: bool) -> Self {
        let mut schema = clean::clean(sent, allows_null_defaults);
        let reader = schema.reader();
        let is_too_crowded = crowding::is_too_crowded(&schema, &reader);
        schema.steps += reader.work.steps();
        if is_too_crowded {
            std::iter::once(&mut schema.root)
                .chain(&mut schema.definitions)
                .for_each(crowding::drop_patterns_and_divisors);
            schema.gaps.insert(TOO_COSTLY);
        }
        let reader = schema.reader();
        let is_enforceable = disjoint::has_only_disjoint_one_ofs(&schema, &reader);
        schema.steps += reader.work.steps();
        if !is_enforceable {
            schema.gaps.insert("oneOf");
        }
        schema
    }

    pub fn root(&self) -> &Value {
        &self.root
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader::new(&self.definitions)
    }

    /// One schema that demands all of `parts`, with the definitions that they refer to.
    pub fn standalone(&self, parts: &[&Value]) -> Value {
        let mut whole = json!({ "allOf": parts });
        let mut open = parts.to_vec();
        while let Some(schema) = open.pop() {
            open.extend(children(schema));
            if let Some(index) = reference(schema)
                && whole["$defs"].get(index.to_string()).is_none()
            {
                whole["$defs"][index.to_string()] = self.definitions[index].clone();
                open.push(&self.definitions[index]);
            }
        }
        whole
    }
}

/// The index of the definition that a cleaned schema refers to.
fn reference(schema: &Value) -> Option<usize> {
    schema["$ref"].as_str()?.strip_prefix(DEFINITIONS)?.parse().ok()
}

/// The items of a keyword whose value is a list.
fn list<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema[keyword].as_array().map_or(&[], Vec::as_slice)
}

fn with_descendants<'a>(schemas: impl Iterator<Item = &'a Value>) -> Vec<&'a Value> {
    let mut open: Vec<&Value> = schemas.collect();
    let mut all = vec![];
    while let Some(schema) = open.pop() {
        open.extend(children(schema));
        all.push(schema);
    }
    all
}

/// The schemas directly inside a cleaned one.
fn children(schema: &Value) -> impl Iterator<Item = &Value> {
    let single = ["items", "additionalProperties"].into_iter().filter_map(|keyword| schema.get(keyword));
    let lists =
        ["prefixItems", "allOf", "anyOf", "oneOf"].into_iter().flat_map(|keyword| list(schema, keyword));
    let maps =
        ["properties", "patternProperties"].into_iter().filter_map(|keyword| schema[keyword].as_object());
    single.chain(lists).chain(maps.flat_map(|map| map.values()))
}
