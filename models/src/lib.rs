//! Model definitions written in Eitri's IR, and readers for the checkpoints that fill them.
//!
//! This crate is internal to Eitri.

mod built_in;
mod checkpoint;
mod config;
mod decoder;
mod family;
mod files;
mod llama;
mod methods;
mod qwen3_5;
mod qwen3_5_moe;
mod rope;
mod stand_in;
mod text_files;

use std::path::PathBuf;

pub use built_in::BUILT_IN;
pub use checkpoint::{Checkpoint, INDEX_FILE, RECIPE_FILE, Shard};
pub use config::Config;
use eitri_ir::{Module, VerifyError};
pub use files::{TOKENIZER_FILE, read_text};
pub use stand_in::stand_in_tokenizer;
pub use text_files::{OPTIONAL_FILES, TextFiles};

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("cannot use {}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("config.json is not valid: {0}")]
    Config(String),
    #[error("config.json asks for {found}, which Eitri does not support; it supports {supported}")]
    Unsupported { found: String, supported: &'static str },
    #[error("the dimensions in config.json do not fit together: {0}")]
    Dimensions(#[from] VerifyError),
}

/// A model as its family's definition describes it, before any rounding.
pub struct Definition {
    pub module: Module,
    pub vocabulary: usize,
    pub max_context: usize,
}

/// Builds the model that `config` describes. `has_tensor` settles what configs leave open: whether an LM head
/// and an MTP layer were saved.
pub fn define(config: &Config, has_tensor: &dyn Fn(&str) -> bool) -> Result<Definition, ModelError> {
    match config.family()? {
        family::Family::Qwen3_5 => qwen3_5::define(config, has_tensor),
        family::Family::Qwen3_5Moe => qwen3_5_moe::define(config, has_tensor),
        family => llama::define(config, family, has_tensor),
    }
}

/// Builds the model as its publisher would save it, with its MTP layer.
pub fn define_without_checkpoint(config: &Config) -> Result<Definition, ModelError> {
    define(config, &|name| name == "mtp.fc.weight")
}
