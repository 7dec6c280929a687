//! The vision tower on its device, with the embeddings of recent images.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use eitri_chat::image::{Digest, Image, Recent};
use eitri_device::{Device, Encoder};
use eitri_ir::image::Vision;

/// For the 27B, this holds the embeddings of 13,000 tokens.
const CACHE_BYTES: usize = 256 << 20;

/// An image's rows for the model, one after another.
pub type Embeddings = Arc<[f32]>;

pub struct Tower {
    vision: Vision,
    max_patches: usize,
    /// It is loaded for the first image, so that a server that sees none spends nothing on it.
    encoder: Option<Encoder>,
    pub under_way: Option<Arc<Image>>,
    encoded: Recent<Embeddings>,
}

impl Tower {
    pub fn new(vision: Vision, max_patches: usize) -> Self {
        Self { vision, max_patches, encoder: None, under_way: None, encoded: Recent::new(CACHE_BYTES) }
    }

    pub fn recall(&mut self, digest: &Digest) -> Option<Embeddings> {
        self.encoded.get(digest).cloned()
    }

    /// Takes an image through launches for about `time`, and through at least one. After the last, it gives the
    /// embeddings. Any other image that was under way is dropped.
    pub fn advance(
        &mut self,
        device: &Device,
        image: &Arc<Image>,
        time: Duration,
    ) -> Result<Option<Embeddings>> {
        let encoder = match &mut self.encoder {
            Some(encoder) => encoder,
            none => none.insert(device.encoder(self.max_patches)?),
        };
        // After an error, nothing is under way.
        if self.under_way.take().is_none_or(|other| other.digest != image.digest) {
            encoder.start(image.size, |_, patch, numbers| image.write_patch(&self.vision, patch, numbers))?;
        }
        let clock = device.clock();
        let started = clock.now();
        encoder.advance()?;
        while !encoder.is_done() && clock.since(started) < time {
            encoder.advance()?;
        }
        if !encoder.is_done() {
            self.under_way = Some(image.clone());
            return Ok(None);
        }
        let embeddings: Embeddings = encoder.output(0).collect::<Vec<_>>().concat().into();
        ensure!(
            embeddings.iter().all(|number| number.is_finite()),
            "an image's embeddings are not finite; check the checkpoint's weights"
        );
        self.encoded.insert(image.digest, embeddings.clone(), size_of_val(&*embeddings));
        Ok(Some(embeddings))
    }
}
