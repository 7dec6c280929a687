//! Writes a turn's events in OpenAI's shapes, as one reply or as the chunks of a stream.

use std::sync::Arc;

use eitri_engine::{Model, Outcome};
use serde_json::{Value, json};

use super::choice::Choice;
use super::error_body;
use super::style::{Route, Style};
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
    /// The prompt waits here from the first choice's start until the first chunk has gone.
    prompt: Option<Vec<u32>>,
    has_started: bool,
    choices: Vec<Choice>,
    /// The choices that have finished, if the reply is not streamed.
    whole_choices: Vec<Value>,
    outcomes: Vec<Outcome>,
}

impl Reply {
    pub(super) fn new(style: Style, choices: usize, model: Arc<Model>) -> Self {
        Self {
            id: new_id(if style.route == Route::Chat { "chatcmpl-" } else { "cmpl-" }),
            created: unix_time(),
            style,
            prompt: None,
            has_started: false,
            choices: (0..choices).map(|index| Choice::new(index, style, model.clone())).collect(),
            whole_choices: vec![],
            outcomes: vec![],
            model,
        }
    }

    fn finish(&mut self, choice: usize, Ending { reason, pieces, outcome }: Ending) -> Vec<Value> {
        let parts = self.choices[choice].finish(pieces, finish_reason(&reason));
        self.outcomes.push(outcome);
        let is_last = self.outcomes.len() == self.choices.len();
        let mut chunks = vec![];
        if self.style.is_streamed {
            chunks = self.chunks(parts);
        } else {
            self.whole_choices.extend(parts);
        }
        if is_last && (self.style.includes_usage || !self.style.is_streamed) {
            let mut choices = std::mem::take(&mut self.whole_choices);
            choices.sort_by_key(|choice| choice["index"].as_u64());
            let mut last = self.envelope(choices);
            last["usage"] = usage(&self.outcomes);
            chunks.push(last);
        }
        chunks
    }

    fn chunks(&mut self, parts: Vec<Value>) -> Vec<Value> {
        parts.into_iter().map(|part| self.envelope(vec![part])).collect()
    }

    fn envelope(&mut self, choices: Vec<Value>) -> Value {
        let object = match self.style.route {
            Route::Completion => "text_completion",
            Route::Chat if self.style.is_streamed => "chat.completion.chunk",
            Route::Chat => "chat.completion",
        };
        let mut envelope = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model.info.name, "choices": choices });
        if self.style.includes_usage {
            envelope["usage"] = Value::Null;
        }
        if let Some(prompt) = self.prompt.take().filter(|_| self.style.has_token_ids) {
            envelope["prompt_token_ids"] = prompt.into();
        }
        envelope
    }
}

impl Writer for Reply {
    fn id(&self) -> &str {
        &self.id
    }

    fn is_streamed(&self) -> bool {
        self.style.is_streamed
    }

    fn write(&mut self, choice: usize, event: Event) -> Vec<Value> {
        match event {
            // OpenAI reports the cached tokens only at the end, with the rest of the usage.
            Event::Started { prompt, .. } => {
                if !std::mem::replace(&mut self.has_started, true) {
                    self.prompt = Some(prompt);
                }
                vec![]
            }
            Event::Token(token, pieces) => {
                let parts = self.choices[choice].push(token, pieces);
                self.chunks(parts)
            }
            Event::Finished(ending) => self.finish(choice, ending),
            Event::Failed(error) => vec![error_body(&error)],
        }
    }
}

/// The prompt counts once. What later choices found in the cache is the first one's work, so it is not counted.
fn usage(outcomes: &[Outcome]) -> Value {
    let total = |count: fn(&Outcome) -> usize| outcomes.iter().map(count).sum::<usize>();
    let prompt_tokens = outcomes[0].prompt_tokens;
    let completion_tokens = total(|one| one.reply_tokens);
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": { "cached_tokens": outcomes.iter().map(|one| one.cached_tokens).min() },
        "completion_tokens_details": {
            "reasoning_tokens": total(|one| one.reasoning_tokens),
            "accepted_prediction_tokens": total(|one| one.accepted_tokens),
            "rejected_prediction_tokens": total(|one| one.drafted_tokens - one.accepted_tokens),
        },
    })
}
