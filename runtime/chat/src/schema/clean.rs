//! Brings a client's schema into the vocabulary that the rest of this module reads and llguidance enforces.
//!
//! Annotations go, older drafts' spellings become the newest, and each reference becomes an index. In the
//! result, `type` is a list, `const` is an `enum`, and every keyword has a value of the right shape.

use std::collections::{BTreeSet, HashMap};

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::cost::steps_to_compile;
use super::kind::{Kind, type_name};
use super::work::{MAX_STEPS, Work};
use super::{DEFINITIONS, Schema, TOO_COSTLY, pattern};

/// Each pair bounds one quantity from below and from above.
const COUNTS: [(&str, &str); 3] =
    [("minLength", "maxLength"), ("minItems", "maxItems"), ("minProperties", "maxProperties")];
const BOUNDS: [(&str, &str); 2] = [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")];

/// No grammar enforces these keywords, so each is a gap unless it forbids nothing.
const BEYOND_GRAMMARS: [&str; 12] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

const BYTES_PER_STEP: usize = 8;
const DEFINITIONS_PER_STEP: usize = 8;

struct Cleaner<'a> {
    document: &'a Value,
    allows_null_defaults: bool,
    /// Each schema that is referred to, in the order of its index.
    targets: Vec<&'a Value>,
    indices: HashMap<&'a str, Option<usize>>,
    gaps: BTreeSet<&'static str>,
    work: Work,
}

pub fn clean(document: &Value, allows_null_defaults: bool) -> Schema {
    let mut cleaner = Cleaner {
        document,
        allows_null_defaults,
        targets: vec![],
        indices: HashMap::new(),
        gaps: BTreeSet::new(),
        work: Work::up_to(MAX_STEPS),
    };
    let root = cleaner.schema(document);
    let mut definitions = vec![];
    while let Some(target) = cleaner.targets.get(definitions.len()) {
        definitions.push(cleaner.schema(target));
    }
    if cleaner.work.is_spent() {
        cleaner.gaps.insert(TOO_COSTLY);
    }
    Schema { root, definitions, gaps: cleaner.gaps, steps: cleaner.work.steps() }
}

impl<'a> Cleaner<'a> {
    fn schema(&mut self, sent: &'a Value) -> Value {
        // Zod writes `{"not": {}}` for a value that must be absent.
        if *sent == false || sent.get("not").is_some_and(allows_anything) {
            return false.into();
        }
        let mut clean = json!({});
        self.types(sent, &mut clean);
        self.numbers(sent, &mut clean);
        self.counts(sent, &mut clean);
        self.strings(sent, &mut clean);
        self.arrays(sent, &mut clean);
        self.objects(sent, &mut clean);
        // llguidance reads the keywords on each side of one of these apart, so they come last.
        self.choices(sent, &mut clean);
        self.combinations(sent, &mut clean);
        self.gaps.extend(BEYOND_GRAMMARS.into_iter().filter(|keyword| forbids_something(sent, keyword)));

        let has_null_default = sent.get("default").is_some_and(Value::is_null);
        if sent["nullable"] == true || (has_null_default && self.allows_null_defaults) {
            return json!({ "anyOf": [clean, { "type": ["null"] }] });
        }
        clean
    }

    fn each(&mut self, schemas: &'a [Value]) -> Value {
        schemas.iter().map(|schema| self.schema(schema)).collect()
    }

    /// Reads a keyword's value. One of the wrong shape is a gap.
    fn read<T>(
        &mut self,
        sent: &'a Value,
        keyword: &'static str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Option<T> {
        let value = read(sent.get(keyword).filter(|value| !value.is_null())?);
        if value.is_none() {
            self.gaps.insert(keyword);
        }
        value
    }

    fn types(&mut self, sent: &'a Value, clean: &mut Value) {
        if sent["type"] == "any" {
            return;
        }
        let names = |value: &Value| {
            let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            all.iter().map(type_name).collect::<Option<Vec<_>>>().filter(|names| !names.is_empty())
        };
        if let Some(names) = self.read(sent, "type", names) {
            clean["type"] = names.into();
        }
    }

    fn numbers(&mut self, sent: &'a Value, clean: &mut Value) {
        for (inclusive, exclusive) in BOUNDS {
            // In draft 4, the exclusive keyword is a switch on the other.
            if let Some(bound) = self.read(sent, inclusive, Value::as_number) {
                clean[if sent[exclusive] == true { exclusive } else { inclusive }] = bound.clone().into();
            }
            if !sent[exclusive].is_boolean()
                && let Some(bound) = self.read(sent, exclusive, Value::as_number)
            {
                clean[exclusive] = bound.clone().into();
            }
        }
        self.drop_crossed_bounds(clean, "minimum", "maximum");
        let positive = |value: &'a Value| (value.as_f64()? > 0.0).then_some(value);
        if let Some(step) = self.read(sent, "multipleOf", positive) {
            clean["multipleOf"] = step.clone();
        }
    }

    fn counts(&mut self, sent: &'a Value, clean: &mut Value) {
        let whole = |value: &Value| value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
        for (least, most) in COUNTS {
            for keyword in [least, most] {
                if let Some(count) = self.read(sent, keyword, whole) {
                    clean[keyword] = (count as u64).into();
                }
            }
            self.drop_crossed_bounds(clean, least, most);
        }
        // A grammar cannot keep a free key from coming twice, and then it would count once.
        if clean["minProperties"].as_u64().is_some_and(|least| least > 1)
            && sent["additionalProperties"] != false
        {
            self.gaps.insert("minProperties");
        }
    }

    fn drop_crossed_bounds(&mut self, clean: &mut Value, least: &'static str, most: &'static str) {
        if let (Some(low), Some(high)) = (clean[least].as_f64(), clean[most].as_f64())
            && low > high
            && let Some(keywords) = clean.as_object_mut()
        {
            keywords.retain(|keyword, _| keyword != least && keyword != most);
            self.gaps.insert(least);
        }
    }

    fn is_supported(&self, text: &str) -> bool {
        self.work.allows(steps_to_compile(text)) && pattern::is_supported(text)
    }

    fn strings(&mut self, sent: &'a Value, clean: &mut Value) {
        match self.read(sent, "pattern", Value::as_str) {
            Some(text) if self.is_supported(text) => clean["pattern"] = text.into(),
            Some(_) => _ = self.gaps.insert("pattern"),
            None => {}
        }
        if let Some(format) = sent["format"].as_str().filter(|format| pattern::FORMATS.contains(format)) {
            clean["format"] = format.into();
        }
    }

    fn arrays(&mut self, sent: &'a Value, clean: &mut Value) {
        // Before draft 2020-12, a tuple's schemas were `items`.
        let (first, rest) =
            if sent["items"].is_array() { ("items", "additionalItems") } else { ("prefixItems", "items") };
        if let Some(schemas) = self.read(sent, first, Value::as_array) {
            clean["prefixItems"] = self.each(schemas);
        }
        if let Some(schema) = self.read(sent, rest, as_schema) {
            clean["items"] = self.schema(schema);
        }
    }

    fn objects(&mut self, sent: &'a Value, clean: &mut Value) {
        if let Some(properties) = self.read(sent, "properties", Value::as_object) {
            clean["properties"] = self.members(properties);
        }
        let mut patterns = self.read(sent, "patternProperties", Value::as_object);
        if patterns.take_if(|all| !all.keys().all(|key| self.is_supported(key))).is_some() {
            self.gaps.insert("patternProperties");
        }
        if let Some(patterns) = patterns {
            clean["patternProperties"] = self.members(patterns);
        }
        // Without its patterns, this would also forbid the keys that they allow.
        if (patterns.is_some() || sent["patternProperties"].is_null())
            && let Some(schema) = self.read(sent, "additionalProperties", as_schema)
        {
            clean["additionalProperties"] = self.schema(schema);
        }
        let names = |value: &'a Value| value.as_array()?.iter().all(Value::is_string).then_some(value);
        // In draft 3, and in many a hand-written tool, `required` is a switch that demands nothing of the value.
        if !sent["required"].is_boolean()
            && let Some(names) = self.read(sent, "required", names)
        {
            clean["required"] = names.clone();
        }
    }

    fn members(&mut self, schemas: &'a Map<String, Value>) -> Value {
        schemas.iter().map(|(key, schema)| (key.clone(), self.schema(schema))).collect()
    }

    fn choices(&mut self, sent: &'a Value, clean: &mut Value) {
        let listed = self.read(sent, "enum", Value::as_array);
        let (keyword, choices) = match (sent.get("const"), listed) {
            (Some(only), Some(listed)) if !listed.contains(only) => ("const", &[][..]),
            (Some(only), _) => ("const", std::slice::from_ref(only)),
            (None, Some(listed)) => ("enum", listed.as_slice()),
            (None, None) => return,
        };
        // Hand-written tools often give an array the `enum` that is meant for its items.
        if choices.iter().any(|choice| Kind::of(choice).is_allowed_by(clean)) {
            clean["enum"] = choices.into();
        } else {
            self.gaps.insert(keyword);
        }
    }

    fn combinations(&mut self, sent: &'a Value, clean: &mut Value) {
        for keyword in ["allOf", "anyOf", "oneOf"] {
            if let Some(schemas) =
                self.read(sent, keyword, |value| value.as_array().filter(|all| !all.is_empty()))
            {
                clean[keyword] = self.each(schemas);
            }
        }
        if let Some(uri) = self.read(sent, "$ref", Value::as_str) {
            match self.index_of(uri) {
                Some(index) => clean["$ref"] = format!("{DEFINITIONS}{index}").into(),
                None => _ = self.gaps.insert("$ref"),
            }
        }
    }

    fn index_of(&mut self, uri: &'a str) -> Option<usize> {
        *self.indices.entry(uri).or_insert_with(|| {
            // Each spelling of a reference costs a search, and gets a copy of its own.
            let named = definitions_of(self.document).map(Map::len).sum::<usize>();
            if !self.work.allows(named / DEFINITIONS_PER_STEP) {
                return None;
            }
            let target = resolve(self.document, uri)?;
            if !self.work.allows(target.to_string().len() / BYTES_PER_STEP) {
                return None;
            }
            self.targets.push(target);
            Some(self.targets.len() - 1)
        })
    }
}

/// Finds what a reference names in its own document: by a JSON pointer, or by a definition's anchor or id.
fn resolve<'a>(document: &'a Value, uri: &str) -> Option<&'a Value> {
    let local = document["$id"].as_str().and_then(|id| uri.strip_prefix(id)).unwrap_or(uri);
    let fragment = if local.is_empty() { Some("") } else { local.strip_prefix('#') };
    let pointed =
        fragment.and_then(|fragment| document.pointer(&percent_decode_str(fragment).decode_utf8().ok()?));
    let is_named =
        |schema: &&Value| schema["$id"] == uri || fragment.is_some_and(|name| schema["$anchor"] == name);
    pointed.or_else(|| definitions_of(document).flat_map(Map::values).find(is_named)).and_then(as_schema)
}

fn definitions_of(document: &Value) -> impl Iterator<Item = &Map<String, Value>> {
    ["$defs", "definitions"].into_iter().filter_map(|keyword| document[keyword].as_object())
}

fn as_schema(value: &Value) -> Option<&Value> {
    (value.is_object() || value.is_boolean()).then_some(value)
}

fn allows_anything(schema: &Value) -> bool {
    *schema == true || schema.as_object().is_some_and(Map::is_empty)
}

fn forbids_something(schema: &Value, keyword: &str) -> bool {
    let Some(value) = schema.get(keyword).filter(|value| !value.is_null()) else { return false };
    match keyword {
        "uniqueItems" => *value == true && schema["maxItems"].as_u64().is_none_or(|most| most > 1),
        "propertyNames" => !allows_anything(value) && *value != json!({ "type": "string" }),
        "if" => schema.get("then").is_some() || schema.get("else").is_some(),
        "contains" => schema["minContains"] != 0 || schema.get("maxContains").is_some(),
        "not" => *value != false,
        _ => !allows_anything(value),
    }
}
