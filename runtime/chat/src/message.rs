//! A conversation. These types serialise to the shapes that transformers gives a chat template.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// Each tool's definition, as `Tool::definition` has it.
    pub tools: Vec<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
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
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: &str) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning_content: None,
            tool_calls: vec![],
            tool_call_id: None,
            name: None,
        }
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
