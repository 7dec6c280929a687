//! A reply's text as its tokens come.

use anyhow::Result;

use super::Tokenizer;

/// Each token decodes all that are held back, so a long run of broken characters is given out in parts.
const MAX_HELD_TOKENS: usize = 16;
const MAX_TOKENS_OF_A_CHAR: usize = 4;

/// Decodes a reply token by token, giving out only whole characters.
///
/// The `DecodeStream` of tokenizers cannot give up the bytes that it holds when a reply ends. It also
/// skips either all special tokens or none, and the parser of replies needs some of them.
pub struct Decoder {
    /// The last piece's tokens, which decide spacing in some tokenizers, then those held back.
    window: Vec<u32>,
    given: usize,
    /// After a long run of broken characters, the held tokens start with this many that were given out already.
    given_chars: usize,
}

impl Decoder {
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self> {
        let last = &prompt[prompt.len().saturating_sub(1)..];
        let window = if is_unfinished(&tokenizer.decode(last)?) { vec![] } else { last.to_vec() };
        Ok(Self { given: window.len(), window, given_chars: 0 })
    }

    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<String> {
        if tokenizer.silent.contains(&token) {
            return Ok(String::new());
        }
        self.window.push(token);
        let text = self.held_back(tokenizer)?;
        if text.is_empty() || is_unfinished(&text) {
            let is_long = self.window.len() - self.given > MAX_HELD_TOKENS;
            return if is_long { self.give_all_but_the_last(tokenizer, text) } else { Ok(String::new()) };
        }
        self.window.drain(..self.given);
        self.given = self.window.len();
        self.given_chars = 0;
        Ok(text)
    }

    /// Only a text's last character can still change.
    fn give_all_but_the_last(&mut self, tokenizer: &Tokenizer, mut text: String) -> Result<String> {
        self.window.drain(..self.window.len() - MAX_TOKENS_OF_A_CHAR);
        self.given = 0;
        self.given_chars = tokenizer.decode(&self.window)?.chars().count().saturating_sub(1);
        text.pop();
        Ok(text)
    }

    /// The text that has not been given out, which may end in a broken character.
    pub fn held_back(&self, tokenizer: &Tokenizer) -> Result<String> {
        let before = tokenizer.decode(&self.window[..self.given])?;
        let all = tokenizer.decode(&self.window)?;
        match all.strip_prefix(&before) {
            Some(rest) => Ok(rest.chars().skip(self.given_chars).collect()),
            None => tokenizer.decode(&self.window[self.given..]),
        }
    }
}

fn is_unfinished(text: &str) -> bool {
    text.ends_with(char::REPLACEMENT_CHARACTER)
}

/// Ends a stream of text before the first stop string, holding back what might begin one.
pub struct StopStrings {
    stops: Vec<String>,
    pub held_back: String,
}

impl StopStrings {
    pub fn new(stops: &[String]) -> Self {
        Self { stops: stops.into(), held_back: String::new() }
    }

    /// The text that is now safe to give out, and the index of the stop string that follows it, if one does.
    pub fn push(&mut self, text: &str) -> (String, Option<usize>) {
        let held = &mut self.held_back;
        held.push_str(text);
        let found = self.stops.iter().enumerate().filter_map(|(index, stop)| Some((held.find(stop)?, index)));
        if let Some((end, index)) = found.min() {
            held.truncate(end);
            return (std::mem::take(held), Some(index));
        }
        let begins_a_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&held[start..]));
        let safe = held.char_indices().map(|(start, _)| start).find(begins_a_stop).unwrap_or(held.len());
        (held.drain(..safe).collect(), None)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn text_ends_before_the_stop_however_it_is_cut(pieces in prop::collection::vec("[abé]{0,3}", 0..12), stop in "[abé]{1,4}") {
            let (whole, stops) = (pieces.concat(), [stop.clone()]);
            let (mut filter, mut out) = (StopStrings::new(&stops), String::new());
            let stopped = pieces.iter().any(|piece| {
                let (text, found) = filter.push(piece);
                out += &text;
                found.is_some()
            });
            prop_assert_eq!(stopped, whole.contains(&stop));
            prop_assert_eq!(out + &filter.held_back, whole.split(&stop).next().unwrap());
        }
    }
}
