//! The text form of the IR. Parsing what was printed gives the same text back.

mod parse;
mod print;

pub use parse::ParseError;
pub(crate) use print::list;

const HEADER: &str = "eitri-ir";
const VERSION: u32 = 1;
