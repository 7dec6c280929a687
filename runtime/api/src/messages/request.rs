//! Reads the body of a request for a message.

use eitri_chat::tools::Tool;
use eitri_chat::{Message, Role, ToolCall};
use eitri_engine::Model;

use super::deferred::Deferred;
use crate::fields::{Field, Read};
use crate::read::{self, content, tools};
use crate::turn::{ToolConfig, Turn};

pub fn read(body: &Field, model: &Model) -> Read<Turn> {
    for option in ["mcp_servers", "container"] {
        read::refuse_unless_neutral(&body.get(option), "null")?;
    }
    let mut history = vec![];
    let system = content::text(&body.get("system"), Role::System)?;
    if !system.is_empty() {
        history.push(Message::new(Role::System, &system));
    }
    let field = body.get("messages");
    if field.items()?.next().is_none() {
        return Err(field.error("needs at least one message"));
    }
    let mut deferred = Deferred::among(&body.value["tools"]);
    let deferred_names = deferred.names();
    for entry in field.items()? {
        history.extend(messages(&entry, &mut deferred)?);
    }

    // In this protocol, a last message of the assistant's is the start of its reply.
    let input = read::chat_input(body, &field, history, true)?;
    let offered = body.get("tools").items()?.filter_map(|field| tool(&field).transpose());
    let format = body.get("output_config").get("format");
    let format = if format.value.is_null() { body.get("output_format") } else { format };
    Ok(Turn {
        tools: ToolConfig { deferred: deferred_names, ..tools::config(body, offered)? },
        answer_schema: tools::answer_schema(&format)?,
        ..read::turn(body, input, None, model)?
    })
}

/// Anthropic's own tools have a type and no schema. Nothing here can run or describe those.
fn tool(field: &Field) -> Read<Option<Tool>> {
    let is_hosted = field.object()?.get("type").text()?.is_some_and(|kind| kind != "custom");
    let sent = field.value;
    if is_hosted && sent["input_schema"].is_null() {
        if sent["type"] == "function" {
            return Err(field.error("has OpenAI's shape; give it a `name` and an `input_schema`"));
        }
        return Ok(None);
    }
    let function =
        tools::in_usual_order(&sent["name"], &sent["description"], &sent["input_schema"], &sent["strict"]);
    tools::function(field, function).map(Some)
}

/// One entry holds what the other protocols have as several messages: any results, and then its own text.
fn messages(entry: &Field, deferred: &mut Deferred) -> Read<Vec<Message>> {
    let role = content::role(&entry.object()?.get("role"))?;
    let blocks = entry.get("content");
    if !blocks.value.is_array() {
        return Ok(vec![content::message(&blocks, role)?]);
    }
    let mut messages = vec![];
    let mut own = Message::new(role, "");
    for block in blocks.items()? {
        match (block.value["type"].as_str(), role) {
            (Some("tool_result"), Role::User) => messages.push(result(&block, deferred)?),
            (Some("tool_use"), Role::Assistant) => own.tool_calls.push(call(&block)?),
            (Some("thinking"), Role::Assistant) => own.add_reasoning(block.get("thinking").required_text()?),
            // Only Anthropic can read these.
            (Some("redacted_thinking"), Role::Assistant) => {}
            _ => content::add_part(&block, &mut own)?,
        }
    }
    if messages.is_empty() || !own.content.is_empty() || !own.images.is_empty() {
        if !messages.is_empty() && own.images.is_empty() && is_only_reminders(&own.content) {
            own.role = Role::System;
        }
        messages.push(own);
    }
    Ok(messages)
}

/// Where Claude Code sends no system messages, it puts its notices after a tool's result. Taken for
/// the user's words, they would make some templates rewrite the whole history.
fn is_only_reminders(text: &str) -> bool {
    const END: &str = "</system-reminder>";
    let Some(notices) = text.trim_end().strip_suffix(END) else { return false };
    notices.split(END).all(|notice| notice.trim_start().starts_with("<system-reminder>"))
}

fn call(block: &Field) -> Read<ToolCall> {
    Ok(ToolCall {
        id: block.get("id").text()?.map(String::from),
        name: block.get("name").required_text()?.into(),
        arguments: content::arguments(&block.value["input"]),
    })
}

fn result(block: &Field, deferred: &mut Deferred) -> Read<Message> {
    let content = block.get("content");
    let mut result = content::message(&content, Role::Tool)?;
    result.content += &deferred.load(content.value);
    // Templates have no mark for a failure, so one that says nothing would look like a success.
    if result.content.is_empty() && block.get("is_error").is_set()? {
        result.content += "Error";
    }
    let tool_call_id = block.get("tool_use_id").text()?.map(String::from);
    Ok(Message { tool_call_id, ..result })
}
