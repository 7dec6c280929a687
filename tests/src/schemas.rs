//! Random JSON Schemas, and random replies that a grammar allows.

use eitri_chat::grammar::Constraint;
use eitri_chat::tokenizer::Tokenizer;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use serde_json::{Value, json};

use crate::api::with;

pub const END_OF_TURN: u32 = 2034;
const KEYS: [&str; 4] = ["a", "b", "op", "x1"];

/// A tool's schema, with definitions for its references.
pub fn of_a_tool(random: &mut StdRng) -> Value {
    let tree = json!({ "type": "object", "properties": { "next": { "$ref": "#/$defs/tree" } }, "additionalProperties": false });
    let definitions = json!({ "a/b": scalar(random), "object": object(random, 0), "tree": tree });
    let root = match random.random_range(0..8) {
        0 => json!({ "$ref": "#/$defs/object" }),
        1 => json!({ "allOf": [object(random, 1), { "$ref": "#/$defs/object" }] }),
        2 => json!({ "anyOf": [object(random, 1), object(random, 1)] }),
        3 => json!({ "type": "object", "oneOf": [tagged("p", random), tagged("q", random)] }),
        4 => with(object(random, 1), json!({ "anyOf": [{ "required": ["a"] }, { "required": ["b"] }] })),
        _ => object(random, 2),
    };
    with(root, json!({ "$defs": definitions }))
}

fn tagged(tag: &str, random: &mut StdRng) -> Value {
    json!({ "properties": { "op": { "const": tag }, "a": any(random, 1) }, "required": ["op", "a"] })
}

fn object(random: &mut StdRng, depth: usize) -> Value {
    let mut object = json!({ "type": "object", "properties": {} });
    for key in KEYS.into_iter().filter(|_| random.random_bool(0.5)).collect::<Vec<_>>() {
        object["properties"][key] = if depth == 0 { scalar(random) } else { any(random, depth - 1) };
    }
    object["required"] = KEYS.into_iter().filter(|_| random.random_bool(0.3)).collect();
    let more = match random.random_range(0..12) {
        0..3 => json!({ "additionalProperties": false }),
        3 => json!({ "additionalProperties": scalar(random), "propertyNames": { "type": "string" } }),
        4 => json!({ "patternProperties": { "^x": scalar(random) } }),
        5 => json!({ "minProperties": 1 }),
        6 => json!({ "maxProperties": 2 }),
        _ => json!({}),
    };
    with(object, more)
}

fn any(random: &mut StdRng, depth: usize) -> Value {
    let inner = |random: &mut StdRng| if depth == 0 { scalar(random) } else { any(random, depth - 1) };
    match random.random_range(0..16) {
        0 => json!({ "$ref": *["#/$defs/a~1b", "#/$defs/object", "#/$defs/tree"].choose(random).unwrap() }),
        1 => with(scalar(random), json!({ "$ref": "#/$defs/a~1b" })),
        2 | 3 => json!({ "anyOf": [inner(random), inner(random)] }),
        4 => json!({ "oneOf": [inner(random), inner(random)] }),
        5 => json!({ "allOf": [inner(random), bound(random)] }),
        6 => with(scalar(random), json!({ "anyOf": [bound(random), bound(random)] })),
        7 => {
            json!({ "type": "array", "items": inner(random), "minItems": random.random_range(0..2), "maxItems": 2 })
        }
        8 => json!({ "type": ["array", "string"], "prefixItems": [scalar(random)], "items": false }),
        9 => object(random, depth),
        _ => scalar(random),
    }
}

fn scalar(random: &mut StdRng) -> Value {
    let all = [
        json!({}),
        json!({ "type": "string" }),
        json!({ "type": "string", "default": null }),
        json!({ "type": "integer" }),
        json!({ "type": "number" }),
        json!({ "type": "boolean" }),
        json!({ "type": ["string", "null"] }),
        json!({ "type": ["string", "integer"] }),
        json!({ "type": ["boolean", "string", "number"] }),
        json!({ "enum": ["1", 2, "null", "aa", true, [1]] }),
        json!({ "const": "true" }),
    ];
    let plain = all.choose(random).unwrap().clone();
    if random.random_bool(0.5) { with(plain, bound(random)) } else { plain }
}

fn bound(random: &mut StdRng) -> Value {
    let all = [
        json!({ "minLength": 2 }),
        json!({ "maxLength": 3 }),
        json!({ "minLength": 1, "maxLength": 2 }),
        json!({ "pattern": "^[0-9a]{1,3}$" }),
        json!({ "pattern": "1|^a" }),
        json!({ "minimum": 3, "maximum": 20 }),
        json!({ "exclusiveMinimum": -2, "exclusiveMaximum": 2 }),
        json!({ "multipleOf": 2, "minimum": 0, "maximum": 99 }),
    ];
    let beyond_grammars = [json!({ "not": { "const": 1 } }), json!({ "pattern": "^(?!a)" })];
    let pool: &[Value] = if random.random_bool(0.03) { &beyond_grammars } else { &all };
    pool.choose(random).unwrap().clone()
}

/// Walks a grammar to its end, mostly by phrases that close something or could be read in two ways.
/// It gives up on a walk that grows long.
pub fn random_reply(
    mut constraint: Constraint,
    tokenizer: &Tokenizer,
    random: &mut StdRng,
) -> Option<String> {
    const MAX_TOKENS: usize = 300;
    const VALUES: [&str; 12] = ["1", "2", "1.5", "null", "None", "true", "True", "a", "[1]", "{}", " ", "\n"];
    const CLOSERS: [&str; 5] = ["\n</parameter>\n", "\"", "]", "}", "</function>\n</tool_call>"];
    let mut tokens = vec![];
    while tokens.len() < MAX_TOKENS {
        let allowed = constraint.allowed().unwrap();
        if allowed.is_allowed(END_OF_TURN) {
            return Some(tokenizer.decode(&tokens).unwrap());
        }
        let mut phrases: Vec<&str> = VALUES.sample(random, 2).copied().collect();
        if random.random_bool(0.5) {
            phrases.splice(0..0, CLOSERS);
        }
        let mut taken = phrases.into_iter().filter_map(|phrase| {
            let own = tokenizer.encode(phrase, false).unwrap();
            let after = allowed.is_allowed(own[0]).then(|| after(&constraint, &own))??;
            Some((own, after))
        });
        if let Some((own, after)) = taken.next() {
            tokens.extend(own);
            constraint = after;
        } else {
            let token = (0..2048).filter(|&token| allowed.is_allowed(token)).choose(random).unwrap();
            constraint.push(token).unwrap();
            tokens.push(token);
        }
    }
    None
}

/// The constraint after these tokens, if it takes them.
pub fn after(constraint: &Constraint, tokens: &[u32]) -> Option<Constraint> {
    let mut constraint = constraint.clone();
    tokens.iter().all(|&token| constraint.push(token).is_ok()).then_some(constraint)
}
