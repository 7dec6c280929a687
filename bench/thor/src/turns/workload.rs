//! MLPerf's recorded turns, as tokens. The recorded tool calls stand in for the model's replies.
//!
//! Qwen's tokenizer need not be at hand. Any other does, since the turns are then scaled to NVIDIA's totals.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use eitri_api::{Job, Protocol};
use eitri_chat::{Mark, Prompt, common_prefix};
use eitri_engine::Model;
use eitri_runtime::bench::Conversation;
use rayon::prelude::*;
use serde_json::json;

/// NVIDIA's run had 13.6 million tokens of prompts in its 1007 turns, and 52.33 tokens a second for 1.466 s in each.
const MEAN_PROMPT_TOKENS: f64 = 13.6e6 / 1007.0;
const MEAN_REPLY_TOKENS: f64 = 52.33 * 1.466;
/// A token repeats earlier text if it has followed the same three tokens before.
const REPEATED_RUN: usize = 4;
pub const CALL_OPENING: &str = "<tool_call>";

#[derive(Clone)]
pub struct Turn {
    pub number: usize,
    pub prompt: Prompt,
    /// It ends with the stop token.
    pub reply: Vec<u32>,
    /// Whether each token of the reply repeats earlier text.
    pub repeats: Vec<bool>,
    pub opens_a_conversation: bool,
}

impl Turn {
    pub fn new(number: usize, prompt: Prompt, reply: Vec<u32>, opens_a_conversation: bool) -> Self {
        let text = [&prompt.tokens[..], &reply].concat();
        let run_to = |end: usize| &text[(end + 1).saturating_sub(REPEATED_RUN)..=end];
        let mut first_ends: HashMap<&[u32], usize> =
            (prompt.tokens.len()..text.len()).map(|end| (run_to(end), end)).collect();
        for end in 0..text.len() {
            if let Some(first) = first_ends.get_mut(run_to(end)) {
                *first = end.min(*first);
            }
        }
        let repeats = (prompt.tokens.len()..text.len()).map(|end| first_ends[run_to(end)] < end).collect();
        Self { number, prompt, reply, repeats, opens_a_conversation }
    }

    /// The tokens of its prompt that the next turn's will begin with.
    pub fn stable_tokens(&self) -> usize {
        self.prompt.marks.iter().map(|mark| mark.len).max().unwrap_or(0)
    }

    /// Prefill gives the first token of its reply, and rounds give these.
    pub fn decoded_tokens(&self) -> usize {
        self.reply.len() - 1
    }

    /// The prompt's or the reply's token at a position.
    pub fn token(&self, position: usize) -> Option<u32> {
        let in_reply = || self.reply.get(position - self.prompt.tokens.len());
        self.prompt.tokens.get(position).or_else(in_reply).copied()
    }

    fn scaled(self, prompt_factor: f64, reply_factor: f64) -> Self {
        let tokens = stretch(&self.prompt.tokens, prompt_factor);
        let mark = |mark: &Mark| Mark { len: scale(mark.len, prompt_factor).min(tokens.len() - 1), ..*mark };
        let prompt = Prompt { marks: self.prompt.marks.iter().map(mark).collect(), tokens, images: vec![] };
        let stop = self.reply.len() - 1;
        Self {
            prompt,
            reply: [stretch(&self.reply[..stop], reply_factor), vec![self.reply[stop]]].concat(),
            repeats: [stretch(&self.repeats[..stop], reply_factor), vec![self.repeats[stop]]].concat(),
            ..self
        }
    }
}

pub fn mean_of(turns: &[Turn], count: impl Fn(&Turn) -> usize) -> f64 {
    turns.iter().map(count).sum::<usize>() as f64 / turns.len() as f64
}

fn scale(len: usize, factor: f64) -> usize {
    (len as f64 * factor) as usize
}

/// Drops or repeats items by their places alone, so sequences that share a prefix still do.
fn stretch<T: Copy>(items: &[T], factor: f64) -> Vec<T> {
    (0..scale(items.len(), factor)).map(|index| items[(index as f64 / factor) as usize]).collect()
}

pub fn read(dataset: &Path, model: &Arc<Model>) -> Result<Vec<Turn>> {
    let conversations = Conversation::read_all(dataset)?;
    let requests =
        conversations.iter().flat_map(|one| one.turns.iter().map(move |&messages| (one, messages)));
    let requests: Vec<_> = requests.filter(|(one, messages)| *messages < one.messages.len()).collect();
    let read_one = |(number, &(conversation, messages)): (usize, &(&Conversation, usize))| {
        let [prompt, next] = [messages, messages + 1].map(|len| prompt_of(conversation, len, model));
        let (prompt, next) = (prompt?, next?.tokens);
        let reply = call_in(&next[common_prefix(&prompt.tokens, &next)..], model);
        let reply = reply
            .with_context(|| format!("a reply of {} is no tool call in this template", conversation.id))?;
        Ok(Turn::new(number, prompt, reply.into(), messages == conversation.turns[0]))
    };
    let turns: Vec<Turn> = requests.par_iter().enumerate().map(read_one).collect::<Result<_>>()?;

    let prompt_factor = MEAN_PROMPT_TOKENS / mean_of(&turns, |turn| turn.prompt.tokens.len());
    // The stop token is not scaled, and rounding down loses half a token.
    let reply_factor = (MEAN_REPLY_TOKENS - 0.5) / mean_of(&turns, |turn| turn.reply.len() - 1);
    Ok(turns.into_iter().map(|turn| turn.scaled(prompt_factor, reply_factor)).collect())
}

fn prompt_of(conversation: &Conversation, messages: usize, model: &Arc<Model>) -> Result<Prompt> {
    let body = json!({ "messages": conversation.messages[..messages], "tools": conversation.tools });
    let job = Protocol::Chat
        .read(body.to_string().as_bytes(), model)
        .and_then(|(turn, _)| Job::prepare(turn, model));
    Ok(job.map_err(|error| anyhow!("{}", error.message))?.request.prompt)
}

/// With reasoning off, a reply goes from its call's opening to the stop token.
fn call_in<'a>(tokens: &'a [u32], model: &Model) -> Option<&'a [u32]> {
    let opening = model.tokenizer.id_of(CALL_OPENING)?;
    let call = &tokens[tokens.iter().position(|&token| token == opening)?..];
    Some(&call[..=call.iter().position(|token| model.info.stop_tokens.contains(token))?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_repeats_once_its_three_predecessors_have_led_to_it() {
        let turn =
            Turn::new(0, Prompt::raw(vec![1, 2, 3, 4, 5, 9]), vec![1, 2, 3, 4, 5, 6, 3, 4, 5, 6], true);
        assert_eq!(turn.repeats, [0, 0, 0, 1, 1, 0, 0, 0, 0, 1].map(|flag| flag == 1));
    }

    #[test]
    fn scaling_keeps_shared_prefixes() {
        let long: Vec<u32> = (0..1000).collect();
        for factor in [0.3, 0.83, 1.0, 1.7] {
            let [short, long] = [&long[..617], &long].map(|tokens| stretch(tokens, factor));
            assert_eq!(common_prefix(&short, &long), scale(617, factor));
        }
    }
}
