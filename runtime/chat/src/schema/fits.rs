//! Whether a value fits a cleaned schema. It decides between the readings of text that has no type of its own.

use std::ptr;

use serde_json::Value;

use super::reader::CHOICES_PER_STEP;
use super::{Case, Kind, Reader, pattern};

impl<'a> Reader<'a> {
    pub fn fits(&self, schemas: &[&'a Value], value: &Value) -> bool {
        self.cases(schemas).iter().any(|case| self.fits_case(case, value))
    }

    pub fn fits_case(&self, case: &Case<'a>, value: &Value) -> bool {
        let is_listed = |choices: &Vec<Value>| {
            // A grammar asks about each of an `enum`'s own values, which must not take a search each.
            choices.as_ptr_range().contains(&ptr::from_ref(value))
                || !self.work.allows(choices.len() / CHOICES_PER_STEP)
                || choices.iter().any(|choice| are_equal(choice, value))
        };
        if !self.work.allows(case.parts.len()) {
            return true;
        }
        let is_of_its_kind = case.parts.iter().all(|part| Kind::of(value).is_allowed_by(part));
        if !is_of_its_kind || !case.each("enum").filter_map(Value::as_array).all(is_listed) {
            return false;
        }
        match value {
            Value::Null | Value::Bool(_) => true,
            Value::Number(number) => number.as_f64().is_some_and(|number| number_fits(case, number)),
            Value::String(text) => {
                is_within(case, "minLength", "maxLength", text.chars().count())
                    && case
                        .each("pattern")
                        .filter_map(Value::as_str)
                        .all(|own| pattern::matches(own, text, &self.work))
            }
            Value::Array(items) => {
                is_within(case, "minItems", "maxItems", items.len())
                    && items.iter().enumerate().all(|(index, item)| self.fits(&case.item(index), item))
            }
            Value::Object(members) => {
                is_within(case, "minProperties", "maxProperties", members.len())
                    && case.required().all(|key| members.contains_key(key))
                    && members.iter().all(|(key, member)| self.fits(&case.member(key, self), member))
            }
        }
    }
}

/// JSON Schema takes 1 and 1.0 for the same number.
fn are_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_equal(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| are_equal(a, b)))
        }
        _ => a == b,
    }
}

fn is_within(case: &Case, least: &str, most: &str, count: usize) -> bool {
    (case.least(least)..=case.most(most).unwrap_or(u64::MAX)).contains(&(count as u64))
}

fn number_fits(case: &Case, number: f64) -> bool {
    // A decimal step such as 0.1 has no exact binary value.
    const STEP_TOLERANCE: f64 = 1e-9;
    let values = |keyword| case.each(keyword).filter_map(Value::as_f64);
    let allows_fractions = |names: &Vec<Value>| names.iter().any(|name| name == "number");
    (number.fract() == 0.0 || case.each("type").filter_map(Value::as_array).all(allows_fractions))
        && values("minimum").all(|bound| number >= bound)
        && values("maximum").all(|bound| number <= bound)
        && values("exclusiveMinimum").all(|bound| number > bound)
        && values("exclusiveMaximum").all(|bound| number < bound)
        && values("multipleOf")
            .map(|step| number / step)
            .all(|count| (count - count.round()).abs() < STEP_TOLERANCE)
}
