//! A conversation. These types serialise to the shapes that transformers gives a chat template.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::attachments;
use crate::cancellation::Cancellation;
use crate::image::ImageFile;
use crate::markup::{END_RESPONSE, RESPONSE};

#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// Each tool's definition, as `Tool::definition` has it.
    pub tools: Vec<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    pub end: ChatEnd,
    pub cancellation: Cancellation,
}

/// What follows a chat's last message in its prompt.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ChatEnd {
    /// A turn of the assistant's opens.
    #[default]
    NewTurn,
    /// The last message is left unfinished, for the model to go on with.
    Continued,
    /// The last message is closed, and nothing opens.
    Closed,
}

impl Chat {
    pub fn of(messages: &[Message]) -> Self {
        Self { messages: messages.into(), ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
    /// The message is what a tool returned.
    Tool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    pub role: Role,
    #[serde(serialize_with = "as_text_or_parts")]
    pub content: String,
    #[serde(skip)]
    pub images: Vec<Attachment>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// An image, after so many bytes of its message's content.
#[derive(Clone, Debug)]
pub struct Attachment {
    pub at: usize,
    pub file: ImageFile,
}

fn as_text_or_parts<S: Serializer>(content: &str, serializer: S) -> Result<S::Ok, S::Error> {
    match attachments::parts(content) {
        Some(parts) => parts.serialize(serializer),
        None => content.serialize(serializer),
    }
}

impl Message {
    pub fn new(role: Role, content: &str) -> Self {
        Self {
            role,
            content: content.into(),
            images: vec![],
            reasoning_content: None,
            tool_calls: vec![],
            tool_call_id: None,
            name: None,
        }
    }

    /// A user's message that shows some images before its text.
    pub fn question(images: &[ImageFile], text: &str) -> Self {
        let images = images.iter().map(|file| Attachment { at: 0, file: file.clone() }).collect();
        Self { images, ..Self::new(Role::User, text) }
    }

    /// It comes after the content so far.
    pub fn add_image(&mut self, file: ImageFile) {
        self.images.push(Attachment { at: self.content.len(), file });
    }

    pub fn add_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            self.reasoning_content.get_or_insert_default().push_str(text);
        }
    }

    /// Some clients send a tool's result as a user's message, in the template's own markup.
    pub(crate) fn is_wrapped_result(&self) -> bool {
        self.content.trim().starts_with(RESPONSE) && self.content.trim().ends_with(END_RESPONSE)
    }

    pub(crate) fn append_paragraph(&mut self, text: &str) {
        if !self.content.is_empty() && !text.is_empty() {
            self.content += "\n\n";
        }
        self.content += text;
    }
}

/// A call that the assistant made earlier in the conversation.
#[derive(Clone, Debug)]
pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    /// Templates expect an object here, and not the text of one.
    pub arguments: Value,
}

impl Serialize for ToolCall {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut call =
            json!({ "type": "function", "function": { "name": self.name, "arguments": self.arguments } });
        if let Some(id) = &self.id {
            call["id"] = id.as_str().into();
        }
        call.serialize(serializer)
    }
}
