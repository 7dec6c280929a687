//! A stand-in for the MTP head, whose weights we lack. It knows each reply, and errs by chance.
//!
//! It is surer of a token that repeats earlier text. Its odds are honest: a guess is right as often as it says.

use xxhash_rust::xxh3::xxh3_64;

use super::Turn;

/// A token that repeats earlier text is missed this much less often than another.
const REPEATED_SHARE: f64 = 0.1;
/// NVIDIA's tree ends here, so its result says nothing of deeper guesses.
const TRIED_DEPTH: usize = 8;
/// What follows a stop token is the template's, and as easy to guess as a repeat for this long.
const PREDICTABLE_AFTER_THE_STOP: usize = 12;

#[derive(Clone, Copy, Debug)]
pub struct Head {
    /// How often its best guess misses a token that repeats nothing.
    pub doubt: f64,
    /// The further share of tokens that it misses beyond the tried depth, without knowing it.
    pub deep_misses: f64,
}

/// What the head says of one token. Each rank is `miss` times as likely as the one before it.
#[derive(Clone, Copy)]
pub struct Guess {
    miss: f64,
    pub right_rank: Option<usize>,
}

impl Guess {
    pub fn probability(self, rank: usize) -> f32 {
        ((1.0 - self.miss) * self.miss.powi(rank as i32)) as f32
    }
}

impl Head {
    pub fn new(doubt: f64) -> Self {
        Self { doubt, deep_misses: 0.0 }
    }

    /// Its guess for a reply's token, from `depth` tokens back. The draws belong to the token, so every drafter
    /// meets the same luck.
    pub fn guess(self, turn: &Turn, index: usize, depth: usize) -> Guess {
        let draw = |purpose: usize| {
            let bits = xxh3_64(bytemuck::cast_slice(&[turn.number, index, purpose]));
            ((bits >> 11) as f64 + 0.5) / (1u64 << 53) as f64
        };
        let is_easy =
            turn.repeats.get(index).copied().unwrap_or(index < turn.reply.len() + PREDICTABLE_AFTER_THE_STOP);
        let mean_miss = self.doubt * if is_easy { REPEATED_SHARE } else { 1.0 };
        // This power of a uniform number has that mean. The head is mostly sure, and now and then at a loss.
        let miss = draw(0).powf(mean_miss.recip() - 1.0).clamp(1e-6, 0.99);
        let is_lost = depth > TRIED_DEPTH && draw(1) < self.deep_misses;
        Guess { miss, right_rank: (!is_lost).then(|| (draw(2).ln() / miss.ln()) as usize) }
    }
}

#[cfg(test)]
mod tests {
    use eitri_chat::Prompt;

    use super::*;

    #[test]
    fn guesses_are_right_as_often_as_they_say_and_as_the_doubt_asks() {
        const TOKENS: usize = 40_000;
        let turn = Turn::new(0, Prompt::raw(vec![0]), (1..=TOKENS as u32).collect(), true);
        let head = Head { doubt: 0.3, deep_misses: 0.1 };
        let mean = |value: &dyn Fn(usize) -> f32| (0..TOKENS).map(value).sum::<f32>() / TOKENS as f32;
        let hits =
            |rank, depth| mean(&|index| f32::from(head.guess(&turn, index, depth).right_rank == Some(rank)));
        for rank in 0..3 {
            assert!(
                (hits(rank, 8) - mean(&|index| head.guess(&turn, index, 8).probability(rank))).abs() < 0.01
            );
        }
        assert!((hits(0, 8) - 0.7).abs() < 0.01 && (hits(0, 9) - 0.7 * 0.9).abs() < 0.01);
    }
}
