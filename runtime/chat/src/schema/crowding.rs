//! Finds how many patterns and divisors may meet on one value.
//!
//! llguidance searches their intersection for a match, and its own limits do not stop that search in time.

use serde_json::Value;

use super::{Schema, list, reference};

const MAX_PATTERNS: usize = 8;
/// The search may visit each remainder.
const MAX_DIVISOR: f64 = 500_000.0;

/// It errs on the high side, since it does not tell one member of an object from another.
#[derive(Clone, Copy)]
struct Crowd {
    patterns: usize,
    divisor: f64,
}

impl Crowd {
    const NONE: Self = Self { patterns: 0, divisor: 1.0 };

    fn with(self, other: Self) -> Self {
        Self { patterns: self.patterns.saturating_add(other.patterns), divisor: self.divisor * other.divisor }
    }

    fn or(self, other: Self) -> Self {
        Self { patterns: self.patterns.max(other.patterns), divisor: self.divisor.max(other.divisor) }
    }
}

pub fn is_too_crowded(schema: &Schema) -> bool {
    let mut census = Census { schema, of_definitions: vec![None; schema.definitions.len()] };
    let crowd = census.of(&schema.root);
    crowd.patterns > MAX_PATTERNS || crowd.divisor > MAX_DIVISOR
}

/// The digits of a schema's `multipleOf` as a whole number, or 1.
pub fn divisor_of(schema: &Value) -> f64 {
    let digits = schema["multipleOf"].as_f64().unwrap_or(1.0).to_string().replace('.', "");
    digits.parse().unwrap_or(f64::INFINITY)
}

struct Census<'a> {
    schema: &'a Schema,
    of_definitions: Vec<Option<Crowd>>,
}

impl Census<'_> {
    fn of(&mut self, schema: &Value) -> Crowd {
        let members = |keyword: &str| schema[keyword].as_object().into_iter().flat_map(|all| all.values());
        let patterns =
            ["pattern", "format"].into_iter().filter(|keyword| schema.get(keyword).is_some()).count();
        let mut crowd = Crowd { patterns, divisor: divisor_of(schema) };
        for part in list(schema, "allOf").iter().chain(members("patternProperties")) {
            crowd = crowd.with(self.of(part));
        }
        for keyword in ["anyOf", "oneOf"] {
            crowd = crowd.with(self.largest(list(schema, keyword).iter()));
        }
        let others = ["items", "additionalProperties"].into_iter().filter_map(|keyword| schema.get(keyword));
        crowd =
            crowd.with(self.largest(members("properties").chain(list(schema, "prefixItems")).chain(others)));
        reference(schema).map_or(crowd, |index| crowd.with(self.of_definition(index)))
    }

    fn largest<'v>(&mut self, schemas: impl Iterator<Item = &'v Value>) -> Crowd {
        schemas.fold(Crowd::NONE, |largest, schema| largest.or(self.of(schema)))
    }

    /// A definition that refers to itself does not count again.
    fn of_definition(&mut self, index: usize) -> Crowd {
        if let Some(known) = self.of_definitions[index] {
            return known;
        }
        self.of_definitions[index] = Some(Crowd::NONE);
        let crowd = self.of(&self.schema.definitions[index]);
        self.of_definitions[index] = Some(crowd);
        crowd
    }
}

pub fn drop_patterns_and_divisors(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    keywords.retain(|keyword, _| !["pattern", "format", "multipleOf"].contains(&keyword.as_str()));
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("items" | "additionalProperties", inner) => drop_patterns_and_divisors(inner),
            ("prefixItems" | "allOf" | "anyOf" | "oneOf", Value::Array(all)) => {
                all.iter_mut().for_each(drop_patterns_and_divisors)
            }
            ("properties" | "patternProperties", Value::Object(all)) => {
                all.values_mut().for_each(drop_patterns_and_divisors)
            }
            _ => {}
        }
    }
}
