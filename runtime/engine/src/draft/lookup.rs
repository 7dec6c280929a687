//! Guesses the next token from what followed the same tokens before, in any recent prompt or reply.
//!
//! The text lies in a ring of fixed size. For each of a few lengths, a hash chain links the places
//! that follow the same run of that many tokens, newest first. Replies that are written at once
//! interleave in the ring, so each place also names the one before it in its own text.

const RING: usize = 1 << 19;
const BUCKET_BITS: u32 = 18;
/// Contexts of these lengths are indexed. The longest come first, since their matches predict best.
const RUNS: [usize; 5] = [16, 8, 4, 2, 1];
const PLACES_PER_RUN: usize = 16;
pub const MAX_MATCH: usize = 32;
/// Prompts repeat their conversations, so they are recognised in pieces of this many tokens.
const PIECE: usize = 64;
const PIECE_BUCKETS: usize = 4 * RING / PIECE;
/// A place this many tokens back counts for about 0.7 of a new one.
const RECENT_TOKENS: f32 = 1000.0;
/// The model is likelier to repeat what it wrote than what it read.
const REPLY_WEIGHT: f32 = 4.0;

/// A token that has followed the context.
#[derive(Clone, Copy)]
pub struct Continuation {
    pub token: u32,
    /// The most tokens of the context that any of its places repeats.
    pub longest_match: usize,
    /// How many tokens back its newest place is.
    pub age: usize,
    /// This is its share of the evidence for all continuations.
    pub share: f32,
}

/// The place of a text's last token.
#[derive(Clone, Copy, Default)]
pub struct Cursor(Option<usize>);

/// A place is a count of tokens since the start, and 0 means none.
pub struct Lookup {
    ring: Vec<u32>,
    is_reply: Vec<bool>,
    /// For each token of the ring, how far back the one before it in its text is.
    previous: Vec<u32>,
    end: usize,
    /// For each run and bucket, the newest place.
    newest: Vec<usize>,
    /// For each token of the ring and each run, how far back the next place of its chain is.
    earlier: Vec<[u32; RUNS.len()]>,
    /// The hash of a prompt up to a piece's end, and where that piece went.
    pieces: Vec<(u64, usize)>,
    seen: Vec<usize>,
}

fn mix(hash: u64, token: &u32) -> u64 {
    (hash.rotate_left(23) ^ (u64::from(*token) + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// `recent` is newest first.
fn bucket(index: usize, recent: &[u32]) -> Option<usize> {
    let hash = recent.get(..RUNS[index])?.iter().fold(0, mix);
    Some(index << BUCKET_BITS | (hash >> (64 - BUCKET_BITS)) as usize)
}

impl Default for Lookup {
    fn default() -> Self {
        Self {
            ring: vec![0; RING],
            is_reply: vec![false; RING],
            previous: vec![0; RING],
            end: 0,
            newest: vec![0; RUNS.len() << BUCKET_BITS],
            earlier: vec![[0; RUNS.len()]; RING],
            pieces: vec![(0, 0); PIECE_BUCKETS],
            seen: vec![],
        }
    }
}

impl Lookup {
    /// Adds the part of a prompt that it does not hold yet, and returns where the reply goes on.
    pub fn add_prompt(&mut self, prompt: &[u32]) -> Cursor {
        let mut cursor = Cursor(self.end.checked_sub(1));
        let mut hash = 0;
        for piece in prompt.chunks(PIECE) {
            hash = piece.iter().fold(hash, mix);
            let known = &mut self.pieces[(hash >> 32) as usize % PIECE_BUCKETS];
            if piece.len() < PIECE || known.0 != hash || self.end - known.1 > RING / 2 {
                *known = (hash, self.end);
                for &token in piece.iter() {
                    self.append(&mut cursor, token, false);
                }
            }
        }
        cursor
    }

    /// Adds a token of a reply.
    pub fn push(&mut self, cursor: &mut Cursor, token: u32) {
        self.append(cursor, token, true);
    }

    fn append(&mut self, Cursor(last): &mut Cursor, token: u32, is_reply: bool) {
        let previous = last.replace(self.end).filter(|&last| self.end - last < RING);
        self.previous[self.end % RING] = previous.map_or(0, |previous| (self.end - previous) as u32);
        let mut recent = [0; RUNS[0]];
        let mut len = 0;
        for earlier in self.before(self.end).take(RUNS[0]) {
            recent[len] = earlier;
            len += 1;
        }
        for index in 0..RUNS.len() {
            let last = bucket(index, &recent[..len])
                .map_or(0, |bucket| std::mem::replace(&mut self.newest[bucket], self.end));
            self.earlier[self.end % RING][index] =
                if self.holds(last) { (self.end - last) as u32 } else { 0 };
        }
        self.ring[self.end % RING] = token;
        self.is_reply[self.end % RING] = is_reply;
        self.end += 1;
    }

    fn holds(&self, place: usize) -> bool {
        place > 0 && self.end - place < RING - MAX_MATCH
    }

    /// The tokens before a place in its own text, newest first, for as long as the ring holds them.
    fn before(&self, place: usize) -> impl Iterator<Item = u32> {
        let previous = |&place: &usize| {
            let back = self.previous[place % RING] as usize;
            Some(place - back).filter(|&previous| back > 0 && self.end - previous < RING)
        };
        std::iter::successors(previous(&place), previous).map(|place| self.ring[place % RING])
    }

    /// Fills `found` with what has followed `recent`, which is newest first. The likeliest come first.
    pub fn continuations(&mut self, recent: &[u32], found: &mut Vec<Continuation>) {
        found.clear();
        self.seen.clear();
        for index in 0..RUNS.len() {
            let mut place = bucket(index, recent).map_or(0, |bucket| self.newest[bucket]);
            for _ in 0..PLACES_PER_RUN {
                if !self.holds(place) {
                    break;
                }
                if !self.seen.contains(&place) {
                    self.seen.push(place);
                    self.weigh(place, recent, found);
                }
                let back = self.earlier[place % RING][index] as usize;
                place = if back == 0 { 0 } else { place - back };
            }
        }
        let total: f32 = found.iter().map(|one| one.share).sum();
        for one in found.iter_mut() {
            one.share /= total;
        }
        found.sort_unstable_by(|a, b| b.share.total_cmp(&a.share));
    }

    fn weigh(&self, place: usize, recent: &[u32], found: &mut Vec<Continuation>) {
        let token = self.ring[place % RING];
        let matched = self.before(place).zip(recent).take_while(|&(own, &other)| own == other).count();
        if matched == 0 {
            return;
        }
        let age = self.end - place;
        let author = if self.is_reply[place % RING] { REPLY_WEIGHT } else { 1.0 };
        let weight = author * (matched as f32).powi(3) / (1.0 + age as f32 / RECENT_TOKENS).sqrt();
        match found.iter_mut().find(|one| one.token == token) {
            Some(one) => {
                *one = Continuation {
                    token,
                    longest_match: one.longest_match.max(matched),
                    age: one.age.min(age),
                    share: one.share + weight,
                }
            }
            None => found.push(Continuation { token, longest_match: matched, age, share: weight }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(lookup: &mut Lookup, recent: &[u32]) -> Vec<(u32, usize)> {
        let mut found = vec![];
        lookup.continuations(recent, &mut found);
        found.iter().map(|one| (one.token, one.age)).collect()
    }

    #[test]
    fn a_longer_match_outweighs_a_newer_one() {
        let mut lookup = Lookup::default();
        lookup.add_prompt(&[1, 2, 3, 4, 9, 3, 5]);
        assert_eq!(next(&mut lookup, &[3, 2, 1]), [(4, 4), (5, 1)]);
        assert_eq!(next(&mut lookup, &[7]), []);
    }

    #[test]
    fn replies_that_are_written_at_once_stay_apart() {
        let mut lookup = Lookup::default();
        let mut cursors = [[1, 2], [11, 12]].map(|prompt| lookup.add_prompt(&prompt));
        for token in 3..7 {
            lookup.push(&mut cursors[0], token);
            lookup.push(&mut cursors[1], 10 + token);
        }
        let mut found = vec![];
        for (recent, expected) in [([5, 4, 3, 2, 1], 6), ([15, 14, 13, 12, 11], 16)] {
            lookup.continuations(&recent, &mut found);
            assert_eq!((found.len(), found[0].token, found[0].longest_match), (1, expected, 5));
        }
    }

    #[test]
    fn a_repeated_prompt_counts_once_and_old_text_is_forgotten() {
        let mut lookup = Lookup::default();
        let prompt = (100..400).collect::<Vec<u32>>();
        for _ in 0..3 {
            lookup.add_prompt(&prompt);
        }
        assert_eq!(next(&mut lookup, &[200, 199]), [(201, 199 + 2 * (300 % PIECE))]);
        let mut cursor = Cursor::default();
        for index in 0..RING as u32 {
            lookup.push(&mut cursor, index % 50);
        }
        assert_eq!(next(&mut lookup, &[200, 199]), []);
        lookup.add_prompt(&prompt);
        assert_eq!(next(&mut lookup, &[200, 199]), [(201, 199)]);
    }
}
