//! Control tokens in a rendered chat: only the template's own count as such.
//!
//! Before rendering, a break goes into every other spelling of one, whole or in part, so that the tokenizer does not
//! see it. The breaks come out again before the text is cut into words. Control tokens also cut a
//! chat into pieces that tokenize alone, so a history that comes again is only looked up.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::Result;
use tokenizers::{Model, OffsetType, PreTokenizer};

use super::fragments::Fragments;
use super::{Tokenizer, cannot_tokenize};

/// This noncharacter breaks up the spelling of a token. Where the text itself has one, it is doubled.
pub const BREAK: char = '\u{fdd0}';
/// The most that each of the cache's two generations holds.
const GENERATION_BYTES: usize = 4 << 20;
const ENTRY_BYTES: usize = 96;

pub struct Controls {
    /// This finds the special tokens.
    special: AhoCorasick,
    /// This finds the special tokens, and the other added tokens that the template writes, such as
    /// `<tool_call>`.
    all: AhoCorasick,
    /// This finds the parts of those.
    fragments: Fragments,
    /// This finds every added token, as the tokenizer does.
    added: AhoCorasick,
    /// For each added token, whether it leaves the text before it alone, so that a chat may be cut there.
    is_cut: Vec<bool>,
    pieces: Mutex<Pieces>,
}

/// A piece that is used moves to the new generation. When that is full, the old one goes.
///
/// Pieces range from a few bytes to megabytes, so the bound is on bytes. An LRU crate that bounds the
/// number of entries would need as much code around it as this takes.
#[derive(Default)]
struct Pieces {
    new: HashMap<Box<str>, Vec<u32>>,
    old: HashMap<Box<str>, Vec<u32>>,
    new_bytes: usize,
}

impl Controls {
    pub fn new(tokenizer: &Tokenizer, template: &str) -> Result<Self> {
        let added: Vec<_> = tokenizer.inner.get_added_tokens_decoder().into_values().collect();
        let breakable = || added.iter().filter(|token| token.content.chars().nth(1).is_some());
        let is_markup = |text: &str| text.starts_with(['<', '[']) && template.contains(text);
        let all = breakable().filter(|token| token.special || is_markup(&token.content));
        let all: Vec<&str> = all.map(|token| token.content.as_str()).collect();
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(added.iter().map(|token| &token.content))?;
        let is_cut = added.iter().map(|token| !(token.lstrip || token.single_word || token.normalized));
        Ok(Self {
            special: AhoCorasick::new(breakable().filter(|token| token.special).map(|token| &token.content))?,
            all: AhoCorasick::new(&all)?,
            fragments: Fragments::new(&all, template),
            added: finder,
            is_cut: is_cut.collect(),
            pieces: Mutex::default(),
        })
    }

    /// Makes `text` stay text. The template's markup stays markup if `keeps_markup`.
    pub fn escape(&self, text: &mut String, keeps_markup: bool) {
        let finder = if keeps_markup { &self.special } else { &self.all };
        let mut starts: Vec<usize> =
            finder.find_overlapping_iter(text.as_str()).map(|found| found.start()).collect();
        starts.extend(self.fragments.find(text));
        if starts.is_empty() && !text.contains(BREAK) {
            return;
        }
        starts.sort_unstable();
        let mut escaped = String::with_capacity(text.len());
        for (at, char) in text.char_indices() {
            escaped.push(char);
            if char == BREAK || starts.binary_search(&at).is_ok() {
                escaped.push(BREAK);
            }
        }
        *text = escaped;
    }

    /// Takes the breaks out of escaped text.
    pub fn unescape(text: &str) -> String {
        let is_kept = kept_by_unescaping();
        text.chars().filter(|&char| is_kept(char)).collect()
    }

    /// The tokens of what a template made of escaped text.
    pub fn encode(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        let cuts = self
            .added
            .find_iter(text)
            .filter(|found| self.is_cut[found.pattern()])
            .map(|found| found.start());
        let mut tokens = vec![];
        let mut start = 0;
        let pieces = || self.pieces.lock().unwrap_or_else(PoisonError::into_inner);
        for end in cuts.chain([text.len()]) {
            let piece = &text[start..end];
            start = end;
            if !pieces().append_known(piece, &mut tokens) {
                let own = encode_escaped(&tokenizer.inner, piece).map_err(cannot_tokenize)?;
                tokens.extend(&own);
                pieces().insert(piece.into(), own);
            }
        }
        Ok(tokens)
    }
}

/// Given each character in turn, it drops a lone break and one of a pair.
fn kept_by_unescaping() -> impl Fn(char) -> bool {
    let is_dropped = Cell::new(false);
    move |char| {
        is_dropped.set(char == BREAK && !is_dropped.get());
        !is_dropped.get()
    }
}

/// Runs the tokenizer's own pipeline, with one more stage that undoes the escaping.
fn encode_escaped(tokenizer: &tokenizers::Tokenizer, text: &str) -> tokenizers::Result<Vec<u32>> {
    let mut splits = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
    if text.contains(BREAK) {
        let is_kept = kept_by_unescaping();
        splits.normalize(|split| {
            split.filter(&is_kept);
            Ok(())
        })?;
    }
    if let Some(words) = tokenizer.get_pre_tokenizer() {
        words.pre_tokenize(&mut splits)?;
    }
    splits.tokenize(|word| tokenizer.get_model().tokenize(word.get()))?;
    Ok(splits.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
}

impl Pieces {
    fn append_known(&mut self, piece: &str, tokens: &mut Vec<u32>) -> bool {
        if let Some((piece, own)) = self.old.remove_entry(piece) {
            self.insert(piece, own);
        }
        let Some(own) = self.new.get(piece) else { return false };
        tokens.extend(own);
        true
    }

    fn insert(&mut self, piece: Box<str>, tokens: Vec<u32>) {
        let bytes = ENTRY_BYTES + piece.len() + size_of_val(&tokens[..]);
        if self.new_bytes + bytes > GENERATION_BYTES {
            self.old = std::mem::take(&mut self.new);
            self.new_bytes = 0;
        }
        self.new_bytes += bytes;
        self.new.insert(piece, tokens);
    }
}
