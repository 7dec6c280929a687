//! Writes a reply in OpenAI's shapes, whole or as server-sent events.

use std::convert::Infallible;
use std::time::SystemTime;

use axum::Json;
use axum::response::{IntoResponse, Response, Sse, sse};
use serde_json::{Value, json};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Route;
use super::error::ApiError;
use super::request::Body;
use super::worker::{ENGINE_GONE, Event, Events};
use crate::engine::{Finish, Outcome};

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

pub struct Reply {
    route: Route,
    /// The fields that the reply and each of its chunks start with.
    envelope: Value,
    is_streamed: bool,
    includes_usage: bool,
    returns_token_ids: bool,
    /// The prompt, until the first chunk has gone.
    opening: Option<Vec<u32>>,
}

impl Reply {
    pub fn new(route: Route, model: &str, body: &Body, prompt: &[u32]) -> Self {
        let is_streamed = body.stream == Some(true);
        let (prefix, object) = match (route, is_streamed) {
            (Route::Completion, _) => ("cmpl", "text_completion"),
            (Route::Chat, false) => ("chatcmpl", "chat.completion"),
            (Route::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let id = format!("{prefix}-{:032x}", rand::random::<u128>());
        Self {
            route,
            envelope: json!({ "id": id, "object": object, "created": unix_time(), "model": model }),
            is_streamed,
            includes_usage: body
                .stream_options
                .as_ref()
                .is_some_and(|options| options.include_usage == Some(true)),
            returns_token_ids: body.return_token_ids == Some(true),
            opening: Some(prompt.to_vec()),
        }
    }

    pub async fn whole(mut self, mut events: Events) -> Result<Response, ApiError> {
        let (mut tokens, mut text) = (vec![], String::new());
        loop {
            match events.recv().await.ok_or_else(|| ApiError::internal(ENGINE_GONE))? {
                Event::Token(token, piece) => {
                    tokens.push(token);
                    text += &piece;
                }
                Event::Done(outcome) => {
                    let outcome = outcome.map_err(ApiError::internal)?;
                    let mut reply = self.part(&text, &tokens, Some(outcome.finish));
                    reply["usage"] = usage(&outcome);
                    return Ok(Json(reply).into_response());
                }
            }
        }
    }

    pub fn streamed(mut self, mut events: Events) -> Response {
        const END: &str = "[DONE]";
        let (sender, chunks) = tokio::sync::mpsc::unbounded_channel();
        // A client that leaves closes `chunks`, which drops `events` and so cancels the request.
        tokio::spawn(async move {
            while let Some(event) =
                tokio::select! { event = events.recv() => event, () = sender.closed() => None }
            {
                self.chunks(event).iter().for_each(|chunk| _ = sender.send(chunk.to_string()));
            }
            _ = sender.send(END.into());
        });
        let stream = UnboundedReceiverStream::new(chunks)
            .map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
        Sse::new(stream).into_response()
    }

    fn chunks(&mut self, event: Event) -> Vec<Value> {
        match event {
            Event::Token(_, text) if text.is_empty() && !self.returns_token_ids => vec![],
            Event::Token(token, text) => vec![self.part(&text, &[token], None)],
            Event::Done(Err(error)) => vec![ApiError::internal(error).body()],
            Event::Done(Ok(outcome)) => {
                let mut totals = self.envelope.clone();
                (totals["choices"], totals["usage"]) = (json!([]), usage(&outcome));
                let last = self.part("", &[], Some(outcome.finish));
                if self.includes_usage { vec![last, totals] } else { vec![last] }
            }
        }
    }

    /// The whole reply, or one chunk of it.
    fn part(&mut self, text: &str, tokens: &[u32], finish: Option<Finish>) -> Value {
        let opening = self.opening.take();
        let reason = finish.map(|finish| if finish == Finish::Length { "length" } else { "stop" });
        let mut choice = json!({ "index": 0, "logprobs": null, "finish_reason": reason });
        match self.route {
            Route::Completion => choice["text"] = text.into(),
            Route::Chat if opening.is_none() => choice["delta"] = json!({ "content": text }),
            Route::Chat => {
                choice[if self.is_streamed { "delta" } else { "message" }] =
                    json!({ "role": "assistant", "content": text })
            }
        }
        let mut part = self.envelope.clone();
        if self.returns_token_ids {
            choice["token_ids"] = tokens.into();
            opening.into_iter().for_each(|prompt| part["prompt_token_ids"] = prompt.into());
        }
        part["choices"] = json!([choice]);
        part
    }
}

fn usage(outcome: &Outcome) -> Value {
    json!({
        "prompt_tokens": outcome.prompt_tokens,
        "completion_tokens": outcome.reply_tokens,
        "total_tokens": outcome.prompt_tokens + outcome.reply_tokens,
        "prompt_tokens_details": { "cached_tokens": outcome.cached_tokens },
        "completion_tokens_details": {
            "accepted_prediction_tokens": outcome.accepted_tokens,
            "rejected_prediction_tokens": outcome.drafted_tokens - outcome.accepted_tokens,
        },
    })
}
