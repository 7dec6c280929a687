//! What every request passes first: its origin, the key and the body's limits.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use eitri_api::{ApiError, ErrorKind};
use eitri_ir::human_bytes;
use futures_util::StreamExt;
use subtle::ConstantTimeEq;
use tokio::time::timeout;

use super::cors;
use super::refusal::{Caller, Refusal};
use super::state::Server;

/// The one route that needs no key.
pub const HEALTH: &str = "/health";
/// A body may have this much besides images. Those cost little to parse, so they may bring it to the larger size.
const MAX_TEXT_BYTES: usize = 8 << 20;
const MAX_BYTES_WITH_IMAGES: usize = 64 << 20;
/// No text has a word this long, so such a run is taken for an image in base64.
const MIN_IMAGE_BYTES: usize = 1024;
const MAX_SILENCE: Duration = Duration::from_secs(30);

pub async fn admit(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let caller = Caller::of(&head);
    let permission = cors::permission(&head, &server.settings.cors_origins);
    let response = if cors::is_preflight(&head) {
        cors::answer_preflight(&head, !permission.is_empty())
    } else {
        pass_on(head, body, next, &server).await
    };
    (permission, caller.finish(response.map_err(Refusal).into_response(), &server)).into_response()
}

async fn pass_on(head: Parts, body: Body, next: Next, server: &Server) -> Result<Response, ApiError> {
    if let Err(error) = check_key(&head, server).and_then(|()| check_encoding(&head.headers)) {
        discard(body);
        return Err(error);
    }
    let has_tower = server.model.info.vision.is_some();
    let bytes = read(body, if has_tower { MAX_BYTES_WITH_IMAGES } else { MAX_TEXT_BYTES }).await?;
    if bytes.len() > MAX_TEXT_BYTES && text_bytes(&bytes) > MAX_TEXT_BYTES {
        let message =
            format!("a body may have {} besides its images; send less", human_bytes(MAX_TEXT_BYTES));
        return Err(ApiError::new(ErrorKind::TooLarge, message));
    }
    Ok(next.run(Request::from_parts(head, bytes.into())).await)
}

/// A client may send both headers, with another service's key in one of them.
fn check_key(head: &Parts, server: &Server) -> Result<(), ApiError> {
    let Some(key) = server.settings.api_key.as_ref().filter(|_| head.uri.path() != HEALTH) else {
        return Ok(());
    };
    let text = |name: &str| head.headers.get(name)?.to_str().ok();
    let bearer = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, given)| given);
    let is_right = |given: &str| given.trim().as_bytes().ct_eq(key.as_bytes()).into();
    if [bearer, text("x-api-key")].into_iter().flatten().any(is_right) {
        return Ok(());
    }
    let message = "the API key is missing or wrong; send the server's as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    Err(ApiError::new(ErrorKind::Unauthorized, message))
}

fn check_encoding(headers: &HeaderMap) -> Result<(), ApiError> {
    for value in headers.get_all(header::CONTENT_ENCODING) {
        let encoding = String::from_utf8_lossy(value.as_bytes());
        if !encoding.is_empty() && !encoding.eq_ignore_ascii_case("identity") {
            let message =
                format!("the Content-Encoding `{encoding:.40}` is not supported; send the body uncompressed");
            return Err(ApiError::new(ErrorKind::UnknownEncoding, message));
        }
    }
    Ok(())
}

/// JSON may have base64's slashes and line ends as escapes.
fn text_bytes(body: &[u8]) -> usize {
    let runs = body.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/-_\\".contains(byte));
    body.len() - runs.map(<[u8]>::len).filter(|&len| len >= MIN_IMAGE_BYTES).sum::<usize>()
}

async fn read(body: Body, max_bytes: usize) -> Result<Bytes, ApiError> {
    let announced = body.size_hint().lower() as usize;
    let mut chunks = body.into_data_stream();
    let mut bytes = vec![];
    while announced.max(bytes.len()) <= max_bytes {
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
        format_args!("a body may have {}; send less", human_bytes(max_bytes)),
    ))
}

/// Reads and drops a refused body, since most clients read the answer only once they have sent everything.
fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    tokio::spawn(timeout(MAX_SILENCE, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}
