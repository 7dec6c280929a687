//! Decides how much context and cache an artifact gets, and how many requests it runs at once.

use std::num::NonZero;

use anyhow::{Result, ensure};
use eitri_device::Capacity;
use eitri_ir::artifact::{Entry, Manifest};
use eitri_ir::step::PAGE_TOKENS;
use eitri_ir::{DRAFT, SHORTLIST, WHOLE_HEAD};

use crate::cache::StateSizes;
use crate::draft::Strategy;
use crate::load::LoadOptions;

const DEFAULT_CONTEXT: usize = 32_768;
const DEFAULT_PARALLEL: usize = 4;

pub struct Sizing {
    pub context: usize,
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
        Ok(Self {
            context,
            memory_bytes: manifest.weight_bytes() + working_bytes,
            capacity,
            states: sizes,
            strategy,
        })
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
