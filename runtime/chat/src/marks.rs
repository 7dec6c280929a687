//! Finds where later prompts will part from this one.

use crate::message::{Message, Role};
use crate::prompt::Mark;
use crate::template::Rendering;

/// Of two places this close, the earlier serves for both.
const NEAR_TOKENS: usize = 4;
/// A shorter opening is not worth a snapshot.
const MIN_SHARED_TOKENS: usize = 32;

/// A template may write the end of a prompt differently once a reply follows it, and may rewrite
/// earlier turns when the user speaks again. Recurrent state can resume only before such places,
/// so this asks the template for some later prompts. One that it refuses will not be sent either.
pub fn marks(
    chat: &Rendering,
    opening: usize,
    prompt_len: usize,
    shared_with: impl Fn(String) -> Option<usize>,
) -> Vec<Mark> {
    let shared = |kept: usize, added: &[&Message]| shared_with(chat.render(kept, added, true).ok()?);
    let all = chat.message_count();
    let answer = Message::new(Role::Assistant, "0");
    let question = Message::new(Role::User, "0");
    let reasoned = Message { reasoning_content: Some("1".into()), ..answer.clone() };

    let next_turn = [&answer, &reasoned].into_iter().filter_map(|reply| shared(all, &[reply])).min();
    let next_turn = next_turn.unwrap_or(prompt_len.saturating_sub(1));
    let mut marks = vec![Mark { len: next_turn, is_shared: false }];
    for len in [shared(all, &[&answer, &question]), shared(opening, &[&question])].into_iter().flatten() {
        if len + NEAR_TOKENS >= next_turn {
            marks[0].len = marks[0].len.min(len);
        } else if len >= MIN_SHARED_TOKENS {
            marks.push(Mark { len, is_shared: true });
        }
    }
    marks
}
