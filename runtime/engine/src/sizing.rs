//! Decides how much context and cache an artifact gets, and how many requests it runs at once.

use std::num::NonZero;

use anyhow::{Result, ensure};
use eitri_device::Capacity;
use eitri_ir::artifact::{Entry, Manifest};
use eitri_ir::image::GROUP_PATCHES;
use eitri_ir::step::PAGE_TOKENS;
use eitri_ir::{DRAFT, ENCODE, SHORTLIST, WHOLE_HEAD, human_bytes};

use crate::cache::StateSizes;
use crate::draft::Strategy;
use crate::load::LoadOptions;

const DEFAULT_CONTEXT: usize = 32_768;
const DEFAULT_PARALLEL: usize = 4;
/// A screenshot of 1920 x 1080 keeps its size.
const DEFAULT_IMAGE_TOKENS: usize = 2048;
/// A device that has no room for this context is refused, rather than given a useless one.
const LEAST_DEFAULT_CONTEXT: usize = 1024;

pub struct Sizing {
    pub context: usize,
    /// The most tokens of one image.
    pub image_tokens: usize,
    /// The weights, the activations and the cache once it is full.
    pub memory_bytes: usize,
    pub(crate) capacity: Capacity,
    pub(crate) states: StateSizes,
    pub(crate) strategy: Strategy,
}

impl Sizing {
    pub fn of(manifest: &Manifest, options: &LoadOptions) -> Result<Self> {
        let strategy = options.drafts.strategy(manifest)?;
        let is_loaded = |entry: &&Entry| match entry.name.as_str() {
            DRAFT => strategy.uses_mtp,
            WHOLE_HEAD | SHORTLIST => strategy.defers_head,
            // The tower loads only one of its plans.
            ENCODE => false,
            _ => true,
        };
        let loaded = || manifest.entries.iter().filter(is_loaded);
        let sizes = StateSizes::of(loaded());
        let context = choose_context(manifest.model.max_context, sizes, options)?;
        let parallel = options.parallel.map_or(DEFAULT_PARALLEL, NonZero::get);
        let capacity = match options.cache_memory {
            Some(budget) => sizes.capacity(context, parallel, budget)?,
            None => StateSizes::default_capacity(context, parallel, !options.no_prefix_cache),
        };
        let working_bytes: usize = loaded().map(|entry| capacity.bytes(entry)).sum();
        let image_tokens = options.image_tokens.map_or(DEFAULT_IMAGE_TOKENS, NonZero::get);
        let tower = manifest.entry(ENCODE).map(|entry| entry.for_rows(GROUP_PATCHES * image_tokens));
        let tower_bytes = tower.map_or(0, |entry| Capacity::STATELESS.bytes(&entry));
        Ok(Self {
            context,
            image_tokens,
            memory_bytes: manifest.weight_bytes() + working_bytes + tower_bytes,
            capacity,
            states: sizes,
            strategy,
        })
    }

    /// The same, where a cache that was left to its default shrinks until all fits in `room`. So does such a context.
    pub fn within(room: Option<usize>, manifest: &Manifest, options: &LoadOptions) -> Result<Self> {
        let usual = Self::of(manifest, options)?;
        let Some(room) = room.filter(|&room| usual.memory_bytes > room && options.cache_memory.is_none())
        else {
            return Ok(usual);
        };
        let shortest = options.context.map_or(usual.context.min(LEAST_DEFAULT_CONTEXT), NonZero::get);
        let left = usual.cache_bytes().saturating_sub(usual.memory_bytes - room);
        let cache_memory = Some(left.max(usual.states.least_budget(shortest)));
        let shrunk = Self::of(manifest, &LoadOptions { cache_memory, ..options.clone() })?;
        if shrunk.memory_bytes >= usual.memory_bytes {
            return Ok(usual);
        }
        log::info!(
            "note: the device has room for {} and not the usual {}, so the cache shrinks to {}, with a context of {} tokens and {} requests at a time; --context and --cache-memory choose otherwise",
            human_bytes(room),
            human_bytes(usual.memory_bytes),
            human_bytes(shrunk.cache_bytes()),
            shrunk.context,
            shrunk.capacity.sequences
        );
        Ok(shrunk)
    }

    /// A CPU's cache takes memory only as it fills. One that is too large would get the process killed much later.
    pub(crate) fn check_fits_host(&self, room: usize, options: &LoadOptions) -> Result<()> {
        let left = room.saturating_sub(self.memory_bytes - self.cache_bytes());
        // A default has shrunk to fit already, unless its context forbids that.
        let (cache, flag) = match options.cache_memory {
            Some(_) => (self.cache_bytes(), "--cache-memory"),
            None => (self.states.least_budget(self.context).min(self.cache_bytes()), "--context"),
        };
        ensure!(
            cache <= left,
            "the cache would grow to {}, and this machine has {} free for it; lower {flag}, or stop other programs",
            human_bytes(cache),
            human_bytes(left)
        );
        Ok(())
    }

    fn cache_bytes(&self) -> usize {
        self.capacity.pages * self.states.page + self.capacity.slots * self.states.slot
    }
}

fn choose_context(limit: usize, sizes: StateSizes, options: &LoadOptions) -> Result<usize> {
    if let Some(context) = options.context {
        ensure!(
            context.get() <= limit,
            "--context {context} is beyond the model's {limit} positions; pass {limit} or less"
        );
        return Ok(context.get());
    }
    let usual = limit.min(DEFAULT_CONTEXT);
    Ok(match options.cache_memory {
        Some(budget) => sizes.longest_context(budget).max(PAGE_TOKENS).min(usual),
        None => usual,
    })
}
