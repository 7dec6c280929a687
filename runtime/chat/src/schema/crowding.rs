//! Finds how many patterns and divisors may meet on one value.
//!
//! llguidance searches their intersection for a match, and its own limits do not stop that search in time.

use std::collections::{BTreeSet, HashSet};
use std::ptr;

use serde_json::Value;

use super::cost::{divisor_of, steps_for_classes};
use super::{Case, Reader, Schema, list, with_descendants};

const MAX_PATTERNS: usize = 8;
/// The search may visit each remainder.
const MAX_DIVISOR: u64 = 500_000;

/// It says yes where it cannot tell.
pub fn is_too_crowded<'a>(schema: &'a Schema, reader: &Reader<'a>) -> bool {
    // Most schemas could not be crowded even if all their parts met.
    let everything = Case { parts: with_descendants(schema.definitions.iter().chain([&schema.root])) };
    if !is_crowd(&everything) && steps_of_patterns(&everything) == 0 {
        return false;
    }

    // Each item is the schemas that one value must fit.
    let mut open = vec![vec![&schema.root]];
    let mut seen = HashSet::new();
    while let Some(schemas) = open.pop() {
        if !seen.insert(schemas.iter().map(|&one| ptr::from_ref(one)).collect::<BTreeSet<_>>()) {
            continue;
        }
        for case in reader.cases(&schemas) {
            let inner = schemas_of_inner_values(&case, reader);
            // Each case compiles its patterns anew.
            if is_crowd(&case) || !reader.work.allows(steps_of_patterns(&case) + inner.len()) {
                return true;
            }
            open.extend(inner);
        }
    }
    reader.work.is_spent()
}

fn is_crowd(case: &Case) -> bool {
    let patterns: HashSet<&str> =
        case.each("pattern").chain(case.each("format")).filter_map(Value::as_str).collect();
    let divisors: HashSet<u64> = case.parts.iter().map(|part| divisor_of(part)).collect();
    patterns.len() > MAX_PATTERNS || divisors.into_iter().fold(1, u64::saturating_mul) > MAX_DIVISOR
}

fn steps_of_patterns(case: &Case) -> usize {
    case.each("pattern").filter_map(Value::as_str).chain(case.key_patterns()).map(steps_for_classes).sum()
}

fn schemas_of_inner_values<'a>(case: &Case<'a>, reader: &Reader<'a>) -> Vec<Vec<&'a Value>> {
    let named = case.keys().into_iter().map(|key| case.member(key, reader));
    let others =
        case.key_patterns().into_iter().map(Some).chain([None]).map(|pattern| case.other_member(pattern));
    let listed_items = case.parts.iter().map(|part| list(part, "prefixItems").len()).max().unwrap_or(0);
    let items = (0..=listed_items).map(|index| case.item(index));
    named.chain(others).chain(items).filter(|schemas| !schemas.is_empty()).collect()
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
