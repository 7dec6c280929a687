//! One request on the engine, with its reply parsed as it comes.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

use super::error::ApiError;
use crate::engine::{Engine, Finish, Listener, Outcome, Request, Token};
use crate::output::{Parser, Piece};

pub struct Job {
    pub request: Request,
    pub parser: Parser,
    pub ends_at_a_call: bool,
}

pub enum Event {
    Token(Token, Vec<Piece>),
    Done(Ending),
    Failed(ApiError),
}

pub struct Ending {
    pub outcome: Outcome,
    pub pieces: Vec<Piece>,
    pub reason: &'static str,
}

/// Whoever waits for a reply.
pub trait Client {
    fn tell(&mut self, event: Event);
    fn has_left(&self) -> bool;
}

impl Job {
    /// It tells the client each token, and leaves the last event to the caller.
    pub fn run(self, engine: &mut Engine, client: &mut dyn Client) -> Result<Ending> {
        let Self { request, parser, ends_at_a_call } = self;
        let mut parsing = Parsing { parser, ends_at_a_call, has_call: false, client };
        let generate = AssertUnwindSafe(|| {
            let outcome = engine.generate(&request, &mut parsing)?;
            let pieces = parsing.parser.finish(matches!(outcome.finish, Finish::Length | Finish::Cancelled));
            let reason = match outcome.finish {
                Finish::Complete | Finish::StopString(_)
                    if parsing.has_call || pieces.contains(&Piece::CallComplete) =>
                {
                    "tool_calls"
                }
                Finish::Complete | Finish::StopString(_) => "stop",
                Finish::Length => "length",
                Finish::Cancelled => "cancelled",
            };
            Ok(Ending { outcome, pieces, reason })
        });
        catch_unwind(generate).unwrap_or_else(|_| {
            engine.reset();
            Err(anyhow!("the engine hit a bug, and has cleared its cache; please report the server's log"))
        })
    }
}

struct Parsing<'a> {
    parser: Parser,
    ends_at_a_call: bool,
    has_call: bool,
    client: &'a mut dyn Client,
}

impl Listener for Parsing<'_> {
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
