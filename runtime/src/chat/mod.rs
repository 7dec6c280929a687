//! Renders a conversation with the checkpoint's own template.

mod jinja;
mod json;
mod prompt;

use anyhow::{Context, Result, anyhow};
use eitri_ir::artifact::ChatInfo;
use minijinja::Environment;
use minijinja::value::Serde;
pub use prompt::Prompter;
use serde::Serialize;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    /// OpenAI's, but with each call's arguments as an object, as templates expect.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }
}

#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Value>,
    /// For the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Chat {
    pub fn of(messages: &[Message]) -> Self {
        Self { messages: messages.into(), ..Self::default() }
    }
}

pub struct ChatTemplate(Environment<'static>);

/// A chat in Jinja's terms, to be rendered with several endings.
struct Rendering<'t> {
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
            token.iter().for_each(|token| jinja.add_global(name, token.as_str()));
        }
        thinking.into_iter().for_each(|thinking| jinja.add_global("enable_thinking", thinking));
        ["tools", "documents"].into_iter().for_each(|name| jinja.add_global(name, ()));
        jinja.add_global("add_generation_prompt", true);
        Ok(Self(jinja))
    }

    /// The text after which the assistant answers.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.rendering(chat).render(chat.messages.len(), &[])
    }

    fn rendering(&self, Chat { messages, tools, variables }: &Chat) -> Rendering<'_> {
        let tools = (!tools.is_empty()).then(|| ("tools".into(), Serde(tools).into()));
        Rendering {
            template: self,
            messages: messages.iter().map(|message| Serde(message).into()).collect(),
            variables: variables
                .iter()
                .map(|(name, value)| (name.clone(), Serde(value).into()))
                .chain(tools)
                .collect(),
        }
    }
}

impl Rendering<'_> {
    /// The first `kept` messages, and then `added`.
    fn render(&self, kept: usize, added: &[&Message]) -> Result<String> {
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
