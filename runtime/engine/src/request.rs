//! What the engine is asked, and what it tells.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;
use eitri_chat::grammar::Constraint;
use eitri_chat::{Prompt, Reasoning};

use crate::sampling::Sampling;

#[derive(Clone)]
pub struct Request {
    pub prompt: Prompt,
    /// The reply also ends where the context does.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    /// Each of these numbers is added to its token's logit.
    pub logit_bias: Vec<(u32, f32)>,
    /// These end the answer, but not the reasoning before it.
    pub stop: Vec<String>,
    /// These end the reply as the model's own stop tokens do, even with `ignore_eos`.
    pub stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    pub reasoning: Reasoning,
    /// After this many tokens of reasoning, the think block is closed for the model.
    pub thinking_budget: Option<usize>,
    pub constraint: Option<Constraint>,
    /// How many of the likeliest tokens to list with each one drawn.
    pub alternatives: usize,
}

impl Request {
    pub fn new(prompt: Prompt, max_tokens: Option<usize>, sampling: Sampling) -> Self {
        Self {
            prompt,
            max_tokens,
            sampling,
            logit_bias: vec![],
            stop: vec![],
            stop_tokens: vec![],
            ignore_eos: false,
            reasoning: Reasoning::Closed,
            thinking_budget: None,
            constraint: None,
            alternatives: 0,
        }
    }

    /// Whether drawing a token takes all the logits, and not only the best.
    pub(super) fn needs_logits(&self) -> bool {
        let may_overrule_the_best =
            self.constraint.is_some() || !self.logit_bias.is_empty() || self.thinking_budget.is_some();
        self.sampling.needs_logits() || may_overrule_the_best || self.alternatives > 0
    }
}

pub struct Token {
    pub id: u32,
    /// The text that is ready by now, which may be none.
    pub text: String,
    /// This is the model's own probability, before any sampling option.
    pub log_probability: f32,
    pub alternatives: Vec<(u32, f32)>,
}

/// Receives a reply as it is made.
pub trait Listener {
    /// The request runs, and this many of its prompt's tokens need no prefill.
    fn started(&mut self, _cached_tokens: usize) {}
    /// Prefill has come to this many of the prompt's tokens, and goes on.
    fn prefilled(&mut self, _tokens: usize) {}
    /// A break makes this token the last.
    fn token(&mut self, token: Token) -> ControlFlow<()>;
    /// The engine asks between steps, and cancels the request if the listener has left.
    fn has_left(&self) -> bool;
}

impl<L: Listener + ?Sized> Listener for &mut L {
    fn started(&mut self, cached_tokens: usize) {
        L::started(self, cached_tokens);
    }

    fn prefilled(&mut self, tokens: usize) {
        L::prefilled(self, tokens);
    }

    fn token(&mut self, token: Token) -> ControlFlow<()> {
        L::token(self, token)
    }

    fn has_left(&self) -> bool {
        L::has_left(self)
    }
}

/// A request that is over, with the listener that it came with.
pub struct Ended<L> {
    pub listener: L,
    pub result: Result<Outcome>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Finish {
    /// The model ended its turn, or the listener had all that it needs.
    Complete,
    /// The reply reached the request's stop string with this index.
    StopString(usize),
    /// It reached `max_tokens` or the end of the context.
    Length,
    #[default]
    Cancelled,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    pub finish: Finish,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// Those of the cached tokens that were read from the disk.
    pub disk_tokens: usize,
    pub reply_tokens: usize,
    /// Those of the reply's tokens that are in its think block.
    pub reasoning_tokens: usize,
    /// The guesses that the model verified, and those of them that it kept.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    /// The passes over the model's weights that it took part in.
    pub prefill_steps: usize,
    pub decode_steps: usize,
    /// The images whose way through the vision tower ended in one of its turns.
    pub encoded_images: usize,
    /// How often it gave its memory to an older request.
    pub times_set_aside: usize,
    /// These three add up to its whole time, of which other requests may have had a share.
    pub waited: Duration,
    pub prefill: Duration,
    pub decode: Duration,
}

impl Outcome {
    /// Describes the counts and speeds in one line of a log.
    pub fn summary(&self) -> String {
        let Self { prompt_tokens, cached_tokens, reply_tokens, drafted_tokens, accepted_tokens, .. } = *self;
        let rate = |tokens: usize, time: Duration| match tokens {
            0 => String::new(),
            _ => format!(" at {:.1} tokens/s", tokens as f64 / time.as_secs_f64()),
        };
        // The first token of a reply comes from the prompt's last step.
        let decode = rate(reply_tokens.saturating_sub(1), self.decode);
        let prefill = rate(if reply_tokens > 0 { prompt_tokens - cached_tokens } else { 0 }, self.prefill);
        let drafts = if drafted_tokens > 0 {
            format!(" ({accepted_tokens} of {drafted_tokens} drafted were accepted)")
        } else {
            String::new()
        };
        let disk =
            if self.disk_tokens > 0 { format!(", {} from disk", self.disk_tokens) } else { String::new() };
        let images = match self.encoded_images {
            0 => String::new(),
            1 => "; 1 image encoded".into(),
            count => format!("; {count} images encoded"),
        };
        format!(
            "prompt: {prompt_tokens} tokens ({cached_tokens} cached{disk}{images}){prefill}; reply: {reply_tokens} tokens{decode}{drafts}"
        )
    }
}
