//! Renders a conversation with the checkpoint's own template.

mod abilities;
mod effort;
mod jinja;
mod json;
mod limits;
mod python;

pub use abilities::Abilities;
use anyhow::{Context, Result};
use effort::Efforts;
use eitri_ir::artifact::ChatInfo;
pub use jinja::MAX_TEMPLATE_BYTES;
pub use json::python_json;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

use crate::dialect::Dialect;
use crate::message::{Chat, Message, Role};
use crate::prompt::PromptError;

pub struct ChatTemplate {
    jinja: Environment<'static>,
    pub dialect: Dialect,
    without_tools: Abilities,
    with_tools: Abilities,
    efforts: Efforts,
}

/// A chat in Jinja's terms, to be rendered with several endings.
pub struct Rendering<'t> {
    template: &'t ChatTemplate,
    fuel: usize,
    messages: Vec<minijinja::Value>,
    variables: Vec<(String, minijinja::Value)>,
}

impl ChatTemplate {
    /// Without `thinking`, the template's own default holds.
    pub fn new(chat: &ChatInfo, thinking: Option<bool>) -> Result<Self> {
        let source = chat
            .template
            .as_ref()
            .context("the model has no chat template; supply one with --chat-template")?;
        let mut jinja = jinja::environment(source)
            .context("the chat template is not valid; supply another with --chat-template")?;
        for (name, token) in [("bos_token", &chat.bos_token), ("eos_token", &chat.eos_token)] {
            if let Some(token) = token {
                jinja.add_global(name, token.as_str());
            }
        }
        if let Some(thinking) = thinking {
            jinja.add_global("enable_thinking", thinking);
        }
        jinja.add_global("tools", ());
        jinja.add_global("documents", ());
        let mut template = Self {
            jinja,
            dialect: Dialect::of(source),
            without_tools: Abilities::default(),
            with_tools: Abilities::default(),
            efforts: Efforts::default(),
        };
        template.probe(source);
        Ok(template)
    }

    /// Renders small chats to learn what the template can do.
    fn probe(&mut self, source: &str) {
        let tools = vec![abilities::sample_tool()];
        self.without_tools = Abilities::of(self, &[]);
        self.with_tools = Abilities::of(self, &tools);
        // Llama 3's templates take the first message for the user's, whoever sent it.
        self.with_tools.takes_assistant_first &= self.dialect != Dialect::Llama3Json;
        self.efforts = Efforts::of(self, source);
        let offer = self.render(&Chat { tools, ..Chat::of(&[Message::new(Role::User, "0")]) });
        if offer.is_ok_and(|text| !text.contains("(tool)")) {
            self.dialect = Dialect::Described;
        }
    }

    pub(crate) fn abilities(&self, has_tools: bool) -> Abilities {
        if has_tools { self.with_tools } else { self.without_tools }
    }

    /// Replaces a reasoning effort with the nearest that the template knows.
    pub(crate) fn choose_effort(&self, variables: &mut Map<String, Value>) {
        if let Some(effort) = variables.get_mut(effort::VARIABLE)
            && let Some(nearest) = self.efforts.nearest(effort)
        {
            *effort = nearest.into();
        }
    }

    /// The text after which the assistant answers.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.rendering(chat).render(chat.messages.len(), &[], true)
    }

    pub(crate) fn rendering(&self, chat: &Chat) -> Rendering<'_> {
        let mut variables: Vec<_> =
            chat.variables.iter().map(|(name, value)| (name.clone(), Serde(value).into())).collect();
        if !chat.tools.is_empty() {
            variables.push(("tools".into(), Serde(&chat.tools).into()));
        }
        let messages = chat.messages.iter().map(|message| Serde(message).into()).collect();
        Rendering { template: self, fuel: limits::fuel_for(chat), messages, variables }
    }
}

impl Rendering<'_> {
    pub fn message_count(&self) -> usize {
        self.messages.len()
    }

    /// Renders the first `kept` messages, and then `added`.
    pub fn render(&self, kept: usize, added: &[&Message], opens_a_turn: bool) -> Result<String> {
        let messages =
            self.messages[..kept].iter().cloned().chain(added.iter().map(|message| Serde(message).into()));
        let messages = ("messages".into(), minijinja::Value::from(messages.collect::<Vec<_>>()));
        let opening = ("add_generation_prompt".into(), opens_a_turn.into());
        let context = minijinja::Value::from_pairs(self.variables.iter().cloned().chain([messages, opening]));
        let mut jinja = self.template.jinja.clone();
        limits::apply(&mut jinja, self.fuel);
        let rendered = jinja.get_template(jinja::TEMPLATE)?.render(context);
        Ok(rendered.map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => PromptError::TemplateRunsOn,
            _ => PromptError::Refused(error.to_string()),
        })?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generation_tags_render_their_body() {
        let template = Some("a {%- generation %}\ngeneration{% endgeneration -%} {{ eos_token }}".into());
        let chat = ChatInfo { template, eos_token: Some("!".into()), ..ChatInfo::default() };
        assert_eq!(ChatTemplate::new(&chat, None).unwrap().render(&Chat::default()).unwrap(), "ageneration!");
    }
}
