//! A turn that is ready for the engine, and its run, in which the reply is parsed as it comes.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use eitri_chat::parser::{Parser, Piece};
use eitri_chat::tools::Tool;
use eitri_chat::{ChatEnd, Dialect, Prompt, Reasoning};
use eitri_engine::{Engine, Finish, Listener, Model, Request, Token};

use crate::demands::Demands;
use crate::error::ApiError;
use crate::event::{Client, Ending, Event, FinishReason};
use crate::turn::{Input, ToolConfig, Turn};

pub struct Job {
    pub request: Request,
    parser: Parser,
    ends_at_a_call: bool,
}

impl Job {
    /// Renders and tokenizes the input, and builds any grammar. It does not need the engine.
    pub fn prepare(turn: Turn, model: &Model) -> Result<Self, ApiError> {
        let thinking = requested_thinking(&turn.input);
        let mut begun = begun_reply(&turn.input);
        let (prompt, reasoning) = prompt(turn.input, &turn.tools, model).map_err(ApiError::of_prompt)?;
        model.check_prompt(&prompt.tokens).map_err(ApiError::of_prompt)?;
        if !ends_in_space(&prompt, model) {
            // The template may have trimmed the message.
            begun.truncate(begun.trim_end().len());
        }

        let dialect = model.prompter().map_or(Dialect::Described, |prompter| prompter.template.dialect);
        let callable: Vec<Tool> = turn.tools.callable().cloned().collect();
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
        let request = Request {
            constraint: demands.constraint(model)?,
            prompt,
            max_tokens: turn.max_tokens,
            sampling: turn.sampling,
            logit_bias: turn.logit_bias,
            stop: turn.stop_strings,
            stop_tokens: turn.stop_tokens,
            ignore_eos: turn.ignore_eos,
            reasoning,
            thinking_budget: budget.filter(|_| reasoning != Reasoning::Closed),
            alternatives: turn.alternatives,
        };
        let parser = Parser::new(reasoning, (!callable.is_empty()).then_some(dialect), callable);
        Ok(Self { request, parser, ends_at_a_call: turn.tools.is_single })
    }

    /// Tells the client of the start and of each token. The caller tells it the result, and may
    /// first do its own accounts.
    pub fn run(self, engine: &mut Engine, client: &mut dyn Client) -> Result<Ending, ApiError> {
        let generate = AssertUnwindSafe(|| self.generate(engine, client));
        match catch_unwind(generate) {
            Ok(ending) => ending.map_err(ApiError::of_engine),
            Err(_) => {
                engine.reset();
                Err(ApiError::internal(
                    "the engine hit a bug, and has cleared its cache; please report the server's log",
                ))
            }
        }
    }

    fn generate(self, engine: &mut Engine, client: &mut dyn Client) -> anyhow::Result<Ending> {
        let Self { request, parser, ends_at_a_call } = self;
        let mut parsing =
            Parsing { prompt: &request.prompt.tokens, parser, ends_at_a_call, has_call: false, client };
        let outcome = engine.generate(&request, &mut parsing)?;

        let is_cut = matches!(outcome.finish, Finish::Length | Finish::Cancelled);
        let pieces = parsing.parser.finish(is_cut);
        let has_call = parsing.has_call || pieces.contains(&Piece::CallComplete);
        let reason = match outcome.finish {
            Finish::Complete | Finish::StopString(_) if has_call => FinishReason::ToolCalls,
            Finish::Complete => FinishReason::EndOfTurn,
            Finish::StopString(index) => FinishReason::StopString(request.stop[index].clone()),
            Finish::Length => FinishReason::Length,
            Finish::Cancelled => FinishReason::Cancelled,
        };
        Ok(Ending { reason, pieces, outcome })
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

fn prompt(input: Input, tools: &ToolConfig, model: &Model) -> anyhow::Result<(Prompt, Reasoning)> {
    match input {
        Input::Text(text) => Ok((model.text_prompt(&text)?, Reasoning::Closed)),
        Input::Tokens(tokens) => Ok((Prompt::raw(tokens), Reasoning::Closed)),
        messages => model.chat_prompt(tools.chat(messages).expect("any other input is a chat")),
    }
}

/// This listener stands between the engine and the client, and parses the reply on its way.
struct Parsing<'a> {
    prompt: &'a [u32],
    parser: Parser,
    ends_at_a_call: bool,
    has_call: bool,
    client: &'a mut dyn Client,
}

impl Listener for Parsing<'_> {
    fn started(&mut self, cached_tokens: usize) {
        self.client.tell(Event::Started { prompt: self.prompt.into(), cached_tokens });
    }

    fn prefilled(&mut self, tokens: usize) {
        self.client.prefilled(tokens);
    }

    fn token(&mut self, token: Token) -> ControlFlow<()> {
        let pieces = self.parser.push(&token.text);
        self.has_call |= pieces.contains(&Piece::CallComplete);
        self.client.tell(Event::Token(token, pieces));
        if self.has_call && self.ends_at_a_call { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn has_left(&self) -> bool {
        self.client.has_left()
    }
}
