//! Sizes and attributes that are computed as a text is read. They are Jinja's expressions, as in chat templates.

use std::cell::Cell;
use std::rc::Rc;

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde_json::Value as Json;

use super::Parsed;
use crate::jinja::{Size, check_chains};

const MAX_VARIABLES: usize = 1000;
/// An expression in a `repeat` counts in each round.
const MAX_EXPRESSIONS: usize = 100_000;
/// A unit is one of Jinja's instructions, or 64 bytes that it copies.
const FUEL_PER_EXPRESSION: u64 = 2000;
/// These bound an expression's result. The largest are parts of config.json.
const MAX_VALUES: usize = 10_000;
const MAX_BYTES: usize = 1 << 20;
/// This many bytes of an expression are quoted in an error.
const QUOTED: usize = 80;

/// The variables in scope. A copy is cheap, and keeps its own definitions to itself.
#[derive(Clone)]
pub(super) struct Variables {
    jinja: Environment<'static>,
    count: usize,
    /// All copies count their expressions together.
    computed: Rc<Cell<usize>>,
}

impl Variables {
    pub fn new(config: &Json) -> Self {
        let mut jinja = Environment::new();
        // An absent field may be tested with `or` and `if`, but never computed with.
        jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        jinja.set_fuel(Some(FUEL_PER_EXPRESSION));
        jinja.add_global("config", minijinja::Value::from(Serde(config)));
        Self { jinja, count: 0, computed: Rc::default() }
    }

    pub fn define(&mut self, name: &str, source: &str) -> Parsed<()> {
        self.count += 1;
        if self.count > MAX_VARIABLES {
            return Err(format!("at most {MAX_VARIABLES} variables may be in scope"));
        }
        let value = self.compute(source)?;
        self.jinja.add_global(name.to_string(), value);
        Ok(())
    }

    pub fn assert(&self, source: &str) -> Parsed<()> {
        if self.compute(source)?.is_true() {
            return Ok(());
        }
        Err(format!(
            "the definition needs `{source:.QUOTED$}`, which does not hold; adapt it to this config.json"
        ))
    }

    pub fn json(&self, source: &str) -> Parsed<Json> {
        let json = serde_json::to_value(self.compute(source)?).map_err(|error| failure(source, &error))?;
        // Division always gives a float, and sizes must be integers.
        Ok(match json.as_f64() {
            Some(number) if json.is_f64() && f64::from(number as u32) == number => (number as u32).into(),
            _ => json,
        })
    }

    pub fn size(&self, source: &str) -> Parsed<usize> {
        let json = self.json(source)?;
        let size = json
            .as_u64()
            .ok_or_else(|| failure(source, &format!("it is {:.QUOTED$}, not a size", json.to_string())))?;
        Ok(size as usize)
    }

    fn compute(&self, source: &str) -> Parsed<minijinja::Value> {
        let value = self.evaluate(source).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => failure(source, &format!("it takes over {FUEL_PER_EXPRESSION} steps")),
            kind => failure(source, &error.detail().map_or(kind.to_string(), String::from)),
        })?;
        if self.computed.get() > MAX_EXPRESSIONS {
            return Err(format!("with its repeats, the text has over {MAX_EXPRESSIONS} expressions"));
        }
        if value.is_undefined() {
            return Err(failure(
                source,
                &"it is not defined; check its spelling, and that config.json has it",
            ));
        }
        Ok(value)
    }

    fn evaluate(&self, source: &str) -> Result<minijinja::Value, minijinja::Error> {
        check_chains(source, true)?;
        let value = self.jinja.compile_expression_owned(source.to_string())?.eval(())?;
        let size = Size::of(&value, MAX_VALUES, MAX_BYTES)?;
        // A large result counts as several expressions.
        self.computed.set(self.computed.get() + 1 + size.values / 64 + size.bytes / 1024);
        Ok(value)
    }
}

fn failure(source: &str, cause: &dyn std::fmt::Display) -> String {
    format!("cannot compute `{source:.QUOTED$}`: {cause}")
}
