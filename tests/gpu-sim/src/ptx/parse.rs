//! Parses a module.

use super::lex::{Token, is_word, tokens};
use super::{Entry, Operand, Registers, Scope, Source, Space, Statement, SyntaxError, Variable};

const MAX_NESTING: usize = 64;
const MAX_VARIABLE_BYTES: usize = 1 << 32;

type Parsed<T> = Result<T, String>;

pub fn parse(text: &str) -> Result<Source<'_>, SyntaxError> {
    let mut parser = Parser { tokens: tokens(text), next: 0, depth: 0 };
    parser.module().map_err(|cause| SyntaxError { line: parser.line(), cause })
}

struct Parser<'t> {
    tokens: Vec<Token<'t>>,
    next: usize,
    depth: usize,
}

impl<'t> Parser<'t> {
    fn module(&mut self) -> Parsed<Source<'t>> {
        self.expect(".version")?;
        let version = self
            .word()?
            .split_once('.')
            .and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
        let mut source =
            Source { version: version.ok_or("expected a version such as 9.0")?, ..Source::default() };
        self.expect(".target")?;
        source.target = self.separated(Self::word)?[0];
        self.expect(".address_size")?;
        self.expect("64")?;
        while self.next < self.tokens.len() {
            match self.word()? {
                ".visible" | ".extern" | ".weak" => {}
                ".entry" => source.entries.push(self.entry()?),
                ".global" | ".const" => source.variables.push(self.declaration(Space::Global)?),
                ".shared" => source.variables.push(self.declaration(Space::Shared)?),
                ".file" | ".pragma" => self.skip_line(),
                ".section" => while !matches!(self.take(), "}" | "") {},
                ".func" => return Err("functions are not simulated; inline them".into()),
                other => return Err(format!("expected a kernel or a variable, found `{other}`")),
            }
        }
        Ok(source)
    }

    fn entry(&mut self) -> Parsed<Entry<'t>> {
        let mut entry = Entry { name: self.word()?, line: self.line(), ..Entry::default() };
        if self.eat("(") && !self.eat(")") {
            entry.params = self
                .separated(|parser| parser.expect(".param").and_then(|()| parser.variable(Space::Param)))?;
            self.expect(")")?;
        }
        while !self.eat("{") {
            let name = self.word()?;
            let has_numbers = self.peek().starts_with(|c: char| c.is_ascii_digit());
            entry.directives.push((name, if has_numbers { self.separated(Self::number)? } else { vec![] }));
        }
        self.scope(&mut entry, None)?;
        Ok(entry)
    }

    fn scope(&mut self, entry: &mut Entry<'t>, parent: Option<usize>) -> Parsed<()> {
        let scope = entry.scopes.len();
        entry.scopes.push(Scope { parent, ..Scope::default() });
        while !self.eat("}") {
            if self.eat("{") {
                self.nested(|parser| parser.scope(entry, Some(scope)))?;
                continue;
            }
            let guard = if self.eat("@") { Some(self.atom()?) } else { None };
            let word = self.word()?;
            let names = &mut entry.scopes[scope];
            match word {
                ".shared" => names.variables.push(self.declaration(Space::Shared)?),
                ".local" => names.variables.push(self.declaration(Space::Local)?),
                ".loc" | ".pragma" => self.skip_line(),
                _ if word.starts_with(".reg") => names.registers.extend(self.registers(word)?),
                _ if self.eat(":") => {
                    if self.eat(".branchtargets") {
                        names.branch_tables.push((word, self.until_semicolon(Self::word)?))
                    } else {
                        names.labels.push((word, entry.statements.len()))
                    }
                }
                opcode => {
                    let line = self.line();
                    let operands = self.until_semicolon(Self::operand)?;
                    entry.statements.push(Statement { line, scope, guard, opcode, operands });
                }
            }
        }
        Ok(())
    }

    /// The type may be joined to the directive, as in `.reg.b32`.
    fn registers(&mut self, directive: &'t str) -> Parsed<Vec<Registers<'t>>> {
        let ty = if directive == ".reg" { self.word()? } else { &directive[".reg".len()..] };
        let bits = if ty == ".pred" { Some(1) } else { type_bits(ty) };
        let bits = bits.ok_or_else(|| format!("registers of type `{ty}` are not simulated"))?;
        self.until_semicolon(|parser| {
            let name = parser.word()?;
            let count = if parser.eat("<") { Some((parser.number()?, parser.expect(">")?).0) } else { None };
            Ok(Registers { name, count, bits })
        })
    }

    fn declaration(&mut self, space: Space) -> Parsed<Variable<'t>> {
        let variable = self.variable(space)?;
        self.expect(";")?;
        Ok(variable)
    }

    fn variable(&mut self, space: Space) -> Parsed<Variable<'t>> {
        let mut alignment = None;
        let mut element = None;
        while self.peek().starts_with('.') {
            let word = self.word()?;
            if word.ends_with(".align") {
                // After the type, an alignment is a promise about what a pointer points to.
                let value = self.number::<usize>()?;
                alignment = alignment.or(element.is_none().then_some(value));
            } else if !word.starts_with(".ptr") && word != ".global" {
                element = Some(
                    type_bits(word).ok_or_else(|| format!("`{word}` is not a variable's type"))? as usize / 8,
                );
            }
        }
        let element = element.ok_or("a variable lacks its type")?;
        let name = self.word()?;
        let alignment = alignment.unwrap_or(element);
        let mut bytes = Some(element);
        while self.eat("[") {
            let count = if self.peek() == "]" { None } else { Some(self.number::<usize>()?) };
            bytes = bytes.zip(count).map(|(bytes, count)| bytes.saturating_mul(count));
            self.expect("]")?;
        }
        if !alignment.is_power_of_two() || alignment.max(bytes.unwrap_or(0)) > MAX_VARIABLE_BYTES {
            return Err(format!("`{name}` has an impossible size or alignment"));
        }
        let mut initial = vec![];
        if self.eat("=") {
            flatten(&self.operand()?, element, &mut initial)?;
        }
        Ok(Variable { name, space, alignment, bytes, initial })
    }

    fn operand(&mut self) -> Parsed<Operand<'t>> {
        let mut enclosed = |open: &str, close: &str| -> Parsed<Option<Vec<Operand<'t>>>> {
            if !self.eat(open) {
                return Ok(None);
            }
            let items = self.nested(|parser| parser.separated(Self::operand))?;
            self.expect(close).map(|()| Some(items))
        };
        if let Some(items) = enclosed("{", "}")? {
            return Ok(Operand::Vector(items));
        }
        if let Some(items) = enclosed("[", "]")? {
            return Ok(Operand::Brackets(items));
        }
        let first = self.atom()?;
        Ok(if self.eat("|") { Operand::Pair(Box::new([first, self.atom()?])) } else { first })
    }

    fn atom(&mut self) -> Parsed<Operand<'t>> {
        if self.eat("!") {
            return Ok(Operand::Not(self.word()?));
        }
        if self.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
            return self.literal();
        }
        let name = self.word()?;
        let offset = if self.eat("+") || self.peek() == "-" { self.number()? } else { 0 };
        Ok(Operand::Name(name, offset))
    }

    fn literal(&mut self) -> Parsed<Operand<'t>> {
        let is_negative = self.eat("-");
        let word = self.word()?;
        let radix = |digits: &str, radix| u64::from_str_radix(digits.trim_end_matches('U'), radix).ok();
        let integer =
            |value: u64| Operand::Integer(if is_negative { value.wrapping_neg() } else { value } as i64);
        let double = |value: f64| Operand::Double(if is_negative { -value } else { value });
        let literal = match word.split_at_checked(2) {
            Some(("0f" | "0F", bits)) => {
                radix(bits, 16).map(|bits| Operand::Single(bits as u32 ^ u32::from(is_negative) << 31))
            }
            Some(("0d" | "0D", bits)) => radix(bits, 16).map(f64::from_bits).map(double),
            Some(("0x" | "0X", digits)) => radix(digits, 16).map(integer),
            Some(("0b" | "0B", digits)) => radix(digits, 2).map(integer),
            _ if word.contains('.') => word.parse().ok().map(double),
            _ => radix(word, if word.starts_with('0') { 8 } else { 10 }).map(integer),
        };
        literal.ok_or_else(|| format!("`{word}` is not a number"))
    }

    fn number<T: TryFrom<i64>>(&mut self) -> Parsed<T> {
        match self.literal()? {
            Operand::Integer(value) => T::try_from(value).map_err(|_| format!("{value} is out of range")),
            _ => Err("expected an integer".into()),
        }
    }

    fn nested<T>(&mut self, inner: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        self.depth += 1;
        let result =
            if self.depth > MAX_NESTING { Err("brackets nest too deeply".into()) } else { inner(self) };
        self.depth -= 1;
        result
    }

    fn until_semicolon<T>(&mut self, item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let items = if self.peek() == ";" { vec![] } else { self.separated(item)? };
        self.expect(";")?;
        Ok(items)
    }

    fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn skip_line(&mut self) {
        let line = self.line();
        self.next += self.tokens[self.next..].iter().take_while(|token| token.line == line).count();
    }

    fn word(&mut self) -> Parsed<&'t str> {
        if is_word(self.peek()) { Ok(self.take()) } else { Err(self.unexpected("a name")) }
    }

    fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.eat(text) { Ok(()) } else { Err(self.unexpected(&format!("`{text}`"))) }
    }

    fn unexpected(&mut self, wanted: &str) -> String {
        match self.take() {
            "" => format!("expected {wanted}, found the end of the text"),
            found => format!("expected {wanted}, found `{found}`"),
        }
    }

    fn eat(&mut self, text: &str) -> bool {
        self.peek() == text && !self.take().is_empty()
    }

    fn take(&mut self) -> &'t str {
        let text = self.peek();
        self.next = self.tokens.len().min(self.next + 1);
        text
    }

    fn peek(&self) -> &'t str {
        self.tokens.get(self.next).map_or("", |token| token.text)
    }

    /// The line of the last token taken.
    fn line(&self) -> u32 {
        self.tokens[..self.next].last().map_or(1, |token| token.line)
    }
}

fn type_bits(ty: &str) -> Option<u32> {
    match ty.strip_prefix('.')? {
        "b8" | "u8" | "s8" => Some(8),
        "b16" | "u16" | "s16" | "f16" => Some(16),
        "b32" | "u32" | "s32" | "f32" | "f16x2" => Some(32),
        "b64" | "u64" | "s64" | "f64" => Some(64),
        _ => None,
    }
}

fn flatten(value: &Operand, element: usize, bytes: &mut Vec<u8>) -> Parsed<()> {
    let bits = match *value {
        Operand::Vector(ref items) => return items.iter().try_for_each(|item| flatten(item, element, bytes)),
        Operand::Integer(value) => value as u64,
        Operand::Single(bits) => bits.into(),
        Operand::Double(value) if element == 4 => (value as f32).to_bits().into(),
        Operand::Double(value) => value.to_bits(),
        _ => return Err("only numbers are simulated as initial values".into()),
    };
    bytes.extend(&bits.to_le_bytes()[..element]);
    Ok(())
}
