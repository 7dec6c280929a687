//! Parses IR text. White space is free, and `#` starts a comment.

use std::collections::HashMap;
use std::str::FromStr;

use serde_json::{Map, Value as Json};

use super::{HEADER, VERSION};
use crate::{Function, Module, Op, Type, Value, VerifyError};

const MAX_ATTRIBUTE_DEPTH: usize = 8;

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct ParseError {
    pub line: usize,
    pub cause: String,
}

/// Checks syntax and names; [`Module::verify`] checks the rest.
impl FromStr for Module {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse(text).map(|(module, _)| module)
    }
}

impl Module {
    /// Parses and verifies a text, and then has `check` judge the module. Each error has its line.
    pub fn read(
        text: &str,
        check: impl FnOnce(&Self) -> Result<(), VerifyError>,
    ) -> Result<Self, ParseError> {
        let (module, starts) = parse(text)?;
        let Err(error) = module.verify().and_then(|()| check(&module)) else { return Ok(module) };
        let function = module.functions.iter().rposition(|function| function.name == error.function);
        let start = function.and_then(|function| starts[function].get(error.node.map_or(0, |node| node + 1)));
        Err(ParseError { line: line_of(text, start.copied().unwrap_or(0)), cause: error.to_string() })
    }
}

fn parse(text: &str) -> Result<(Module, Vec<Vec<usize>>), ParseError> {
    let mut parser =
        Parser { rest: text.trim_start_matches('\u{feff}'), values: HashMap::new(), starts: vec![] };
    match parser.module() {
        Ok(module) => Ok((module, parser.starts)),
        Err(cause) => Err(ParseError { line: line_of(text, parser.rest.len()), cause }),
    }
}

fn check_version(word: &str, newest: u32) -> Parsed<()> {
    match word.parse::<u64>() {
        Ok(version) if version > newest.into() => Err(format!(
            "this is version {version} of the IR, which is newer than this Eitri's version {newest}; upgrade Eitri"
        )),
        Ok(1..) => Ok(()),
        _ => Err(format!("`{word}` is not a version; start the text with `{HEADER} {newest}`")),
    }
}

fn line_of(text: &str, bytes_left: usize) -> usize {
    1 + text[..text.len() - bytes_left].matches('\n').count()
}

type Parsed<T> = Result<T, String>;

struct Parser<'a> {
    rest: &'a str,
    values: HashMap<&'a str, Value>,
    /// For each function, how many bytes were left at its header, at each node and at `return`.
    starts: Vec<Vec<usize>>,
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Parsed<Module> {
        self.expect(HEADER)?;
        check_version(self.word()?, VERSION)?;
        let mut module = Module::default();
        while !self.peek().is_empty() {
            module.functions.push(self.function()?);
        }
        Ok(module)
    }

    fn function(&mut self) -> Parsed<Function> {
        self.values.clear();
        let mut starts = vec![self.peek().len()];
        self.expect("func")?;
        self.expect("@")?;
        let mut function = Function::new(self.word()?);
        self.enclosed("(", ")", |parser| {
            let name = parser.value_name()?;
            parser.expect(":")?;
            let param = function.add_param(parser.ty()?);
            parser.bind(&mut function, name, param)
        })?;
        self.expect("{")?;
        starts.push(self.peek().len());
        while !self.eat("return") {
            self.node(&mut function)?;
            starts.push(self.peek().len());
        }
        self.starts.push(starts);
        function.results = self.enclosed("(", ")", Self::value)?;
        self.expect("}")?;
        Ok(function)
    }

    fn node(&mut self, function: &mut Function) -> Parsed<()> {
        let names = self.separated(Self::value_name)?;
        self.expect("=")?;
        let op_name = self.word()?;
        let inputs =
            if self.peek().starts_with('(') { self.enclosed("(", ")", Self::value)? } else { vec![] };
        let attributes = if self.peek().starts_with('{') { self.fields(0)? } else { Map::new() };
        let op = op_from(op_name, attributes)?;
        self.expect(":")?;
        let types = self.separated(Self::ty)?;
        if types.len() != names.len() {
            return Err(format!("{} results have {} types", names.len(), types.len()));
        }
        let results = function.push(op, inputs, types);
        for (name, value) in names.into_iter().zip(results) {
            self.bind(function, name, value)?;
        }
        Ok(())
    }

    fn fields(&mut self, depth: usize) -> Parsed<Map<String, Json>> {
        let fields = self.enclosed("{", "}", |parser| {
            let key = parser.word()?;
            parser.expect("=")?;
            Ok((key.to_string(), parser.attribute(depth)?))
        })?;
        Ok(fields.into_iter().collect())
    }

    /// Nested fields, or a number, string or boolean as JSON spells it.
    fn attribute(&mut self, depth: usize) -> Parsed<Json> {
        let text = self.peek();
        if text.starts_with('{') {
            return if depth < MAX_ATTRIBUTE_DEPTH {
                Ok(self.fields(depth + 1)?.into())
            } else {
                Err("attributes nest too deeply".into())
            };
        }
        let mut scalars = serde_json::Deserializer::from_str(text).into_iter();
        let value = scalars
            .next()
            .and_then(Result::ok)
            .ok_or_else(|| self.unexpected("a number, a quoted string, true or false"))?;
        self.rest = &text[scalars.byte_offset()..];
        Ok(value)
    }

    fn ty(&mut self) -> Parsed<Type> {
        let text = self.peek();
        self.word()?;
        if self.rest.starts_with('[') {
            self.rest = self.rest.split_once(']').ok_or("a type lacks its `]`")?.1;
        }
        text[..text.len() - self.rest.len()].parse()
    }

    fn bind(&mut self, function: &mut Function, name: &'a str, value: Value) -> Parsed<()> {
        function.rename(value, name);
        match self.values.insert(name, value) {
            Some(_) => Err(format!("%{name} is defined twice")),
            None => Ok(()),
        }
    }

    fn value(&mut self) -> Parsed<Value> {
        let name = self.value_name()?;
        self.values.get(name).copied().ok_or_else(|| format!("%{name} is not defined above"))
    }

    fn value_name(&mut self) -> Parsed<&'a str> {
        self.expect("%")?;
        self.word()
    }

    fn enclosed<T>(
        &mut self,
        open: &str,
        close: &str,
        item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        self.expect(open)?;
        let items = if self.peek().starts_with(close) { vec![] } else { self.separated(item)? };
        self.expect(close)?;
        Ok(items)
    }

    fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn word(&mut self) -> Parsed<&'a str> {
        let text = self.peek();
        let end = text.find(|c: char| !c.is_ascii_alphanumeric() && !"_-.".contains(c)).unwrap_or(text.len());
        if end == 0 {
            return Err(self.unexpected("a name"));
        }
        self.rest = &text[end..];
        Ok(&text[..end])
    }

    fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    fn eat(&mut self, token: &str) -> bool {
        let Some(rest) = self.peek().strip_prefix(token) else { return false };
        self.rest = rest;
        true
    }

    fn unexpected(&mut self, wanted: &str) -> String {
        self.rest = self.peek();
        match self.rest.split_whitespace().next() {
            Some(found) => format!("expected {wanted}, found `{found}`"),
            None => format!("expected {wanted}, found the end of the text"),
        }
    }

    /// The text from the next token on.
    fn peek(&self) -> &'a str {
        let mut text = self.rest.trim_start();
        while text.starts_with('#') {
            text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
        text
    }
}

fn op_from(name: &str, attributes: Map<String, Json>) -> Parsed<Op> {
    let mut fields = attributes.clone();
    fields.insert("op".into(), name.into());
    let op: Op = serde_json::from_value(fields.into()).map_err(|error| format!("in `{name}`: {error}"))?;
    // Serde lets an op without attributes ignore any that it is given.
    let known = op.attributes();
    match attributes.keys().find(|key| !known.contains_key(*key)) {
        Some(key) => Err(format!("`{name}` has no attribute `{key}`")),
        None => Ok(op),
    }
}

#[cfg(test)]
mod tests {
    use super::check_version;

    #[test]
    fn raising_the_version_keeps_the_earlier_ones() {
        for released in ["1", "2", "3"] {
            assert_eq!(check_version(released, 3), Ok(()));
        }
        assert!(check_version("4", 3).unwrap_err().contains("newer than this Eitri"));
        for word in ["0", "one", "1.5", "func"] {
            assert!(check_version(word, 3).unwrap_err().contains("is not a version"));
        }
    }
}
