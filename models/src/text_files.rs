//! Reads what a checkpoint says about text: its tokenizer, chat template and generation settings.

use std::path::Path;

use eitri_ir::artifact::{ChatInfo, SamplingDefaults};
use serde::Deserialize;

use crate::family::Family;
use crate::files::{TOKENIZER_FILE, read_json, read_text};
use crate::{Config, ModelError};

const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
const GENERATION_CONFIG_FILE: &str = "generation_config.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
pub const OPTIONAL_FILES: [&str; 4] =
    [TOKENIZER_CONFIG_FILE, GENERATION_CONFIG_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE];

#[derive(Default)]
pub struct TextFiles {
    pub tokenizer: Option<String>,
    pub chat: ChatInfo,
    pub stop_tokens: Vec<u32>,
    pub sampling: SamplingDefaults,
}

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    chat_template: Option<Templates>,
    bos_token: Option<Token>,
    eos_token: Option<Token>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Token {
    Text(String),
    Object { content: String },
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<TokenIds>,
    /// vLLM writes -1 for no limit.
    top_k: Option<i64>,
    #[serde(flatten)]
    sampling: SamplingDefaults,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

impl TextFiles {
    pub fn read(folder: &Path, config: &Config, needs_tokenizer: bool) -> Result<Self, ModelError> {
        let settings: TokenizerConfig =
            optional(&folder.join(TOKENIZER_CONFIG_FILE), read_json)?.unwrap_or_default();
        let generation: GenerationConfig =
            optional(&folder.join(GENERATION_CONFIG_FILE), read_json)?.unwrap_or_default();
        let template = chat_template(folder, settings.chat_template)?;
        let [bos_token, eos_token] = [settings.bos_token, settings.eos_token]
            .map(|token| token.map(|(Token::Text(text) | Token::Object { content: text })| text));
        let stop_tokens = match generation.eos_token_id.or(config.optional("eos_token_id")?) {
            Some(TokenIds::One(id)) => vec![id],
            Some(TokenIds::Many(ids)) => ids,
            None => vec![],
        };
        let tokenizer = folder.join(TOKENIZER_FILE);
        let mut tokenizer =
            (needs_tokenizer || tokenizer.exists()).then(|| read_text(&tokenizer)).transpose()?;
        if matches!(config.family(), Ok(Family::Qwen3_5 | Family::Qwen3_5Moe)) {
            tokenizer = tokenizer.map(|json| with_marks_in_words(&json));
        }
        Ok(Self {
            tokenizer,
            chat: ChatInfo { template, bos_token, eos_token },
            stop_tokens,
            sampling: SamplingDefaults {
                top_k: generation.top_k.and_then(|top_k| top_k.try_into().ok()),
                ..generation.sampling
            },
        })
    }
}

/// Qwen3.5 keeps combining marks with their letters. Tools that took its tokenizer for Qwen2's saved a pattern that
/// does not, and transformers puts the right one back.
fn with_marks_in_words(tokenizer: &str) -> String {
    const OF_QWEN2: &str = r"?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+";
    const OF_QWEN3_5: &str = r"?[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+";
    tokenizer.replacen(OF_QWEN2, OF_QWEN3_5, 1)
}

/// Template files win over the settings, as in transformers.
fn chat_template(folder: &Path, in_settings: Option<Templates>) -> Result<Option<String>, ModelError> {
    let mut default = optional(&folder.join(TEMPLATE_FILE), read_text)?;
    let mut for_tools = optional(&folder.join(TOOL_TEMPLATE_FILE), read_text)?;
    match in_settings {
        Some(Templates::One(template)) => default = default.or(Some(template)),
        Some(Templates::Named(all)) if default.is_none() => {
            let named = |name: &str| all.iter().find(|one| one.name == name).map(|one| one.template.clone());
            default = named("default");
            for_tools = for_tools.or(named("tool_use"));
        }
        _ => {}
    }
    Ok(match (default, for_tools) {
        (Some(default), Some(for_tools)) => Some(choosing_between(&default, &for_tools)),
        (default, for_tools) => default.or(for_tools),
    })
}

/// One template that renders as `for_tools` if there are tools, and else as `default`.
fn choosing_between(default: &str, for_tools: &str) -> String {
    // Jinja drops a template's last newline, and the one after a tag. A plus keeps the spaces before a tag.
    let [default, for_tools] = [default, for_tools].map(|source| source.strip_suffix('\n').unwrap_or(source));
    format!("{{% if tools %}}\n{for_tools}{{%+ else %}}\n{default}{{%+ endif %}}")
}

fn optional<T>(path: &Path, read: fn(&Path) -> Result<T, ModelError>) -> Result<Option<T>, ModelError> {
    path.exists().then(|| read(path)).transpose()
}
