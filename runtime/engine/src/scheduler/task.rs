//! One request, from its arrival to its end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use eitri_chat::{Mark, Prompt, PromptImage};
use eitri_device::Program;

use crate::cache::{Symbol, symbols};
use crate::disk::Load;
use crate::draft::Cursor;
use crate::engine::State;
use crate::model::Model;
use crate::reply::Reply;
use crate::request::{Ended, Finish, Listener, Outcome, Request};

/// Drawing a token and parsing it usually takes far less, even under a grammar.
const FREE_DRAWING_TIME: Duration = Duration::from_millis(5);

/// What a request keeps even while it is set aside.
pub struct Task<L> {
    /// Requests are numbered as they arrive.
    pub number: u64,
    pub listener: L,
    /// The prompt, and then the reply so far.
    pub tokens: Vec<u32>,
    pub marks: Vec<Mark>,
    pub images: Vec<PromptImage>,
    pub reply: Reply,
    pub cursor: Cursor,
    pub outcome: Outcome,
    /// Whether its listener has been told of its start.
    pub has_started: bool,
    pub failure: Option<Error>,
    /// The time for which its draws have kept the other replies waiting, and which those have yet to get back.
    pub owed: Duration,
    pub phase: Phase,
    phase_started: Instant,
}

/// The parts of a request's time that its outcome tells apart.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Queue,
    Prefill,
    Decode,
}

/// A request that has a lease.
pub struct Running<L> {
    pub task: Task<L>,
    pub state: State,
    /// What it has yet to read from the disk, before its prefill.
    pub load: Option<Load>,
    /// The tokens that came from the cache.
    pub resumed_at: usize,
    /// A waiting request will start once prefill has come to this many tokens.
    pub awaited: Option<usize>,
    /// The number of the last decoding step that it was in.
    pub last_step: u64,
}

impl<L: Listener> Task<L> {
    /// A request that cannot run has ended already.
    pub fn new(
        number: u64,
        model: &Arc<Model>,
        request: Request,
        listener: L,
    ) -> Result<Self, Box<Ended<L>>> {
        let Prompt { tokens, marks, images } = request.prompt.clone();
        let reply = match Reply::new(model.clone(), request) {
            Ok(reply) => reply,
            Err(error) => return Err(Box::new(Ended { listener, result: Err(error) })),
        };
        Ok(Self {
            number,
            listener,
            outcome: Outcome { prompt_tokens: tokens.len(), ..Outcome::default() },
            tokens,
            marks,
            images,
            reply,
            cursor: Cursor::default(),
            has_started: false,
            failure: None,
            owed: Duration::ZERO,
            phase: Phase::Queue,
            phase_started: Instant::now(),
        })
    }

    /// The tokens that must have run before it can decode. The last token of a reply is the root of its next
    /// tree, and runs with that.
    pub fn prefill_end(&self) -> usize {
        self.tokens.len() - usize::from(self.phase == Phase::Decode)
    }

    /// The tokens that it may find in the cache. The last one must run, since its logits are needed.
    pub fn reusable(&self) -> Vec<Symbol> {
        self.symbols(self.tokens.len() - 1)
    }

    /// What the cache knows its first `len` tokens by.
    pub fn symbols(&self, len: usize) -> Vec<Symbol> {
        symbols(&self.tokens[..len], &self.images)
    }

    /// Starts a later phase. Any other changes nothing, so time that is spent set aside counts as its phase's.
    pub fn enter(&mut self, phase: Phase) {
        if phase > self.phase {
            self.end_phase();
            self.phase = phase;
        }
    }

    fn end_phase(&mut self) {
        let time = std::mem::replace(&mut self.phase_started, Instant::now()).elapsed();
        match self.phase {
            Phase::Queue => self.outcome.waited = time,
            Phase::Prefill => self.outcome.prefill = time,
            Phase::Decode => self.outcome.decode = time,
        }
    }

    /// Draws the token after one of the last step's picked rows. If that fails, so does this request alone.
    pub fn draw(&mut self, program: &Program, row: usize) {
        let started = Instant::now();
        match self.reply.draw(program, row, &mut self.listener) {
            Ok(token) => self.tokens.push(token),
            Err(error) => self.failure = Some(error),
        }
        self.owed += started.elapsed().saturating_sub(FREE_DRAWING_TIME);
    }

    pub fn is_over(&self) -> bool {
        self.reply.finish.is_some() || self.failure.is_some()
    }

    pub fn fail(self, error: Error) -> Ended<L> {
        Ended { listener: self.listener, result: Err(error) }
    }

    /// It also gives back the tokens, for the cache.
    pub fn end(mut self) -> (Ended<L>, Vec<u32>) {
        self.end_phase();
        let outcome = Outcome {
            finish: self.reply.finish.unwrap_or(Finish::Cancelled),
            reply_tokens: self.tokens.len() - self.outcome.prompt_tokens,
            reasoning_tokens: self.reply.reasoning_tokens,
            ..self.outcome
        };
        (Ended { listener: self.listener, result: self.failure.map_or(Ok(outcome), Err) }, self.tokens)
    }
}

impl<L: Listener> Running<L> {
    /// The tokens that prefill has yet to run.
    pub fn lacking(&self) -> usize {
        self.task.prefill_end() - self.state.lease.len
    }

    pub fn is_decoding(&self) -> bool {
        self.lacking() == 0
    }
}
