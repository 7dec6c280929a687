//! Turns a chat into tokens.

use anyhow::Result;
use eitri_ir::artifact::ChatInfo;

use crate::dialect::Dialect;
use crate::escape::escape;
use crate::image::{ImageFile, ImageReader};
use crate::marks::marks;
use crate::markup::{END_THINK, Reasoning, THINK};
use crate::message::{Chat, ChatEnd, Role};
use crate::prompt::{Prompt, PromptError, common_prefix, counting_limit};
use crate::template::{ChatTemplate, Rendering};
use crate::tokenizer::{BREAK, Controls, Tokenizer};
use crate::{attachments, described, history};

/// Text this far from a place does not change its tokens.
const MARGIN_BYTES: usize = 128;

pub struct Prompter {
    pub template: ChatTemplate,
    controls: Controls,
    knows_reasoning: bool,
    /// A model without a vision tower has none.
    images: Option<ImageReader>,
}

impl Prompter {
    pub fn new(chat: &ChatInfo, thinking: Option<bool>, tokenizer: &Tokenizer) -> Result<Self> {
        let source = chat.template.as_deref().unwrap_or_default();
        Ok(Self {
            template: ChatTemplate::new(chat, thinking)?,
            controls: Controls::new(tokenizer, source)?,
            knows_reasoning: source.contains(END_THINK),
            images: None,
        })
    }

    pub fn with_images(self, images: Option<ImageReader>) -> Self {
        Self { images, ..self }
    }

    /// The prompt, and how the reply to it starts.
    pub fn prompt(&self, tokenizer: &Tokenizer, chat: Chat, context: usize) -> Result<(Prompt, Reasoning)> {
        if chat.messages.len() > counting_limit(context) {
            return Err(PromptError::TooLong { tokens: chat.messages.len(), context }.into());
        }
        let (chat, files) = self.for_template(chat)?;
        let rendering = self.template.rendering(&chat);
        let text = whole_text(&rendering, chat.end)?;
        if let Some(tokens) = tokenizer.estimate_beyond(&text, counting_limit(context))? {
            return Err(PromptError::TooLong { tokens, context }.into());
        }
        chat.cancellation.check()?;
        let tokens = self.controls.encode(tokenizer, &text)?;
        let shared_with = |other: String| {
            let other = history::restore_system_turns(other);
            let parting = common_prefix(text.as_bytes(), other.as_bytes());
            let other =
                self.controls.encode(tokenizer, &other[..other.floor_char_boundary(parting + MARGIN_BYTES)]);
            Some(common_prefix(tokens.split_last()?.1, &other.ok()?))
        };
        let marks = marks(&rendering, history::opening_of(&chat.messages), tokens.len(), shared_with);
        let mut prompt = Prompt { tokens, marks, images: vec![] };
        if let Some(reader) = &self.images {
            let files = attachments::in_order(&chat.messages, &files);
            prompt = attachments::expand(prompt, &files, reader, context, &chat.cancellation)?;
        }
        Ok((prompt, self.reasoning_after(&text, &chat)))
    }

    /// The prompt as text, in which a control token and text that spells one look alike.
    pub fn text(&self, chat: Chat) -> Result<String> {
        let (chat, _) = self.for_template(chat)?;
        Ok(Controls::unescape(&whole_text(&self.template.rendering(&chat), chat.end)?))
    }

    /// Escapes a chat, and reshapes it where the template could not render it faithfully. It also gives its images.
    fn for_template(&self, mut chat: Chat) -> Result<(Chat, Vec<ImageFile>)> {
        for message in &mut chat.messages {
            attachments::check(message, self.images.is_some())?;
        }
        let files = escape(&mut chat, &self.controls);
        self.template.choose_effort(&mut chat.variables);
        let mut messages = history::put_results_in_call_order(chat.messages);
        let describes_tools = self.template.dialect == Dialect::Described && !chat.tools.is_empty();
        if describes_tools {
            described::describe_tools(&std::mem::take(&mut chat.tools), &mut messages)?;
        }

        let abilities = self.template.abilities(!chat.tools.is_empty());
        if describes_tools || !abilities.writes_calls {
            messages = described::write_calls_as_text(messages)?;
        } else if !abilities.takes_parallel_calls {
            messages = history::split_parallel_calls(messages);
        }
        history::supply_user_turn(&mut messages, abilities);
        history::place_system_messages(&mut messages, abilities);
        if !abilities.takes_repeated_roles {
            history::join_repeated_roles(&mut messages);
        }
        if let (ChatEnd::Continued, Some(last)) = (chat.end, messages.last_mut()) {
            last.content += &continuation_mark();
        }
        Ok((Chat { messages, ..chat }, files))
    }

    fn reasoning_after(&self, text: &str, chat: &Chat) -> Reasoning {
        let last = chat.messages.last().filter(|last| last.role == Role::Assistant);
        if let (ChatEnd::Continued, Some(begun)) = (chat.end, last) {
            let is_open = begun.content.trim_start().starts_with(THINK) && !begun.content.contains(END_THINK);
            return if is_open { Reasoning::Open } else { Reasoning::Closed };
        }
        match text.trim_end() {
            text if text.ends_with(THINK) => Reasoning::Open,
            text if self.knows_reasoning && !text.ends_with(END_THINK) => Reasoning::Possible,
            _ => Reasoning::Closed,
        }
    }
}

/// It shows where the last message ends in the rendered chat. Its space shows whether the template trims.
fn continuation_mark() -> String {
    format!(">{BREAK}continued ")
}

fn whole_text(rendering: &Rendering, end: ChatEnd) -> Result<String> {
    let text = rendering.render(rendering.message_count(), &[], end == ChatEnd::NewTurn)?;
    let text = history::restore_system_turns(text);
    if end != ChatEnd::Continued {
        return Ok(text);
    }
    let mark = continuation_mark();
    let (before, after) = text.rsplit_once(mark.trim_end()).ok_or(PromptError::CannotContinue)?;
    Ok(if after.starts_with(' ') { before } else { before.trim_end() }.into())
}
