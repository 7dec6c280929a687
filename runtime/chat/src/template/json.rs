//! The `tojson` filter as transformers has it: Python's `json.dumps`, with nothing escaped for HTML.

use std::io::{self, Write};

use minijinja::value::{Kwargs, Serde};
use minijinja::{Error, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use super::python::{failure, float};
use crate::tokenizer::BREAK;

pub fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?.and_then(|both| both.try_into().ok());
    let usual_separators = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let [item_separator, key_separator] = separators.unwrap_or(usual_separators);
    let python = Python {
        item_separator,
        key_separator,
        indent,
        is_ascii: options.get::<Option<bool>>("ensure_ascii")? == Some(true),
        depth: 0,
        has_items: false,
    };
    let mut text = vec![];
    let mut serializer = Serializer::with_formatter(&mut text, python);
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        let mut sorted = serde_json::to_value(value).map_err(failure)?;
        sorted.sort_all_objects();
        sorted.serialize(&mut serializer).map_err(failure)?;
    } else {
        value.serialize(&mut serializer).map_err(failure)?;
    }
    String::from_utf8(text).map_err(failure)
}

/// What the filter writes without options.
pub fn python_json(value: &serde_json::Value) -> anyhow::Result<String> {
    Ok(to_json(&Serde(value).into(), Kwargs::from_iter::<[(&str, Value); 0]>([]))?)
}

struct Python {
    item_separator: String,
    key_separator: String,
    indent: Option<usize>,
    is_ascii: bool,
    depth: usize,
    has_items: bool,
}

impl Python {
    fn new_line(&self, out: &mut (impl Write + ?Sized)) -> io::Result<()> {
        match self.indent {
            Some(indent) => write!(out, "\n{}", " ".repeat(indent * self.depth)),
            None => Ok(()),
        }
    }

    fn open(&mut self, out: &mut (impl Write + ?Sized), bracket: &[u8]) -> io::Result<()> {
        self.depth += 1;
        self.has_items = false;
        out.write_all(bracket)
    }

    fn close(&mut self, out: &mut (impl Write + ?Sized), bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if self.has_items {
            self.new_line(out)?;
        }
        // The list or object around this one has at least this item.
        self.has_items = true;
        out.write_all(bracket)
    }
}

impl Formatter for Python {
    fn begin_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn end_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn end_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.has_items = true;
        if !is_first {
            out.write_all(self.item_separator.as_bytes())?;
        }
        self.new_line(out)
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_array_value(out, is_first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.key_separator.as_bytes())
    }

    fn write_f64<W: ?Sized + Write>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        out.write_all(float(value).as_bytes())
    }

    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if !self.is_ascii {
            return out.write_all(text.as_bytes());
        }
        for char in text.chars() {
            match char {
                ..='~' | BREAK => write!(out, "{char}"),
                _ => char.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}")),
            }?;
        }
        Ok(())
    }
}
