//! Parses IR text, and expands its variables, repeats and declared states.

use std::collections::HashMap;
use std::str::FromStr;

use serde_json::{Map, Value as Json};

use super::body::Body;
use super::bulk::{Bulk, MAX_NODES, too_many_statements};
use super::expressions::Variables;
use super::tokens::Tokens;
use super::{HEADER, Parsed, VERSION, version};
use crate::experts::EACH;
use crate::{Module, Op, Type, Value, VerifyError, human_bytes};

const MAX_ATTRIBUTE_DEPTH: usize = 8;
const MAX_REPEATS: usize = 512;
const MAX_FUNCTIONS: usize = 4096;
/// A function's states are among its parameters. A list's items are its names, operands, types or attributes.
const MAX_PARAMETERS: usize = 4096;
const MAX_LIST_ITEMS: usize = 2 * MAX_PARAMETERS;
/// A `repeat`'s block counts in each round.
const MAX_TEXT_BYTES: usize = 16 << 20;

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
        Ok(Parser::run(text, &Json::Null)?.module)
    }
}

impl Module {
    /// Parses and verifies a text whose expressions see `config`, and then has `check` judge the module. Each error
    /// has its line.
    pub fn read(
        text: &str,
        config: &Json,
        check: impl FnOnce(&Self) -> Result<(), VerifyError>,
    ) -> Result<Self, ParseError> {
        let Parser { module, starts, .. } = Parser::run(text, config)?;
        let Err(error) = module.verify().and_then(|()| check(&module)) else { return Ok(module) };
        let function = module.functions.iter().rposition(|function| function.name == error.function);
        let start = function.and_then(|function| starts[function].get(error.node.map_or(0, |node| node + 1)));
        Err(ParseError { line: line_of(text, start.copied().unwrap_or(0)), cause: error.to_string() })
    }
}

fn line_of(text: &str, bytes_left: usize) -> usize {
    1 + text[..text.len() - bytes_left].matches('\n').count()
}

struct Parser<'a> {
    tokens: Tokens<'a>,
    variables: Variables,
    module: Module,
    /// Each function's [`Body::starts`].
    starts: Vec<Vec<usize>>,
    /// Each function's place in the module, and its bulk.
    callees: HashMap<String, (usize, Bulk)>,
    /// The statements that have been read, each time that they were.
    statements: usize,
    /// The same for the text's bytes.
    bytes: usize,
    is_in_repeat: bool,
}

impl<'a> Parser<'a> {
    fn run(text: &'a str, config: &Json) -> Result<Self, ParseError> {
        let mut parser = Self {
            tokens: Tokens { rest: text.trim_start_matches('\u{feff}') },
            variables: Variables::new(config),
            module: Module::default(),
            starts: vec![],
            callees: HashMap::new(),
            statements: 0,
            bytes: 0,
            is_in_repeat: false,
        };
        match parser.module() {
            Ok(()) => Ok(parser),
            Err(cause) => Err(ParseError { line: line_of(text, parser.tokens.rest.len()), cause }),
        }
    }

    fn module(&mut self) -> Parsed<()> {
        self.count_bytes(self.tokens.rest.len())?;
        self.tokens.expect(HEADER)?;
        version::check(self.tokens.word()?, VERSION)?;
        while !self.tokens.peek().is_empty() {
            if !self.directive()? {
                self.function()?;
            }
        }
        Ok(())
    }

    fn count_bytes(&mut self, bytes: usize) -> Parsed<()> {
        self.bytes += bytes;
        if self.bytes > MAX_TEXT_BYTES {
            return Err(format!("with its repeats, the text is longer than {}", human_bytes(MAX_TEXT_BYTES)));
        }
        Ok(())
    }

    /// Reads a `let` or an `assert`, and says whether one came next.
    fn directive(&mut self) -> Parsed<bool> {
        const LINE_ENDS: &[char] = &['\n', '#'];
        if self.tokens.eat_word("let") {
            let name = self.tokens.identifier()?;
            self.tokens.expect("=")?;
            self.variables.define(name, self.tokens.expression(LINE_ENDS))?;
        } else if self.tokens.eat_word("assert") {
            self.variables.assert(self.tokens.expression(LINE_ENDS))?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn function(&mut self) -> Parsed<()> {
        let start = self.tokens.peek().len();
        self.tokens.expect("func")?;
        self.tokens.expect("@")?;
        let mut body = Body::new(self.tokens.word()?, start);
        self.enclosed("(", ")", |parser| {
            let name = parser.tokens.value_name()?;
            parser.tokens.expect(":")?;
            let param = body.function.add_param(parser.ty()?);
            body.bind(name, param)
        })?;
        let outer = self.variables.clone();
        self.block(&mut body)?;
        self.variables = outer;
        self.add(body);
        Ok(())
    }

    fn add(&mut self, body: Body) {
        self.callees.entry(body.function.name.clone()).or_insert((self.module.functions.len(), body.bulk));
        self.module.functions.push(body.function);
        self.starts.push(body.starts);
    }

    fn block(&mut self, body: &mut Body<'a>) -> Parsed<()> {
        self.tokens.expect("{")?;
        loop {
            body.statement_start = self.tokens.peek().len();
            self.statements += 1;
            self.check_limits(body)?;
            if self.tokens.eat("return") {
                let results = self.operands(body)?;
                body.finish(results);
                return self.tokens.expect("}");
            }
            if !self.directive()? {
                self.statement(body)?;
            }
        }
    }

    fn check_limits(&self, body: &Body) -> Parsed<()> {
        if self.statements > MAX_NODES {
            return Err(too_many_statements());
        }
        if self.module.functions.len() >= MAX_FUNCTIONS {
            return Err(format!("with its repeats, the text has over {MAX_FUNCTIONS} functions"));
        }
        if body.function.params.len() > MAX_PARAMETERS {
            return Err(format!("a function may have {MAX_PARAMETERS} parameters and states"));
        }
        body.bulk.check()
    }

    fn statement(&mut self, body: &mut Body<'a>) -> Parsed<()> {
        let names = self.separated(|parser| parser.tokens.value_name())?;
        self.tokens.expect("=")?;
        let results = match self.tokens.word()? {
            "state" => vec![self.state(body)?],
            "repeat" => self.repeat(body)?,
            op_name => self.node(body, op_name)?,
        };
        if results.len() != names.len() {
            return Err(format!("{} names are given to {} results", names.len(), results.len()));
        }
        names.into_iter().zip(results).try_for_each(|(name, value)| body.bind(name, value))
    }

    fn state(&mut self, body: &mut Body) -> Parsed<Value> {
        self.tokens.expect(":")?;
        match self.ty()? {
            ty if ty.is_state() => Ok(body.declare_state(ty)),
            ty => Err(format!("{ty} is no state; those are `kv`, `conv` and `recurrent`")),
        }
    }

    fn node(&mut self, body: &mut Body, op_name: &str) -> Parsed<Vec<Value>> {
        let inputs = if self.tokens.peek().starts_with('(') { self.operands(body)? } else { vec![] };
        let attributes = if self.tokens.peek().starts_with('{') { self.fields(0)? } else { Map::new() };
        let op = op_from(op_name, attributes)?;
        let declared = if self.tokens.eat(":") { Some(self.separated(Self::ty)?) } else { None };
        let types = match (&op, declared) {
            (Op::Call { .. }, declared) => return self.call(body, op, inputs, declared),
            (_, Some(types)) => types,
            (leaf, None) if leaf.is_leaf() => {
                return Err(format!("a `{op_name}` needs its type, after a `:`"));
            }
            (_, None) => {
                let types = body.function.types(&inputs);
                types.iter().try_for_each(Type::check)?;
                op.infer(&types).map_err(|cause| format!("in `{op_name}`: {cause}"))?
            }
        };
        Ok(body.push(op, inputs, types))
    }

    /// A callee's last parameters may be left out if they are states. The caller then declares those in turn.
    fn call(
        &self,
        body: &mut Body,
        op: Op,
        mut inputs: Vec<Value>,
        declared: Option<Vec<Type>>,
    ) -> Parsed<Vec<Value>> {
        let Op::Call { function: name, scope } = &op else { unreachable!("only calls come here") };
        let Some(&(index, bulk)) = self.callees.get(name) else {
            // The verifier names the node, if its types let it get that far.
            let types = declared.ok_or_else(|| format!("@{name} must be defined before it is called"))?;
            return Ok(body.push(op, inputs, types));
        };
        let callee = &self.module.functions[index];
        let mut left_out = callee.types(callee.params.get(inputs.len()..).unwrap_or_default());
        let mut types = callee.types(&callee.results);
        let updates_states = types.iter().any(Type::is_state);
        if !left_out.iter().all(Type::is_state) {
            left_out.clear();
        }
        // The caller names no result for a state that it left out.
        let unnamed_states = if updates_states { left_out.len().min(types.len()) } else { 0 };
        let unnamed_types = types.split_off(types.len() - unnamed_states);
        let named_types = declared.unwrap_or(types);
        let named = named_types.len();
        inputs.extend(left_out.into_iter().map(|ty| body.declare_state(ty)));
        body.bulk.add_callee(bulk, scope, callee.params.len() + callee.results.len());
        Ok(body.push(op, inputs, [named_types, unnamed_types].concat())[..named].to_vec())
    }

    /// Reads the block once for each index, as a function of its own, and calls that. Equal ones are shared.
    fn repeat(&mut self, body: &mut Body<'a>) -> Parsed<Vec<Value>> {
        if std::mem::replace(&mut self.is_in_repeat, true) {
            return Err("a `repeat` cannot be inside another; call a function that has it".into());
        }
        let index_name = self.tokens.identifier()?;
        self.tokens.expect("<")?;
        let count = self.size()?;
        if !(1..=MAX_REPEATS).contains(&count) {
            return Err(format!("a `repeat` goes round 1 to {MAX_REPEATS} times, not {count}"));
        }
        self.tokens.expect("in")?;
        let Json::String(scope) = self.attribute(0)? else { return Err("expected a quoted scope".into()) };
        let carried = self.enclosed("(", ")", |parser| {
            let name = parser.tokens.value_name()?;
            parser.tokens.expect("=")?;
            Ok((name, parser.operand(body)?))
        })?;
        let (names, mut values): (Vec<&str>, Vec<Value>) = carried.into_iter().unzip();

        let block = self.tokens;
        let outer = self.variables.clone();
        let first_version = self.module.functions.len();
        for index in 0..count {
            self.tokens = block;
            self.variables.define(index_name, &index.to_string())?;
            let mut round =
                Body::new(&format!("{}.{index_name}{index}", body.function.name), body.statement_start);
            for (&name, ty) in names.iter().zip(body.function.types(&values)) {
                let param = round.function.add_param(ty);
                round.bind(name, param)?;
            }
            self.block(&mut round).map_err(|cause| format!("{cause} (where `{index_name}` is {index})"))?;
            self.variables = outer.clone();
            self.count_bytes(block.rest.len() - self.tokens.rest.len() + scope.len())?;

            let function = self.share(round, first_version);
            let op = Op::Call { function, scope: scope.replace(EACH, &index.to_string()) };
            values = self.call(body, op, values, None)?;
            self.check_limits(body)?;
            if values.len() != names.len() {
                return Err(format!(
                    "the `repeat` carries {} values, and returns {}",
                    names.len(),
                    values.len()
                ));
            }
        }
        self.is_in_repeat = false;
        Ok(values)
    }

    /// Adds a round's function unless one from `first_version` on is the same, and returns the name to call.
    fn share(&mut self, mut round: Body, first_version: usize) -> String {
        let mut own_name = round.function.name.clone();
        for earlier in &self.module.functions[first_version..] {
            round.function.name.clone_from(&earlier.name);
            if round.function == *earlier {
                return round.function.name;
            }
        }
        if self.callees.contains_key(&own_name) {
            own_name += &format!(".{}", self.module.functions.len());
        }
        round.function.name.clone_from(&own_name);
        self.add(round);
        own_name
    }

    fn operands(&mut self, body: &mut Body) -> Parsed<Vec<Value>> {
        self.enclosed("(", ")", |parser| parser.operand(body))
    }

    /// A value's name, or a weight's quoted name and its shape.
    fn operand(&mut self, body: &mut Body) -> Parsed<Value> {
        if !self.tokens.peek().starts_with(['"', '$']) {
            return body.value(self.tokens.value_name()?);
        }
        let Json::String(name) = self.attribute(0)? else { return Err("a weight's name is a string".into()) };
        let ty = format!("f32{}", self.dimensions()?).parse()?;
        Ok(body.push(Op::Weight { name }, vec![], vec![ty])[0])
    }

    fn fields(&mut self, depth: usize) -> Parsed<Map<String, Json>> {
        let fields = self.enclosed("{", "}", |parser| {
            let key = parser.tokens.word()?;
            parser.tokens.expect("=")?;
            Ok((key.to_string(), parser.attribute(depth)?))
        })?;
        Ok(fields.into_iter().collect())
    }

    fn attribute(&mut self, depth: usize) -> Parsed<Json> {
        if let Some(source) = self.expression()? {
            self.variables.json(source)
        } else if !self.tokens.peek().starts_with('{') {
            self.tokens.scalar()
        } else if depth < MAX_ATTRIBUTE_DEPTH {
            Ok(self.fields(depth + 1)?.into())
        } else {
            Err("attributes nest too deeply".into())
        }
    }

    /// The source of a `$name` or a `$(expression)`, if one comes next.
    fn expression(&mut self) -> Parsed<Option<&'a str>> {
        if !self.tokens.eat("$") {
            return Ok(None);
        }
        if !self.tokens.eat("(") {
            return self.tokens.identifier().map(Some);
        }
        let start = self.tokens;
        let source = self.tokens.expression(&[')']);
        if !self.tokens.eat(")") {
            self.tokens = start;
            return Err("an expression lacks its `)`".into());
        }
        Ok(Some(source))
    }

    fn size(&mut self) -> Parsed<usize> {
        match self.expression()? {
            Some(source) => self.variables.size(source),
            None => self.tokens.word()?.parse().map_err(|_| "expected a number or a `$`".into()),
        }
    }

    fn ty(&mut self) -> Parsed<Type> {
        let head = self.tokens.word()?;
        let dimensions = if self.tokens.rest.starts_with('[') { self.dimensions()? } else { String::new() };
        format!("{head}{dimensions}").parse()
    }

    /// A type's brackets and what is between them, with each expression replaced by its value.
    fn dimensions(&mut self) -> Parsed<String> {
        self.tokens.expect("[")?;
        let mut text = String::from("[");
        loop {
            let end = self.tokens.rest.find([']', '$']).ok_or("a type lacks its `]`")?;
            let (plain, rest) = self.tokens.rest.split_at(end);
            text += plain;
            self.tokens.rest = rest;
            if self.tokens.eat("]") {
                return Ok(text + "]");
            }
            // The spaces keep two sizes from running together.
            text += &format!(" {} ", self.size()?);
        }
    }

    fn enclosed<T>(
        &mut self,
        open: &str,
        close: &str,
        item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        self.tokens.expect(open)?;
        let items = if self.tokens.peek().starts_with(close) { vec![] } else { self.separated(item)? };
        self.tokens.expect(close)?;
        Ok(items)
    }

    fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.tokens.eat(",") {
            if items.len() == MAX_LIST_ITEMS {
                return Err(format!("a list may have {MAX_LIST_ITEMS} items"));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}

fn op_from(name: &str, attributes: Map<String, Json>) -> Parsed<Op> {
    // Serde lets an op without attributes ignore any that it is given.
    if let (Some(_), Some(key)) = (Op::without_attributes(name), attributes.keys().next()) {
        return Err(format!("`{name}` has no attribute `{key}`"));
    }
    let mut fields = attributes;
    if fields.insert("op".into(), name.into()).is_some() {
        return Err(format!("`{name}` has no attribute `op`"));
    }
    serde_json::from_value(fields.into()).map_err(|error| format!("in `{name}`: {error}"))
}
