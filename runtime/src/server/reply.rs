//! Writes a reply in OpenAI's shapes, whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::error::ApiError;
use super::job::{Ending, Event};
use super::worker::Events;
use super::{Route, logprobs};
use crate::engine::{Outcome, Token};
use crate::model::Model;
use crate::output::{Answer, Piece};

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

/// How the client wants its reply.
pub struct Style {
    pub route: Route,
    pub is_streamed: bool,
    pub includes_usage: bool,
    pub has_token_ids: bool,
    pub has_logprobs: bool,
}

pub struct Reply {
    pub id: String,
    created: u64,
    style: Style,
    model: Arc<Model>,
    /// The prompt, until the first chunk has gone.
    opening: Option<Vec<u32>>,
    /// What has come so far, if the reply is not streamed.
    held: (Vec<Token>, Vec<Piece>),
    streamed_calls: usize,
    text_offset: usize,
}

impl Reply {
    pub fn new(style: Style, model: Arc<Model>, prompt: &[u32]) -> Self {
        let id = new_id(if style.route == Route::Chat { "chatcmpl-" } else { "cmpl-" });
        Self {
            id,
            created: unix_time(),
            style,
            model,
            opening: Some(prompt.into()),
            held: (vec![], vec![]),
            streamed_calls: 0,
            text_offset: 0,
        }
    }

    pub async fn send(mut self, mut events: Events) -> Response {
        if !self.style.is_streamed {
            return self.whole(events).await.into_response();
        }
        // A client that leaves drops the stream and with it `events`, which cancels the request.
        let events = stream::poll_fn(move |context| events.poll_recv(context));
        let chunks = events.flat_map(move |event| {
            stream::iter(self.write(event).unwrap_or_else(|error| vec![error.body()]))
        });
        let events = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".into()]));
        let events = events.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
        Sse::new(events).keep_alive(sse::KeepAlive::new()).into_response()
    }

    async fn whole(mut self, mut events: Events) -> Result<Json<Value>, ApiError> {
        while let Some(event) = events.recv().await {
            if let Some(reply) = self.write(event)?.pop() {
                return Ok(Json(reply));
            }
        }
        Err(ApiError::internal("the engine has stopped; restart the server"))
    }

    /// The chunks of a stream that an event makes, or else the whole reply once it is done.
    pub fn write(&mut self, event: Event) -> Result<Vec<Value>, ApiError> {
        Ok(match (event, self.style.is_streamed) {
            (Event::Failed(error), _) => return Err(error),
            (Event::Token(token, pieces), true) => self.progress(&[token], pieces),
            (Event::Token(token, pieces), false) => {
                self.held.0.push(token);
                self.held.1.extend(pieces);
                vec![]
            }
            (Event::Done(Ending { outcome, pieces, reason }), true) => {
                // Some clients read no text from the chunk that has the reason.
                let mut chunks = self.progress(&[], pieces);
                chunks.push(self.part(&[], vec![], Some(reason)));
                let mut totals = self.envelope(json!([]));
                totals["usage"] = usage(&outcome);
                chunks.extend(self.style.includes_usage.then_some(totals));
                chunks
            }
            (Event::Done(Ending { outcome, pieces: last, reason }), false) => {
                let (tokens, mut pieces) = std::mem::take(&mut self.held);
                pieces.extend(last);
                let mut reply = self.part(&tokens, pieces, Some(reason));
                reply["usage"] = usage(&outcome);
                vec![reply]
            }
        })
    }

    /// A call's opening ends its chunk, as OpenAI's does. MLPerf's client parses the arguments after it.
    fn progress(&mut self, tokens: &[Token], mut pieces: Vec<Piece>) -> Vec<Value> {
        let mut chunks = vec![];
        pieces.retain(|piece| *piece != Piece::CallComplete);
        while let Some(index) = pieces.iter().position(|piece| matches!(piece, Piece::Call(_))) {
            chunks.push(self.part(&[], pieces.drain(..=index).collect(), None));
        }
        if !pieces.is_empty() || !tokens.is_empty() && (self.style.has_token_ids || self.style.has_logprobs) {
            chunks.push(self.part(tokens, pieces, None));
        }
        chunks
    }

    fn envelope(&self, choices: Value) -> Value {
        let object = match self.style.route {
            Route::Completion => "text_completion",
            Route::Chat if self.style.is_streamed => "chat.completion.chunk",
            Route::Chat => "chat.completion",
        };
        json!({ "id": self.id, "object": object, "created": self.created, "model": self.model.info.name, "choices": choices })
    }

    /// The whole reply, or one chunk of it.
    fn part(&mut self, tokens: &[Token], pieces: Vec<Piece>, reason: Option<&str>) -> Value {
        let (key, said) = match self.style.route {
            Route::Completion => ("text", Answer::from_iter(pieces).content.into()),
            Route::Chat if self.style.is_streamed => ("delta", self.delta(pieces)),
            Route::Chat => ("message", message(Answer::from_iter(pieces))),
        };
        let logprobs = (self.style.has_logprobs && !tokens.is_empty()).then(|| match self.style.route {
            Route::Completion => {
                logprobs::of_completion(tokens, &self.model.tokenizer, &mut self.text_offset)
            }
            Route::Chat => logprobs::of_chat(tokens, &self.model.tokenizer),
        });
        let mut part =
            self.envelope(json!([{ "index": 0, key: said, "logprobs": logprobs, "finish_reason": reason }]));
        let opening = self.opening.take();
        if self.style.has_token_ids {
            part["choices"][0]["token_ids"] = tokens.iter().map(|token| token.id).collect();
            opening.into_iter().for_each(|prompt| part["prompt_token_ids"] = prompt.into());
        }
        part
    }

    fn delta(&mut self, pieces: Vec<Piece>) -> Value {
        let mut delta = if self.opening.is_some() { json!({ "role": "assistant" }) } else { json!({}) };
        let append =
            |text: &mut Value, more: &str| *text = [text.as_str().unwrap_or_default(), more].concat().into();
        let mut calls: Vec<Value> = vec![];
        for piece in pieces {
            match piece {
                Piece::Reasoning(text) => append(&mut delta["reasoning_content"], &text),
                Piece::Content(text) => append(&mut delta["content"], &text),
                Piece::Call(name) => {
                    let mut call = call((name, String::new()));
                    call["index"] = self.streamed_calls.into();
                    self.streamed_calls += 1;
                    calls.push(call);
                }
                Piece::Arguments(text) => match calls.last_mut() {
                    Some(call) => append(&mut call["function"]["arguments"], &text),
                    None => calls
                        .push(json!({ "index": self.streamed_calls - 1, "function": { "arguments": text } })),
                },
                Piece::CallComplete => {}
            }
        }
        if !calls.is_empty() {
            delta["tool_calls"] = calls.into();
        }
        delta
    }
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}

fn call((name, arguments): (String, String)) -> Value {
    json!({ "id": new_id("call_"), "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn message(Answer { reasoning, content, calls }: Answer) -> Value {
    let mut message = json!({ "role": "assistant", "content": (calls.is_empty() || !content.is_empty()).then_some(content) });
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into_iter().map(call).collect();
    }
    message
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
