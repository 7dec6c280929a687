//! The model on its device with its cache, and the moves of state that keep the two in step.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use eitri_chat::PromptImage;
use eitri_chat::image::Digest;
use eitri_device::{Device, Program};
use eitri_ir::STEP;
use eitri_ir::image::GROUP_PATCHES;
use eitri_ir::step::{Output, Step};

use crate::cache::{Cache, Lease, Restore, symbols};
use crate::disk::Disk;
use crate::draft::{Backlog, DraftCounts, Drafter};
use crate::load::LoadOptions;
use crate::model::Model;
use crate::sizing::Sizing;
use crate::tower::{Embeddings, Tower};

pub struct Engine {
    pub(crate) model: Arc<Model>,
    pub(crate) program: Program,
    pub(crate) drafter: Drafter,
    pub(crate) tower: Option<Tower>,
    pub(crate) cache: Cache,
    pub(crate) disk: Option<Disk>,
    pub(crate) keeps_prefixes: bool,
    /// Each request in a step has one of these. Their storage is used again.
    pub(crate) steps: Vec<Step>,
    pub device: Device,
}

/// Where one sequence's state is, in the model and in its MTP layer.
pub(crate) struct State {
    pub lease: Lease,
    pub backlog: Backlog,
    pub images: Vec<PromptImage>,
    /// It holds those of its images that have been encoded, until prefill has passed them.
    pub embeddings: HashMap<Digest, Embeddings>,
}

impl Engine {
    pub(crate) fn new(
        model: Arc<Model>,
        mut device: Device,
        sizing: &Sizing,
        options: &LoadOptions,
    ) -> Result<Self> {
        device.prefetches = !options.no_prefetch;
        let mut program = device.program(STEP, sizing.capacity)?;
        let drafter = Drafter::new(&device, sizing.capacity, sizing.strategy)?;
        program.read_during_waits(drafter.mtp.as_ref().and_then(|mtp| mtp.program.first_weights()))?;
        // The MTP layer needs a hidden vector to go on from, which only a snapshot keeps.
        let cache = Cache::new(sizing.capacity, program.has_slots() || drafter.mtp.is_some());
        let steps = vec![Step::default(); program.max_sequences()];
        let keeps_prefixes = !options.no_prefix_cache;
        let tower =
            model.info.vision.clone().map(|vision| Tower::new(vision, GROUP_PATCHES * sizing.image_tokens));
        let mut engine =
            Self { model, program, drafter, tower, cache, disk: None, keeps_prefixes, steps, device };
        if let Some(options) = &options.disk {
            engine.open_disk(options, sizing)?;
        }
        Ok(engine)
    }

    pub fn draft_counts(&self) -> DraftCounts {
        self.drafter.counts
    }

    /// Forgets all that memory holds. After a panic, that makes the engine sound again.
    pub(crate) fn reset(&mut self) {
        self.cache = self.cache.emptied();
        if let Some(disk) = &mut self.disk {
            disk.forget_unsaved();
        }
    }

    /// Does the copies for a lease that has just begun. The lease is over if they fail.
    pub(crate) fn restore(
        &mut self,
        mut lease: Lease,
        Restore { slot, hidden, page_copy }: Restore,
        images: &[PromptImage],
    ) -> Result<State> {
        lease.images = images.iter().map(PromptImage::span).collect();
        self.rescue_unsaved();
        let mut copied = self.program.set_slot(lease.sequence().slot, slot);
        if let Some(copy) = page_copy {
            copied = copied
                .and_then(|()| self.programs().try_for_each(|program| program.copy_page(copy.from, copy.to)));
        }
        match copied {
            Ok(()) => Ok(State {
                backlog: Backlog::after(lease.len, hidden),
                lease,
                images: images.into(),
                embeddings: HashMap::new(),
            }),
            Err(error) => {
                self.cache.release(lease);
                // The tree already points at the copy that was not made.
                self.cache.evict_all();
                Err(error)
            }
        }
    }

    /// The model and any MTP layer. A page has a part in each.
    pub(crate) fn programs(&mut self) -> impl Iterator<Item = &mut Program> {
        std::iter::once(&mut self.program).chain(self.drafter.mtp.as_mut().map(|mtp| &mut mtp.program))
    }

    /// Gives a lease pages for `len` tokens, which the cache must be able to.
    pub(crate) fn reserve(&mut self, lease: &mut Lease, len: usize) {
        self.cache.reserve(lease, len);
        self.rescue_unsaved();
    }

    /// The device ranks the best tokens itself, and sends whole logits only if a request needs them.
    pub(crate) fn choose_outputs(&mut self, needs_logits: bool) {
        let wanted = [
            (Output::Top, true),
            (Output::Hidden, self.drafter.mtp.is_some()),
            (Output::Logits, needs_logits),
        ];
        let outputs: Vec<Output> =
            wanted.into_iter().filter_map(|(output, is_wanted)| is_wanted.then_some(output)).collect();
        self.program.want(&outputs);
    }

    /// Gives the MTP layer a row for each of the sequence's `tokens` that the model has run.
    pub(crate) fn catch_up(
        &mut self,
        State { lease, backlog, .. }: &mut State,
        tokens: &[u32],
    ) -> Result<()> {
        match &mut self.drafter.mtp {
            Some(mtp) => mtp.catch_up(lease.sequence(), &tokens[..lease.len], backlog),
            None => Ok(()),
        }
    }

    /// Lets other requests resume from what has run of a sequence, while it goes on.
    pub(crate) fn publish(&mut self, state: &mut State, tokens: &[u32]) -> Result<()> {
        self.catch_up(state, tokens)?;
        let symbols = symbols(&tokens[..state.lease.len], &state.images);
        if let Some(disk) = &mut self.disk {
            disk.plan_saving(&self.cache, &state.lease, &symbols);
        }
        self.cache.publish(&mut state.lease, &symbols);
        Ok(())
    }

    /// Ends a lease, and leaves all of its work to the cache.
    pub(crate) fn keep(&mut self, mut state: State, tokens: &[u32]) -> Result<()> {
        let mut kept = Ok(());
        if self.keeps_prefixes {
            kept = self.catch_up(&mut state, tokens).and_then(|()| {
                self.cache.close(&mut state.lease, state.backlog.hidden.clone());
                self.publish(&mut state, tokens)?;
                // A GPU can then finish the snapshot while the host reads the next request.
                self.program.settle()
            });
        }
        self.cache.release(state.lease);
        kept
    }
}
