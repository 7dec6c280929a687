//! Writes a turn's events as one message, or as the events of a stream.

use serde_json::{Value, json};

use super::error_body;
use crate::blocks::{BlockKind, Blocks, Change};
use crate::event::{Ending, Event, FinishReason};
use crate::protocol::{Writer, new_id};

pub struct Reply {
    is_streamed: bool,
    /// The message as far as it has come, with its complete blocks.
    message: Value,
    blocks: Blocks,
    /// The index of the block that is open, or else of the next.
    index: usize,
    call_id: String,
}

impl Reply {
    pub fn new(model: &str, is_streamed: bool) -> Self {
        let message = json!({
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
        });
        Self { is_streamed, message, blocks: Blocks::default(), index: 0, call_id: String::new() }
    }

    fn start(&mut self, prompt_tokens: usize, cached_tokens: usize) -> Value {
        // The three counts of input add up to the prompt.
        self.message["usage"] = json!({
            "input_tokens": prompt_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": 0,
        });
        json!({ "type": "message_start", "message": self.message })
    }

    fn finish(&mut self, Ending { reason, pieces, outcome }: Ending) -> Vec<Value> {
        let mut changes = self.blocks.push(pieces);
        changes.extend(self.blocks.end());
        let mut events = self.apply(changes);
        let (stop_reason, stop_sequence) = match reason {
            FinishReason::EndOfTurn | FinishReason::Cancelled => ("end_turn", None),
            FinishReason::ToolCalls => ("tool_use", None),
            FinishReason::StopString(text) => ("stop_sequence", Some(text)),
            FinishReason::Length => ("max_tokens", None),
        };
        self.message["stop_reason"] = stop_reason.into();
        self.message["stop_sequence"] = json!(stop_sequence);
        self.message["usage"]["output_tokens"] = outcome.reply_tokens.into();
        let delta = json!({ "stop_reason": stop_reason, "stop_sequence": stop_sequence });
        events.push(json!({ "type": "message_delta", "delta": delta, "usage": self.message["usage"] }));
        events.push(json!({ "type": "message_stop" }));
        events
    }

    fn apply(&mut self, changes: Vec<Change>) -> Vec<Value> {
        let mut events = vec![];
        for change in changes {
            match change {
                Change::Opened(kind) => {
                    self.call_id = new_id("toolu_");
                    let block = self.block(&kind, None);
                    events.push(
                        json!({ "type": "content_block_start", "index": self.index, "content_block": block }),
                    );
                }
                Change::Grew(kind, text) => events.push(self.delta(match kind {
                    BlockKind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                    BlockKind::Text => json!({ "type": "text_delta", "text": text }),
                    BlockKind::Call(_) => json!({ "type": "input_json_delta", "partial_json": text }),
                })),
                Change::Closed(kind, text) => {
                    let block = self.block(&kind, Some(&text));
                    if kind == BlockKind::Reasoning {
                        events.push(
                            self.delta(json!({ "type": "signature_delta", "signature": block["signature"] })),
                        );
                    }
                    self.message["content"].as_array_mut().expect("the content is a list").push(block);
                    events.push(self.stop());
                }
                Change::Abandoned => events.push(self.stop()),
            }
        }
        events
    }

    /// A block as it opens, or else with its whole text.
    fn block(&self, kind: &BlockKind, whole: Option<&str>) -> Value {
        let text = whole.unwrap_or_default();
        match kind {
            // Some clients send reasoning back only if it is signed. Nobody checks the signature.
            BlockKind::Reasoning => {
                let signature = whole.map(|_| new_id("")).unwrap_or_default();
                json!({ "type": "thinking", "thinking": text, "signature": signature })
            }
            BlockKind::Text => json!({ "type": "text", "text": text }),
            BlockKind::Call(name) => {
                // Arguments that no JSON value can hold, such as 1e999, go as text for the tool to refuse.
                let input =
                    whole.map_or(json!({}), |text| text.parse().unwrap_or(json!({ "arguments": text })));
                json!({ "type": "tool_use", "id": self.call_id, "name": name, "input": input })
            }
        }
    }

    fn delta(&self, delta: Value) -> Value {
        json!({ "type": "content_block_delta", "index": self.index, "delta": delta })
    }

    fn stop(&mut self) -> Value {
        self.index += 1;
        json!({ "type": "content_block_stop", "index": self.index - 1 })
    }
}

impl Writer for Reply {
    fn id(&self) -> &str {
        self.message["id"].as_str().unwrap_or_default()
    }

    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn write(&mut self, _: usize, event: Event) -> Vec<Value> {
        let is_last = matches!(event, Event::Finished(_));
        let events = match event {
            Event::Started { prompt, cached_tokens } => vec![self.start(prompt.len(), cached_tokens)],
            Event::Token(_, pieces) => {
                let changes = self.blocks.push(pieces);
                self.apply(changes)
            }
            Event::Finished(ending) => self.finish(ending),
            Event::Failed(error) => vec![error_body(&error)],
        };
        if self.is_streamed {
            events
        } else if is_last {
            vec![self.message.clone()]
        } else {
            vec![]
        }
    }

    fn heartbeat(&mut self) -> Vec<Value> {
        vec![json!({ "type": "ping" })]
    }
}
