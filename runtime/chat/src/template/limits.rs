//! How much work a template may do for a chat. A unit of Jinja's fuel is one instruction, or 64 bytes that are copied.

use std::sync::atomic::{AtomicUsize, Ordering};

use eitri_ir::jinja::Size;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, State};
use serde_json::Value;

use crate::message::Chat;

const FOR_ANY_CHAT: usize = 100_000;
const PER_MESSAGE: usize = 2000;
const PER_JSON_VALUE: usize = 200;
/// Some templates look through the whole history for each message.
const PER_PAIR_OF_MESSAGES: usize = 20;
/// This takes a second or two.
const MOST: usize = 50_000_000;
/// No request has a value this large.
const MAX_VALUE_BYTES: usize = 64 << 20;
const STORE_TEST: &str = "within_limits";

/// Gives one rendering its fuel. The checks of what it stores get as much again.
pub fn apply(jinja: &mut Environment, fuel: usize) {
    jinja.set_fuel(Some(fuel as u64));
    let room = AtomicUsize::new(fuel);
    jinja.add_test(STORE_TEST, move |stored: &minijinja::Value| {
        let size = Size::of(stored, room.load(Ordering::Relaxed), usize::MAX)?;
        room.fetch_sub(size.values, Ordering::Relaxed);
        Ok::<_, Error>(true)
    });
}

pub fn check_writable(state: &State, value: &minijinja::Value) -> Result<(), Error> {
    let (_, fuel_left) = state.fuel_levels().unwrap_or_default();
    Size::of(value, fuel_left as usize, MAX_VALUE_BYTES).map(drop)
}

/// Adds a test after each `{% set space.name = ... %}`. Only such a store lets a value hold itself or grow deeper
/// in a loop, and Jinja's own operators would overflow the stack on that.
pub fn with_checked_stores(source: &str) -> String {
    let mut checked = String::new();
    let mut copied = 0;
    let mut tag = vec![];
    for (token, span) in tokenize(source, false, SyntaxConfig::default()).map_while(Result::ok) {
        match token {
            Token::BlockStart => tag.clear(),
            Token::BlockEnd => {
                checked += &source[copied..span.start_offset as usize];
                copied = span.start_offset as usize;
                // The tag's own end closes the last test, and so still decides on the white space after it.
                for target in stored_attributes(&tag) {
                    checked += &format!(" %}}{{% if {target} is {STORE_TEST} %}}{{% endif ");
                }
            }
            token => tag.push(token),
        }
    }
    checked + &source[copied..]
}

/// Each `space.name` before the `=` of a `set`.
fn stored_attributes(tag: &[Token]) -> Vec<String> {
    let [Token::Ident("set"), rest @ ..] = tag else { return vec![] };
    let is_target = |token: &&Token| {
        matches!(token, Token::Ident(_) | Token::Dot | Token::Comma | Token::ParenOpen | Token::ParenClose)
    };
    let (targets, [Token::Assign, ..]) = rest.split_at(rest.iter().take_while(is_target).count()) else {
        return vec![];
    };
    let path = |target: &[Token]| {
        let names: Vec<&str> = target.iter().filter_map(name_of).collect();
        (names.len() > 1).then(|| names.join("."))
    };
    targets.split(|token| matches!(token, Token::Comma)).filter_map(path).collect()
}

fn name_of<'a>(token: &Token<'a>) -> Option<&'a str> {
    if let Token::Ident(name) = token { Some(name) } else { None }
}

pub fn fuel_for(chat: &Chat) -> usize {
    let mut fuel = FOR_ANY_CHAT + PER_PAIR_OF_MESSAGES * chat.messages.len().pow(2);
    for message in &chat.messages {
        let reasoning_bytes = message.reasoning_content.as_ref().map_or(0, String::len);
        fuel += PER_MESSAGE + message.content.len() + reasoning_bytes;
        for call in &message.tool_calls {
            fuel += PER_MESSAGE + call.name.len() + for_json(&call.arguments);
        }
    }
    fuel += chat.tools.iter().chain(chat.variables.values()).map(for_json).sum::<usize>();
    fuel.min(MOST)
}

fn for_json(value: &Value) -> usize {
    let inner = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(for_json).sum(),
        Value::Object(members) => members.iter().map(|(key, member)| key.len() + for_json(member)).sum(),
        _ => 0,
    };
    PER_JSON_VALUE + inner
}
