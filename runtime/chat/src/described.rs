//! Tools, calls and results as plain text in Hermes' manner, for a template that has no words for them.

use anyhow::Result;
use serde_json::{Value, json};

use crate::markup::{CALL, END_CALL, END_RESPONSE, RESPONSE};
use crate::message::{Message, Role};
use crate::template::python_json;

const BEFORE_TOOLS: &str = "You can call functions to help with the user's request. These are the functions:";
const AFTER_TOOLS: &str = "\
To call a function, write its name and its arguments as a JSON object between tool_call tags:
<tool_call>
{\"name\": <function name>, \"arguments\": <arguments as a JSON object>}
</tool_call>
Write one such block for each call. If no function fits the request, answer in plain text.";

/// Adds the tools to the chat's first system message, or makes one for them.
pub fn describe_tools(tools: &[Value], messages: &mut Vec<Message>) -> Result<()> {
    let lines = tools.iter().map(python_json).collect::<Result<Vec<_>>>()?.join("\n");
    if messages.first().is_none_or(|first| first.role != Role::System) {
        messages.insert(0, Message::new(Role::System, ""));
    }
    messages[0].append_paragraph(&format!("{BEFORE_TOOLS}\n<tools>\n{lines}\n</tools>\n\n{AFTER_TOOLS}"));
    Ok(())
}

/// Calls become part of the assistant's text, and each run of results becomes one message of the user's.
pub fn write_calls_as_text(messages: Vec<Message>) -> Result<Vec<Message>> {
    let mut plain = vec![];
    for run in messages.chunk_by(|one, next| one.role == Role::Tool && next.role == Role::Tool) {
        if run[0].role == Role::Tool {
            let wrap = |result: &Message| format!("{RESPONSE}\n{}\n{END_RESPONSE}", result.content);
            plain.push(Message::new(Role::User, &run.iter().map(wrap).collect::<Vec<_>>().join("\n")));
            continue;
        }
        let mut message = run[0].clone();
        for call in std::mem::take(&mut message.tool_calls) {
            let object = python_json(&json!({ "name": call.name, "arguments": call.arguments }))?;
            let line_end = if message.content.is_empty() { "" } else { "\n" };
            message.content += &format!("{line_end}{CALL}\n{object}\n{END_CALL}");
        }
        plain.push(message);
    }
    Ok(plain)
}
