//! Finds the parts of control tokens at a text's two ends, which what stands beside the text could complete.

use std::collections::HashSet;

use crate::markup::is_space;

pub struct Fragments {
    /// Every start of a token that is not the whole token.
    starts: HashSet<String>,
    longest: usize,
    /// What is left of a token after a start that the template writes right before a value, as in `'<' ~ key`.
    rests: Vec<String>,
}

impl Fragments {
    pub fn new(tokens: &[&str], template: &str) -> Self {
        // Breaking up the ends of plain words would hide keys such as `name` from the template.
        let tokens: Vec<&str> =
            tokens.iter().copied().filter(|token| !token.starts_with(char::is_alphanumeric)).collect();
        let splits =
            || tokens.iter().flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
        let starts: HashSet<String> = splits().map(|(start, _)| start.into()).collect();
        let longest = starts.iter().map(String::len).max().unwrap_or(0);
        let mut fragments = Self { starts, longest, rests: vec![] };

        // A template's own text ends at a quote or a tag.
        let ends = template.match_indices(['\'', '"', '{']).map(|(end, _)| &template[..end]);
        let written: HashSet<&str> = ends.flat_map(|text| fragments.starts_that_end(text)).collect();
        fragments.rests =
            splits().filter(|(start, _)| written.contains(start)).map(|(_, rest)| rest.into()).collect();
        fragments
    }

    /// The offset of each fragment's first character. White space around the text does not count, since templates
    /// trim it.
    pub fn find(&self, text: &str) -> Vec<usize> {
        let end = text.trim_end_matches(is_space).len();
        let mut found: Vec<usize> = self.starts_that_end(text).map(|start| end - start.len()).collect();
        let trimmed = text.trim_matches(is_space);
        let continues = |rest: &String| trimmed.starts_with(rest.as_str()) || rest.starts_with(trimmed);
        if !trimmed.is_empty() && self.rests.iter().any(continues) {
            found.push(end - trimmed.len());
        }
        found
    }

    fn starts_that_end<'t>(&self, text: &'t str) -> impl Iterator<Item = &'t str> {
        let text = text.trim_end_matches(is_space);
        let ends = text.char_indices().rev().map(|(at, _)| &text[at..]);
        ends.take_while(|end| end.len() <= self.longest).filter(|end| self.starts.contains(*end))
    }
}
