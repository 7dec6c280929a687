//! A loaded model: the engine, and what turns requests into its terms.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use eitri_ir::DRAFT;
use eitri_ir::artifact::{Artifact, ModelInfo, Span};
use eitri_ir::step::PAGE_TOKENS;

use crate::cache::StateSizes;
use crate::chat::{Chat, Prompter};
use crate::constraint::Grammars;
use crate::draft::DraftOptions;
use crate::engine::{Engine, Prompt};
use crate::output::Reasoning;
use crate::text::Tokenizer;
use eitri_device::{Device, weights_of};

const DEFAULT_CONTEXT: usize = 32_768;
pub(crate) const MAX_THREADS: u16 = 1024;

#[derive(Args, Clone, Debug, Default)]
pub struct ModelOptions {
    /// The most tokens in a prompt and its reply [default: the model's limit, up to 32768 and what --cache-memory holds]
    #[arg(long, value_name = "N")]
    pub(crate) context: Option<NonZero<usize>>,
    /// Threads that run kernels on the CPU [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_THREADS)))]
    pub(crate) threads: Option<u16>,
    #[command(flatten)]
    pub(crate) drafts: DraftOptions,
    /// Memory for KV pages and snapshots, such as 512M or 4G [default: three contexts and 16 snapshots]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) cache_memory: Option<usize>,
    /// Compute every prompt from its start
    #[arg(long)]
    pub(crate) no_prefix_cache: bool,
    /// Whether the chat template asks the model to think first [default: the template's choice]
    #[arg(long, value_enum)]
    pub(crate) reasoning: Option<Switch>,
    /// A Jinja template to use instead of the checkpoint's
    #[arg(long, value_name = "FILE")]
    pub(crate) chat_template: Option<PathBuf>,
}

impl ModelOptions {
    pub(crate) fn threads(&self) -> Option<NonZero<usize>> {
        self.threads.and_then(|threads| NonZero::new(threads.into()))
    }
}

/// Bytes, with a unit that counts in 1024s however it is spelt.
fn parse_size(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|&known| known == unit.trim_end_matches('b').trim_end_matches('i'));
    match (number.trim().parse::<f64>(), power) {
        (Ok(number @ 0.0..), Some(power)) => Ok((number * 1024f64.powi(power as i32)) as usize),
        _ => Err("expected a size such as 512M or 4G".into()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Switch {
    On,
    Off,
}

/// The parts of a model that any thread may use.
pub struct Model {
    pub info: ModelInfo,
    pub context: usize,
    pub tokenizer: Tokenizer,
    /// A model without a usable template still completes raw text.
    prompter: Result<Prompter>,
    grammars: OnceLock<Result<Grammars>>,
}

impl Model {
    pub fn load(path: &Path, options: &ModelOptions) -> Result<(Arc<Self>, Engine)> {
        // A large vocabulary takes longer to read than a small model's checksum.
        let (artifact, tokenizer) = Artifact::open_while(path, |manifest, file| {
            let Span { offset, len } = manifest.model.tokenizer?;
            Some(Tokenizer::from_json(file.get(offset..)?.get(..len)?))
        })?;
        weights_of(&artifact)?;
        let mut info = artifact.manifest.model.clone();
        let limit = info.max_context;
        let entries = &artifact.manifest.entries;
        let strategy = options.drafts.strategy(entries.iter().any(|entry| entry.name == DRAFT))?;
        let sizes = StateSizes::of(entries.iter().filter(|entry| entry.name != DRAFT || strategy.uses_mtp));
        let usual = limit.min(DEFAULT_CONTEXT);
        let affordable = options
            .cache_memory
            .map_or(usual, |budget| sizes.longest_context(budget).max(PAGE_TOKENS).min(usual));
        let context = options.context.map_or(affordable, NonZero::get);
        ensure!(
            context <= limit,
            "--context {context} is beyond the model's {limit} positions; pass {limit} or less"
        );

        let budgeted = sizes.capacity(context, options.cache_memory)?;
        let capacity = if options.no_prefix_cache { StateSizes::least(context) } else { budgeted };
        let tokenizer = tokenizer
            .context("the artifact has no tokenizer; compile it from a folder that has tokenizer.json")?
            .context("cannot read the artifact's tokenizer")?;
        let mut chat = info.chat.clone().unwrap_or_default();
        info.stop_tokens.extend(chat.eos_token.as_deref().and_then(|token| tokenizer.id_of(token)));
        if let Some(file) = &options.chat_template {
            let text = std::fs::read_to_string(file)
                .with_context(|| format!("cannot read the chat template {}", file.display()))?;
            chat.template = Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
        }
        let prompter =
            match Prompter::new(&chat, options.reasoning.map(|switch| switch == Switch::On), &tokenizer) {
                Err(error) if options.chat_template.is_some() => return Err(error),
                prompter => prompter,
            };

        let device = Device::open(artifact, options.threads())
            .with_context(|| format!("cannot run {}", path.display()))?;
        let model = Arc::new(Self { info, context, tokenizer, prompter, grammars: OnceLock::new() });
        Ok((model.clone(), Engine::new(model, device, capacity, strategy, !options.no_prefix_cache)?))
    }

    pub fn prompter(&self) -> Result<&Prompter> {
        self.prompter.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    /// They are set up when they are first needed, which takes a moment for a large vocabulary.
    pub fn grammars(&self) -> Result<&Grammars> {
        let build = || Grammars::new(&self.tokenizer, self.info.vocabulary, &self.info.stop_tokens);
        self.grammars
            .get_or_init(build)
            .as_ref()
            .map_err(|error| anyhow!("this model's replies cannot be constrained: {error:#}"))
    }

    pub fn chat_prompt(&self, chat: Chat) -> Result<(Prompt, Reasoning)> {
        self.prompter()?.prompt(&self.tokenizer, chat, self.context)
    }

    pub fn text_prompt(&self, text: &str) -> Result<Prompt> {
        ensure!(
            !self.tokenizer.exceeds(text, 2 * self.context)?,
            PromptError::FarTooLong { context: self.context }
        );
        self.tokenizer.encode(text, true).map(Prompt::raw)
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
        "the prompt has {tokens} tokens, which leaves no room in a context of {context}; shorten it, or raise --context and any --cache-memory"
    )]
    TooLong { tokens: usize, context: usize },
    #[error(
        "the prompt is far longer than the context of {context} tokens; shorten it, or raise --context and any --cache-memory"
    )]
    FarTooLong { context: usize },
    #[error("the prompt has the token id {token}, and the model's ids are below {vocabulary}")]
    UnknownToken { token: u32, vocabulary: usize },
}
