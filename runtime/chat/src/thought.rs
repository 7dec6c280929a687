//! Follows a reply's text to where its reasoning ends and its answer begins.

use crate::markup::{END_THINK, Reasoning, THINK};

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// Nothing has come but white space and what may be the start of a think block.
    Opening,
    Inside,
    /// The block has closed, and only the white space after it has come.
    Leaving,
    Answer,
}

pub struct Thought {
    place: Place,
    /// At the opening, the text that is held back. Inside, the end of the text, which may begin the closing tag.
    recent: String,
}

impl Thought {
    /// This ends a think block as a model would.
    pub const CLOSING: &str = "\n</think>";

    pub fn new(reasoning: Reasoning) -> Self {
        let place = match reasoning {
            Reasoning::Open => Place::Inside,
            Reasoning::Possible => Place::Opening,
            Reasoning::Closed => Place::Answer,
        };
        Self { place, recent: String::new() }
    }

    pub fn is_open(&self) -> bool {
        self.place == Place::Inside
    }

    /// Parts the next text into what belongs to the think block, markup included, and what to the answer.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, String) {
        let mut text = text.to_string();
        if self.place == Place::Opening {
            text.insert_str(0, &std::mem::take(&mut self.recent));
            if text.trim_start().starts_with(THINK) {
                self.place = Place::Inside;
            } else if THINK.starts_with(text.trim_start()) && !is_last {
                self.recent = text;
                return Default::default();
            } else {
                self.place = Place::Answer;
            }
        }
        let mut start = 0;
        if self.place == Place::Inside {
            start = self.end_of_block(&text).unwrap_or(text.len());
        }
        if self.place == Place::Leaving {
            start = text.len() - text[start..].trim_start().len();
            if start < text.len() {
                self.place = Place::Answer;
            }
        }
        let answer = text.split_off(start);
        (text, answer)
    }

    /// Leaves the block if it closes in `text`, and says where.
    fn end_of_block(&mut self, text: &str) -> Option<usize> {
        let earlier = self.recent.len();
        self.recent += text;
        if let Some(start) = self.recent.find(END_THINK) {
            self.place = Place::Leaving;
            return Some(start + END_THINK.len() - earlier);
        }
        self.recent
            .drain(..self.recent.floor_char_boundary(self.recent.len().saturating_sub(END_THINK.len())));
        None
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
        fn the_answer_is_what_follows_the_block_however_the_text_is_cut(
            whole in "( |<think>|<th)(</think>|</th|[é \n<a]){0,8}",
            piece_len in 1..12usize,
        ) {
            let expected = match whole.trim_start().strip_prefix(THINK) {
                Some(rest) => rest.split_once(END_THINK).map_or("", |(_, answer)| answer.trim_start()),
                None => &whole,
            };
            let chars: Vec<char> = whole.chars().collect();
            let mut thought = Thought::new(Reasoning::Possible);
            let mut parts: Vec<_> =
                chars.chunks(piece_len).map(|piece| thought.push(&String::from_iter(piece), false)).collect();
            parts.push(thought.push("", true));
            let (block, answer): (String, String) = parts.into_iter().unzip();
            prop_assert_eq!(&answer, expected);
            prop_assert_eq!(&(block + &answer), &whole);
        }
    }
}
