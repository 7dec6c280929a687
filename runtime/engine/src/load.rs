//! Opens an artifact, and loads it onto its device.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use eitri_chat::image::ImageReader;
use eitri_chat::tokenizer::Tokenizer;
use eitri_chat::{MAX_TEMPLATE_BYTES, Prompter};
use eitri_device::{Device, weights_of};
use eitri_ir::artifact::{Artifact, ChatInfo, ModelInfo, Span};
use eitri_ir::files::read_at_most;
use eitri_ir::human_bytes;

use crate::disk::DiskOptions;
use crate::draft::DraftOptions;
use crate::engine::Engine;
use crate::model::Model;
use crate::sizing::Sizing;

pub const MAX_THREADS: u16 = 1024;

/// What is left open gets a default that suits the artifact and the device.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// The most tokens in a prompt and its reply.
    pub context: Option<NonZero<usize>>,
    pub threads: Option<NonZero<usize>>,
    pub drafts: DraftOptions,
    /// The bytes for KV pages and snapshots.
    pub cache_memory: Option<usize>,
    pub no_prefix_cache: bool,
    /// Whether a GPU's kernels leave later weights out of its L2 cache.
    pub no_prefetch: bool,
    /// Where the cache is also kept on disk.
    pub disk: Option<DiskOptions>,
    /// The most requests that run at once. It is lowered to what the cache's memory holds.
    pub parallel: Option<NonZero<usize>>,
    /// Whether the chat template asks the model to think first.
    pub reasoning: Option<bool>,
    /// A file to use instead of the checkpoint's template.
    pub chat_template: Option<PathBuf>,
    /// Larger images are scaled down to this many tokens.
    pub image_tokens: Option<NonZero<usize>>,
}

pub fn load(path: &Path, options: &LoadOptions) -> Result<(Arc<Model>, Engine)> {
    // A large vocabulary takes longer to read than a small model's checksum, so the two overlap.
    let (artifact, tokenizer) = Artifact::open_while(path, |manifest, file| {
        let Span { offset, len } = manifest.model.tokenizer?;
        Some(Tokenizer::from_json(file.get(offset..)?.get(..len)?))
    })?;
    weights_of(&artifact)?;

    let tokenizer = tokenizer
        .context("the artifact has no tokenizer; compile it from a folder that has tokenizer.json")?
        .context("cannot read the artifact's tokenizer")?;
    let info = artifact.manifest.model.clone();
    let device =
        Device::open(artifact, options.threads).with_context(|| format!("cannot run {}", path.display()))?;
    load_on(device, info, tokenizer, options)
}

/// Loads the artifact of a device that is open already, with a tokenizer and facts of the caller's.
pub fn load_on(
    device: Device,
    info: ModelInfo,
    tokenizer: Tokenizer,
    options: &LoadOptions,
) -> Result<(Arc<Model>, Engine)> {
    let manifest = &device.artifact.manifest;
    let room = device.room()?;
    let sizing = Sizing::within(room, manifest, options)?;
    if let (None, Some(room)) = (manifest.device.gpu, room) {
        sizing.check_fits_host(room, options)?;
    }
    let model = describe(info, &sizing, tokenizer, options)?;
    Ok((model.clone(), Engine::new(model, device, &sizing, options)?))
}

fn describe(
    mut info: ModelInfo,
    sizing: &Sizing,
    tokenizer: Tokenizer,
    options: &LoadOptions,
) -> Result<Arc<Model>> {
    let chat = chat_info(info.chat.clone().unwrap_or_default(), options)?;
    if let Some(eos) = chat.eos_token.as_deref().and_then(|token| tokenizer.id_of(token)) {
        info.stop_tokens.push(eos);
    }
    let prompter = match Prompter::new(&chat, options.reasoning, &tokenizer) {
        Err(error) if options.chat_template.is_some() => return Err(error),
        // Without a usable template the model still completes text, and each chat is told why it fails.
        prompter => prompter,
    };
    let images = info.vision.clone().map(|vision| ImageReader::new(vision, sizing.image_tokens));
    let prompter = prompter.map(|prompter| prompter.with_images(images));
    Ok(Arc::new(Model::new(info, sizing, tokenizer, prompter)))
}

fn chat_info(mut chat: ChatInfo, options: &LoadOptions) -> Result<ChatInfo> {
    if let Some(file) = &options.chat_template {
        let unreadable = || format!("cannot read the chat template {}", file.display());
        let Some(bytes) = read_at_most(file, MAX_TEMPLATE_BYTES).with_context(unreadable)? else {
            bail!(
                "{} is longer than the {} that a chat template may have; check --chat-template",
                file.display(),
                human_bytes(MAX_TEMPLATE_BYTES)
            );
        };
        let text = String::from_utf8(bytes).with_context(unreadable)?;
        chat.template = Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
    }
    Ok(chat)
}
