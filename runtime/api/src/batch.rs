//! Runs jobs side by side, and parses each reply as it comes.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use eitri_chat::parser::{Parser, Piece};
use eitri_engine::{Ended, Engine, Finish, Forest, Listener, Outcome, Scheduler, Token};

use crate::error::ApiError;
use crate::event::{Client, Ending, Event, FinishReason};
use crate::job::Job;

pub struct Batch<'e, C: Client> {
    pub scheduler: Scheduler<'e, Parsing<C>>,
}

/// A client has been told of its reply's start and of each token. Whoever runs the batch tells it the result,
/// and may first do its own accounts.
pub struct Answered<C> {
    pub client: C,
    pub result: Result<Ending, ApiError>,
}

impl<'e, C: Client> Batch<'e, C> {
    pub fn new(engine: &'e mut Engine) -> Self {
        Self { scheduler: Scheduler::new(engine) }
    }

    /// Each of the job's choices is a request of its own, with the client that `client_of` gives for its index.
    pub fn submit(&mut self, job: &Job, mut client_of: impl FnMut(usize) -> C) {
        for choice in 0..job.choices {
            let mut request = job.request.clone();
            request.sampling.seed = request.sampling.seed.wrapping_add(choice as u64);
            let parsing = Parsing {
                prompt: request.prompt.tokens.clone(),
                stop_strings: request.stop.clone(),
                parser: job.parser(),
                ends_at_a_call: job.ends_at_a_call,
                has_call: false,
                client: client_of(choice),
            };
            self.scheduler.submit(request, parsing);
        }
    }

    /// Runs one tick of the scheduler, and gives back the replies that have ended.
    pub fn tick(&mut self) -> (Option<Forest>, Vec<Answered<C>>) {
        let tick = self.scheduler.tick();
        (tick.forest, tick.ended.into_iter().map(Answered::of).collect())
    }
}

impl<C> Answered<C> {
    fn of(Ended { listener, result }: Ended<Parsing<C>>) -> Self {
        let Parsing { parser, has_call, stop_strings, client, .. } = listener;
        let result = result.map_err(ApiError::of_engine).and_then(|outcome| {
            // The engine's thread must outlive a bug here, as it does one within a tick.
            catch_unwind(AssertUnwindSafe(|| ending(outcome, parser, has_call, &stop_strings))).map_err(
                |_| ApiError::internal("reading the reply hit a bug; please report the server's log"),
            )
        });
        Self { client, result }
    }
}

fn ending(outcome: Outcome, parser: Parser, has_call: bool, stop_strings: &[String]) -> Ending {
    let is_cut = matches!(outcome.finish, Finish::Length | Finish::Cancelled);
    let pieces = parser.finish(is_cut);
    let has_call = has_call || pieces.contains(&Piece::CallComplete);
    let reason = match outcome.finish {
        Finish::Complete | Finish::StopString(_) if has_call => FinishReason::ToolCalls,
        Finish::Complete => FinishReason::EndOfTurn,
        Finish::StopString(index) => FinishReason::StopString(stop_strings[index].clone()),
        Finish::Length => FinishReason::Length,
        Finish::Cancelled => FinishReason::Cancelled,
    };
    Ending { reason, pieces, outcome }
}

/// This listener stands between the engine and the client, and parses the reply on its way.
pub struct Parsing<C> {
    prompt: Vec<u32>,
    stop_strings: Vec<String>,
    parser: Parser,
    ends_at_a_call: bool,
    has_call: bool,
    client: C,
}

impl<C: Client> Listener for Parsing<C> {
    fn started(&mut self, cached_tokens: usize) {
        self.client.tell(Event::Started { prompt: std::mem::take(&mut self.prompt), cached_tokens });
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
