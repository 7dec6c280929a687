//! Why a request was refused or failed. Each protocol writes this in a shape of its own.

use std::fmt::Display;

use eitri_chat::grammar::Unenforceable;

#[derive(Debug)]
pub struct ApiError {
    pub kind: ErrorKind,
    pub message: String,
    /// The request's field that is at fault.
    pub field: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    Invalid,
    ContextExceeded,
    Unauthorized,
    NotFound,
    MethodNotAllowed,
    Timeout,
    TooLarge,
    Busy { retry_seconds: u64 },
    Internal,
}

impl ErrorKind {
    pub fn http_status(self) -> u16 {
        match self {
            Self::Invalid | Self::ContextExceeded => 400,
            Self::Unauthorized => 401,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::Timeout => 408,
            Self::TooLarge => 413,
            Self::Busy { .. } => 429,
            Self::Internal => 500,
        }
    }
}

impl ApiError {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: format!("{message:#}"), field: None }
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

    /// A grammar can fail in the middle of a reply. Any other failure there is the server's.
    pub(crate) fn of_engine(error: anyhow::Error) -> Self {
        if error.is::<Unenforceable>() { Self::invalid(error) } else { Self::internal(error) }
    }
}
