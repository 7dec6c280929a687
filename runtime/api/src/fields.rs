//! JSON as clients write it, read with errors that name the field. Null counts as absent.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::Value;

use crate::error::ApiError;

pub type Read<T> = Result<T, ApiError>;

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
