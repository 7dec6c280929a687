//! Anthropic's `/v1/messages`.

mod deferred;
mod reply;
mod request;

use eitri_chat::OVERFLOW_REMEDY;
use eitri_engine::Model;
use serde_json::{Value, json};

use crate::error::{ApiError, ErrorKind};
use crate::fields::{Field, Read};
use crate::protocol::Writer;
use crate::turn::Turn;

pub fn read(body: &Field, model: &Model) -> Read<(Turn, Box<dyn Writer>)> {
    let reply = reply::Reply::new(&model.info.name, body.get("stream").is_set()?);
    Ok((request::read(body, model)?, Box::new(reply)))
}

pub fn error_body(error: &ApiError) -> Value {
    let kind = match error.kind {
        ErrorKind::Unauthorized => "authentication_error",
        ErrorKind::Forbidden => "permission_error",
        ErrorKind::NotFound => "not_found_error",
        ErrorKind::TooLarge => "request_too_large",
        ErrorKind::Busy { .. } => "rate_limit_error",
        ErrorKind::Internal => "api_error",
        _ => "invalid_request_error",
    };
    let message = match error.kind {
        // Claude Code compacts its history only on these words.
        ErrorKind::ContextExceeded { tokens, context } => {
            // A prompt that just fills the context leaves no room for a reply.
            let most = context.min(tokens - 1);
            format!("prompt is too long: {tokens} tokens > {most} maximum; {OVERFLOW_REMEDY}")
        }
        _ => error.message.clone(),
    };
    json!({ "type": "error", "error": { "type": kind, "message": message } })
}
