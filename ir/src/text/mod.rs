//! The text form of the IR. Parsing what was printed gives the same text back.
//!
//! People may write more briefly than the printer does. The parser expands that as it reads.

mod body;
mod bulk;
mod expressions;
mod parse;
mod print;
mod tokens;
mod version;

pub use parse::ParseError;
pub(crate) use version::version_of;

const HEADER: &str = "eitri-ir";
/// The parser takes this version and every earlier one, so a later version may add syntax and ops, but must keep
/// the meaning of what `tests/fixtures/formats` holds.
const VERSION: u32 = 4;

/// The error says what is wrong where the parser stands.
type Parsed<T> = Result<T, String>;
