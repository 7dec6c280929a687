//! Keeps a chat's text from spelling control tokens.

use serde_json::Value;

use crate::attachments;
use crate::image::ImageFile;
use crate::message::{Chat, Message, Role};
use crate::tokenizer::Controls;

/// A system prompt may explain the markup, the assistant writes it, and templates let a user
/// message be a tool's response that is wrapped already. Nobody writes special tokens.
///
/// It returns the chat's images, whose marks it leaves in the text.
pub fn escape(chat: &mut Chat, controls: &Controls) -> Vec<ImageFile> {
    let mut files = vec![];
    for message in &mut chat.messages {
        let keeps_markup = match message.role {
            Role::System | Role::Assistant => true,
            Role::User => message.is_wrapped_result(),
            Role::Tool => false,
        };
        attachments::mark(message, &mut files, |text| controls.escape(text, keeps_markup));
        let Message { reasoning_content, tool_calls, tool_call_id, name, .. } = message;
        for text in [reasoning_content, tool_call_id, name].into_iter().flatten() {
            controls.escape(text, keeps_markup);
        }
        for call in tool_calls {
            for text in call.id.iter_mut().chain([&mut call.name]) {
                controls.escape(text, true);
            }
            escape_value(&mut call.arguments, controls);
        }
    }
    for value in chat.tools.iter_mut().chain(chat.variables.values_mut()) {
        escape_value(value, controls);
    }
    files
}

fn escape_value(value: &mut Value, controls: &Controls) {
    match value {
        Value::String(text) => controls.escape(text, true),
        Value::Array(items) => {
            for item in items.iter_mut() {
                escape_value(item, controls);
            }
        }
        Value::Object(members) => {
            for (mut key, mut member) in std::mem::take(members) {
                controls.escape(&mut key, true);
                escape_value(&mut member, controls);
                members.insert(key, member);
            }
        }
        _ => {}
    }
}
