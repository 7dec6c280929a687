//! Why no grammar can hold a reply to a schema.

use crate::schema::{Schema, TOO_COSTLY};

/// A schema that no grammar can hold a reply to. The fault is the client's, and not the server's.
#[derive(Debug, thiserror::Error)]
#[error("{culprit} cannot be enforced: {cause}")]
pub struct Unenforceable {
    pub culprit: Culprit,
    /// This may quote the schema.
    pub cause: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Culprit {
    #[error("the answer's schema")]
    Answer,
    #[error("the schema of the strict tool `{0:.100}`")]
    Tool(String),
    /// The schemas fail together, or in the middle of a reply.
    #[error("the request's schemas")]
    Unknown,
}

impl Unenforceable {
    pub(super) fn new(cause: impl ToString) -> Self {
        Self { culprit: Culprit::Unknown, cause: cause.to_string() }
    }

    /// llguidance's errors are text. That may list its grammar, draw a pattern, or be a panic with its backtrace.
    pub(super) fn of_llguidance(error: anyhow::Error) -> Self {
        let text = error.to_string();
        let first_line = text.lines().next().unwrap_or_default();
        if first_line.starts_with("panic") {
            return Self::new("its numbers or its nesting are beyond what a grammar can hold");
        }
        if first_line.contains("NoExtensionBias") {
            return Self::new("no value can fit it");
        }
        match text.lines().find_map(|line| line.strip_prefix("error: ")) {
            Some(cause) => Self::new(format_args!("a pattern is not valid: {cause:.300}")),
            None => Self::new(format_args!("{first_line:.300}")),
        }
    }

    pub(super) fn of_gaps(schema: &Schema) -> Result<(), Self> {
        match schema.gaps.get(TOO_COSTLY).or(schema.gaps.first()) {
            None => Ok(()),
            Some(&TOO_COSTLY) => Err(Self::new("its patterns, divisors or references take too much work")),
            Some(&"oneOf") => {
                Err(Self::new("the branches of a `oneOf` may overlap, which `anyOf` would allow"))
            }
            Some(keyword) => Err(Self::new(format_args!("no grammar can hold a value to its `{keyword}`"))),
        }
    }
}
