//! Values and text as Python writes and splits them, since templates were written for its Jinja.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

pub fn failure(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// What Python's `str` gives.
pub fn to_text(value: &Value) -> String {
    let repr = |item: &Value| if item.as_str().is_some() { format!("{item:?}") } else { to_text(item) };
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float)
        }
        ValueKind::Seq if !value.is_tuple() => {
            format!("[{}]", items().map(|item| repr(&item)).collect::<Vec<_>>().join(", "))
        }
        ValueKind::Map => {
            let member = |key| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", items().map(member).collect::<Vec<_>>().join(", "))
        }
        _ => value.to_string(),
    }
}

/// Rust chooses between the two notations as Python does, but writes the exponent bare.
pub fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
