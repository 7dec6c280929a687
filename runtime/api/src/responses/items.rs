//! One item of a response's output, and the events that build it.

use serde_json::{Value, json};

use super::toolbox::{CUSTOM_INPUT, Toolbox};
use crate::blocks::BlockKind;
use crate::protocol::new_id;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Function,
    Custom,
}

pub struct Item {
    kind: Kind,
    output_index: usize,
    pub json: Value,
}

impl Item {
    pub fn new(block: &BlockKind, output_index: usize, toolbox: &Toolbox) -> Self {
        let (kind, mut json) = match block {
            BlockKind::Reasoning => (
                Kind::Reasoning,
                json!({ "id": new_id("rs_"), "type": "reasoning", "summary": [], "content": [] }),
            ),
            BlockKind::Text => (
                Kind::Message,
                json!({ "id": new_id("msg_"), "type": "message", "role": "assistant", "content": [] }),
            ),
            BlockKind::Call(flat_name) => {
                let origin = toolbox.origin(flat_name);
                let (kind, mut call) = if origin.is_custom {
                    (Kind::Custom, json!({ "id": new_id("ctc_"), "type": "custom_tool_call", "input": "" }))
                } else {
                    (Kind::Function, json!({ "id": new_id("fc_"), "type": "function_call", "arguments": "" }))
                };
                call["call_id"] = new_id("call_").into();
                call["name"] = origin.name.into();
                if let Some(namespace) = origin.namespace {
                    call["namespace"] = namespace.into();
                }
                (kind, call)
            }
        };
        json["status"] = "in_progress".into();
        Self { kind, output_index, json }
    }

    pub fn opening(&self) -> Vec<Value> {
        let mut events = vec![self.whole_event("added")];
        events.extend(self.part("").map(|part| self.event("content_part.added", "part", part)));
        events
    }

    /// A custom tool's text comes only at the end, once it is out of its JSON.
    pub fn growth(&self, text: &str) -> Option<Value> {
        (self.kind != Kind::Custom).then(|| self.delta(text))
    }

    pub fn closing(&mut self, text: &str, is_cut: bool) -> Vec<Value> {
        let mut events = vec![];
        let (key, text) = match self.kind {
            Kind::Reasoning | Kind::Message => ("text", text.into()),
            Kind::Function => ("arguments", text.into()),
            Kind::Custom => ("input", raw_input(text)),
        };
        if self.kind == Kind::Custom {
            events.push(self.delta(&text));
        }
        let mut done = self.text_event("done", key, &text);
        if self.kind == Kind::Function {
            done["name"] = self.json["name"].clone();
        }
        events.push(done);
        match self.part(&text) {
            Some(part) => {
                self.json["content"] = json!([part]);
                events.push(self.event("content_part.done", "part", part));
            }
            None => self.json[key] = text.into(),
        }
        self.json["status"] = if is_cut { "incomplete" } else { "completed" }.into();
        events.push(self.whole_event("done"));
        events
    }

    /// A call has no parts.
    fn part(&self, text: &str) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({ "type": "reasoning_text", "text": text })),
            Kind::Message => {
                Some(json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] }))
            }
            Kind::Function | Kind::Custom => None,
        }
    }

    fn delta(&self, text: &str) -> Value {
        self.text_event("delta", "delta", text)
    }

    fn text_event(&self, stage: &str, key: &str, text: &str) -> Value {
        let subject = match self.kind {
            Kind::Reasoning => "reasoning_text",
            Kind::Message => "output_text",
            Kind::Function => "function_call_arguments",
            Kind::Custom => "custom_tool_call_input",
        };
        let mut event = self.event(&format!("{subject}.{stage}"), key, text.into());
        if self.kind == Kind::Message {
            event["logprobs"] = json!([]);
        }
        event
    }

    fn event(&self, name: &str, key: &str, value: Value) -> Value {
        let kind = format!("response.{name}");
        let mut event = json!({ "type": kind, "item_id": self.json["id"], "output_index": self.output_index, key: value });
        if matches!(self.kind, Kind::Reasoning | Kind::Message) {
            event["content_index"] = 0.into();
        }
        event
    }

    fn whole_event(&self, stage: &str) -> Value {
        json!({ "type": format!("response.output_item.{stage}"), "output_index": self.output_index, "item": self.json })
    }
}

/// If the model gave the function other arguments than its one, they go to the tool as they are, for it to refuse.
fn raw_input(arguments: &str) -> String {
    let parsed: Value = arguments.parse().unwrap_or_default();
    parsed[CUSTOM_INPUT].as_str().unwrap_or(arguments).into()
}
