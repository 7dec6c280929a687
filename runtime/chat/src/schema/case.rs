//! One way to fit a schema, once its references, unions and intersections are resolved.

use std::collections::HashSet;

use serde_json::Value;

use super::{Kind, Reader, list, pattern};

/// A value fits the case if it fits the plain keywords of every part. The default case allows anything.
#[derive(Clone, Default)]
pub struct Case<'a> {
    pub(super) parts: Vec<&'a Value>,
}

impl<'a> Case<'a> {
    /// A keyword's value in each part that has it.
    pub fn each(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().filter_map(move |part| part.get(keyword))
    }

    /// The greatest of a count's lower bounds, such as `minLength`.
    pub fn least(&self, keyword: &str) -> u64 {
        self.each(keyword).filter_map(Value::as_u64).max().unwrap_or(0)
    }

    pub fn most(&self, keyword: &str) -> Option<u64> {
        self.each(keyword).filter_map(Value::as_u64).min()
    }

    /// The values of an `enum`. Other keywords may rule some of them out.
    pub fn choices(&self) -> Option<&'a [Value]> {
        self.each("enum").find_map(Value::as_array).map(Vec::as_slice)
    }

    pub fn allows(&self, kind: Kind) -> bool {
        let is_listed = |choices: &[Value]| choices.iter().any(|choice| Kind::of(choice) == kind);
        self.parts.iter().all(|part| kind.is_allowed_by(part)) && self.choices().is_none_or(is_listed)
    }

    /// The kinds that it allows. Without a `type`, one that describes members or items is taken to mean them.
    pub fn kinds(&self) -> Vec<Kind> {
        let allowed: Vec<Kind> = Kind::ALL.into_iter().filter(|&kind| self.allows(kind)).collect();
        let describes = |keyword| allowed == Kind::ALL && self.each(keyword).next().is_some();
        if describes("properties") {
            vec![Kind::Object]
        } else if describes("items") {
            vec![Kind::Array]
        } else {
            allowed
        }
    }

    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        self.parts.iter().flat_map(|part| list(part, "required")).filter_map(Value::as_str)
    }

    /// The keys that it describes or requires of an object, each once.
    pub fn keys(&self) -> Vec<&'a str> {
        let mut seen = HashSet::new();
        self.keys_of("properties").chain(self.required()).filter(|key| seen.insert(*key)).collect()
    }

    pub fn key_patterns(&self) -> Vec<&'a str> {
        let mut seen = HashSet::new();
        self.keys_of("patternProperties").filter(|key| seen.insert(*key)).collect()
    }

    fn keys_of(&self, keyword: &str) -> impl Iterator<Item = &'a str> {
        self.each(keyword).filter_map(Value::as_object).flat_map(|map| map.keys().map(String::as_str))
    }

    /// The schemas that an object's member must fit.
    pub fn member(&self, key: &str, reader: &Reader) -> Vec<&'a Value> {
        self.member_where(Some(key), |own| pattern::matches(own, key, &reader.work))
    }

    /// The schemas for a member that is not among the keys, and matches just this one of the patterns, or none.
    pub fn other_member(&self, pattern: Option<&str>) -> Vec<&'a Value> {
        self.member_where(None, |own| Some(own) == pattern)
    }

    fn member_where(&self, key: Option<&str>, matches: impl Fn(&str) -> bool) -> Vec<&'a Value> {
        let mut schemas = vec![];
        for part in &self.parts {
            let before = schemas.len();
            schemas.extend(key.and_then(|key| part["properties"].get(key)));
            let patterns = part["patternProperties"].as_object().into_iter().flatten();
            schemas.extend(patterns.filter(|(pattern, _)| matches(pattern)).map(|(_, schema)| schema));
            if schemas.len() == before {
                schemas.extend(part.get("additionalProperties"));
            }
        }
        schemas
    }

    /// The schemas that an array's item must fit.
    pub(super) fn item(&self, index: usize) -> Vec<&'a Value> {
        self.parts
            .iter()
            .filter_map(|part| list(part, "prefixItems").get(index).or(part.get("items")))
            .collect()
    }
}
