//! The tags with which a model sets off its reasoning and its tool calls.

pub const THINK: &str = "<think>";
pub const END_THINK: &str = "</think>";
pub const CALL: &str = "<tool_call>";
pub const END_CALL: &str = "</tool_call>";
pub const RESPONSE: &str = "<tool_response>";
pub const END_RESPONSE: &str = "</tool_response>";
/// The tags that a reply may have.
pub const MARKUP: [&str; 4] = [THINK, END_THINK, CALL, END_CALL];

/// How the prompt leaves the think block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reasoning {
    /// The reply starts inside it.
    Open,
    /// The reply may open one itself.
    Possible,
    Closed,
}

/// What templates trim. Python also counts ASCII's four separators.
pub fn is_space(char: char) -> bool {
    char.is_whitespace() || ('\x1c'..='\x1f').contains(&char)
}
