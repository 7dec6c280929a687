//! Writes a turn's events as one response, or as the events of a stream.

use eitri_engine::Outcome;
use serde_json::{Value, json};

use super::items::Item;
use super::toolbox::Toolbox;
use crate::blocks::{Blocks, Change};
use crate::error::{ApiError, ErrorKind};
use crate::event::{Ending, Event, FinishReason};
use crate::fields::{Field, Read};
use crate::openai::error_code;
use crate::protocol::{Writer, new_id, unix_time};
use crate::turn::Turn;

pub struct Reply {
    is_streamed: bool,
    toolbox: Toolbox,
    /// The response as far as it has come, with its complete items.
    response: Value,
    blocks: Blocks,
    open: Option<Item>,
    opened_items: usize,
    sent_events: usize,
}

impl Reply {
    pub fn new(body: &Field, turn: &Turn, toolbox: Toolbox, model: &str) -> Read<Self> {
        let echo = |key: &str, default: Value| {
            Some(&body.value[key]).filter(|sent| !sent.is_null()).cloned().unwrap_or(default)
        };
        let response = json!({
            "id": new_id("resp_"),
            "object": "response",
            "created_at": unix_time(),
            "model": model,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
            "store": false,
            "previous_response_id": null,
            "truncation": "disabled",
            "max_output_tokens": turn.max_tokens,
            "temperature": echo("temperature", turn.sampling.temperature.into()),
            "top_p": echo("top_p", turn.sampling.top_p.into()),
            "instructions": echo("instructions", Value::Null),
            "tools": echo("tools", json!([])),
            "tool_choice": echo("tool_choice", "auto".into()),
            "parallel_tool_calls": echo("parallel_tool_calls", true.into()),
            "text": echo("text", json!({ "format": { "type": "text" } })),
            "metadata": echo("metadata", json!({})),
        });
        Ok(Self {
            is_streamed: body.get("stream").is_set()?,
            toolbox,
            response,
            blocks: Blocks::default(),
            open: None,
            opened_items: 0,
            sent_events: 0,
        })
    }

    /// `is_cut` says whether the token limit ended any item that closes here.
    fn apply(&mut self, changes: impl IntoIterator<Item = Change>, is_cut: bool) -> Vec<Value> {
        let mut events = vec![];
        for change in changes {
            match change {
                Change::Opened(kind) => {
                    events.extend(
                        self.open.insert(Item::new(&kind, self.opened_items, &self.toolbox)).opening(),
                    );
                    self.opened_items += 1;
                }
                Change::Grew(_, text) => {
                    events.extend(self.open.as_ref().and_then(|item| item.growth(&text)))
                }
                Change::Closed(_, text) => {
                    let mut item = self.open.take().expect("a block closes only after it has opened");
                    events.extend(item.closing(&text, is_cut));
                    self.response["output"].as_array_mut().expect("the output is a list").push(item.json);
                }
                // Codex runs every call that is done, so this one never is.
                Change::Abandoned => self.open = None,
            }
        }
        events
    }

    fn finish(&mut self, Ending { reason, pieces, outcome }: Ending) -> Vec<Value> {
        let is_cut = reason == FinishReason::Length;
        let changes = self.blocks.push(pieces);
        let mut events = self.apply(changes, false);
        let last = self.blocks.end();
        events.extend(self.apply(last, is_cut));
        if is_cut {
            self.response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        self.response["usage"] = usage(&outcome);
        events.push(self.conclude(if is_cut { "incomplete" } else { "completed" }));
        events
    }

    fn fail(&mut self, error: &ApiError) -> Value {
        let usual = if error.kind == ErrorKind::Internal { "server_error" } else { "invalid_prompt" };
        self.response["error"] =
            json!({ "code": error_code(error.kind).unwrap_or(usual), "message": error.message });
        self.conclude("failed")
    }

    fn conclude(&mut self, status: &str) -> Value {
        self.response["status"] = status.into();
        self.state(status)
    }

    fn state(&self, name: &str) -> Value {
        json!({ "type": format!("response.{name}"), "response": self.response })
    }

    /// A stream opens with these two, whatever comes first.
    fn opening(&self) -> Vec<Value> {
        if self.is_streamed && self.sent_events == 0 {
            vec![self.state("created"), self.state("in_progress")]
        } else {
            vec![]
        }
    }

    fn numbered(&mut self, mut events: Vec<Value>) -> Vec<Value> {
        for event in &mut events {
            event["sequence_number"] = self.sent_events.into();
            self.sent_events += 1;
        }
        events
    }
}

impl Writer for Reply {
    fn id(&self) -> &str {
        self.response["id"].as_str().unwrap_or_default()
    }

    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn write(&mut self, _: usize, event: Event) -> Vec<Value> {
        let is_last = matches!(event, Event::Finished(_));
        let mut events = self.opening();
        match event {
            Event::Started { .. } => {}
            Event::Token(_, pieces) => {
                let changes = self.blocks.push(pieces);
                events.extend(self.apply(changes, false));
            }
            Event::Finished(ending) => events.extend(self.finish(ending)),
            Event::Failed(error) => events.push(self.fail(&error)),
        }
        if self.is_streamed {
            self.numbered(events)
        } else if is_last {
            vec![self.response.clone()]
        } else {
            vec![]
        }
    }

    fn heartbeat(&mut self) -> Vec<Value> {
        let events = if self.sent_events == 0 { self.opening() } else { vec![self.state("in_progress")] };
        self.numbered(events)
    }

    /// Codex knows an overflow only as a failed response.
    fn streams_refusal(&self, error: &ApiError) -> bool {
        self.is_streamed && matches!(error.kind, ErrorKind::ContextExceeded { .. })
    }
}

fn usage(outcome: &Outcome) -> Value {
    json!({
        "input_tokens": outcome.prompt_tokens,
        "input_tokens_details": { "cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0 },
        "output_tokens": outcome.reply_tokens,
        "output_tokens_details": { "reasoning_tokens": outcome.reasoning_tokens },
        "total_tokens": outcome.prompt_tokens + outcome.reply_tokens,
    })
}
