//! Everything between a conversation and a model's tokens. It runs no model, and knows no protocol.
//!
//! On the way in, a [`Prompter`] renders a [`Chat`] with the checkpoint's template and tokenizes it.
//! On the way out, [`parser`] parts the reply into reasoning, content and tool calls, and [`grammar`]
//! holds it to a schema where one is demanded.
//!
//! This crate is internal to Eitri.

mod attachments;
mod cancellation;
mod described;
mod dialect;
mod escape;
pub mod grammar;
mod history;
pub mod image;
mod marks;
mod markup;
mod message;
pub mod parser;
mod prompt;
mod prompter;
pub mod schema;
mod template;
mod thought;
pub mod tokenizer;
pub mod tools;

pub use cancellation::Cancellation;
pub use dialect::Dialect;
pub use markup::Reasoning;
pub use message::{Chat, ChatEnd, Message, Role, ToolCall};
pub use prompt::{Mark, OVERFLOW_REMEDY, Prompt, PromptError, PromptImage, common_prefix, counting_limit};
pub use prompter::Prompter;
pub use template::{ChatTemplate, MAX_TEMPLATE_BYTES};
pub use thought::Thought;
