//! Renders a conversation with the checkpoint's own template.

mod json;
mod marks;

use anyhow::{Context, Result, anyhow};
use eitri_ir::artifact::ChatInfo;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::Value;

const TEMPLATE: &str = "chat template";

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
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }
}

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    /// Sets Jinja up as transformers does. Without `thinking`, the template's own default holds.
    pub fn new(chat: &ChatInfo, thinking: Option<bool>) -> Result<Self> {
        let source = chat
            .template
            .clone()
            .context("the model has no chat template; supply one with --chat-template")?;
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |reason: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, reason))
        });
        jinja.add_filter("tojson", json::to_json);
        for (name, token) in [("bos_token", &chat.bos_token), ("eos_token", &chat.eos_token)] {
            token.iter().for_each(|token| jinja.add_global(name, token.as_str()));
        }
        thinking.into_iter().for_each(|thinking| jinja.add_global("enable_thinking", thinking));
        jinja
            .add_template_owned(TEMPLATE, without_generation_tags(&source))
            .context("the chat template is not valid; supply another with --chat-template")?;
        Ok(Self(jinja))
    }

    /// The prompt after which the assistant answers `messages`.
    pub fn render(&self, messages: &[Message], tools: &[Value]) -> Result<String> {
        self.render_all(&messages.iter().collect::<Vec<_>>(), tools)
    }

    fn render_all(&self, messages: &[&Message], tools: &[Value]) -> Result<String> {
        #[derive(Serialize)]
        struct Context<'a> {
            messages: &'a [&'a Message],
            tools: Option<&'a [Value]>,
            add_generation_prompt: bool,
        }
        let context =
            Context { messages, tools: (!tools.is_empty()).then_some(tools), add_generation_prompt: true };
        let rendered = self.0.get_template(TEMPLATE)?.render(Serde(&context));
        rendered.map_err(|error| anyhow!("the chat template refused the messages: {error}"))
    }
}

/// transformers' `{% generation %}` only marks text for training. An `if` renders and trims the same.
fn without_generation_tags(source: &str) -> String {
    let rewrite =
        |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim()) {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.into(),
        };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generation_tags_render_their_body() {
        let template = Some("a {%- generation %}\ngeneration{% endgeneration -%} {{ eos_token }}".into());
        let chat = ChatInfo { template, eos_token: Some("!".into()), ..ChatInfo::default() };
        assert_eq!(ChatTemplate::new(&chat, None).unwrap().render(&[], &[]).unwrap(), "ageneration!");
    }
}
