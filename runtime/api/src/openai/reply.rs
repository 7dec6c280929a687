//! Writes a turn's events in OpenAI's shapes, as one reply or as the chunks of a stream.

use std::sync::Arc;

use eitri_chat::parser::{Answer, Piece};
use eitri_engine::{Model, Outcome, Token};
use serde_json::{Value, json};

use super::style::{Route, Style};
use super::{error_body, logprobs};
use crate::event::{Ending, Event, FinishReason};
use crate::protocol::{Writer, new_id, unix_time};

/// The server's log and metrics use these words too.
pub fn finish_reason(reason: &FinishReason) -> &'static str {
    match reason {
        FinishReason::EndOfTurn | FinishReason::StopString(_) => "stop",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::Length => "length",
        FinishReason::Cancelled => "cancelled",
    }
}

pub struct Reply {
    id: String,
    created: u64,
    style: Style,
    model: Arc<Model>,
    /// The prompt waits here from the turn's start until the first chunk has gone.
    opening: Option<Vec<u32>>,
    /// A reply that is not streamed holds what has come so far.
    held_tokens: Vec<Token>,
    held_pieces: Vec<Piece>,
    streamed_calls: usize,
    text_offset: usize,
}

impl Reply {
    pub(super) fn new(style: Style, model: Arc<Model>) -> Self {
        Self {
            id: new_id(if style.route == Route::Chat { "chatcmpl-" } else { "cmpl-" }),
            created: unix_time(),
            style,
            model,
            opening: None,
            held_tokens: vec![],
            held_pieces: vec![],
            streamed_calls: 0,
            text_offset: 0,
        }
    }

    fn last_chunks(&mut self, Ending { reason, pieces, outcome }: Ending) -> Vec<Value> {
        // Some clients read no text from the chunk that has the reason.
        let mut chunks = self.progress(&[], pieces);
        chunks.push(self.part(&[], vec![], Some(finish_reason(&reason))));
        if self.style.includes_usage {
            let mut totals = self.envelope(json!([]));
            totals["usage"] = usage(&outcome);
            chunks.push(totals);
        }
        chunks
    }

    fn whole(&mut self, ending: Ending) -> Value {
        let tokens = std::mem::take(&mut self.held_tokens);
        let mut pieces = std::mem::take(&mut self.held_pieces);
        pieces.extend(ending.pieces);
        let mut reply = self.part(&tokens, pieces, Some(finish_reason(&ending.reason)));
        reply["usage"] = usage(&ending.outcome);
        reply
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
        let mut envelope = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model.info.name, "choices": choices });
        if self.style.includes_usage {
            envelope["usage"] = Value::Null;
        }
        envelope
    }

    /// The whole reply, or one chunk of it.
    fn part(&mut self, tokens: &[Token], pieces: Vec<Piece>, reason: Option<&str>) -> Value {
        let (key, said) = match self.style.route {
            Route::Completion => ("text", Answer::from_iter(pieces).content.into()),
            Route::Chat if self.style.is_streamed => ("delta", self.delta(pieces)),
            Route::Chat => ("message", message(Answer::from_iter(pieces))),
        };
        let logprobs = match self.style.route {
            _ if !self.style.has_logprobs || tokens.is_empty() => Value::Null,
            Route::Completion => {
                logprobs::of_completion(tokens, &self.model.tokenizer, &mut self.text_offset)
            }
            Route::Chat => logprobs::of_chat(tokens, &self.model.tokenizer),
        };
        let mut part =
            self.envelope(json!([{ "index": 0, key: said, "logprobs": logprobs, "finish_reason": reason }]));
        let opening = self.opening.take();
        if self.style.has_token_ids {
            part["choices"][0]["token_ids"] = tokens.iter().map(|token| token.id).collect();
            if let Some(prompt) = opening {
                part["prompt_token_ids"] = prompt.into();
            }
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

impl Writer for Reply {
    fn id(&self) -> &str {
        &self.id
    }

    fn is_streamed(&self) -> bool {
        self.style.is_streamed
    }

    fn write(&mut self, event: Event) -> Vec<Value> {
        match event {
            // OpenAI reports the cached tokens only at the end, with the rest of the usage.
            Event::Started { prompt, .. } => {
                self.opening = Some(prompt);
                vec![]
            }
            Event::Token(token, pieces) if self.is_streamed() => self.progress(&[token], pieces),
            Event::Token(token, pieces) => {
                self.held_tokens.push(token);
                self.held_pieces.extend(pieces);
                vec![]
            }
            Event::Finished(ending) if self.is_streamed() => self.last_chunks(ending),
            Event::Finished(ending) => vec![self.whole(ending)],
            Event::Failed(error) => vec![error_body(&error)],
        }
    }
}

fn call((name, arguments): (String, String)) -> Value {
    json!({ "id": new_id("call_"), "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn message(Answer { reasoning, content, calls }: Answer) -> Value {
    let has_only_calls = content.is_empty() && !calls.is_empty();
    let content = if has_only_calls { Value::Null } else { content.into() };
    let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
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
            "reasoning_tokens": outcome.reasoning_tokens,
            "accepted_prediction_tokens": outcome.accepted_tokens,
            "rejected_prediction_tokens": outcome.drafted_tokens - outcome.accepted_tokens,
        },
    })
}
