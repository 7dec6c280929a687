//! A refused request: its line in the log, and its error in the shape of the client's protocol.

use std::sync::Arc;

use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use eitri_api::{ApiError, ErrorKind, Protocol};

use super::state::Server;
use crate::printable::on_one_line;

/// A route's error. It travels in an empty response to [`Caller::finish`], which knows who asked.
pub struct Refusal(pub ApiError);

/// Marks the response to a request that reached the queue. The engine's thread logs and counts those.
#[derive(Clone, Copy)]
pub struct Logged;

/// Marks a response that tells the client of this refusal in its own way.
#[derive(Clone)]
pub struct Told(pub Arc<ApiError>);

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        Extension(Arc::new(self.0)).into_response()
    }
}

/// What a refusal needs to know of its request.
pub struct Caller {
    /// The method and the path, without a query, which may hold a key.
    route: String,
    protocol: Protocol,
}

impl Caller {
    pub fn of(request: &Parts) -> Self {
        let path = request.uri.path();
        let is_anthropic =
            path.starts_with("/v1/messages") || request.headers.contains_key("anthropic-version");
        let is_openai = ["/v1/chat/completions", "/v1/completions", "/v1/responses"].contains(&path);
        Self {
            route: format!("{:.20} {path:.200}", request.method.as_str()),
            protocol: if is_anthropic && !is_openai { Protocol::Messages } else { Protocol::Chat },
        }
    }

    /// Logs a response's refusal, if it has one, and gives it its status and body.
    pub fn finish(&self, mut response: Response, server: &Server) -> Response {
        if let Some(Told(error)) = response.extensions().get() {
            self.log(error, server);
        }
        let Some(error) = response.extensions_mut().remove::<Arc<ApiError>>() else { return response };
        if response.extensions().get::<Logged>().is_none() {
            self.log(&error, server);
        }
        let mut response = (status(&error), Json(self.protocol.error_body(&error))).into_response();
        let header = match error.kind {
            ErrorKind::Busy { retry_seconds } => (header::RETRY_AFTER, retry_seconds.into()),
            ErrorKind::Unauthorized => (header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            ErrorKind::UnknownEncoding => (header::ACCEPT_ENCODING, HeaderValue::from_static("identity")),
            _ => return response,
        };
        response.headers_mut().extend([header]);
        response
    }

    fn log(&self, error: &ApiError, server: &Server) {
        server.metrics.count(status(error).as_str());
        let cause = server.settings.verbosity.cause_of(error);
        log::info!("refused {} ({}): {cause}", on_one_line(&self.route), status(error));
    }
}

fn status(error: &ApiError) -> StatusCode {
    StatusCode::from_u16(error.kind.http_status()).expect("each kind has a valid status")
}
