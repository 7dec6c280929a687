//! Puts a reply on the wire.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::{IntoResponse, Response, Sse, sse};
use axum::{Extension, Json};
use eitri_api::{ApiError, Event, Protocol, Writer};
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;
use tokio::time::timeout;

use super::refusal::{Logged, Refusal};
use super::worker::Events;

/// A stream that is silent for this long, in the queue or in prefill, gets a sign of life.
const MAX_SILENCE: Duration = Duration::from_secs(15);

/// A client that leaves drops the response and with it `events`, which cancels the request.
pub async fn send(protocol: Protocol, writer: Box<dyn Writer>, events: Events) -> Response {
    if !writer.is_streamed() {
        return (Extension(Logged), whole(writer, events).await).into_response();
    }
    // The status has gone out by then, so a failure is one more part. It ends the other choices too.
    let parts = stream::unfold(Some((writer, events)), async |open| {
        let (mut writer, mut events) = open?;
        let Ok(received) = timeout(MAX_SILENCE, events.recv()).await else {
            return Some((stream::iter(writer.heartbeat()), Some((writer, events))));
        };
        let (choice, event) = received?;
        let goes_on = !matches!(event, Event::Failed(_));
        Some((stream::iter(writer.write(choice, event)), goes_on.then_some((writer, events))))
    });
    streamed(protocol, parts.flatten())
}

pub fn streamed(protocol: Protocol, parts: impl Stream<Item = Value> + Send + 'static) -> Response {
    let is_named = protocol.names_its_events();
    let events = parts.map(move |part| {
        let event = match part["type"].as_str() {
            Some(name) if is_named => sse::Event::default().event(name),
            _ => sse::Event::default(),
        };
        event.data(part.to_string())
    });
    let end = stream::iter((!is_named).then(|| sse::Event::default().data("[DONE]")));
    let events = Sse::new(events.chain(end).map(Ok::<_, Infallible>));
    events.keep_alive(sse::KeepAlive::new().interval(MAX_SILENCE)).into_response()
}

async fn whole(mut writer: Box<dyn Writer>, mut events: Events) -> Result<Json<Value>, Refusal> {
    while let Some((choice, event)) = events.recv().await {
        if let Event::Failed(error) = event {
            return Err(error.into());
        }
        if let Some(whole) = writer.write(choice, event).pop() {
            return Ok(Json(whole));
        }
    }
    Err(ApiError::internal("the engine has stopped; restart the server").into())
}
