//! Finds where later prompts will part from this one, by asking the template for some.
//!
//! A template may write the end of a prompt differently once a reply follows it, and may rewrite
//! earlier turns when the user speaks again. Recurrent state can resume only before such places.

use anyhow::Result;
use serde_json::Value;

use super::{ChatTemplate, Message};
use crate::cache::{Mark, common_prefix};
use crate::engine::Prompt;
use crate::text::Tokenizer;

/// Of two places this close, the earlier serves for both.
const NEAR_TOKENS: usize = 4;
/// A shorter opening is not worth a snapshot.
const MIN_SHARED_TOKENS: usize = 32;
/// Text this far from a place does not change its tokens.
const MARGIN_BYTES: usize = 128;

impl ChatTemplate {
    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message], tools: &[Value]) -> Result<Prompt> {
        let text = self.render(messages, tools)?;
        let tokens = tokenizer.encode(&text, false)?;
        // A template that refuses one of these will not be sent it either.
        let shared_with = |kept: &[Message], added: &[&Message]| {
            let other =
                self.render_all(&kept.iter().chain(added.iter().copied()).collect::<Vec<_>>(), tools).ok()?;
            Some(shared_tokens(tokenizer, (&text, &tokens), &other).ok()?.min(tokens.len().checked_sub(1)?))
        };
        let (answer, question) = (Message::new("assistant", "0"), Message::new("user", "0"));
        let reasoned = Message { reasoning_content: Some("1".into()), ..answer.clone() };

        let next_turn =
            [&answer, &reasoned].into_iter().filter_map(|reply| shared_with(messages, &[reply])).min();
        let next_turn = next_turn.unwrap_or(tokens.len().saturating_sub(1));
        let opening = &messages[..messages.iter().take_while(|message| message.role == "system").count()];
        let mut marks = vec![Mark { len: next_turn, is_shared: false }];
        for len in [shared_with(messages, &[&answer, &question]), shared_with(opening, &[&question])]
            .into_iter()
            .flatten()
        {
            if len + NEAR_TOKENS >= next_turn {
                marks[0].len = marks[0].len.min(len);
            } else if len >= MIN_SHARED_TOKENS {
                marks.push(Mark { len, is_shared: true });
            }
        }
        Ok(Prompt { tokens, marks })
    }
}

/// How many of a text's tokens `other` starts with. It tokenizes the shorter side of their parting.
fn shared_tokens(tokenizer: &Tokenizer, (text, tokens): (&str, &[u32]), other: &str) -> Result<usize> {
    let parting = common_prefix(text.as_bytes(), other.as_bytes());
    let other = &other[..other.floor_char_boundary(parting + MARGIN_BYTES)];
    if parting < text.len() / 2 {
        return Ok(common_prefix(tokens, &tokenizer.encode(other, false)?));
    }
    let start = text.floor_char_boundary(parting.saturating_sub(MARGIN_BYTES));
    let (own, other) = (tokenizer.encode(&text[start..], false)?, tokenizer.encode(&other[start..], false)?);
    Ok(tokens.len().saturating_sub(own.len() - common_prefix(&own, &other)))
}
