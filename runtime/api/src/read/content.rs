//! Brings a message's role, content and calls into the one shape that templates expect.

use eitri_chat::image::ImageError;
use eitri_chat::{Message, Role};
use serde_json::{Value, json};

use super::image;
use crate::error::ApiError;
use crate::fields::{Field, Read};
use crate::json;

/// Claude Code opens its system prompt with a line that starts so. It changes, which would defeat the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub fn role(field: &Field) -> Read<Role> {
    match field.text()? {
        Some("system" | "developer") => Ok(Role::System),
        Some("user") => Ok(Role::User),
        Some("assistant") => Ok(Role::Assistant),
        Some("tool" | "function") => Ok(Role::Tool),
        _ => {
            let sent = format!("it is {:.40}", field.value.to_string());
            Err(field.error("must be system, user, assistant or tool").quoting(sent))
        }
    }
}

/// Reads a string or a list of parts. A tool's result may also be any other JSON.
pub fn message(content: &Field, role: Role) -> Read<Message> {
    let mut message = Message::new(role, "");
    add(content, &mut message)?;
    Ok(message)
}

/// The same for content that has no images.
pub fn text(content: &Field, role: Role) -> Read<String> {
    let Message { content, images, .. } = message(content, role)?;
    match images.first() {
        Some(image) => Err(ApiError::about(&image.file.name, ImageError::WrongRole)),
        None => Ok(content),
    }
}

/// Reads content onto the end of a message.
pub fn add(content: &Field, message: &mut Message) -> Read<()> {
    let role = message.role;
    match content.value {
        Value::Null if role == Role::User => Err(content.error("is missing; a user message needs it")),
        Value::Null => Ok(()),
        Value::Array(parts) if role != Role::Tool || parts.iter().all(is_part) => {
            content.items()?.try_for_each(|one| add_part(&one, message))
        }
        only if only.is_string() || is_part(only) => add_part(content, message),
        result if role == Role::Tool => {
            message.content += &result.to_string();
            Ok(())
        }
        _ => Err(content.error("must be a string or a list of parts")),
    }
}

/// Whether this is a part of a message's content, rather than data that a tool returned.
fn is_part(part: &Value) -> bool {
    let is_typed = |kind: &str| {
        ["text", "image", "audio", "video"].iter().any(|medium| kind.contains(medium))
            || ["tool_reference", "document", "input_file"].contains(&kind)
            || part.get(kind).is_some()
    };
    part["type"].as_str().is_some_and(is_typed)
}

pub fn add_part(part: &Field, message: &mut Message) -> Read<()> {
    if part.value["type"].as_str().is_some_and(|kind| kind.contains("image")) {
        message.add_image(image::of_part(part));
    } else {
        message.content += &text_of(part, message.role)?;
    }
    Ok(())
}

fn text_of(part: &Field, role: Role) -> Read<String> {
    let text = match (part.value.as_str(), part.value["type"].as_str()) {
        (Some(text), _) => text,
        (_, None | Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text")) => {
            part.get("text").required_text()?
        }
        (_, Some("refusal")) => part.get("refusal").required_text()?,
        (_, Some("tool_reference")) => {
            return Ok(format!("The tool `{}` is now available.\n", part.get("tool_name").required_text()?));
        }
        (_, Some(kind)) => {
            return Err(part.error(format_args!(
                "has the type `{kind:.40}`, which is not supported; send text or an image"
            )));
        }
    };
    if role == Role::System && text.starts_with(BILLING_LINE) {
        return Ok(text.split_once('\n').map_or("", |(_, rest)| rest).into());
    }
    Ok(text.into())
}

/// Clients send back what they got, even of a call that the token limit cut. Refusing that would
/// end their conversation for good, so what is no object goes into one.
pub fn arguments(sent: &Value) -> Value {
    match json::decoded(sent) {
        object @ Value::Object(_) => object,
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        _ => json!({ "arguments": sent }),
    }
}
