//! A grammar can only offer the branches of a `oneOf`. That enforces it if no value fits two of them.

use serde_json::Value;

use super::{Case, Kind, Reader, Schema, list, with_descendants};

/// Branches are told apart by members at most this deep.
const MAX_DEPTH: usize = 3;

pub fn has_only_disjoint_one_ofs<'a>(schema: &'a Schema, reader: &Reader<'a>) -> bool {
    for holder in with_descendants(schema.definitions.iter().chain([&schema.root])) {
        // What stands beside the keyword, often the type, holds in every branch.
        let cases_of = |branch| reader.narrow(vec![Case { parts: vec![holder] }], branch, 0);
        let branches: Vec<Vec<Case>> = list(holder, "oneOf").iter().map(cases_of).collect();
        for (index, branch) in branches.iter().enumerate() {
            if !branches[..index].iter().all(|earlier| are_disjoint(reader, earlier, branch, 0)) {
                return false;
            }
        }
    }
    true
}

/// It says no where it cannot tell.
fn are_disjoint<'a>(reader: &Reader<'a>, left: &[Case<'a>], right: &[Case<'a>], depth: usize) -> bool {
    reader.may_go_on(1 + left.len() * right.len(), 0)
        && left.iter().all(|a| right.iter().all(|b| are_cases_disjoint(reader, a, b, depth)))
}

fn are_cases_disjoint<'a>(reader: &Reader<'a>, a: &Case<'a>, b: &Case<'a>, depth: usize) -> bool {
    if let Some(choices) = a.choices().or(b.choices()) {
        let fits_both = |choice| reader.fits_case(a, choice) && reader.fits_case(b, choice);
        return !choices.iter().any(fits_both) && !reader.work.is_spent();
    }
    let differ_in_a_member = |key: &str| {
        are_disjoint(
            reader,
            &reader.cases(&a.member(key, reader)),
            &reader.cases(&b.member(key, reader)),
            depth + 1,
        )
    };
    Kind::ALL.into_iter().filter(|&kind| a.allows(kind) && b.allows(kind)).all(|kind| match kind {
        Kind::Null | Kind::Boolean => false,
        Kind::Number => is_below(a, b) || is_below(b, a),
        Kind::String => differ_in_count(a, b, "minLength", "maxLength"),
        Kind::Array => differ_in_count(a, b, "minItems", "maxItems"),
        Kind::Object => depth < MAX_DEPTH && a.required().chain(b.required()).any(differ_in_a_member),
    })
}

fn differ_in_count(a: &Case, b: &Case, least: &str, most: &str) -> bool {
    [(a, b), (b, a)].iter().any(|(short, long)| short.most(most).is_some_and(|most| most < long.least(least)))
}

/// Whether every number of one case is less than every number of the other.
fn is_below(low: &Case, high: &Case) -> bool {
    let is_apart = |upper: &str, lower: &str| {
        let top = low.each(upper).filter_map(Value::as_f64).fold(f64::INFINITY, f64::min);
        let bottom = high.each(lower).filter_map(Value::as_f64).fold(f64::NEG_INFINITY, f64::max);
        top < bottom || (top == bottom && (upper, lower) != ("maximum", "minimum"))
    };
    ["maximum", "exclusiveMaximum"]
        .iter()
        .any(|upper| is_apart(upper, "minimum") || is_apart(upper, "exclusiveMinimum"))
}
