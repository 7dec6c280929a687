//! Bounds on Jinja that its fuel does not give. Chat templates and the expressions of IR text both need them.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

/// A request's JSON has at most 128 levels, and a template may add a few.
const MAX_DEPTH: usize = 160;
const MAX_OPERATORS: usize = 500;

/// Jinja compiles a chain such as `a + b + c` by recursion, with no limit of its own. Other faults are left to it.
pub fn check_chains(source: &str, is_expression: bool) -> Result<(), Error> {
    let mut operators = 0;
    for (token, _) in tokenize(source, is_expression, SyntaxConfig::default()).map_while(Result::ok) {
        match token {
            Token::VariableStart | Token::BlockStart => operators = 0,
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Float(_) | Token::Comma => {}
            _ if operators == MAX_OPERATORS => {
                let problem = format!("an expression has over {MAX_OPERATORS} names and operators");
                return Err(Error::new(ErrorKind::SyntaxError, problem));
            }
            _ => operators += 1,
        }
    }
    Ok(())
}

/// What a value comes to once it is written out. That may be far more than it took to make, since a list can hold
/// another twice, and a namespace can hold itself.
#[derive(Default)]
pub struct Size {
    pub values: usize,
    pub bytes: usize,
}

impl Size {
    /// It looks no further than `max_values`.
    pub fn of(value: &Value, max_values: usize, max_bytes: usize) -> Result<Self, Error> {
        let mut size = Self::default();
        if size.add(value, 0, max_values) && size.bytes <= max_bytes {
            return Ok(size);
        }
        Err(Error::new(ErrorKind::InvalidOperation, "a value is too large or too deep, or holds itself"))
    }

    fn add(&mut self, value: &Value, depth: usize, max_values: usize) -> bool {
        self.values += 1;
        self.bytes += value.as_str().map_or(0, str::len);
        if self.values > max_values || depth > MAX_DEPTH {
            return false;
        }
        let mut add_inner = |inner: &Value| self.add(inner, depth + 1, max_values);
        let items = || value.try_iter().into_iter().flatten();
        match value.kind() {
            ValueKind::Map => {
                items().all(|key| add_inner(&key) && add_inner(&value.get_item(&key).unwrap_or_default()))
            }
            ValueKind::Seq | ValueKind::Iterable => items().all(|item| add_inner(&item)),
            _ => true,
        }
    }
}
