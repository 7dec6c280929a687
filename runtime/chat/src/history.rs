//! Reshapes a history as agents send it into one that the template renders faithfully.
//!
//! Each change is local, so a longer history starts with the same prompt and finds it in the cache.

use std::collections::HashMap;

use crate::markup::{END_RESPONSE, RESPONSE};
use crate::message::{Message, Role};
use crate::template::Abilities;
use crate::tokenizer::BREAK;

/// Most templates print no ids, so a model pairs results with calls by their order.
pub fn put_results_in_call_order(messages: Vec<Message>) -> Vec<Message> {
    let turns = messages.chunk_by(|_, next| next.role != Role::Assistant);
    turns.flat_map(|turn| in_call_order(turn).unwrap_or_else(|| turn.into())).collect()
}

/// Orders an assistant's message and what follows it. Where the ids do not tell, there is no better order.
fn in_call_order(turn: &[Message]) -> Option<Vec<Message>> {
    let (assistant, rest) = turn.split_first()?;
    let calls = &assistant.tool_calls;
    let places: HashMap<&str, usize> =
        calls.iter().enumerate().filter_map(|(place, call)| Some((call.id.as_deref()?, place))).collect();
    if calls.len() < 2 || places.len() < calls.len() {
        return None;
    }
    let mut results: Vec<Option<&Message>> = vec![None; calls.len()];
    let mut others = vec![];
    for message in rest {
        if message.role != Role::Tool {
            others.push(message.clone());
        } else if results[*places.get(message.tool_call_id.as_deref()?)?].replace(message).is_some() {
            return None;
        }
    }
    // A call without a result gets an empty one, or the next result would seem to be its own.
    let answered = results.iter().rposition(Option::is_some)? + 1;
    let ordered = results[..answered].iter().zip(calls).map(|(result, call)| {
        result
            .cloned()
            .unwrap_or_else(|| Message { tool_call_id: call.id.clone(), ..Message::new(Role::Tool, "") })
    });
    Some([assistant.clone()].into_iter().chain(ordered).chain(others).collect())
}

/// Makes each of a message's calls a turn of its own, with its result after it.
pub fn split_parallel_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut split = vec![];
    let mut rest = messages.into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let later_calls = message.tool_calls.split_off(message.tool_calls.len().min(1));
        split.push(message);
        for call in later_calls {
            split.extend(rest.next_if(|next| next.role == Role::Tool));
            split.push(Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") });
        }
    }
    split
}

/// An agent that trims its history may drop the user's turn. An empty one then takes its place.
pub fn supply_user_turn(messages: &mut Vec<Message>, abilities: Abilities) {
    let opening = opening_of(messages);
    let is_needed = match messages.get(opening).map(|first| first.role) {
        Some(Role::Tool) => true,
        Some(Role::Assistant) if !abilities.takes_assistant_first => true,
        _ => {
            !abilities.takes_no_user
                && !messages.iter().any(|one| one.role == Role::User && !one.is_wrapped_result())
        }
    };
    if is_needed {
        messages.insert(opening, Message::new(Role::User, ""));
    }
}

/// For a template that takes only one system message, those that open the chat are joined. A later one
/// stays in its place: at the top, it would cost the chat its cached prefix.
pub fn place_system_messages(messages: &mut Vec<Message>, abilities: Abilities) {
    if abilities.takes_late_system {
        return;
    }
    let opening = opening_of(messages);
    if opening > 1 {
        let texts: Vec<String> = messages.drain(..opening).map(|message| message.content).collect();
        messages.insert(0, Message::new(Role::System, &texts.join("\n\n")));
    }
    let [open, close] = stand_in_marks();
    let kept = usize::from(abilities.takes_system);
    for late in messages.iter_mut().skip(kept).filter(|message| message.role == Role::System) {
        late.role = Role::User;
        if abilities.is_chatml && abilities.takes_repeated_roles {
            late.content = format!("{open}{}{close}", late.content.trim());
        }
    }
}

/// Qwen's templates drop all earlier reasoning once the user speaks again, which changes the cached
/// prefix. So a late system message passes through as a wrapped result, between marks that no client can write.
fn stand_in_marks() -> [String; 2] {
    [format!("{RESPONSE}{BREAK}system"), format!(">{BREAK}system{END_RESPONSE}")]
}

/// Makes the stand-ins in a rendered chat the system turns that they are.
pub fn restore_system_turns(text: String) -> String {
    if !text.contains(BREAK) {
        return text;
    }
    let [open, close] = stand_in_marks();
    text.replace(&format!("<|im_start|>user\n{open}"), "<|im_start|>system\n").replace(&close, "")
}

/// Joins neighbours of one role, for a template that demands that roles alternate.
pub fn join_repeated_roles(messages: &mut Vec<Message>) {
    messages.dedup_by(|later, earlier| {
        let is_repeated =
            later.role == earlier.role && later.role != Role::Tool && earlier.tool_calls.is_empty();
        if is_repeated {
            earlier.append_paragraph(&later.content);
            earlier.tool_calls.append(&mut later.tool_calls);
        }
        is_repeated
    });
}

/// How many system messages open the chat.
pub fn opening_of(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.role == Role::System).count()
}
