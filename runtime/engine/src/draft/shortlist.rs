//! Which tokens the shortlist has: the first ids, which are a tokenizer's commonest, and those seen of late.
//!
//! A hand goes round the changeable places, and gives a new token the first one that has gone unused for a whole
//! round. So new rows lie side by side, and few copies bring them to the device.

/// This share of the places keeps its first ids.
const FIXED_SHARE: f32 = 0.5;
/// One prompt may take this share of the others. The rest then keep the tokens of earlier replies, which foretell
/// more than a long prompt's oldest tokens do.
const PROMPT_SHARE: f32 = 0.5;

pub struct Places {
    tokens: Vec<u32>,
    /// Each token's place, if it has one.
    places: Vec<Option<u32>>,
    is_used: Vec<bool>,
    fixed: usize,
    hand: usize,
}

impl Places {
    pub fn new(count: usize, vocabulary: usize) -> Self {
        Self {
            tokens: (0..count as u32).collect(),
            places: (0..vocabulary as u32)
                .map(|token| Some(token).filter(|&token| token < count as u32))
                .collect(),
            is_used: vec![false; count],
            fixed: (count as f32 * FIXED_SHARE) as usize,
            hand: count,
        }
    }

    pub fn token(&self, place: u32) -> u32 {
        self.tokens[place as usize]
    }

    /// Gives places to `tokens`, and calls `put` for each that is new. If they are too many, the last come first.
    pub fn add(&mut self, tokens: &[u32], mut put: impl FnMut(usize, u32)) {
        let mut room = ((self.tokens.len() - self.fixed) as f32 * PROMPT_SHARE) as usize;
        let mut wanted = std::collections::HashSet::new();
        let mut missing = vec![];
        for &token in tokens.iter().rev().filter(|&&token| token as usize >= self.fixed) {
            if room > 0 && wanted.insert(token) {
                room -= 1;
                match self.places[token as usize] {
                    Some(place) => self.is_used[place as usize] = true,
                    None => missing.push(token),
                }
            }
        }
        for token in missing {
            let place = self.free_a_place(|token| wanted.contains(&token));
            self.places[self.tokens[place] as usize] = None;
            self.places[token as usize] = Some(place as u32);
            self.tokens[place] = token;
            self.is_used[place] = true;
            put(place, token);
        }
    }

    /// The hand goes downwards, so the rarest of the first ids go first.
    fn free_a_place(&mut self, must_stay: impl Fn(u32) -> bool) -> usize {
        loop {
            self.hand = if self.hand == self.fixed { self.tokens.len() } else { self.hand } - 1;
            if !must_stay(self.tokens[self.hand]) && !std::mem::take(&mut self.is_used[self.hand]) {
                return self.hand;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_has_the_first_ids_and_the_latest_tokens_once_each() {
        let mut random = StdRng::seed_from_u64(1);
        let mut places = Places::new(32, 200);
        let mut device: Vec<u32> = (0..32).collect();
        for _ in 0..300 {
            let tokens: Vec<u32> =
                (0..random.random_range(0..40)).map(|_| random.random_range(0..200)).collect();
            places.add(&tokens, |place, token| device[place] = token);
            let listed: HashSet<u32> = device.iter().copied().collect();
            assert_eq!((&places.tokens, listed.len()), (&device, 32));
            assert!((0..16).chain(tokens.into_iter().rev().take(8)).all(|token| listed.contains(&token)));
        }
    }

    #[test]
    fn a_replys_token_outlasts_a_long_prompt() {
        let mut places = Places::new(32, 200);
        places.add(&[199], |_, _| {});
        places.add(&(50..150).collect::<Vec<u32>>(), |_, _| {});
        assert!(places.tokens.contains(&199));
    }
}
