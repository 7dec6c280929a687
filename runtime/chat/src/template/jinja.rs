//! Jinja as transformers sets it up.

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Value};

use super::json;
use super::python::{failure, is_space, to_text};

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
    // Jinja2 asks whether Python can iterate over the value, and whether it has a length and items.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    jinja.add_filter("tojson", json::to_json);
    jinja.add_function("raise_exception", |reason: &str| Err::<(), _>(failure(reason)));
    jinja.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    jinja.add_template_owned(TEMPLATE, without_generation_tags(source))?;
    Ok(jinja)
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
