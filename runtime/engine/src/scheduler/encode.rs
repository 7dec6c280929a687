//! The ticks of a prefill that go to an image. Each runs a few of the tower's launches, so other requests get their turns.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use eitri_chat::image::Image;

use super::Scheduler;
use crate::engine::State;
use crate::request::Listener;
use crate::tower::Embeddings;

impl<L: Listener> Scheduler<'_, L> {
    /// An image that a request's next chunk needs, and that has yet to be encoded. There is none while the request
    /// loads from the disk, which may bring it past the image.
    pub(super) fn image_to_encode(&mut self, index: usize, most_rows: usize) -> Option<Arc<Image>> {
        let one = &mut self.running[index];
        let tower = self.engine.tower.as_mut().filter(|_| one.load.is_none())?;
        let end = one.state.lease.len + one.next_chunk(self.engine.program.max_rows(), most_rows);
        loop {
            let image = one.state.unencoded(end).next()?.clone();
            let Some(embeddings) = tower.recall(&image.digest) else { return Some(image) };
            one.state.take_embeddings(&image, &embeddings);
        }
    }

    /// The tower takes one image at a time. If that is another's, and still wanted, the turn goes to it.
    pub(super) fn encode(&mut self, index: usize, own: Arc<Image>) {
        let tower = self.engine.tower.as_mut().expect("a model that takes images has a tower");
        let is_wanted = |image: &Arc<Image>| self.running.iter().any(|one| one.state.waits_for(image));
        let image = tower.under_way.clone().filter(is_wanted).unwrap_or(own);
        // One launch is far shorter than another request's turn. For a fair share, this turn lasts as long as that did.
        let time = if self.running.len() > 1 { self.turns.last_pass } else { Duration::ZERO };
        match tower.advance(&self.engine.device, &image, time) {
            Ok(None) => {}
            Ok(Some(embeddings)) => {
                self.running[index].task.outcome.encoded_images += 1;
                for one in &mut self.running {
                    one.state.take_embeddings(&image, &embeddings);
                }
            }
            Err(error) => {
                for one in self.running.iter_mut().filter(|one| one.state.waits_for(&image)) {
                    one.task.failure = Some(anyhow!("{error:#}"));
                }
            }
        }
    }
}

impl State {
    /// The images without embeddings that have tokens between those that have run and `end`.
    pub(super) fn unencoded(&self, end: usize) -> impl Iterator<Item = &Arc<Image>> {
        let ahead =
            self.images.iter().filter(move |one| one.span().end() > self.lease.len && one.start < end);
        ahead.map(|one| &one.image).filter(|image| !self.embeddings.contains_key(&image.digest))
    }

    fn waits_for(&self, image: &Image) -> bool {
        self.unencoded(usize::MAX).any(|other| other.digest == image.digest)
    }

    fn take_embeddings(&mut self, image: &Image, embeddings: &Embeddings) {
        if self.waits_for(image) {
            self.embeddings.insert(image.digest, embeddings.clone());
        }
    }

    /// The model's input for some of the sequence's tokens, if any of them is an image's. It lets go of the
    /// embeddings that no later token needs.
    pub(crate) fn take_image_rows(&mut self, tokens: Range<usize>, width: usize) -> Vec<f32> {
        let mut rows = vec![];
        for one in &self.images {
            let shared = one.start.max(tokens.start)..one.span().end().min(tokens.end);
            if !shared.is_empty() {
                let embeddings = &self.embeddings[&one.image.digest][(shared.start - one.start) * width..];
                rows.resize(tokens.len() * width, 0.0);
                let len = shared.len() * width;
                rows[(shared.start - tokens.start) * width..][..len].copy_from_slice(&embeddings[..len]);
            }
        }
        let later = || self.images.iter().filter(|one| one.span().end() > tokens.end);
        self.embeddings.retain(|digest, _| later().any(|one| one.image.digest == *digest));
        rows
    }
}
