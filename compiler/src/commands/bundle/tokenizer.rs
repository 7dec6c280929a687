//! The tokenizer as a folder that transformers opens. A benchmark's client on the device counts tokens with it.

use eitri_ir::artifact::Artifact;
use serde_json::json;

pub const FOLDER: &str = "tokenizer";

/// Each file's path in the bundle, and its bytes. An artifact without a tokenizer has none.
pub fn files(artifact: &Artifact) -> Vec<(&'static str, Vec<u8>)> {
    let model = &artifact.manifest.model;
    let Some(tokenizer) = model.tokenizer else { return vec![] };
    let chat = model.chat.clone().unwrap_or_default();
    let settings = json!({
        // This class takes tokenizer.json as it is, which is what the runner does.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.max_context,
        "bos_token": chat.bos_token,
        "eos_token": chat.eos_token,
        "chat_template": chat.template,
    });
    vec![
        ("tokenizer/tokenizer.json", artifact.bytes(tokenizer).into()),
        ("tokenizer/tokenizer_config.json", format!("{settings:#}\n").into()),
    ]
}
