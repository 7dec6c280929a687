//! Turns a chat into tokens, and finds where later prompts will part from them.

use anyhow::Result;
use eitri_ir::artifact::ChatInfo;
use serde_json::Value;

use crate::dialect::Dialect;
use crate::markup::{END_THINK, Reasoning, THINK};
use crate::message::{Chat, Message, Role};
use crate::prompt::{Mark, Prompt, PromptError, common_prefix};
use crate::template::{ChatTemplate, Rendering};
use crate::tokenizer::{Controls, Tokenizer};

/// Of two places this close, the earlier serves for both.
const NEAR_TOKENS: usize = 4;
/// A shorter opening is not worth a snapshot.
const MIN_SHARED_TOKENS: usize = 32;
/// Text this far from a place does not change its tokens.
const MARGIN_BYTES: usize = 128;

pub struct Prompter {
    pub template: ChatTemplate,
    pub dialect: Option<Dialect>,
    controls: Controls,
    knows_reasoning: bool,
    takes_late_system: bool,
}

impl Prompter {
    pub fn new(chat: &ChatInfo, thinking: Option<bool>, tokenizer: &Tokenizer) -> Result<Self> {
        let template = ChatTemplate::new(chat, thinking)?;
        let source = chat.template.as_deref().unwrap_or_default();
        let probe =
            [(Role::User, "0"), (Role::Assistant, "(before)"), (Role::System, "(late)"), (Role::User, "1")];
        let probe = template.render(&Chat::of(&probe.map(|(role, text)| Message::new(role, text))));
        Ok(Self {
            takes_late_system: probe.is_ok_and(|text| text.find("(late)") > text.find("(before)")),
            template,
            dialect: Some(Dialect::of(source)).filter(|&dialect| dialect != Dialect::Described),
            controls: Controls::new(tokenizer, source)?,
            knows_reasoning: source.contains(END_THINK),
        })
    }

    /// The prompt, and how the reply to it starts.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        mut chat: Chat,
        context: usize,
    ) -> Result<(Prompt, Reasoning)> {
        if chat.messages.len() >= context {
            return Err(PromptError::FarTooLong { context }.into());
        }
        self.place_system_messages(&mut chat.messages);
        self.escape(&mut chat);
        let rendering = self.template.rendering(&chat);
        let text = rendering.render(chat.messages.len(), &[])?;
        if tokenizer.exceeds(&text, 2 * context)? {
            return Err(PromptError::FarTooLong { context }.into());
        }
        let tokens = self.controls.encode(tokenizer, &text)?;
        let shared_with = |other: String| {
            let parting = common_prefix(text.as_bytes(), other.as_bytes());
            let other =
                self.controls.encode(tokenizer, &other[..other.floor_char_boundary(parting + MARGIN_BYTES)]);
            Some(common_prefix(tokens.split_last()?.1, &other.ok()?))
        };
        let marks = marks(&rendering, opening_of(&chat.messages), tokens.len(), shared_with);
        let reasoning = match text.trim_end() {
            text if text.ends_with(THINK) => Reasoning::Open,
            text if self.knows_reasoning && !text.ends_with(END_THINK) => Reasoning::Possible,
            _ => Reasoning::Closed,
        };
        Ok((Prompt { tokens, marks }, reasoning))
    }

    /// For a template that takes only one system message, those that open the chat are joined. A
    /// later one becomes the user's: at the top, it would cost the chat its cached prefix.
    fn place_system_messages(&self, messages: &mut Vec<Message>) {
        if self.takes_late_system {
            return;
        }
        let opening = opening_of(messages);
        if opening > 1 {
            let texts: Vec<String> = messages.drain(..opening).map(|message| message.content).collect();
            messages.insert(0, Message::new(Role::System, &texts.join("\n\n")));
        }
        for late in messages.iter_mut().skip(1).filter(|message| message.role == Role::System) {
            late.role = Role::User;
        }
    }

    /// A system prompt may explain the markup, the assistant writes it, and templates let a user
    /// message be a tool's response that is wrapped already. Nobody writes special tokens.
    fn escape(&self, chat: &mut Chat) {
        for Message { role, content, reasoning_content, tool_calls, tool_call_id, name } in &mut chat.messages
        {
            let is_wrapped =
                content.trim().starts_with("<tool_response>") && content.trim().ends_with("</tool_response>");
            let keeps_markup = match role {
                Role::System | Role::Assistant => true,
                Role::User => is_wrapped,
                Role::Tool => false,
            };
            self.controls.escape(content, keeps_markup);
            for text in [reasoning_content, tool_call_id, name].into_iter().flatten() {
                self.controls.escape(text, keeps_markup);
            }
            for call in tool_calls {
                for text in call.id.iter_mut().chain([&mut call.name]) {
                    self.controls.escape(text, true);
                }
                self.escape_value(&mut call.arguments);
            }
        }
        for value in chat.tools.iter_mut().chain(chat.variables.values_mut()) {
            self.escape_value(value);
        }
    }

    fn escape_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.controls.escape(text, true),
            Value::Array(items) => {
                for item in items.iter_mut() {
                    self.escape_value(item);
                }
            }
            Value::Object(members) => {
                for (mut key, mut member) in std::mem::take(members) {
                    self.controls.escape(&mut key, true);
                    self.escape_value(&mut member);
                    members.insert(key, member);
                }
            }
            _ => {}
        }
    }
}

/// How many system messages open the chat.
fn opening_of(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.role == Role::System).count()
}

/// A template may write the end of a prompt differently once a reply follows it, and may rewrite
/// earlier turns when the user speaks again. Recurrent state can resume only before such places,
/// so this asks the template for some later prompts. One that it refuses will not be sent either.
fn marks(
    chat: &Rendering,
    opening: usize,
    len: usize,
    shared_with: impl Fn(String) -> Option<usize>,
) -> Vec<Mark> {
    let shared = |kept: usize, added: &[&Message]| shared_with(chat.render(kept, added).ok()?);
    let all = chat.message_count();
    let answer = Message::new(Role::Assistant, "0");
    let question = Message::new(Role::User, "0");
    let reasoned = Message { reasoning_content: Some("1".into()), ..answer.clone() };

    let next_turn = [&answer, &reasoned].into_iter().filter_map(|reply| shared(all, &[reply])).min();
    let next_turn = next_turn.unwrap_or(len.saturating_sub(1));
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
