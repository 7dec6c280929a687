//! A prompt's tokens, with the places where a later prompt is likely to part from them.

use std::sync::Arc;

use eitri_ir::image::ImageSpan;

use crate::image::{Image, ImageError};

#[derive(Clone)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub marks: Vec<Mark>,
    pub images: Vec<PromptImage>,
}

/// An image, and the first of its tokens.
#[derive(Clone)]
pub struct PromptImage {
    pub start: usize,
    pub image: Arc<Image>,
}

impl PromptImage {
    pub fn span(&self) -> ImageSpan {
        ImageSpan { start: self.start, size: self.image.size }
    }
}

impl Prompt {
    /// A prompt that no template made. A later prompt that repeats or extends it needs only its last
    /// token again, since more text may merge with that.
    pub fn raw(tokens: Vec<u32>) -> Self {
        let marks = vec![Mark { len: tokens.len().saturating_sub(1), is_shared: false }];
        Self { tokens, marks, images: vec![] }
    }
}

/// A place in a prompt where later requests are expected to part from it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark {
    pub len: usize,
    /// Whether several requests are expected to part there, as after a system prompt, or only the next turn.
    pub is_shared: bool,
}

pub fn common_prefix<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Tokenizing takes time and memory, so a text with more tokens than this gets only an estimate of them.
pub fn counting_limit(context: usize) -> usize {
    const LEAST: usize = 1 << 17;
    LEAST.max(2 * context)
}

/// What a user can do about a prompt that is too long.
pub const OVERFLOW_REMEDY: &str = "shorten it, or raise --context and any --cache-memory";

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error("the prompt is empty; it needs at least one token")]
    Empty,
    #[error(
        "the prompt has {tokens} tokens, which leaves no room in a context of {context}; {OVERFLOW_REMEDY}"
    )]
    TooLong { tokens: usize, context: usize },
    /// The template's reason may quote the chat.
    #[error("the chat template refused the messages: {0}")]
    Refused(String),
    #[error(
        "the chat template takes too many steps for these messages; send fewer, or supply another with --chat-template"
    )]
    TemplateRunsOn,
    #[error("the chat template leaves out the last message's text, so the model cannot continue it")]
    CannotContinue,
    #[error("the prompt has the token id {token}, and the model's ids are below {vocabulary}")]
    UnknownToken { token: u32, vocabulary: usize },
    #[error("`{name}` {problem}")]
    Image { name: String, problem: ImageError },
    #[error(
        "the chat template writes {tokens} image tokens for {images} images; supply one that takes images with --chat-template"
    )]
    ImageTokens { tokens: usize, images: usize },
    #[error(
        "the prompt has the image token {0} where there is no image; send images as parts of a chat's messages"
    )]
    StrayImageToken(u32),
    #[error("the client has left")]
    Cancelled,
}
