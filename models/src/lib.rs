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
mod preprocessor;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_5_vision;
mod rope;
mod stand_in;
mod text_files;

use std::path::PathBuf;

pub use built_in::BUILT_IN;
pub use checkpoint::{Checkpoint, INDEX_FILE, RECIPE_FILE, Shard};
pub use config::Config;
use eitri_ir::image::Vision;
use eitri_ir::{Module, VerifyError};
use family::Family;
pub use files::{TOKENIZER_FILE, read_corpus, read_text};
pub use preprocessor::{IMAGE_FILES, read_vision};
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
    Dimensions(VerifyError),
}

impl From<VerifyError> for ModelError {
    fn from(error: VerifyError) -> Self {
        Self::Dimensions(error)
    }
}

impl ModelError {
    /// Makes an error of reading options name their file, where that is not config.json.
    fn blaming(self, path: PathBuf) -> Self {
        let problem = match self {
            Self::Config(problem) => problem,
            Self::Unsupported { found, supported } => {
                format!("it asks for {found}, and Eitri supports {supported}")
            }
            other => return other,
        };
        Self::File { path, problem }
    }
}

/// A model as its family's definition describes it, before any rounding.
pub struct Definition {
    pub module: Module,
    pub vocabulary: usize,
    pub max_context: usize,
    /// It is there if the module has a vision tower.
    pub vision: Option<Vision>,
}

/// Builds the model that `config` describes, for text alone. `has_tensor` settles what configs leave open: whether
/// an LM head and an MTP layer were saved.
pub fn define(config: &Config, has_tensor: &dyn Fn(&str) -> bool) -> Result<Definition, ModelError> {
    define_with_vision(config, None, has_tensor)
}

/// The same with a vision tower, if `vision` is given and the family has one that was saved.
pub fn define_with_vision(
    config: &Config,
    vision: Option<&Vision>,
    has_tensor: &dyn Fn(&str) -> bool,
) -> Result<Definition, ModelError> {
    match config.family()? {
        Family::Qwen3_5 => qwen3_5::define(config, vision, has_tensor),
        Family::Qwen3_5Moe => qwen3_5_moe::define(config, vision, has_tensor),
        family @ (Family::Llama | Family::Qwen2 | Family::Qwen3) => llama::define(config, family, has_tensor),
    }
}

/// Builds the model for text as its publisher would save it.
pub fn define_without_checkpoint(config: &Config) -> Result<Definition, ModelError> {
    define(config, &is_usually_saved)
}

/// Publishers save the MTP layer and the vision tower.
pub fn is_usually_saved(tensor: &str) -> bool {
    ["mtp.fc.weight", qwen3_5_vision::FIRST_WEIGHT].contains(&tensor)
}
