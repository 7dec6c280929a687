//! Errors in OpenAI's shape.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::constraint::Unenforceable;
use crate::model::PromptError;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The field at fault.
    param: Option<String>,
    pub code: Option<&'static str>,
    retry_seconds: Option<u64>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: format!("{message:#}"), param: None, code: None, retry_seconds: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// "`field` is ...".
    pub fn about(field: &str, complaint: impl Display) -> Self {
        Self { param: Some(field.into()), ..Self::invalid(format_args!("`{field}` {complaint}")) }
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn busy(retry_seconds: u64) -> Self {
        let message = "the server's queue is full; try again later, or raise --max-queue";
        Self {
            retry_seconds: Some(retry_seconds),
            ..Self::new(StatusCode::TOO_MANY_REQUESTS, message).coded("rate_limit_exceeded")
        }
    }

    pub fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// One that came while a request was turned into a prompt.
    pub fn of_prompt(error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        match error.downcast_ref() {
            Some(PromptError::TooLong { .. } | PromptError::FarTooLong { .. }) => {
                Self::invalid(error).coded("context_length_exceeded")
            }
            _ => Self::invalid(error),
        }
    }

    pub fn of_engine(error: anyhow::Error) -> Self {
        if error.is::<Unenforceable>() { Self::invalid(error) } else { Self::internal(error) }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let challenge = (self.status == StatusCode::UNAUTHORIZED)
            .then(|| (header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")));
        response.headers_mut().extend(
            self.retry_seconds
                .map(|seconds| (header::RETRY_AFTER, seconds.into()))
                .into_iter()
                .chain(challenge),
        );
        response
    }
}
