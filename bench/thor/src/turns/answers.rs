//! The results that the scripted device gives for a step.
//!
//! A hidden vector carries what the head needs to know: its token's position, how many guesses it lies beyond the
//! model's last row, and whether all of those were right.

use std::collections::HashMap;

use eitri_ir::artifact::{Manifest, Plan, Port};
use eitri_ir::step::{Output, Step};

use super::{Head, Turn};
use crate::steps::Work;

/// The head has an opinion on this many tokens, so that a shortlist which lacks some still fills its ranks.
const RANKED_TOKENS: usize = 16;

/// Which token each place of the shortlist has, and the reverse.
pub struct Places {
    tokens: Vec<u32>,
    places: HashMap<u32, u32>,
}

impl Places {
    pub fn of(manifest: &Manifest) -> Self {
        let count = manifest.shortlist.as_ref().map_or(0, |shortlist| shortlist.places as u32);
        Self { tokens: (0..count).collect(), places: (0..count).zip(0..count).collect() }
    }

    pub fn put(&mut self, place: usize, token: u32) {
        self.places.remove(&std::mem::replace(&mut self.tokens[place], token));
        self.places.insert(token, place as u32);
    }
}

/// The first words of a hidden vector.
#[derive(Clone, Copy)]
struct Hidden {
    position: usize,
    depth: usize,
    is_right: bool,
}

impl Hidden {
    fn read(words: &[f32]) -> Self {
        Self { position: words[0] as usize, depth: words[1] as usize, is_right: words[2] == 1.0 }
    }

    fn write(self, words: &mut [f32]) {
        words[..3].copy_from_slice(&[self.position as f32, self.depth as f32, f32::from(self.is_right)]);
    }
}

pub struct Script<'a> {
    pub turn: &'a Turn,
    pub head: Head,
    pub vocabulary: u32,
    pub places: &'a Places,
}

impl Script<'_> {
    /// Writes each row's hidden vector, and the best tokens of those that ask. Results may lie where inputs did.
    pub fn answer(&self, work: Work, plan: &Plan, step: &Step, arena: &mut [f32]) {
        let hidden_of = |row: usize| {
            let position = step.committed + if step.is_tree { step.lineage(row).count() - 1 } else { row };
            let Some(&port) = plan.inputs.first() else {
                return Hidden { position, depth: 0, is_right: true };
            };
            let given = Hidden::read(row_of(arena, port, row));
            let Work::Mtp(_) = work else { return given };
            // The MTP layer's row for a token has the position before that token's.
            let is_right = given.is_right && step.rows[row].token == self.expected(position + 1);
            Hidden { position: position + 1, depth: given.depth + 1, is_right }
        };
        let hiddens: Vec<Hidden> = (0..step.rows.len()).map(hidden_of).collect();
        if let Work::Model | Work::Mtp(_) = work {
            for (row, hidden) in hiddens.iter().enumerate() {
                hidden.write(row_of(arena, plan.outputs[Output::Hidden.index()], row));
            }
        }
        let top = plan.outputs[plan.outputs.len() - 1];
        for (index, row) in step.picked().enumerate() {
            let ranking = self.ranking(hiddens[row]);
            let ranking = if work == Work::Shortlist { self.shortened(ranking) } else { ranking };
            write_top(row_of(arena, top, index), &ranking);
        }
    }

    /// No script has the vocabulary's last tokens. One follows the stop, and the others are wrong guesses.
    fn expected(&self, position: usize) -> u32 {
        self.turn.token(position).unwrap_or(self.vocabulary - 1)
    }

    /// Ids with their probabilities, from the best down.
    fn ranking(&self, Hidden { position, depth, is_right }: Hidden) -> Vec<(u32, f32)> {
        let next = position + 1;
        let guess = self.head.guess(self.turn, next.saturating_sub(self.turn.prompt.tokens.len()), depth);
        let right_rank = if depth == 0 { Some(0) } else { guess.right_rank.filter(|_| is_right) };
        let token = |rank| {
            if right_rank == Some(rank) { self.expected(next) } else { self.vocabulary - 2 - rank as u32 }
        };
        (0..RANKED_TOKENS).map(|rank| (token(rank), guess.probability(rank))).collect()
    }

    /// The tokens that the shortlist lacks give their probability to the others, which its softmax cannot know.
    fn shortened(&self, ranking: Vec<(u32, f32)>) -> Vec<(u32, f32)> {
        let listed = |(token, probability): (u32, f32)| Some((*self.places.places.get(&token)?, probability));
        let mut short: Vec<(u32, f32)> = ranking.into_iter().filter_map(listed).collect();
        let total: f32 = short.iter().map(|(_, probability)| probability).sum();
        short.iter_mut().for_each(|(_, probability)| *probability /= total.max(f32::MIN_POSITIVE));
        let unranked = (0..).filter(|place| short.iter().all(|(ranked, _)| ranked != place));
        let padding: Vec<(u32, f32)> = unranked.take(RANKED_TOKENS).map(|place| (place, 0.0)).collect();
        [short, padding].concat()
    }
}

fn row_of(arena: &mut [f32], port: Port, row: usize) -> &mut [f32] {
    &mut arena[(port.offset + row * port.row_bytes) / size_of::<f32>()..][..port.words]
}

fn write_top(words: &mut [f32], ranking: &[(u32, f32)]) {
    let ranks = words.len() / 2;
    for (rank, &(id, probability)) in ranking[..ranks].iter().enumerate() {
        words[rank] = f32::from_bits(id);
        words[ranks + rank] = probability.ln();
    }
    words[2 * ranks] = 0.0;
}
