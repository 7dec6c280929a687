//! What a user may ask of drafting, and the strategy that follows for a model.

use anyhow::{Result, ensure};

use eitri_ir::DRAFT;
use eitri_ir::artifact::Manifest;
use eitri_ir::step::{MAX_PENDING_ROWS, MAX_TREE_ROWS};

use super::timer::Costs;
use super::tree::Limits;

/// A GPU's next step can then apply any accepted path itself.
pub const MAX_DEPTH: u8 = MAX_PENDING_ROWS as u8 - 1;
pub const MAX_BRANCHES: u8 = 8;
/// A fixed tree has MLPerf's depth or width, where only the other is given.
const FIXED_STEPS: u8 = 8;
const FIXED_TOP_K: u8 = 2;

/// Rows that the user has allowed count as cheap, as on a GPU, so confidence alone sizes the tree.
const ALLOWED_COSTS: Costs = Costs { row: 0.01, pass: 0.02, check: 0.05 };
/// A drafter that was asked for by name is never priced out.
const NAMED_COSTS: Costs = Costs { row: 0.2, pass: 0.2, check: 0.2 };
const ANY_COSTS: Costs = Costs { row: f32::INFINITY, pass: f32::INFINITY, check: f32::INFINITY };

#[derive(Clone, Debug, Default)]
pub struct DraftOptions {
    pub mode: Option<DraftMode>,
    /// With the MTP layer alone, these two give the tree a fixed shape. Otherwise they limit it.
    pub steps: Option<u8>,
    pub top_k: Option<u8>,
    /// The most rows that a step verifies for one request, the root included.
    pub nodes: Option<u8>,
    pub head: Option<DraftHead>,
}

/// When the MTP layer's guesses meet its whole LM head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DraftHead {
    /// They all do at once, after a shortlist has made them.
    Deferred,
    /// They do in each pass.
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DraftMode {
    Auto,
    Off,
    Mtp,
    Lookup,
}

#[derive(Clone, Copy)]
pub struct Strategy {
    pub uses_mtp: bool,
    pub defers_head: bool,
    pub uses_lookup: bool,
    /// Whether the tree fills its limits in every round.
    pub is_fixed: bool,
    pub limits: Limits,
    /// Measured costs are capped at these.
    pub max_costs: Costs,
}

impl DraftOptions {
    pub fn strategy(&self, manifest: &Manifest) -> Result<Strategy> {
        let has_mtp = manifest.entry(DRAFT).is_some();
        let names_a_shape = self.steps.or(self.top_k).is_some();
        let mode =
            self.mode.unwrap_or(if names_a_shape && has_mtp { DraftMode::Mtp } else { DraftMode::Auto });
        ensure!(has_mtp || mode != DraftMode::Mtp, "the model has no MTP layer; pass --draft lookup or auto");
        let is_fixed = mode == DraftMode::Mtp && names_a_shape;
        let (depth, branches) = if is_fixed { (FIXED_STEPS, FIXED_TOP_K) } else { (MAX_DEPTH, MAX_BRANCHES) };
        let [depth, branches] =
            [self.steps.unwrap_or(depth), self.top_k.unwrap_or(branches)].map(usize::from);
        let nodes =
            self.nodes.map_or(if is_fixed { 1 + depth * branches } else { MAX_TREE_ROWS }, usize::from);
        let uses_mtp = has_mtp && matches!(mode, DraftMode::Auto | DraftMode::Mtp);
        let has_shortlist = manifest.shortlist.is_some();
        if uses_mtp && self.head == Some(DraftHead::Deferred) {
            ensure!(
                !is_fixed,
                "a tree of fixed shape runs the whole head in each pass; pass --draft-head full"
            );
            ensure!(
                has_shortlist,
                "the artifact has no shortlist; compile it again, or pass --draft-head full"
            );
        }
        Ok(Strategy {
            uses_mtp,
            defers_head: uses_mtp && has_shortlist && !is_fixed && self.head != Some(DraftHead::Full),
            uses_lookup: matches!(mode, DraftMode::Auto | DraftMode::Lookup),
            is_fixed,
            limits: Limits { nodes: nodes.min(MAX_TREE_ROWS), depth, branches },
            max_costs: match (self.nodes, mode) {
                (Some(_), _) => ALLOWED_COSTS,
                (None, DraftMode::Auto) => ANY_COSTS,
                (None, _) => NAMED_COSTS,
            },
        })
    }
}
