//! Why a request was refused or failed. Each protocol writes this in a shape of its own.

use std::fmt::Display;

use eitri_chat::grammar::Unenforceable;
use eitri_chat::{OVERFLOW_REMEDY, PromptError};

#[derive(Clone, Debug)]
pub struct ApiError {
    pub kind: ErrorKind,
    /// What the client is told.
    pub message: String,
    /// The message without any text of the chat or its schemas, for the log.
    pub reason: String,
    /// The request's field that is at fault.
    pub field: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    Invalid,
    ContextExceeded { tokens: usize, context: usize },
    Unauthorized,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Timeout,
    TooLarge,
    UnknownEncoding,
    Busy { retry_seconds: u64 },
    Internal,
}

impl ErrorKind {
    pub fn http_status(self) -> u16 {
        match self {
            Self::Invalid | Self::ContextExceeded { .. } => 400,
            Self::Unauthorized => 401,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::Timeout => 408,
            Self::TooLarge => 413,
            Self::UnknownEncoding => 415,
            Self::Busy { .. } => 429,
            Self::Internal => 500,
        }
    }
}

impl ApiError {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = format!("{message:#}");
        Self { kind, reason: message.clone(), message, field: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// The complaint continues a sentence that starts with the field's name.
    pub fn about(field: &str, complaint: impl Display) -> Self {
        Self { field: Some(field.into()), ..Self::invalid(format_args!("`{field}` {complaint}")) }
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// Adds a detail that may quote the request, and so is not for the log.
    pub(crate) fn quoting(self, detail: impl Display) -> Self {
        Self { message: format!("{}: {detail}", self.message), ..self }
    }

    /// The input makes no prompt that the model takes.
    pub(crate) fn of_prompt(error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        match error.downcast_ref() {
            // Clients look for the first sentence, which is OpenAI's, and then shorten their history.
            Some(&PromptError::TooLong { tokens, context }) => Self::new(
                ErrorKind::ContextExceeded { tokens, context },
                format_args!(
                    "This model's maximum context length is {context} tokens. However, the prompt has {tokens} tokens, which leaves no room for a reply; {OVERFLOW_REMEDY}"
                ),
            ),
            Some(PromptError::Refused(cause)) => {
                Self::invalid("the chat template refused the messages").quoting(cause)
            }
            Some(PromptError::Image { name, problem }) => Self::about(name, problem),
            _ => Self::invalid(error),
        }
    }

    pub(crate) fn of_schema(field: Option<&str>, Unenforceable { culprit, cause }: Unenforceable) -> Self {
        let complaint = format!("{culprit} cannot be enforced, and must be simplified");
        match field {
            Some(field) => Self::about(field, format_args!("is refused: {complaint}")),
            None => Self::invalid(complaint),
        }
        .quoting(cause)
    }

    /// A grammar can fail in the middle of a reply. Any other failure there is the server's.
    pub(crate) fn of_engine(error: anyhow::Error) -> Self {
        error.downcast().map_or_else(Self::internal, |error| Self::of_schema(None, error))
    }
}
