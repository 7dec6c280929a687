//! A turn that is ready for the engine.

use std::sync::Arc;

use eitri_chat::parser::Parser;
use eitri_chat::tools::Tool;
use eitri_chat::{Cancellation, ChatEnd, Dialect, Prompt, Reasoning};
use eitri_engine::{Model, Request};

use crate::demands::Demands;
use crate::error::ApiError;
use crate::turn::{Input, ToolConfig, Turn};

/// A reply may have to wait in memory, so all its choices and their alternatives may list only this many tokens.
const MAX_LISTED_TOKENS: usize = 1 << 20;

pub struct Job {
    pub request: Request,
    pub choices: usize,
    pub(crate) ends_at_a_call: bool,
    dialect: Dialect,
    callable: Arc<[Tool]>,
}

impl Job {
    /// Renders and tokenizes the input, and builds any grammar. It does not need the engine.
    pub fn prepare(turn: Turn, model: &Model) -> Result<Self, ApiError> {
        let dialect = model.dialect();
        let needs_grammar = turn.needs_grammar(dialect);
        let thinking = requested_thinking(&turn.input);
        let mut begun = begun_reply(&turn.input);
        let (prompt, reasoning) =
            prompt(turn.input, &turn.tools, model, turn.cancellation.clone()).map_err(ApiError::of_prompt)?;
        model.check_prompt(&prompt).map_err(ApiError::of_prompt)?;
        if !ends_in_space(&prompt, model) {
            // The template may have trimmed the message.
            begun.truncate(begun.trim_end().len());
        }

        turn.cancellation.check().map_err(ApiError::of_prompt)?;
        let callable: Arc<[Tool]> = turn.tools.callable().cloned().collect();
        let demands = Demands {
            tools: &turn.tools,
            callable: &callable,
            answer: turn.answer_schema.as_ref(),
            dialect,
            // A constrained reply opens a think block of its own only if it is asked to.
            reasoning: match reasoning {
                Reasoning::Possible if thinking != Some(true) => Reasoning::Closed,
                other => other,
            },
            begun: &begun,
        };
        // Some templates open a think block whatever they are told.
        let budget = if thinking == Some(false) && begun.is_empty() { Some(0) } else { turn.thinking_budget };
        let longest = MAX_LISTED_TOKENS / (turn.choices * (1 + turn.alternatives));
        let request = Request {
            constraint: needs_grammar.then(|| demands.constraint(model, &turn.cancellation)).transpose()?,
            prompt,
            max_tokens: Some(turn.max_tokens.map_or(longest, |wanted| wanted.min(longest))),
            sampling: turn.sampling,
            logit_bias: turn.logit_bias,
            stop: turn.stop_strings,
            stop_tokens: turn.stop_tokens,
            ignore_eos: turn.ignore_eos,
            reasoning,
            thinking_budget: budget.filter(|_| reasoning != Reasoning::Closed),
            alternatives: turn.alternatives,
        };
        Ok(Self { request, choices: turn.choices, ends_at_a_call: turn.tools.is_single, dialect, callable })
    }

    pub(crate) fn parser(&self) -> Parser {
        let dialect = (!self.callable.is_empty()).then_some(self.dialect);
        Parser::new(self.request.reasoning, dialect, self.callable.clone())
    }
}

fn requested_thinking(input: &Input) -> Option<bool> {
    let Input::Messages { variables, .. } = input else { return None };
    variables.get("enable_thinking")?.as_bool()
}

/// The start of the reply that the client has written.
fn begun_reply(input: &Input) -> String {
    match input {
        Input::Messages { messages, end: ChatEnd::Continued, .. } => {
            messages.last().map(|last| last.content.clone()).unwrap_or_default()
        }
        _ => String::new(),
    }
}

fn ends_in_space(prompt: &Prompt, model: &Model) -> bool {
    let last = &prompt.tokens[prompt.tokens.len() - 1..];
    model.tokenizer.decode(last).is_ok_and(|text| text.ends_with(char::is_whitespace))
}

fn prompt(
    input: Input,
    tools: &ToolConfig,
    model: &Model,
    cancellation: Cancellation,
) -> anyhow::Result<(Prompt, Reasoning)> {
    match input {
        Input::Text(text) => Ok((model.text_prompt(&text)?, Reasoning::Closed)),
        Input::Tokens(tokens) => Ok((Prompt::raw(tokens), Reasoning::Closed)),
        messages => model.chat_prompt(tools.chat(messages, cancellation).expect("any other input is a chat")),
    }
}
