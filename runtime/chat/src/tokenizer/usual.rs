//! Reads the usual kind of `tokenizer.json` quickly, since a start waits for it.
//!
//! The library's own reader first copies all merges into generic values, which takes longer than the rest of its work.

use std::{fmt, iter, thread};

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer,
};

/// It gives `None` for any other file, which is then left to the library, whether to read or to refuse.
pub fn read(json: &[u8]) -> Option<Tokenizer> {
    let file: File = serde_json::from_slice(json).ok()?;
    if file.version != "1.0" {
        return None;
    }
    let mut tokenizer = Tokenizer::new(file.model.build()?);
    tokenizer.with_normalizer(file.normalizer).ok()?;
    tokenizer.with_pre_tokenizer(file.pre_tokenizer);
    tokenizer.with_post_processor(file.post_processor);
    tokenizer.with_decoder(file.decoder);
    tokenizer.add_tokens(file.added_tokens).ok()?;
    Some(tokenizer)
}

#[derive(Deserialize)]
struct File<'j> {
    version: String,
    added_tokens: Vec<AddedToken>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<DecoderWrapper>,
    #[serde(borrow)]
    model: Model<'j>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Model<'j> {
    r#type: String,
    dropout: Option<IgnoredAny>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    #[serde(default)]
    fuse_unk: bool,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
    #[serde(borrow)]
    vocab: &'j RawValue,
    merges: &'j RawValue,
}

impl Model<'_> {
    fn build(self) -> Option<BPE> {
        if self.r#type != "BPE" || self.dropout.is_some() {
            return None;
        }
        let (vocab, merges) = thread::scope(|scope| {
            let merges = scope.spawn(|| serde_json::from_str::<Vec<Merge>>(self.merges.get()).ok());
            (
                serde_json::Deserializer::from_str(self.vocab.get()).deserialize_map(VocabVisitor).ok(),
                merges.join(),
            )
        });
        let mut builder = BPE::builder()
            .vocab_and_merges(vocab?, merges.ok()??.into_iter().map(|merge| merge.0).collect())
            .fuse_unk(self.fuse_unk)
            .byte_fallback(self.byte_fallback)
            .ignore_merges(self.ignore_merges);
        if let Some(token) = self.unk_token {
            builder = builder.unk_token(token);
        }
        if let Some(prefix) = self.continuing_subword_prefix {
            builder = builder.continuing_subword_prefix(prefix);
        }
        if let Some(suffix) = self.end_of_word_suffix {
            builder = builder.end_of_word_suffix(suffix);
        }
        builder.build().ok()
    }
}

struct VocabVisitor;

impl<'de> Visitor<'de> for VocabVisitor {
    type Value = Vocab;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("tokens with their ids")
    }

    /// The entries are listed first, so that the table never has to grow.
    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Vocab, A::Error> {
        let listed: Vec<(String, u32)> =
            iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>()?;
        Ok(listed.into_iter().collect())
    }
}

/// A file has two tokens in a list, or in one string with a space between them.
struct Merge((String, String));

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("two tokens")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Merge, E> {
        match text.split_once(' ') {
            Some((left, right)) if !right.contains(' ') && !left.starts_with("#version") => {
                Ok(Merge((left.into(), right.into())))
            }
            _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, tokens: A) -> Result<Merge, A::Error> {
        Deserialize::deserialize(de::value::SeqAccessDeserializer::new(tokens)).map(Merge)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn file(model: &Value) -> Vec<u8> {
        let mut whole = json!({
            "version": "1.0",
            "added_tokens": [{
                "id": 4, "content": "<s>", "single_word": false, "lstrip": true, "rstrip": false,
                "normalized": false, "special": true,
            }],
            "normalizer": { "type": "NFC" },
            "pre_tokenizer": { "type": "Whitespace" },
            "decoder": { "type": "Fuse" },
            "model": { "type": "BPE", "vocab": { "a": 0, "b": 1, "ab": 2, "?": 3 }, "merges": [["a", "b"]] },
        });
        whole["model"].as_object_mut().unwrap().extend(model.as_object().unwrap().clone());
        whole.to_string().into()
    }

    #[test]
    fn it_gives_what_the_library_gives() {
        let flags =
            json!({ "unk_token": "?", "fuse_unk": true, "byte_fallback": true, "ignore_merges": true });
        let affixes = json!({ "continuing_subword_prefix": "", "end_of_word_suffix": "?", "dropout": null });
        for model in [json!({}), json!({ "merges": ["a b"] }), flags, affixes] {
            let [quick, expected] =
                [read(&file(&model)).unwrap(), Tokenizer::from_bytes(file(&model)).unwrap()];
            assert_eq!(quick.to_string(false).unwrap(), expected.to_string(false).unwrap());
        }
    }

    #[test]
    fn anything_unusual_is_left_to_the_library() {
        for model in [
            json!({ "type": "WordLevel" }),
            json!({ "dropout": 0.5 }),
            json!({ "new_setting": 1 }),
            json!({ "merges": ["#version: 0.2", "a b"] }),
            json!({ "merges": ["a b b"] }),
            json!({ "merges": [["a", "b", "b"]] }),
            json!({ "merges": [["b", "a"]] }),
        ] {
            assert!(read(&file(&model)).is_none(), "{model}");
        }
    }
}
