//! Jinja as transformers sets it up.

use anyhow::{Result, ensure};
use eitri_ir::human_bytes;
use eitri_ir::jinja::check_chains;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, State, Value};

use super::python::{failure, to_text};
use super::{json, limits};
use crate::markup::is_space;

pub const TEMPLATE: &str = "chat template";
/// The longest that are published have about 30 KiB.
pub const MAX_TEMPLATE_BYTES: usize = 1 << 20;

pub fn environment(source: &str) -> Result<Environment<'static>> {
    ensure!(source.len() <= MAX_TEMPLATE_BYTES, "it is longer than {}", human_bytes(MAX_TEMPLATE_BYTES));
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
    jinja.add_filter("trim", |state: &State, value: Value, chars: Option<&str>| {
        let is_trimmed = |char| chars.map_or(is_space(char), |chars| chars.contains(char));
        Ok::<_, Error>(checked_text(state, &value)?.trim_matches(is_trimmed).to_string())
    });
    jinja.add_filter("string", checked_text);
    jinja.set_formatter(|out, state, value| match value.as_str() {
        Some(text) => Ok(out.write_str(text)?),
        None => Ok(out.write_str(&checked_text(state, value)?)?),
    });
    // Jinja2 asks whether Python can iterate over the value, and whether it has a length and items.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    jinja.add_filter("tojson", |state: &State, value: &Value, options: Kwargs| {
        limits::check_writable(state, value).and_then(|()| json::to_json(value, options))
    });
    jinja.add_function("raise_exception", |reason: &str| Err::<(), _>(failure(reason)));
    jinja.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    check_chains(source, false)?;
    jinja.add_template_owned(TEMPLATE, limits::with_checked_stores(&without_generation_tags(source)))?;
    Ok(jinja)
}

fn checked_text(state: &State, value: &Value) -> Result<String, Error> {
    limits::check_writable(state, value).map(|()| to_text(value))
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
