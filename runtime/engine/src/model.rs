//! The parts of a loaded model that any thread may use: its facts, and what turns text into prompts.

use std::sync::OnceLock;

use anyhow::{Result, anyhow, bail};
use eitri_chat::grammar::Grammars;
use eitri_chat::tokenizer::Tokenizer;
use eitri_chat::{Chat, Dialect, Prompt, PromptError, Prompter, Reasoning, counting_limit};
use eitri_ir::artifact::ModelInfo;
use eitri_ir::image::Vision;

use crate::sizing::Sizing;

pub struct Model {
    pub info: ModelInfo,
    pub context: usize,
    /// The most requests that run at once.
    pub parallel: usize,
    /// The memory that it takes once its cache is full.
    pub memory_bytes: usize,
    pub tokenizer: Tokenizer,
    /// A model without a usable template still completes raw text.
    prompter: Result<Prompter>,
    grammars: OnceLock<Result<Grammars>>,
}

impl Model {
    pub(crate) fn new(
        info: ModelInfo,
        sizing: &Sizing,
        tokenizer: Tokenizer,
        prompter: Result<Prompter>,
    ) -> Self {
        let Sizing { context, memory_bytes, .. } = *sizing;
        let parallel = sizing.capacity.sequences;
        Self { info, context, parallel, memory_bytes, tokenizer, prompter, grammars: OnceLock::new() }
    }

    pub fn prompter(&self) -> Result<&Prompter> {
        self.prompter.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    pub fn dialect(&self) -> Dialect {
        self.prompter.as_ref().map_or(Dialect::Described, |prompter| prompter.template.dialect)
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
        self.tokens_of(text, true).map(Prompt::raw)
    }

    /// It refuses a text that is far longer than the context. `framed` adds any BOS token.
    pub fn tokens_of(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        if let Some(tokens) = self.tokenizer.estimate_beyond(text, counting_limit(self.context))? {
            bail!(PromptError::TooLong { tokens, context: self.context });
        }
        self.tokenizer.encode(text, framed)
    }

    pub fn check_prompt(&self, Prompt { tokens: prompt, images, .. }: &Prompt) -> Result<(), PromptError> {
        let vocabulary = self.info.vocabulary;
        if prompt.is_empty() {
            return Err(PromptError::Empty);
        }
        if prompt.len() >= self.context {
            return Err(PromptError::TooLong { tokens: prompt.len(), context: self.context });
        }
        if let Some(&token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(PromptError::UnknownToken { token, vocabulary });
        }
        if let Some(Vision { token, .. }) = self.info.vision {
            let of_images: usize = images.iter().map(|one| one.image.size.tokens()).sum();
            if prompt.iter().filter(|&&other| other == token).count() != of_images {
                return Err(PromptError::StrayImageToken(token));
            }
        }
        Ok(())
    }
}
