//! One request for a reply, in terms that belong to no protocol.

use eitri_chat::tools::Tool;
use eitri_chat::{Chat, Message};
use eitri_engine::Sampling;
use serde_json::{Map, Value};

pub struct Turn {
    pub input: Input,
    pub tools: ToolConfig,
    /// The JSON Schema that an answer must fit, unless the answer is a tool call.
    pub answer_schema: Option<Value>,
    pub sampling: Sampling,
    /// The reply also ends where the context does.
    pub max_tokens: Option<usize>,
    pub stop_strings: Vec<String>,
    pub ignore_eos: bool,
    /// How many of the likeliest tokens to list with each one drawn.
    pub alternatives: usize,
}

pub enum Input {
    /// The model continues the text. No template applies.
    Text(String),
    Tokens(Vec<u32>),
    Messages {
        messages: Vec<Message>,
        /// Further variables for the chat template, such as `enable_thinking`.
        variables: Map<String, Value>,
    },
}

#[derive(Default)]
pub struct ToolConfig {
    /// All of them go into the prompt, whatever the choice, so that the prompt stays in the cache.
    pub offered: Vec<Tool>,
    pub choice: ToolChoice,
    /// Whether the reply ends with its first call.
    pub is_single: bool,
}

#[derive(Default, PartialEq)]
pub enum ToolChoice {
    /// The model may call tools or answer.
    #[default]
    Auto,
    None,
    /// The model must call one of the tools.
    Required,
    /// The model must call this tool.
    Named(String),
}

impl ToolConfig {
    /// The tools that the choice lets the model call.
    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.offered.iter().filter(|tool| match &self.choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::None => false,
            ToolChoice::Named(name) => tool.name == *name,
        })
    }

    pub fn requires_a_call(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// What a chat template is given for these tools and `messages`.
    pub fn chat(&self, messages: Vec<Message>, variables: Map<String, Value>) -> Chat {
        let tools = self.offered.iter().map(|tool| tool.definition.clone()).collect();
        Chat { messages, tools, variables, ..Chat::default() }
    }
}
