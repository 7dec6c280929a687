//! Renders a conversation with the checkpoint's own template.

mod jinja;
mod json;
mod python;

use crate::message::{Chat, Message};
use anyhow::{Context, Result, anyhow};
use eitri_ir::artifact::ChatInfo;
use minijinja::Environment;
use minijinja::value::Serde;

pub struct ChatTemplate(Environment<'static>);

/// A chat in Jinja's terms, to be rendered with several endings.
pub struct Rendering<'t> {
    template: &'t ChatTemplate,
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
        jinja.add_global("add_generation_prompt", true);
        Ok(Self(jinja))
    }

    /// The text after which the assistant answers.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.rendering(chat).render(chat.messages.len(), &[])
    }

    pub(crate) fn rendering(&self, chat: &Chat) -> Rendering<'_> {
        let mut variables: Vec<_> =
            chat.variables.iter().map(|(name, value)| (name.clone(), Serde(value).into())).collect();
        if !chat.tools.is_empty() {
            variables.push(("tools".into(), Serde(&chat.tools).into()));
        }
        let messages = chat.messages.iter().map(|message| Serde(message).into()).collect();
        Rendering { template: self, messages, variables }
    }
}

impl Rendering<'_> {
    pub fn message_count(&self) -> usize {
        self.messages.len()
    }

    /// Renders the first `kept` messages, and then `added`.
    pub fn render(&self, kept: usize, added: &[&Message]) -> Result<String> {
        let messages =
            self.messages[..kept].iter().cloned().chain(added.iter().map(|message| Serde(message).into()));
        let messages = ("messages".into(), minijinja::Value::from(messages.collect::<Vec<_>>()));
        let context = minijinja::Value::from_pairs(self.variables.iter().cloned().chain([messages]));
        let rendered = self.template.0.get_template(jinja::TEMPLATE)?.render(context);
        rendered.map_err(|error| anyhow!("the chat template refused the messages: {error}"))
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
