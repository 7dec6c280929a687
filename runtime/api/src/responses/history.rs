//! Reads the instructions and the input's items as messages.

use eitri_chat::{Message, Role, ToolCall};
use serde_json::{Value, json};

use super::toolbox::{CUSTOM_INPUT, Toolbox};
use crate::fields::{Field, Read};
use crate::read::content;

pub fn read(body: &Field, toolbox: &Toolbox) -> Read<Vec<Message>> {
    let mut messages = vec![];
    if let Some(instructions) = body.get("instructions").text()?.filter(|text| !text.is_empty()) {
        messages.push(Message::new(Role::System, instructions));
    }
    let input = body.get("input");
    match input.value {
        Value::String(text) => messages.push(Message::new(Role::User, text)),
        Value::Array(_) => {
            for item in input.items()? {
                add(&item, toolbox, &mut messages)?;
            }
        }
        _ => return Err(input.error("must be a string or a list of items")),
    }
    Ok(messages)
}

/// A reply's reasoning, text and calls come as items of their own, and make one message again.
fn add(item: &Field, toolbox: &Toolbox, messages: &mut Vec<Message>) -> Read<()> {
    match item.object()?.get("type").text()? {
        None | Some("message") => {
            let role = content::role(&item.get("role"))?;
            if role == Role::Assistant {
                let text = content::text(&item.get("content"), role)?;
                reply(messages, |last| last.content.is_empty() || !last.tool_calls.is_empty()).content +=
                    &text;
            } else {
                messages.push(content::message(&item.get("content"), role)?);
            }
        }
        Some("reasoning") => {
            let whole = content::text(&item.get("content"), Role::Assistant)?;
            let text =
                if whole.is_empty() { content::text(&item.get("summary"), Role::Assistant)? } else { whole };
            // An item with only encrypted content is another server's, and says nothing here.
            if !text.is_empty() {
                reply(messages, |last| last.content.is_empty() && last.tool_calls.is_empty())
                    .add_reasoning(&text);
            }
        }
        Some("function_call") => {
            let call = call(item, toolbox, content::arguments(&item.value["arguments"]))?;
            reply(messages, |_| true).tool_calls.push(call);
        }
        Some("custom_tool_call") => {
            let call = call(item, toolbox, json!({ CUSTOM_INPUT: item.get("input").required_text()? }))?;
            reply(messages, |_| true).tool_calls.push(call);
        }
        Some("function_call_output" | "custom_tool_call_output") => {
            let tool_call_id = item.get("call_id").text()?.map(String::from);
            messages.push(Message { tool_call_id, ..content::message(&item.get("output"), Role::Tool)? });
        }
        Some(kind) => {
            return Err(item.error(format_args!(
                "has the type `{kind:.40}`, which is not supported; send messages, reasoning, calls and their outputs"
            )));
        }
    }
    Ok(())
}

/// The assistant's last message, if the item `belongs` to it, or else a new one.
fn reply(messages: &mut Vec<Message>, belongs: impl Fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && belongs(last)) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("there is a message by now")
}

fn call(item: &Field, toolbox: &Toolbox, arguments: Value) -> Read<ToolCall> {
    let name = toolbox.flat_name(item.value).ok_or_else(|| item.get("name").error("is missing"))?;
    Ok(ToolCall { id: item.get("call_id").text()?.map(String::from), name, arguments })
}
