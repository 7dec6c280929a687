//! Tokens' log-probabilities, in the two shapes that OpenAI has for them.

use eitri_chat::tokenizer::Tokenizer;
use eitri_engine::Token;
use serde_json::{Map, Value, json};

pub fn of_chat(tokens: &[Token], tokenizer: &Tokenizer) -> Value {
    let entry = |&(id, logprob): &(u32, f32)| {
        let bytes = tokenizer.bytes_of(id);
        json!({ "token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes })
    };
    let content = tokens.iter().map(|token| {
        let mut drawn = entry(&(token.id, token.log_probability));
        drawn["top_logprobs"] = token.alternatives.iter().map(entry).collect();
        drawn
    });
    json!({ "content": content.collect::<Value>(), "refusal": null })
}

/// `offset` counts the characters of the tokens so far.
pub fn of_completion(tokens: &[Token], tokenizer: &Tokenizer, offset: &mut usize) -> Value {
    // A part of a character is named by its bytes, so that no two tokens share a key.
    let name = |id: u32| {
        let bytes = tokenizer.bytes_of(id);
        str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), String::from)
    };
    let top = |token: &Token| {
        let all = token.alternatives.iter().copied().chain([(token.id, token.log_probability)]);
        all.map(|(id, logprob)| (name(id), logprob.into())).collect::<Map<_, _>>()
    };
    let start = |token: &Token| {
        let is_first_of_a_char = |byte: &&u8| !(0x80..0xc0).contains(*byte);
        let end = *offset + tokenizer.bytes_of(token.id).iter().filter(is_first_of_a_char).count();
        std::mem::replace(offset, end)
    };
    json!({
        "tokens": tokens.iter().map(|token| name(token.id)).collect::<Value>(),
        "token_logprobs": tokens.iter().map(|token| token.log_probability).collect::<Value>(),
        "top_logprobs": tokens.iter().map(top).collect::<Value>(),
        "text_offset": tokens.iter().map(start).collect::<Value>(),
    })
}
