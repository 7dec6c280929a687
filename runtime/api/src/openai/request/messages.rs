//! Brings a chat's messages into the one shape that templates expect.

use eitri_chat::{Message, Role, ToolCall};
use serde_json::{Value, json};

use crate::fields::{self, Field, Read};

pub fn message(message: Field) -> Read<Message> {
    let role = message.object()?.get("role");
    let role = match role.text()? {
        Some("system" | "developer") => Role::System,
        Some("user") => Role::User,
        Some("assistant") => Role::Assistant,
        Some("tool" | "function") => Role::Tool,
        _ => {
            return Err(role.error(format_args!(
                "is {:.40}; use system, user, assistant or tool",
                role.value.to_string()
            )));
        }
    };
    let content = message.get("content");
    let media = message.first_of(&["images", "audio"]);
    if !media.value.is_null() && *media.value != json!([]) {
        return Err(media.error("is not supported; send text"));
    }
    let content = match content.value {
        Value::String(text) => text.clone(),
        Value::Null if role == Role::User => return Err(content.error("is missing; a user message needs it")),
        Value::Null => String::new(),
        Value::Array(parts) if role != Role::Tool || parts.iter().all(is_part) => {
            content.items()?.map(text_of).collect::<Read<_>>()?
        }
        part @ Value::Object(_) if is_part(part) => text_of(content)?.into(),
        result if role == Role::Tool => result.to_string(),
        _ => return Err(content.error("must be a string or a list of parts")),
    };
    let text = |keys: &[&str]| Ok(message.first_of(keys).text()?.map(String::from));
    let older_call = Some(message.get("function_call")).filter(|call| !call.value.is_null());
    Ok(Message {
        role,
        content,
        reasoning_content: text(&["reasoning_content", "reasoning"])?.filter(|text| !text.is_empty()),
        tool_calls: message.get("tool_calls").items()?.chain(older_call).map(call).collect::<Read<_>>()?,
        tool_call_id: text(&["tool_call_id"])?,
        name: text(&["name"])?,
    })
}

/// Whether this is a part of a message's content, rather than data that a tool returned.
fn is_part(part: &Value) -> bool {
    let is_typed = |kind: &str| {
        ["text", "image", "audio", "video"].iter().any(|medium| kind.contains(medium))
            || part.get(kind).is_some()
    };
    part["type"].as_str().is_some_and(is_typed)
}

fn text_of<'a>(part: Field<'a>) -> Read<&'a str> {
    let text = match (part.value.as_str(), part.value["type"].as_str()) {
        (Some(text), _) => return Ok(text),
        (_, None | Some("text" | "input_text" | "output_text")) => part.get("text"),
        (_, Some("refusal")) => part.get("refusal"),
        (_, Some(kind)) => {
            return Err(
                part.error(format_args!("has the type `{kind:.40}`, which is not supported; send text"))
            );
        }
    };
    text.text()?.ok_or_else(|| text.error("is missing"))
}

fn call(call: Field) -> Read<ToolCall> {
    let function =
        if call.object()?.value["function"].is_object() { call.get("function") } else { call.clone() };
    let name = function.get("name");
    let name = name.text()?.ok_or_else(|| name.error("is missing"))?;
    let id = call.get("id").text()?.map(String::from);
    Ok(ToolCall { id, name: name.into(), arguments: arguments(&function.value["arguments"]) })
}

/// Clients send back what they got, even of a call that the token limit cut. Refusing that would
/// end their conversation for good, so what is no object goes into one.
fn arguments(sent: &Value) -> Value {
    let decode = |value: &Value| fields::parse(value.as_str()?.as_bytes()).ok();
    let mut layers = std::iter::successors(Some(sent.clone()), decode);
    let found = layers.find_map(|value| match value {
        Value::Object(_) => Some(value),
        Value::Null => Some(json!({})),
        _ => value.as_str().filter(|text| text.trim().is_empty()).map(|_| json!({})),
    });
    found.unwrap_or_else(|| json!({ "arguments": sent }))
}
