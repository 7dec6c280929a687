//! One request for a reply, in terms that belong to no protocol.

use std::collections::HashSet;

use eitri_chat::tools::Tool;
use eitri_chat::{Cancellation, Chat, ChatEnd, Dialect, Message};
use eitri_engine::{Model, Sampling};
use serde_json::{Map, Value};

pub struct Turn {
    pub input: Input,
    pub tools: ToolConfig,
    pub answer_schema: Option<AnswerSchema>,
    pub sampling: Sampling,
    pub logit_bias: Vec<(u32, f32)>,
    /// The reply also ends where the context does.
    pub max_tokens: Option<usize>,
    /// The most tokens of reasoning.
    pub thinking_budget: Option<usize>,
    pub stop_strings: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    /// How many of the likeliest tokens to list with each one drawn.
    pub alternatives: usize,
    /// How many replies to give. Each has the seed after the last one's.
    pub choices: usize,
    /// It ends the work of preparing the turn.
    pub cancellation: Cancellation,
}

/// The JSON Schema that an answer must fit, unless the answer is a tool call.
pub struct AnswerSchema {
    pub schema: Value,
    pub is_strict: bool,
    /// The request's field, for a refusal to name.
    pub field: String,
}

pub enum Input {
    /// The model continues the text. No template applies.
    Text(String),
    Tokens(Vec<u32>),
    Messages {
        messages: Vec<Message>,
        /// Further variables for the chat template, such as `enable_thinking`.
        variables: Map<String, Value>,
        end: ChatEnd,
    },
}

#[derive(Default)]
pub struct ToolConfig {
    /// They go into the prompt whatever the choice, so that the prompt stays in the cache.
    pub offered: Vec<Tool>,
    /// The names of those that the template is not given, since the history shows them once they are needed.
    pub deferred: HashSet<String>,
    pub choice: ToolChoice,
    /// The names of the only tools that may be called.
    pub allowed: Option<HashSet<String>>,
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
}

impl Turn {
    /// A turn without tools, limits or other options.
    pub fn new(input: Input, sampling: Sampling) -> Self {
        Self {
            input,
            tools: ToolConfig::default(),
            answer_schema: None,
            sampling,
            logit_bias: vec![],
            max_tokens: None,
            thinking_budget: None,
            stop_strings: vec![],
            stop_tokens: vec![],
            ignore_eos: false,
            alternatives: 0,
            choices: 1,
            cancellation: Cancellation::default(),
        }
    }

    /// Decoding images and building a grammar can each take seconds.
    pub fn may_be_slow_to_prepare(&self, model: &Model) -> bool {
        let has_images = match &self.input {
            Input::Messages { messages, .. } => messages.iter().any(|message| !message.images.is_empty()),
            Input::Text(_) | Input::Tokens(_) => false,
        };
        has_images || self.needs_grammar(model.dialect())
    }

    /// A grammar costs time for each token, so a reply gets one only if it needs one.
    pub(crate) fn needs_grammar(&self, dialect: Dialect) -> bool {
        // A model that was not trained on the dialect needs holding to it.
        let is_held = |tool: &Tool| tool.is_strict || dialect == Dialect::Described;
        self.answer_schema.is_some()
            || self.tools.choice == ToolChoice::Required
            || self.tools.callable().count() < self.tools.offered.len()
            || self.tools.callable().any(is_held)
    }
}

impl ToolConfig {
    /// The tools that the choice lets the model call.
    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        let is_allowed = |tool: &&Tool| self.allowed.as_ref().is_none_or(|names| names.contains(&tool.name));
        self.offered.iter().filter(is_allowed).filter(|_| self.choice != ToolChoice::None)
    }

    /// The chat that a template is given for these tools, if the input is one.
    pub fn chat(&self, input: Input, cancellation: Cancellation) -> Option<Chat> {
        let Input::Messages { messages, variables, end } = input else { return None };
        let shown = self.offered.iter().filter(|tool| !self.deferred.contains(&tool.name));
        let tools = shown.map(|tool| tool.definition.clone()).collect();
        Some(Chat { messages, tools, variables, end, cancellation })
    }
}
