//! The text form of the IR. Parsing what was printed gives the same text back.

mod parse;
mod print;

pub use parse::ParseError;

const HEADER: &str = "eitri-ir";
/// The version that is printed. The parser takes it and every earlier one, so a later version may add
/// syntax and ops, but must keep the meaning of what `tests/fixtures/formats` holds.
const VERSION: u32 = 1;
