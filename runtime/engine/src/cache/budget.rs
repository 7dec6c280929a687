//! Divides `--cache-memory` between KV pages and slots of recurrent state.

use anyhow::{Result, ensure};
use eitri_ir::artifact::{Entry, StateLayout};
use eitri_ir::human_bytes;
use eitri_ir::step::PAGE_TOKENS;

use eitri_device::Capacity;

const DEFAULT_CONTEXTS: usize = 3;
const DEFAULT_SLOTS: usize = 16;
/// A running sequence needs one state slot, and the snapshot for its next turn needs another.
const MIN_SLOTS: usize = 2;

/// No machine has room for more, and the limit keeps the reference counts small.
const MAX_PAGES: usize = 1 << 24;

/// The bytes of a page and of a slot, over all the entry points that are loaded.
#[derive(Clone, Copy)]
pub struct StateSizes {
    pub page: usize,
    pub slot: usize,
}

/// This is one more than a sequence fills, for the copy of a partial page.
fn pages_for(context: usize) -> usize {
    context.div_ceil(PAGE_TOKENS) + 1
}

impl StateSizes {
    pub fn of<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Self {
        let mut sizes = Self { page: 0, slot: 0 };
        for state in entries.into_iter().flat_map(|entry| &entry.states) {
            match *state {
                StateLayout::Paged { page_bytes } => sizes.page += page_bytes,
                StateLayout::Slotted { slot_bytes, .. } => sizes.slot += slot_bytes,
                StateLayout::Shared { .. } => {}
            }
        }
        sizes
    }

    /// The longest sequence that a budget can hold with a snapshot of it.
    pub fn longest_context(self, budget: usize) -> usize {
        let pages = budget.saturating_sub(MIN_SLOTS * self.slot) / self.page.max(1);
        pages.min(MAX_PAGES).saturating_sub(1) * PAGE_TOKENS
    }

    /// The smallest budget that holds a context with a snapshot of it.
    pub fn least_budget(self, context: usize) -> usize {
        pages_for(context) * self.page + MIN_SLOTS * self.slot
    }

    /// Without a prefix cache, the running sequences share the pages of one context.
    pub fn default_capacity(context: usize, sequences: usize, keeps_prefixes: bool) -> Capacity {
        if keeps_prefixes {
            let slots = DEFAULT_SLOTS.max(MIN_SLOTS * sequences);
            Capacity { pages: DEFAULT_CONTEXTS * pages_for(context), slots, sequences }
        } else {
            Capacity { pages: pages_for(context), slots: sequences, sequences }
        }
    }

    /// After one whole context, slots get up to half of what is left. Fewer sequences may run if they are few.
    pub fn capacity(self, context: usize, sequences: usize, budget: usize) -> Result<Capacity> {
        let least = self.least_budget(context);
        ensure!(
            least <= budget,
            "a context of {context} tokens needs {} of cache, and --cache-memory is {}; raise it, or lower --context",
            human_bytes(least),
            human_bytes(budget)
        );
        let most_pages = (budget / self.page.max(1)).min(MAX_PAGES);
        // A model without recurrent state has slots that cost nothing.
        let affordable = ((budget - least) / 2).checked_div(self.slot).unwrap_or(usize::MAX);
        // More snapshots than pages would have nothing to point at.
        let slots = MIN_SLOTS + affordable.min(most_pages);
        Ok(Capacity {
            pages: ((budget - slots * self.slot) / self.page.max(1)).min(MAX_PAGES).max(pages_for(context)),
            slots,
            sequences: sequences.min(slots / MIN_SLOTS),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_recurrent_state_a_full_budget_still_runs_several_requests() {
        let sizes = StateSizes { page: 2 << 20, slot: 0 };
        assert_eq!(sizes.capacity(sizes.longest_context(1 << 30), 4, 1 << 30).unwrap().sequences, 4);
    }

    #[test]
    fn a_budget_is_never_exceeded_and_always_holds_its_longest_context() {
        for (page, slot) in [(65_536, 320_000), (2 << 20, 157 << 20), (1 << 20, 0)] {
            let sizes = StateSizes { page, slot };
            for budget in (2..400).map(|pages| 2 * slot + pages * pages * page / 2 + 7) {
                let longest = sizes.longest_context(budget);
                assert!(sizes.capacity(longest + 1, 4, budget).is_err());
                for context in [longest, longest / 3 + 1] {
                    let Capacity { pages, slots, sequences } = sizes.capacity(context, 4, budget).unwrap();
                    assert!(
                        pages * page + slots * slot <= budget
                            && pages >= pages_for(context)
                            && (1..=4).contains(&sequences)
                            && slots >= MIN_SLOTS * sequences
                    );
                }
            }
        }
    }
}
