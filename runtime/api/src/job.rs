//! A turn that is ready for the engine, and its run, in which the reply is parsed as it comes.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use eitri_chat::grammar::{Calls, Constraint, Shape};
use eitri_chat::parser::{Parser, Piece};
use eitri_chat::schema::Schema;
use eitri_chat::tools::Tool;
use eitri_chat::{Dialect, Prompt, PromptError, Reasoning};
use eitri_engine::{Engine, Finish, Listener, Model, Request, Token};

use crate::error::{ApiError, ErrorKind};
use crate::event::{Client, Ending, Event, FinishReason};
use crate::turn::{Input, ToolConfig, Turn};

pub struct Job {
    pub request: Request,
    parser: Parser,
    ends_at_a_call: bool,
}

/// Why a model cannot take a turn. A protocol blames its own field for each.
#[derive(Debug)]
pub enum TurnError {
    /// The input makes no prompt that the model takes.
    Prompt(ApiError),
    /// No grammar can enforce the tools' schemas.
    ToolSchemas(anyhow::Error),
    /// No grammar can enforce the answer's schema.
    AnswerSchema(anyhow::Error),
}

impl TurnError {
    fn of_prompt(error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        let kind = match error.downcast_ref() {
            Some(PromptError::TooLong { .. }) => ErrorKind::ContextExceeded,
            _ => ErrorKind::Invalid,
        };
        Self::Prompt(ApiError::new(kind, error))
    }
}

impl Job {
    /// Renders and tokenizes the input, and builds any grammar. It does not need the engine.
    pub fn prepare(turn: Turn, model: &Model) -> Result<Self, TurnError> {
        let Turn {
            input,
            tools,
            answer_schema,
            sampling,
            max_tokens,
            stop_strings,
            ignore_eos,
            alternatives,
        } = turn;
        let callable: Vec<Tool> = tools.callable().cloned().collect();
        let dialect = dialect(&tools, model)?.filter(|_| !callable.is_empty());
        let (prompt, reasoning) = prompt(input, &tools, model).map_err(TurnError::of_prompt)?;
        model.check_prompt(&prompt.tokens).map_err(TurnError::of_prompt)?;

        let calls = dialect.map(|_| Calls {
            tools: &callable,
            is_required: tools.requires_a_call(),
            is_single: tools.is_single,
        });
        let answer = answer_schema.as_ref().map(Schema::exact);
        let shape = Shape {
            reasoning,
            answer: answer.as_ref(),
            dialect: dialect.unwrap_or(Dialect::HermesJson),
            calls,
        };
        let constraint = constraint(&shape, &tools, model)?;
        Ok(Self {
            request: Request {
                prompt,
                max_tokens,
                sampling,
                stop: stop_strings,
                logit_bias: vec![],
                stop_tokens: vec![],
                ignore_eos,
                reasoning,
                thinking_budget: None,
                constraint,
                alternatives,
            },
            parser: Parser::new(reasoning, dialect, callable),
            ends_at_a_call: tools.is_single,
        })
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

/// The dialect of the model's calls, if any tool is offered.
fn dialect(tools: &ToolConfig, model: &Model) -> Result<Option<Dialect>, TurnError> {
    if tools.offered.is_empty() {
        return Ok(None);
    }
    let prompter = model.prompter().map_err(TurnError::of_prompt)?;
    Ok(Some(prompter.template.dialect))
}

fn prompt(input: Input, tools: &ToolConfig, model: &Model) -> anyhow::Result<(Prompt, Reasoning)> {
    match input {
        Input::Text(text) => Ok((model.text_prompt(&text)?, Reasoning::Closed)),
        Input::Tokens(tokens) => Ok((Prompt::raw(tokens), Reasoning::Closed)),
        Input::Messages { messages, variables } => model.chat_prompt(tools.chat(messages, variables)),
    }
}

/// A grammar costs time for each token, so a reply gets one only if the turn demands something of it.
fn constraint(shape: &Shape, tools: &ToolConfig, model: &Model) -> Result<Option<Constraint>, TurnError> {
    let forbids_calls = shape.calls.is_none() && !tools.offered.is_empty();
    let is_strict = tools.callable().any(|tool| tool.is_strict);
    if shape.answer.is_none() && !tools.requires_a_call() && !forbids_calls && !is_strict {
        return Ok(None);
    }
    match model.grammars().and_then(|grammars| Ok(grammars.constraint(shape)?)) {
        Ok(constraint) => Ok(Some(constraint)),
        Err(error) if shape.answer.is_some() && !tools.requires_a_call() => {
            Err(TurnError::AnswerSchema(error))
        }
        Err(error) => Err(TurnError::ToolSchemas(error)),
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
