//! Generates replies, one at a time, reusing what the last request shares with the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use eitri_ir::STEP;
use eitri_ir::step::{PAGE_TOKENS, Step, Top};

use crate::device::{Capacity, Device, Program, Sequence};
use crate::model::Model;
use crate::sampling::{Sampler, Sampling};
use crate::text::{Decoder, StopStrings};

/// The results of an entry point.
const LOGITS: usize = 1;
const TOP: usize = 2;
/// The slots of recurrent state.
const LIVE: usize = 0;
const SNAPSHOT: usize = 1;

pub struct Request {
    pub prompt: Vec<u32>,
    /// The reply also ends where the context does.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
}

/// Receives a reply as it is made.
pub trait Listener {
    /// Called once for each token, with the text that is ready by then.
    fn token(&mut self, token: u32, text: String);
    /// Asked between steps.
    fn has_left(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Stop,
    Length,
    Cancelled,
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub finish: Finish,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub reply_tokens: usize,
    pub prefill: Duration,
    pub decode: Duration,
}

impl Outcome {
    /// Counts and speeds, for people.
    pub fn summary(&self) -> String {
        let Self { prompt_tokens, cached_tokens, reply_tokens, .. } = *self;
        let rate = |tokens: usize, time: Duration| match tokens {
            0 => String::new(),
            _ => format!(" at {:.1} tokens/s", tokens as f64 / time.as_secs_f64()),
        };
        // The first token of a reply comes from the prompt's last step.
        let decode = rate(reply_tokens.saturating_sub(1), self.decode);
        let prefill = rate(if reply_tokens > 0 { prompt_tokens - cached_tokens } else { 0 }, self.prefill);
        format!(
            "prompt: {prompt_tokens} tokens ({cached_tokens} cached){prefill}; reply: {reply_tokens} tokens{decode}"
        )
    }
}

pub struct Engine {
    model: Arc<Model>,
    program: Program,
    pages: Vec<u32>,
    step: Step,
    /// The tokens that the live state holds.
    history: Vec<u32>,
    /// How many of them the snapshot holds, which is taken at the end of each prompt.
    snapshot: Option<usize>,
    reuses_prefixes: bool,
}

impl Engine {
    pub fn new(model: Arc<Model>, device: &Device, reuses_prefixes: bool) -> Result<Self> {
        let pages = model.context.div_ceil(PAGE_TOKENS);
        let program = device.program(STEP, Capacity { pages, slots: 2 })?;
        let pages = (0..pages as u32).collect();
        Ok(Self {
            model,
            program,
            pages,
            step: Step::default(),
            history: vec![],
            snapshot: None,
            reuses_prefixes,
        })
    }

    pub fn generate(&mut self, request: &Request, listener: &mut dyn Listener) -> Result<Outcome> {
        let (prompt, started) = (&request.prompt, Instant::now());
        self.model.check_prompt(prompt)?;
        let cached_tokens = self.rewind(prompt)?;
        // The device chooses greedily, and sends whole logits only for sampling.
        self.program.want(if request.sampling.is_greedy() { &[TOP] } else { &[LOGITS, TOP] });
        let is_filled = self.prefill(&prompt[cached_tokens..], listener)?;
        let prefill = started.elapsed();
        let (finish, reply_tokens) =
            if is_filled { self.decode(request, listener)? } else { (Finish::Cancelled, 0) };
        let decode = started.elapsed() - prefill;
        Ok(Outcome { finish, prompt_tokens: prompt.len(), cached_tokens, reply_tokens, prefill, decode })
    }

    /// Cuts the state back to a prefix of `prompt`, and returns its length. The last token is
    /// always left to compute, for its logits.
    fn rewind(&mut self, prompt: &[u32]) -> Result<usize> {
        let reusable = if self.reuses_prefixes { &prompt[..prompt.len() - 1] } else { &[] };
        let mut kept = self.history.iter().zip(reusable).take_while(|(old, new)| old == new).count();
        if kept < self.history.len() && self.program.has_slots() {
            self.snapshot = self.snapshot.filter(|&length| length <= kept);
            self.program.set_slot(LIVE, self.snapshot.map(|_| SNAPSHOT))?;
            kept = self.snapshot.unwrap_or(0);
        }
        self.history.truncate(kept);
        Ok(kept)
    }

    /// Returns false if the listener left first.
    fn prefill(&mut self, tokens: &[u32], listener: &dyn Listener) -> Result<bool> {
        let end = self.history.len() + tokens.len();
        for chunk in tokens.chunks(self.program.max_rows()) {
            if listener.has_left() {
                return Ok(false);
            }
            self.feed(chunk, self.history.len() + chunk.len() == end)?;
        }
        if self.reuses_prefixes {
            self.program.set_slot(SNAPSHOT, Some(LIVE))?;
            self.snapshot = Some(end);
        }
        Ok(true)
    }

    fn decode(&mut self, request: &Request, listener: &mut dyn Listener) -> Result<(Finish, usize)> {
        let model = self.model.clone();
        let limit = request.max_tokens.unwrap_or(usize::MAX).min(model.context - request.prompt.len());
        let mut sampler = Sampler::new(request.sampling);
        let (mut decoder, mut stops) =
            (Decoder::new(&model.tokenizer, &request.prompt)?, StopStrings::new(&request.stop));
        for count in 1..=limit {
            let token = self.draw(&mut sampler)?;
            let is_eos = !request.ignore_eos && model.info.stop_tokens.contains(&token);
            let is_last = is_eos || count == limit;
            let mut text = if is_eos { String::new() } else { decoder.push(token)? };
            if is_last {
                text += &decoder.held_back()?;
            }
            let (text, is_stopped) = stops.push(&text);
            listener.token(token, if is_last { text + &stops.held_back } else { text });
            if is_eos || is_stopped {
                return Ok((Finish::Stop, count));
            }
            if listener.has_left() {
                return Ok((Finish::Cancelled, count));
            }
            if !is_last {
                self.feed(&[token], true)?;
            }
        }
        Ok((Finish::Length, limit))
    }

    fn feed(&mut self, tokens: &[u32], wants_logits: bool) -> Result<()> {
        self.step.set_chain(self.history.len(), tokens, wants_logits);
        self.program.step(Sequence { pages: &self.pages, slot: LIVE }, &self.step, &[])?;
        self.history.extend(tokens);
        Ok(())
    }

    fn draw(&self, sampler: &mut Sampler) -> Result<u32> {
        let top = Top::from_words(self.program.output(TOP).next().context("the step gave no logits")?);
        ensure!(
            top.log_sum_exp.is_finite(),
            "the model's logits are not finite; check the checkpoint's weights"
        );
        Ok(self
            .program
            .output(LOGITS)
            .next()
            .map_or(top.tokens[0], |logits| sampler.draw(logits, top.tokens[0])))
    }
}
