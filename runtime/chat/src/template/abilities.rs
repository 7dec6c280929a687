//! What a template can render. It is asked with small chats, since its source does not say.

use serde_json::{Value, json};

use super::ChatTemplate;
use crate::message::Role::{Assistant, System, Tool, User};
use crate::message::{Chat, Message, Role, ToolCall};

#[derive(Clone, Copy, Default)]
pub struct Abilities {
    pub takes_system: bool,
    /// Whether it writes a system message in the middle of a chat where it stands.
    pub takes_late_system: bool,
    /// Whether a user's turn is `<|im_start|>user` and a line end, so that a system turn can take its place.
    pub is_chatml: bool,
    pub takes_repeated_roles: bool,
    pub takes_no_user: bool,
    pub takes_assistant_first: bool,
    /// Whether it writes the calls of a history and their results.
    pub writes_calls: bool,
    pub takes_parallel_calls: bool,
}

impl Abilities {
    pub(super) fn of(template: &ChatTemplate, tools: &[Value]) -> Self {
        let render = |messages: Vec<Message>| {
            template.render(&Chat { messages, tools: tools.into(), ..Chat::default() }).ok()
        };
        let plain = |turns: &[(Role, &str)]| {
            render(turns.iter().map(|&(role, text)| Message::new(role, text)).collect())
        };
        let late = plain(&[(User, "0"), (Assistant, "(before)"), (System, "(late)"), (User, "1")]);
        let second_turn = plain(&[(User, "0"), (Assistant, "1"), (User, "(user)")]);
        Self {
            takes_system: plain(&[(System, "0"), (User, "1")]).is_some(),
            takes_late_system: late.is_some_and(|text| text.find("(late)") > text.find("(before)")),
            is_chatml: second_turn.is_some_and(|text| text.contains("<|im_start|>user\n(user)<|im_end|>")),
            takes_repeated_roles: plain(&[(User, "0"), (User, "1")]).is_some(),
            takes_no_user: plain(&[(System, "0"), (Assistant, "1")]).is_some(),
            takes_assistant_first: plain(&[(Assistant, "0"), (User, "1")]).is_some(),
            writes_calls: render(with_calls(1))
                .is_some_and(|text| text.contains("(call)") && text.contains("(result)")),
            takes_parallel_calls: render(with_calls(2)).is_some(),
        }
    }
}

pub(super) fn sample_tool() -> Value {
    let parameters =
        json!({ "type": "object", "properties": { "text": { "type": "string", "description": "0" } } });
    json!({ "type": "function", "function": { "name": "(tool)", "description": "0", "parameters": parameters } })
}

fn with_calls(count: usize) -> Vec<Message> {
    // Mistral's templates demand ids of nine characters.
    let ids = (0..count).map(|index| Some(format!("{index:09}")));
    let call = |id| ToolCall { id, name: "(tool)".into(), arguments: json!({ "text": "(call)" }) };
    let calls = Message { tool_calls: ids.clone().map(call).collect(), ..Message::new(Assistant, "") };
    let results = ids.map(|tool_call_id| Message { tool_call_id, ..Message::new(Tool, "(result)") });
    [Message::new(User, "0"), calls].into_iter().chain(results).collect()
}
