//! Reads a chat's messages.

use eitri_chat::{Message, ToolCall};
use serde_json::json;

use crate::fields::{Field, Read};
use crate::read::{content, image};

pub fn message(message: Field) -> Read<Message> {
    let role = content::role(&message.object()?.get("role"))?;
    let audio = message.get("audio");
    if !audio.value.is_null() && *audio.value != json!([]) {
        return Err(audio.error("is not supported; send text"));
    }
    // Ollama's clients list images beside the content.
    let mut body = Message::new(role, "");
    for item in message.get("images").items()? {
        body.add_image(image::of_text(&item, item.required_text()?));
    }
    content::add(&message.get("content"), &mut body)?;
    let text = |keys: &[&str]| Ok(message.first_of(keys).text()?.map(String::from));
    let older_call = Some(message.get("function_call")).filter(|call| !call.value.is_null());
    Ok(Message {
        reasoning_content: text(&["reasoning_content", "reasoning"])?.filter(|text| !text.is_empty()),
        tool_calls: message.get("tool_calls").items()?.chain(older_call).map(call).collect::<Read<_>>()?,
        tool_call_id: text(&["tool_call_id"])?,
        name: text(&["name"])?,
        ..body
    })
}

fn call(call: Field) -> Read<ToolCall> {
    let function =
        if call.object()?.value["function"].is_object() { call.get("function") } else { call.clone() };
    Ok(ToolCall {
        id: call.get("id").text()?.map(String::from),
        name: function.get("name").required_text()?.into(),
        arguments: content::arguments(&function.value["arguments"]),
    })
}
