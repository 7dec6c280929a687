//! Jinja as transformers sets it up.

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::json;

pub const TEMPLATE: &str = "chat template";

pub fn environment(source: &str) -> Result<Environment<'static>> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(|state, value, method, arguments| {
        match (value.as_str(), method, arguments) {
            (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
            (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
            (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
            (Some(text), "split", []) => Ok(text.split(is_space).filter(|word| !word.is_empty()).collect()),
            _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
        }
    });
    jinja.add_filter("trim", |value: Value, chars: Option<&str>| {
        let is_trimmed = |char| chars.map_or(is_space(char), |chars| chars.contains(char));
        value.as_str().map_or_else(|| value.to_string(), |text| text.trim_matches(is_trimmed).into())
    });
    jinja.add_filter("string", |value: &Value| to_text(value));
    jinja.set_formatter(|out, _, value| match value.as_str() {
        Some(text) => Ok(out.write_str(text)?),
        None => Ok(out.write_str(&to_text(value))?),
    });
    jinja.add_filter("tojson", json::to_json);
    jinja.add_function("raise_exception", |reason: &str| Err::<(), _>(failure(reason)));
    jinja.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    jinja.add_template_owned(TEMPLATE, without_generation_tags(source))?;
    Ok(jinja)
}

pub fn failure(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// Python's `str`.
fn to_text(value: &Value) -> String {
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

/// Python also counts ASCII's four separators.
fn is_space(char: char) -> bool {
    char.is_whitespace() || ('\x1c'..='\x1f').contains(&char)
}

/// transformers' `{% generation %}` only marks text for training. An `if` renders and trims the same.
fn without_generation_tags(source: &str) -> String {
    let rewrite =
        |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim()) {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.into(),
        };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
