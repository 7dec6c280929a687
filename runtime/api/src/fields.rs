//! JSON as clients write it, read with errors that name the field. Null counts as absent.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::Value;

use crate::error::ApiError;

pub type Read<T> = Result<T, ApiError>;

/// serde_json refuses more than 128 levels.
pub fn parse(bytes: &[u8]) -> serde_json::Result<Value> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(bytes).or_else(|_| serde_json::from_slice(&without_lone_surrogates(bytes)))
}

pub fn parse_body(bytes: &[u8]) -> Read<Value> {
    let body = parse(bytes).map_err(|error| {
        ApiError::invalid(format_args!("the body must be JSON in UTF-8, nested less than 128 deep: {error}"))
    })?;
    if body.is_object() { Ok(body) } else { Err(ApiError::invalid("the body must be a JSON object")) }
}

/// Replaces halves of surrogate pairs. JavaScript writes those where it has cut a string inside a character.
fn without_lone_surrogates(bytes: &[u8]) -> Vec<u8> {
    const ESCAPE: usize = r"\ud800".len();
    let unit = |at: usize| {
        let digits = bytes.get(at..at + ESCAPE)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut mended = bytes.to_vec();
    let mut at = 0;
    while at < bytes.len() {
        at += match unit(at) {
            Some(0xd800..0xdc00) if matches!(unit(at + ESCAPE), Some(0xdc00..0xe000)) => 2 * ESCAPE,
            Some(0xd800..0xe000) => {
                mended[at..at + ESCAPE].copy_from_slice(br"\ufffd");
                ESCAPE
            }
            _ if bytes[at] == b'\\' => 2,
            _ => 1,
        };
    }
    mended
}

#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn get(&self, key: &str) -> Self {
        let path = if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) };
        Self { value: &self.value[key], path }
    }

    /// The first of several spellings that is there.
    pub fn first_of(&self, keys: &[&str]) -> Self {
        self.get(keys.iter().find(|&key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub fn error(&self, complaint: impl Display) -> ApiError {
        ApiError::about(&self.path, complaint)
    }

    fn read<T>(&self, expected: impl Display, read: impl FnOnce(&'a Value) -> Option<T>) -> Read<Option<T>> {
        if self.value.is_null() {
            return Ok(None);
        }
        match read(self.value) {
            Some(value) => Ok(Some(value)),
            None => Err(self.error(format_args!("must be {expected}"))),
        }
    }

    pub fn flag(&self) -> Read<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    /// Whether the flag is there and true.
    pub fn is_set(&self) -> Read<bool> {
        Ok(self.flag()? == Some(true))
    }

    pub fn number(&self) -> Read<Option<f32>> {
        self.read("a number", |value| Some(value.as_f64()? as f32))
    }

    /// Takes 1.0 as 1, since some languages write every number with a fraction.
    pub fn integer(&self, range: RangeInclusive<i128>) -> Read<Option<i128>> {
        self.read(format_args!("a whole number from {} to {}", range.start(), range.end()), |value| {
            let rounded = value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
            value.as_number()?.as_i128().or(rounded).filter(|number| range.contains(number))
        })
    }

    pub fn text(&self) -> Read<Option<&'a str>> {
        self.read("a string", Value::as_str)
    }

    pub fn required_text(&self) -> Read<&'a str> {
        self.text()?.ok_or_else(|| self.error("is missing"))
    }

    /// Checks that the field is an object or absent.
    pub fn object(&self) -> Read<&Self> {
        self.read("an object", Value::as_object).map(|_| self)
    }

    pub fn items(&self) -> Read<impl Iterator<Item = Self> + use<'a>> {
        let items = self.read("a list", Value::as_array)?.into_iter().flatten();
        let path = self.path.clone();
        Ok(items.enumerate().map(move |(index, value)| Self { value, path: format!("{path}[{index}]") }))
    }
}
