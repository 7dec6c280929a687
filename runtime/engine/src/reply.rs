//! One reply on its way out: each token's drawing, its text, and whether it is the last.

use std::sync::Arc;

use anyhow::{Result, ensure};
use eitri_chat::Thought;
use eitri_chat::grammar::Constraint;
use eitri_chat::tokenizer::{Decoder, StopStrings};
use eitri_device::Program;
use eitri_ir::step::{Output, Top};

use crate::model::Model;
use crate::request::{Finish, Listener, Request, Token};
use crate::sampling::{Sampler, likeliest};

pub struct Reply {
    model: Arc<Model>,
    request: Request,
    /// The model's own stop tokens, unless they are ignored.
    pub end_tokens: Vec<u32>,
    sampler: Sampler,
    constraint: Option<Constraint>,
    decoder: Decoder,
    thought: Thought,
    /// The tokens that have yet to close the think block, once its budget is spent.
    closing: std::vec::IntoIter<u32>,
    is_inside_a_character: bool,
    stops: StopStrings,
    pub reasoning_tokens: usize,
    /// How many more tokens it may have.
    pub wanted: usize,
    pub finish: Option<Finish>,
}

impl Reply {
    pub fn new(model: Arc<Model>, request: Request) -> Result<Self> {
        let prompt = &request.prompt.tokens;
        model.check_prompt(&request.prompt)?;
        let ignores_eos = request.ignore_eos && request.constraint.is_none();
        let own_stops = if ignores_eos { &[] } else { &model.info.stop_tokens[..] };
        let closing = match request.thinking_budget {
            Some(_) => model.tokenizer.encode(Thought::CLOSING, false)?,
            None => vec![],
        };
        Ok(Self {
            end_tokens: [own_stops, &request.stop_tokens].concat(),
            sampler: Sampler::new(request.sampling, prompt).with_bias(&request.logit_bias),
            constraint: request.constraint.clone(),
            decoder: Decoder::new(&model.tokenizer, prompt)?,
            thought: Thought::new(request.reasoning),
            closing: closing.into_iter(),
            is_inside_a_character: false,
            stops: StopStrings::new(&request.stop),
            reasoning_tokens: 0,
            wanted: request.max_tokens.unwrap_or(usize::MAX).min(model.context - prompt.len()),
            finish: None,
            model,
            request,
        })
    }

    pub fn needs_logits(&self) -> bool {
        self.request.needs_logits()
    }

    /// Draws the token after one of the last step's picked rows, and tells the listener.
    pub fn draw(&mut self, program: &Program, row: usize, listener: &mut dyn Listener) -> Result<u32> {
        let top = Top::from_words(program.row(Output::Top, row));
        let logits = program.row(Output::Logits, row);
        ensure!(
            top.log_sum_exp.is_finite(),
            "the model's logits are not finite; check the checkpoint's weights"
        );
        let id = self.choose(logits, top.tokens[0])?;
        // Without the whole logits, the token is the best one.
        let log_probability = logits.get(id as usize).unwrap_or(&top.logits[0]) - top.log_sum_exp;

        self.wanted -= 1;
        let is_eos = self.end_tokens.contains(&id);
        let is_last = is_eos || self.wanted == 0;
        let (text, stop_string) = self.text_of(Some(id).filter(|_| !is_eos), is_last)?;
        let alternatives = likeliest(logits, self.request.alternatives)
            .map(|(id, logit)| (id, logit - top.log_sum_exp))
            .collect();
        let is_enough = listener.token(Token { id, text, log_probability, alternatives }).is_break();
        if let Some(index) = stop_string {
            self.finish = Some(Finish::StopString(index));
        } else if is_eos || is_enough {
            self.finish = Some(Finish::Complete);
        } else if is_last {
            self.finish = Some(Finish::Length);
        }
        Ok(id)
    }

    /// The text that is ready after a token, and the index of the stop string that ends it, if one does.
    fn text_of(&mut self, token: Option<u32>, is_last: bool) -> Result<(String, Option<usize>)> {
        let tokenizer = &self.model.tokenizer;
        let mut text =
            token.map(|token| self.decoder.push(tokenizer, token)).transpose()?.unwrap_or_default();
        self.is_inside_a_character =
            text.is_empty() && self.thought.is_open() && !self.decoder.held_back(tokenizer)?.is_empty();
        if is_last {
            text += &self.decoder.held_back(tokenizer)?;
        }
        self.reasoning_tokens += usize::from(self.thought.is_open());
        let (mut text, answer) = self.thought.push(&text, is_last);
        let (answer, stop_string) = self.stops.push(&answer);
        text += &answer;
        if is_last {
            text += &self.stops.held_back;
        }
        Ok((text, stop_string))
    }

    fn choose(&mut self, logits: &[f32], best: u32) -> Result<u32> {
        let forced = self.forced(best);
        let Some(constraint) = &mut self.constraint else {
            return Ok(forced.unwrap_or_else(|| self.sampler.draw(logits, best)));
        };
        let id = match forced {
            Some(id) => id,
            None => {
                let allowed = constraint.allowed()?;
                self.sampler.draw_among(logits, |token| allowed.is_allowed(token))
            }
        };
        if !self.end_tokens.contains(&id) {
            constraint.push(id)?;
        }
        Ok(id)
    }

    /// The token that closes the think block for the model, if it is time to.
    fn forced(&mut self, best: u32) -> Option<u32> {
        // A grammar allows only whole characters, so there the one that has begun must end first.
        let must_wait = self.is_inside_a_character && self.constraint.is_some();
        let is_spent = |budget: usize| self.reasoning_tokens >= budget && !must_wait;
        if self.thought.is_open() && self.request.thinking_budget.is_some_and(is_spent) {
            return self.closing.next();
        }
        // A model that would end its turn before a constrained answer has finished thinking.
        self.constraint.as_ref()?.end_think.filter(|_| self.end_tokens.contains(&best))
    }
}
