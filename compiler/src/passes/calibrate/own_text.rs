//! Lets the model write its own samples, from a fixed seed.

use std::collections::HashMap;

use anyhow::Result;
use eitri_chat::tokenizer::Tokenizer;
use eitri_chat::{Chat, Message, Prompter, Role};
use eitri_device::{Capacity, Device, Part, Program, Sequence};
use eitri_ir::artifact::{ChatInfo, ModelInfo};
use eitri_ir::image::Vision;
use eitri_ir::step::{Output, PAGE_TOKENS, Step, Top};
use eitri_ir::tensor::Weights;
use eitri_ir::{Format, Module, STEP};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;

use super::host::Host;
use crate::passes::assemble::Contents;
use crate::progress;

const SEED: u64 = 0;
const SAMPLE_TOKENS: usize = 128;
/// So many samples are written side by side. Each has its own states.
const AT_ONCE: usize = 32;

/// Samples begin with these by turns, so that they have the kinds of text that agents meet. Each says whether it is a
/// user's message. A random token takes the place of the braces.
const OPENINGS: [(bool, &str); 8] = [
    (false, "{}"),
    (true, "Explain {}."),
    (false, "import {}"),
    (true, "Write a function about {}."),
    (false, "# {}"),
    (true, "Describe {} in JSON."),
    (false, "```console\n$ {}"),
    (true, "{}"),
];

pub struct Writer<'a> {
    pub host: Host<'a>,
    pub tokenizer: Option<&'a Tokenizer>,
    pub chat: &'a ChatInfo,
    pub max_context: usize,
    /// With a tower, a step has an input for images, which text leaves empty.
    pub vision: Option<&'a Vision>,
}

impl Writer<'_> {
    /// The model writes about so many tokens, with its weights rounded plainly to these formats.
    pub fn write(
        &self,
        definition: &Module,
        weights: &dyn Weights,
        formats: &HashMap<String, Format>,
        tokens: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let len = SAMPLE_TOKENS.min(self.max_context).max(2);
        let mut random = Xoshiro256PlusPlus::seed_from_u64(SEED);
        let mut samples = self.openings(tokens.div_ceil(len), len / 2, &mut random);

        let module = Host::optimise(&definition.only(STEP), formats)?;
        let model = ModelInfo { vision: self.vision.cloned(), ..ModelInfo::default() };
        let contents = Contents { model, weights: Some(weights), ..Contents::default() };
        let device = Device::open(self.host.artifacts(&module, contents, 1)?.remove(0), None)?;
        let pages = AT_ONCE * len.div_ceil(PAGE_TOKENS);
        let mut program = device.program(STEP, Capacity { pages, slots: AT_ONCE, sequences: AT_ONCE })?;
        program.want(&[Output::Logits, Output::Top]);
        let pages: Vec<u32> = (0..pages as u32).collect();

        let bar = progress::steps("writing samples", samples.len() * (len - 1));
        for batch in samples.chunks_mut(AT_ONCE) {
            (0..AT_ONCE).try_for_each(|slot| program.set_slot(slot, None))?;
            for position in 0..len - 1 {
                advance(&mut program, &pages, batch, position, &mut random)?;
                bar.inc(batch.len() as u64);
            }
        }
        Ok(samples)
    }

    /// Where an opening cannot be used, a sample begins with only its random token.
    fn openings(&self, count: usize, most_tokens: usize, random: &mut impl RngExt) -> Vec<Vec<u32>> {
        let prompter = self.tokenizer.and_then(|tokenizer| Prompter::new(self.chat, None, tokenizer).ok());
        let opening = |index: usize, token: u32| {
            let tokenizer = self.tokenizer?;
            let word = tokenizer.decode(&[token]).ok()?;
            let (is_question, pattern) = OPENINGS[index % OPENINGS.len()];
            let text = pattern.replace("{}", word.trim());
            match &prompter {
                Some(prompter) if is_question => {
                    let chat = Chat::of(&[Message::new(Role::User, &text)]);
                    Some(prompter.prompt(tokenizer, chat, self.max_context).ok()?.0.tokens)
                }
                _ => tokenizer.encode(&text, true).ok(),
            }
        };
        let is_usable = |tokens: &Vec<u32>| {
            (1..=most_tokens).contains(&tokens.len())
                && tokens.iter().all(|&token| (token as usize) < self.host.vocabulary)
        };
        let sample = |index: usize| {
            let token = random.random_range(0..self.host.vocabulary as u32);
            opening(index, token).filter(is_usable).unwrap_or(vec![token])
        };
        (0..count).map(sample).collect()
    }
}

/// Runs one position of each sample, and draws the next token of those whose opening is over.
fn advance(
    program: &mut Program,
    pages: &[u32],
    samples: &mut [Vec<u32>],
    position: usize,
    random: &mut impl RngExt,
) -> Result<()> {
    let steps: Vec<Step> =
        samples.iter().map(|tokens| Step::chain(position, &tokens[position..=position], true)).collect();
    let sequences =
        pages.chunks(pages.len() / AT_ONCE).enumerate().map(|(slot, own)| Sequence::new(own, slot));
    let parts: Vec<Part> = sequences.zip(&steps).map(|(sequence, step)| Part { sequence, step }).collect();
    program.run(&parts, &[], None)?;

    let draws: Vec<(&[f32], f32, f32)> = (0..samples.len())
        .map(|row| {
            let total = Top::from_words(program.row(Output::Top, row)).log_sum_exp;
            (program.row(Output::Logits, row), total, random.random())
        })
        .collect();
    samples.par_iter_mut().zip(draws).for_each(|(tokens, (logits, total, share))| {
        if tokens.len() == position + 1 {
            tokens.push(token_at(logits, total, share));
        }
    });
    Ok(())
}

/// The token at which the running sum of probabilities passes `share`.
fn token_at(logits: &[f32], log_sum_exp: f32, share: f32) -> u32 {
    let mut sum = 0.0;
    let passes = |logit: &f32| {
        sum += (logit - log_sum_exp).exp();
        sum > share
    };
    logits.iter().position(passes).unwrap_or(0) as u32
}
