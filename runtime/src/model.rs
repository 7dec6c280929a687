//! A loaded model: the engine, and what turns requests into its terms.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use eitri_ir::artifact::{Artifact, ModelInfo};

use crate::chat::{ChatTemplate, Message};
use crate::device::{Device, weights_of};
use crate::engine::Engine;
use crate::text::Tokenizer;

const DEFAULT_CONTEXT: usize = 32_768;

#[derive(Args)]
pub struct ModelOptions {
    /// The most tokens in a prompt and its reply [default: the model's limit, up to 32768]
    #[arg(long, value_name = "N")]
    context: Option<NonZero<usize>>,
    /// Threads that run kernels on the CPU [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// How tokens are drafted ahead; there is no drafter yet, so both decode plainly
    #[arg(long, value_enum, default_value_t)]
    draft: Draft,
    /// Compute every prompt from its start
    #[arg(long)]
    no_prefix_cache: bool,
    /// Whether the chat template asks the model to think first [default: the template's choice]
    #[arg(long, value_enum)]
    reasoning: Option<Switch>,
    /// A Jinja template to use instead of the checkpoint's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Draft {
    #[default]
    Auto,
    Off,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
}

/// The parts of a model that any thread may use.
pub struct Model {
    pub info: ModelInfo,
    pub context: usize,
    pub tokenizer: Tokenizer,
    /// A model without a usable template still completes raw text.
    template: Result<ChatTemplate>,
}

impl Model {
    pub fn load(path: &Path, options: &ModelOptions) -> Result<(Arc<Self>, Engine)> {
        let artifact = Artifact::open(path)?;
        weights_of(&artifact)?;
        let mut info = artifact.manifest.model.clone();
        let limit = info.max_context;
        let context = options.context.map_or(limit.min(DEFAULT_CONTEXT), NonZero::get);
        ensure!(
            context <= limit,
            "--context {context} is beyond the model's {limit} positions; pass {limit} or less"
        );

        let tokenizer = info
            .tokenizer
            .context("the artifact has no tokenizer; compile it from a folder that has tokenizer.json")?;
        let tokenizer = Tokenizer::from_json(artifact.bytes(tokenizer))
            .context("cannot read the artifact's tokenizer")?;
        let mut chat = info.chat.clone().unwrap_or_default();
        info.stop_tokens.extend(chat.eos_token.as_deref().and_then(|token| tokenizer.id_of(token)));
        if let Some(file) = &options.chat_template {
            let text = std::fs::read_to_string(file)
                .with_context(|| format!("cannot read the chat template {}", file.display()))?;
            chat.template = Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
        }
        let template = match ChatTemplate::new(&chat, options.reasoning.map(|switch| switch == Switch::On)) {
            Err(error) if options.chat_template.is_some() => return Err(error),
            template => template,
        };

        let threads = options.threads.and_then(|threads| NonZero::new(threads.into()));

        let device =
            Device::open(artifact, threads).with_context(|| format!("cannot run {}", path.display()))?;
        let model = Arc::new(Self { info, context, tokenizer, template });
        Ok((model.clone(), Engine::new(model, &device, !options.no_prefix_cache)?))
    }

    pub fn has_template(&self) -> bool {
        self.template.is_ok()
    }

    pub fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.tokenizer.encode(&self.template()?.render(messages)?, false)
    }

    pub fn check_prompt(&self, prompt: &[u32]) -> Result<(), PromptError> {
        let vocabulary = self.info.vocabulary;
        match (prompt.len(), prompt.iter().find(|&&token| token as usize >= vocabulary)) {
            (0, _) => Err(PromptError::Empty),
            (tokens, _) if tokens >= self.context => {
                Err(PromptError::TooLong { tokens, context: self.context })
            }
            (_, Some(&token)) => Err(PromptError::UnknownToken { token, vocabulary }),
            _ => Ok(()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error("the prompt is empty; it needs at least one token")]
    Empty,
    #[error(
        "the prompt has {tokens} tokens, which leaves no room in a context of {context}; shorten it or raise --context"
    )]
    TooLong { tokens: usize, context: usize },
    #[error("the prompt has the token id {token}, and the model's ids are below {vocabulary}")]
    UnknownToken { token: u32, vocabulary: usize },
}
