//! Errors in OpenAI's shape.

use serde_json::{Value, json};

use crate::error::{ApiError, ErrorKind};

pub fn error_body(error: &ApiError) -> Value {
    let kind = match error.kind {
        ErrorKind::Busy { .. } => "rate_limit_error",
        ErrorKind::Internal => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "message": error.message, "type": kind, "param": error.field, "code": error_code(error.kind) } })
}

pub fn error_code(kind: ErrorKind) -> Option<&'static str> {
    match kind {
        ErrorKind::ContextExceeded { .. } => Some("context_length_exceeded"),
        ErrorKind::Unauthorized => Some("invalid_api_key"),
        ErrorKind::Busy { .. } => Some("rate_limit_exceeded"),
        _ => None,
    }
}
