//! Random requests that extend, edit, repeat and interleave conversations.

use eitri_chat::Mark;
use eitri_chat::Prompt;
use eitri_engine::Request;
use eitri_engine::Sampling;
use rand::RngExt;
use rand::rngs::StdRng;

use crate::engines::greedy;
use crate::fixtures::Case;
use crate::random::seeded;

const CONVERSATIONS: usize = 3;

pub struct Histories {
    pub random: StdRng,
    /// The text is real, so that the model's replies are guessable and end by themselves.
    text: Vec<u32>,
    /// These tokens ask the model for a reply.
    cue: Vec<u32>,
    /// Each conversation has its last prompt, and the reply to it.
    conversations: [(Vec<u32>, Vec<u32>); CONVERSATIONS],
    current: usize,
    context: usize,
}

impl Histories {
    pub fn new(seed: u64, context: usize) -> Self {
        let text = Case::named("long_agent").ids;
        let short = Case::named("short").ids;
        let cue = short[short.len() - 11..].to_vec();
        let conversations = std::array::from_fn(|_| ([&text[..context / 8], &cue].concat(), vec![]));
        Self { random: seeded(seed), text, cue, conversations, current: 0, context }
    }

    pub fn next_request(&mut self) -> Request {
        let random = &mut self.random;
        self.current = random.random_range(0..CONVERSATIONS);
        let (mut tokens, reply) = self.conversations[self.current].clone();
        let longest = if random.random_bool(0.2) { self.context / 2 } else { self.context / 12 };
        let passage = &self.text[random.random_range(0..600)..][..random.random_range(1..longest)];
        match random.random_range(0..8) {
            0 => {}
            1 => tokens.extend(&reply[..random.random_range(0..=reply.len())]),
            2 => tokens.truncate(random.random_range(1..=tokens.len())),
            3 => {
                let place = random.random_range(0..tokens.len());
                tokens[place] = (tokens[place] + 1) % 2000;
            }
            4 => tokens = [&tokens[..tokens.len().saturating_sub(3)], passage, &self.cue].concat(),
            _ => tokens = [&tokens, &reply, passage, &self.cue].concat(),
        }
        // A conversation that is too long either fills the context, or starts again from its opening.
        if tokens.len() >= self.context {
            tokens.truncate(if random.random_bool(0.3) {
                self.context - random.random_range(1..20)
            } else {
                self.context / 8
            });
        }
        self.conversations[self.current] = (tokens.clone(), vec![]);

        let marks = [(tokens.len().saturating_sub(3), false), (self.context / 8, true)]
            .map(|(len, is_shared)| Mark { len, is_shared });
        let prompt = if random.random_bool(0.5) {
            Prompt::raw(tokens)
        } else {
            Prompt { tokens, marks: marks.into(), images: vec![] }
        };
        let mut request = greedy(prompt, random.random_range(1..self.context / 8));
        request.ignore_eos = random.random_bool(0.2);
        if random.random_bool(0.15) {
            request.stop.push("parameter=".into());
        }
        if random.random_bool(0.3) {
            let [presence_penalty, frequency_penalty] =
                [0.3, 0.1].map(|penalty| if random.random_bool(0.5) { penalty } else { 0.0 });
            let sampling = Sampling {
                temperature: 0.7,
                top_k: 20,
                top_p: 0.95,
                min_p: 0.01,
                seed: random.random(),
                ..request.sampling
            };
            request.sampling = Sampling { presence_penalty, frequency_penalty, ..sampling };
        }
        request
    }

    pub fn answer(&mut self, reply: Vec<u32>) {
        self.conversations[self.current].1 = reply;
    }
}
