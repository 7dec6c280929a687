//! What happens to a turn: it starts, its tokens come, and then it finishes or fails.

use eitri_chat::parser::Piece;
use eitri_engine::{Outcome, Token};

use crate::error::ApiError;

pub enum Event {
    /// The turn runs. Prefill has not begun, and will skip the cached tokens.
    Started {
        prompt: Vec<u32>,
        cached_tokens: usize,
    },
    /// A token was drawn, and these pieces of the reply have become certain.
    Token(Token, Vec<Piece>),
    Finished(Ending),
    Failed(ApiError),
}

pub struct Ending {
    pub reason: FinishReason,
    /// The pieces that were held back until the reply's end.
    pub pieces: Vec<Piece>,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FinishReason {
    /// The model ended its turn with an answer.
    EndOfTurn,
    /// The reply has at least one complete call, and no limit cut it.
    ToolCalls,
    /// The reply reached this stop string, which is not part of it.
    StopString(String),
    /// The reply reached its most tokens, or the end of the context.
    Length,
    Cancelled,
}

/// Whoever waits for a reply.
pub trait Client {
    fn tell(&mut self, event: Event);

    /// Prefill has come to this many of the prompt's tokens, and goes on.
    fn prefilled(&mut self, _tokens: usize) {}

    /// A turn whose client has left is cancelled after the step that is running.
    fn has_left(&self) -> bool;
}
