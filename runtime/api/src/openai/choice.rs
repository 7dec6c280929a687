//! Writes one of a reply's `choices`, whole or in parts.

use std::sync::Arc;

use eitri_chat::parser::{Answer, Piece};
use eitri_engine::{Model, Token};
use serde_json::{Value, json};

use super::logprobs;
use super::style::{Route, Style};
use crate::protocol::new_id;

pub struct Choice {
    index: usize,
    style: Style,
    model: Arc<Model>,
    /// A reply that is not streamed holds what has come so far.
    held_tokens: Vec<Token>,
    held_pieces: Vec<Piece>,
    has_begun: bool,
    streamed_calls: usize,
    text_offset: usize,
}

impl Choice {
    pub fn new(index: usize, style: Style, model: Arc<Model>) -> Self {
        Self {
            index,
            style,
            model,
            held_tokens: vec![],
            held_pieces: vec![],
            has_begun: false,
            streamed_calls: 0,
            text_offset: 0,
        }
    }

    /// The parts of a stream that a token makes.
    pub fn push(&mut self, token: Token, pieces: Vec<Piece>) -> Vec<Value> {
        if self.style.is_streamed {
            return self.progress(&[token], pieces);
        }
        self.held_tokens.push(token);
        self.held_pieces.extend(pieces);
        vec![]
    }

    /// The last parts of a stream, or else the whole choice.
    pub fn finish(&mut self, pieces: Vec<Piece>, reason: &str) -> Vec<Value> {
        if self.style.is_streamed {
            // Some clients read no text from the chunk that has the reason.
            let mut parts = self.progress(&[], pieces);
            parts.push(self.part(&[], vec![], Some(reason)));
            return parts;
        }
        let tokens = std::mem::take(&mut self.held_tokens);
        let mut all_pieces = std::mem::take(&mut self.held_pieces);
        all_pieces.extend(pieces);
        vec![self.part(&tokens, all_pieces, Some(reason))]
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
        self.has_begun = true;
        let mut part =
            json!({ "index": self.index, key: said, "logprobs": logprobs, "finish_reason": reason });
        if self.style.has_token_ids {
            part["token_ids"] = tokens.iter().map(|token| token.id).collect();
        }
        part
    }

    fn delta(&mut self, pieces: Vec<Piece>) -> Value {
        let mut delta = if self.has_begun { json!({}) } else { json!({ "role": "assistant" }) };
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
