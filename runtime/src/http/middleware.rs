//! What every request passes first: its origin, the key and the body's limits.

use std::sync::Arc;

use axum::Extension;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use eitri_api::{ApiError, ErrorKind};
use futures_util::StreamExt;
use subtle::ConstantTimeEq;

use super::bodies::{Share, discard};
use super::connections::{Activity, Busy};
use super::cors;
use super::refusal::{Caller, Logged, Refusal};
use super::state::Server;

/// The one route that needs no key.
pub const HEALTH: &str = "/health";

/// What a request holds until its reply is out.
struct Hold {
    share: Share,
    _busy: Busy,
}

/// hyper keeps a whole reply's bytes until it has written the last.
struct HeldReply {
    bytes: Bytes,
    _hold: Hold,
}

impl AsRef<[u8]> for HeldReply {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub async fn admit(
    State(server): State<Arc<Server>>,
    Extension(activity): Extension<Arc<Activity>>,
    request: Request,
    next: Next,
) -> Response {
    let (head, body) = request.into_parts();
    let caller = Caller::of(&head);
    let permission = cors::permission(&head, &server.settings.cors_origins);
    let response = if cors::is_preflight(&head) {
        cors::answer_preflight(&head, !permission.is_empty())
    } else if head.uri.path() == HEALTH {
        // Anyone may ask, so the request gets neither memory nor a lasting place.
        discard(body);
        Ok(next.run(Request::from_parts(head, Body::empty())).await)
    } else {
        pass_on(head, body, next, &server, activity).await
    };
    (permission, caller.finish(response.map_err(Refusal).into_response(), &server)).into_response()
}

async fn pass_on(
    head: Parts,
    body: Body,
    next: Next,
    server: &Server,
    activity: Arc<Activity>,
) -> Result<Response, ApiError> {
    if let Err(error) = check_key(&head, server).and_then(|()| check_encoding(&head.headers)) {
        discard(body);
        return Err(error);
    }
    let mut share = server.bodies.share();
    let bytes = share.read(body).await?;
    let hold = Hold { share, _busy: activity.begin() };
    keep_until_sent(next.run(Request::from_parts(head, bytes.into())).await, hold).await
}

async fn keep_until_sent(response: Response, mut hold: Hold) -> Result<Response, ApiError> {
    let (head, body) = response.into_parts();
    if body.size_hint().exact().is_none() {
        let stream = body.into_data_stream().inspect(move |_| {
            let _lives_as_long_as_the_stream = &hold;
        });
        return Ok(Response::from_parts(head, Body::from_stream(stream)));
    }
    let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(ApiError::internal)?;
    // What the model has generated is too dear to refuse.
    match head.extensions.get() {
        Some(Logged) => hold.share.set(bytes.len()),
        None => hold.share.try_set(bytes.len())?,
    }
    Ok(Response::from_parts(head, Bytes::from_owner(HeldReply { bytes, _hold: hold }).into()))
}

/// A client may send both headers, with another service's key in one of them.
fn check_key(head: &Parts, server: &Server) -> Result<(), ApiError> {
    let Some(key) = &server.settings.api_key else { return Ok(()) };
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
