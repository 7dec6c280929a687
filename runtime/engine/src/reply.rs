//! One reply on its way out: each token's drawing, its text, and whether it is the last.

use anyhow::{Result, ensure};
use eitri_ir::step::{Output, Top};

use crate::model::Model;
use crate::request::{Finish, Listener, Request, Token};
use crate::sampling::{Sampler, likeliest};
use eitri_chat::grammar::Constraint;
use eitri_chat::tokenizer::{Decoder, StopStrings};
use eitri_device::Program;

pub struct Reply<'a> {
    stop_tokens: &'a [u32],
    sampler: Sampler,
    constraint: Option<Constraint>,
    alternatives: usize,
    decoder: Decoder<'a>,
    stops: StopStrings<'a>,
    /// How many more tokens it may have.
    pub wanted: usize,
    pub finish: Option<Finish>,
}

impl<'a> Reply<'a> {
    pub fn new(model: &'a Model, request: &'a Request) -> Result<Self> {
        let prompt = &request.prompt.tokens;
        Ok(Self {
            stop_tokens: if request.ignore_eos && request.constraint.is_none() {
                &[]
            } else {
                &model.info.stop_tokens
            },
            sampler: Sampler::new(request.sampling, prompt),
            constraint: request.constraint.clone(),
            alternatives: request.alternatives,
            decoder: Decoder::new(&model.tokenizer, prompt)?,
            stops: StopStrings::new(&request.stop),
            wanted: request.max_tokens.unwrap_or(usize::MAX).min(model.context - prompt.len()),
            finish: None,
        })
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
        let is_eos = self.stop_tokens.contains(&id);
        let is_last = is_eos || self.wanted == 0;
        let mut text = if is_eos { String::new() } else { self.decoder.push(id)? };
        if is_last {
            text += &self.decoder.held_back()?;
        }
        let (mut text, stop_string) = self.stops.push(&text);
        if is_last {
            text += &self.stops.held_back;
        }
        let alternatives =
            likeliest(logits, self.alternatives).map(|(id, logit)| (id, logit - top.log_sum_exp)).collect();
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

    fn choose(&mut self, logits: &[f32], best: u32) -> Result<u32> {
        let Some(constraint) = &mut self.constraint else { return Ok(self.sampler.draw(logits, best)) };
        let id = match constraint.end_think {
            // A model that would end its turn has finished thinking.
            Some(end_think) if self.stop_tokens.contains(&best) => end_think,
            _ => {
                let allowed = constraint.allowed()?;
                self.sampler.draw_among(logits, |token| allowed.is_allowed(token))
            }
        };
        if !self.stop_tokens.contains(&id) {
            constraint.push(id)?;
        }
        Ok(id)
    }
}
