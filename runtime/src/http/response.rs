//! Puts a reply or an error on the wire.

use std::convert::Infallible;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response, Sse, sse};
use eitri_api::openai::{self, Reply};
use eitri_api::{ApiError, ErrorKind};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::worker::Events;

/// An error as a response.
pub struct Refusal(pub ApiError);

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(error) = self;
        let status = StatusCode::from_u16(error.kind.http_status()).expect("each kind has a valid status");
        let mut response = (status, Json(openai::error_body(&error))).into_response();
        if let ErrorKind::Busy { retry_seconds } = error.kind {
            response.headers_mut().insert(header::RETRY_AFTER, retry_seconds.into());
        }
        if error.kind == ErrorKind::Unauthorized {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

/// A client that leaves drops the response and with it `events`, which cancels the request.
pub async fn send(reply: Reply, events: Events) -> Response {
    if reply.is_streamed() { streamed(reply, events) } else { whole(reply, events).await.into_response() }
}

fn streamed(mut reply: Reply, mut events: Events) -> Response {
    let events = stream::poll_fn(move |context| events.poll_recv(context));
    // The status has gone out by now, so a failure is one more chunk.
    let chunks = events.flat_map(move |event| {
        stream::iter(reply.write(event).unwrap_or_else(|error| vec![openai::error_body(&error)]))
    });
    let lines = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".into()]));
    let lines = lines.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
    Sse::new(lines).keep_alive(sse::KeepAlive::new()).into_response()
}

async fn whole(mut reply: Reply, mut events: Events) -> Result<Json<Value>, Refusal> {
    while let Some(event) = events.recv().await {
        if let Some(whole) = reply.write(event)?.pop() {
            return Ok(Json(whole));
        }
    }
    Err(ApiError::internal("the engine has stopped; restart the server").into())
}
