//! Turns text into tokens and back.

mod control;
mod fragments;
mod stream;
mod usual;

use std::collections::HashSet;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
pub use control::{BREAK, Controls};
use llguidance::toktrie::TokTrie;
pub use stream::{Decoder, StopStrings};

use crate::markup::MARKUP;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// These special tokens are left out of a reply's text. The markup that the parser reads is not among
    /// them.
    silent: HashSet<u32>,
    spellings: OnceLock<Result<Vec<Vec<u8>>>>,
}

impl Tokenizer {
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let inner = usual::read(json).map_or_else(|| tokenizers::Tokenizer::from_bytes(json), Ok);
        let mut inner = inner.map_err(|error| anyhow!(error))?;
        // Some files keep the settings of a training run, which would cut or pad prompts in silence.
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let added = inner.get_added_tokens_decoder().into_iter();
        let silent = added.filter(|(_, token)| token.special && !MARKUP.contains(&token.content.as_str()));
        Ok(Self { silent: silent.map(|(id, _)| id).collect(), inner, spellings: OnceLock::new() })
    }

    /// `framed` adds what the model expects around raw text, such as a BOS token. A chat template
    /// writes those itself.
    pub fn encode(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, framed).map_err(cannot_tokenize)?.get_ids().to_vec())
    }

    /// Estimates the tokens of a text that is sure to have more than `limit`. It reads little more than those.
    pub fn estimate_beyond(&self, text: &str, limit: usize) -> Result<Option<usize>> {
        const USUAL_BYTES_PER_TOKEN: usize = 6;
        const PIECE_BYTES: usize = 16 << 10;
        const TOKENS_ADDED_BY_A_CUT: usize = 16;
        if text.len() <= limit * USUAL_BYTES_PER_TOKEN {
            return Ok(None);
        }
        let mut rest = text;
        let mut count = 0;
        while !rest.is_empty() && count <= limit {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            count += self.encode(piece, false)?.len().saturating_sub(TOKENS_ADDED_BY_A_CUT);
        }
        Ok((count > limit).then(|| count * text.len() / (text.len() - rest.len())))
    }

    /// The text of `tokens`, without control tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let spoken: Vec<u32> = tokens.iter().copied().filter(|token| !self.silent.contains(token)).collect();
        self.decode_all(&spoken)
    }

    pub fn decode_all(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(|error| anyhow!("cannot decode tokens: {error}"))
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// Returns each token's bytes, which need not be whole characters. A control token's bytes start with
    /// llguidance's marker. The table is built when it is first needed.
    pub fn spellings(&self) -> Result<&[Vec<u8>]> {
        let build = || {
            let mut all = llguidance::token_bytes_from_tokenizer_json(&serde_json::to_value(&self.inner)?)?;
            for (id, tag) in MARKUP.into_iter().filter_map(|tag| Some((self.id_of(tag)?, tag))) {
                all[id as usize] = tag.into();
            }
            Ok(all)
        };
        let spellings = self.spellings.get_or_init(build).as_deref();
        spellings.map_err(|error| anyhow!("the tokenizer does not give its tokens' bytes: {error}"))
    }

    /// Returns a token's bytes. For a control token, those are its name.
    pub fn bytes_of(&self, token: u32) -> &[u8] {
        let spelling = self.spellings().ok().and_then(|all| all.get(token as usize));
        match spelling.map_or(&[][..], Vec::as_slice) {
            [TokTrie::SPECIAL_TOKEN_MARKER, name @ ..] if !name.is_empty() => name,
            bytes => bytes,
        }
    }
}

fn cannot_tokenize(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("cannot tokenize: {error}")
}
