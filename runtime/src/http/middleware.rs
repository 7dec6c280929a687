//! What every request passes first: the key, the body's limits, and a log line if it is refused.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use eitri_api::{ApiError, ErrorKind};
use eitri_ir::human_bytes;
use futures_util::StreamExt;
use subtle::ConstantTimeEq;
use tokio::time::timeout;

use super::response::Refusal;
use super::state::Server;

/// The one route that needs no key.
pub const HEALTH: &str = "/health";
const MAX_BODY_BYTES: usize = 8 << 20;
const MAX_SILENCE: Duration = Duration::from_secs(30);

/// Marks the response to a request that reached the queue. The engine's thread logs those.
#[derive(Clone, Copy)]
pub struct Queued;

pub async fn admit(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let route =
        request.extensions().get::<MatchedPath>().map_or("an unknown route", MatchedPath::as_str).to_owned();
    let (head, body) = request.into_parts();
    let body = match &server.api_key {
        Some(key) if route != HEALTH && !has_key(&head.headers, key) => {
            discard(body);
            let message = "the API key is missing or wrong; send the server's as `Authorization: Bearer KEY`";
            Err(ApiError::new(ErrorKind::Unauthorized, message))
        }
        _ => read(body).await,
    };
    let response = match body {
        Ok(bytes) => next.run(Request::from_parts(head, bytes.into())).await,
        Err(error) => Refusal(error).into_response(),
    };
    if !response.status().is_success() && response.extensions().get::<Queued>().is_none() {
        server.metrics.count(response.status().as_str());
        // The refusal's message may quote the request, so only its status is logged.
        log::info!("refused a request to {route}: {}", response.status());
    }
    response
}

fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    given.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer") && given.trim().as_bytes().ct_eq(key.as_bytes()).into()
    })
}

async fn read(body: Body) -> Result<Bytes, ApiError> {
    let announced = body.size_hint().lower() as usize;
    let mut chunks = body.into_data_stream();
    let mut bytes = vec![];
    while announced.max(bytes.len()) <= MAX_BODY_BYTES {
        match timeout(MAX_SILENCE, chunks.next()).await {
            Ok(Some(Ok(chunk))) => bytes.extend(chunk),
            Ok(Some(Err(error))) => {
                return Err(ApiError::invalid(format_args!("cannot read the body: {error}")));
            }
            Ok(None) => return Ok(bytes.into()),
            Err(_) => {
                return Err(ApiError::new(
                    ErrorKind::Timeout,
                    "the body stopped coming; send the request again",
                ));
            }
        }
    }
    discard(Body::from_stream(chunks));
    Err(ApiError::new(
        ErrorKind::TooLarge,
        format_args!("a body may have {}; send less", human_bytes(MAX_BODY_BYTES)),
    ))
}

/// Reads and drops a refused body, since most clients read the answer only once they have sent everything.
fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    tokio::spawn(timeout(MAX_SILENCE, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}
