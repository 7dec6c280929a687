//! PTX syntax. It knows the shape of statements, and nothing of what instructions mean.

mod lex;
mod parse;

pub use parse::parse;

#[derive(Debug, thiserror::Error)]
#[error("PTX line {line}: {cause}")]
pub struct SyntaxError {
    pub line: u32,
    pub cause: String,
}

#[derive(Default)]
pub struct Source<'t> {
    pub version: (u32, u32),
    pub target: &'t str,
    pub variables: Vec<Variable<'t>>,
    pub entries: Vec<Entry<'t>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Global,
    Shared,
    Local,
    Param,
}

pub struct Variable<'t> {
    pub name: &'t str,
    pub space: Space,
    pub alignment: usize,
    /// This is `None` for an array that the launch sizes.
    pub bytes: Option<usize>,
    pub initial: Vec<u8>,
}

#[derive(Default)]
pub struct Entry<'t> {
    pub name: &'t str,
    pub line: u32,
    pub params: Vec<Variable<'t>>,
    /// These are directives such as `.reqntid`, with their numbers.
    pub directives: Vec<(&'t str, Vec<u32>)>,
    /// The body comes first, and each nested scope after its parent.
    pub scopes: Vec<Scope<'t>>,
    pub statements: Vec<Statement<'t>>,
}

#[derive(Default)]
pub struct Scope<'t> {
    pub parent: Option<usize>,
    pub registers: Vec<Registers<'t>>,
    pub variables: Vec<Variable<'t>>,
    /// Each label has the index of the statement that follows it.
    pub labels: Vec<(&'t str, usize)>,
    pub branch_tables: Vec<(&'t str, Vec<&'t str>)>,
}

pub struct Registers<'t> {
    pub name: &'t str,
    /// `name<count>` declares `name0` and so on.
    pub count: Option<usize>,
    pub bits: u32,
}

pub struct Statement<'t> {
    pub line: u32,
    pub scope: usize,
    pub guard: Option<Operand<'t>>,
    /// The opcode includes its modifiers, as in `ld.shared.b32`.
    pub opcode: &'t str,
    pub operands: Vec<Operand<'t>>,
}

#[derive(Clone, Debug)]
pub enum Operand<'t> {
    /// A register, a label, or a variable plus an offset.
    Name(&'t str, i64),
    /// `!p`.
    Not(&'t str),
    Integer(i64),
    Single(u32),
    Double(f64),
    /// `{a, b}`.
    Vector(Vec<Self>),
    /// `a|b`.
    Pair(Box<[Self; 2]>),
    /// `[address]`, or `[map, {coordinates}]`.
    Brackets(Vec<Self>),
}
