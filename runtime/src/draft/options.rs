//! The flags that choose how tokens are drafted.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use eitri_ir::step::MAX_TREE_ROWS;

use super::timer::Costs;
use super::tree::Limits;

const MAX_DEPTH: u8 = 24;
const MAX_BRANCHES: u8 = 8;
/// MLPerf's, for whichever of the two is not given.
const FIXED_STEPS: u8 = 8;
const FIXED_TOP_K: u8 = 2;

/// Rows that the user has allowed count as cheap, as on a GPU, so confidence alone sizes the tree.
const ALLOWED_COSTS: Costs = Costs { row: 0.01, pass: 0.05 };
/// A drafter that was asked for by name is never priced out.
const NAMED_COSTS: Costs = Costs { row: 0.2, pass: 0.2 };
const ANY_COSTS: Costs = Costs { row: f32::INFINITY, pass: f32::INFINITY };

#[derive(Args, Clone, Debug, Default)]
pub struct DraftOptions {
    /// Where guesses of the next tokens come from; answers are the same with all [default: auto]
    #[arg(long, value_enum)]
    draft: Option<Mode>,
    /// The depth of an MTP tree of fixed shape; for the other drafters, a limit
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_DEPTH.into()))]
    draft_steps: Option<u8>,
    /// The guesses for each position of such a tree, where 1 makes a chain; or else a limit
    #[arg(long, value_name = "K", value_parser = value_parser!(u8).range(1..=MAX_BRANCHES.into()))]
    draft_top_k: Option<u8>,
    /// The most rows that a step verifies, the last token included [default: what pays on this device]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_TREE_ROWS as i64))]
    draft_nodes: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Mode {
    /// Both drafters, in one tree that is sized for this device
    Auto,
    Off,
    /// Only the model's own MTP head
    Mtp,
    /// Only what followed the same tokens in earlier text
    Lookup,
}

#[derive(Clone, Copy)]
pub struct Strategy {
    pub uses_mtp: bool,
    pub uses_lookup: bool,
    /// Whether the tree fills its limits in every round.
    pub is_fixed: bool,
    pub limits: Limits,
    /// The most that measured costs count for.
    pub max_costs: Costs,
}

impl DraftOptions {
    pub fn strategy(&self, has_head: bool) -> Result<Strategy> {
        let names_a_shape = self.draft_steps.or(self.draft_top_k).is_some();
        let mode = self.draft.unwrap_or(if names_a_shape && has_head { Mode::Mtp } else { Mode::Auto });
        ensure!(has_head || mode != Mode::Mtp, "the model has no MTP head; pass --draft lookup or auto");
        let is_fixed = mode == Mode::Mtp && names_a_shape;
        let (depth, branches) = if is_fixed { (FIXED_STEPS, FIXED_TOP_K) } else { (MAX_DEPTH, MAX_BRANCHES) };
        let [depth, branches] =
            [self.draft_steps.unwrap_or(depth), self.draft_top_k.unwrap_or(branches)].map(usize::from);
        let nodes =
            self.draft_nodes.map_or(if is_fixed { 1 + depth * branches } else { MAX_TREE_ROWS }, usize::from);
        Ok(Strategy {
            uses_mtp: has_head && matches!(mode, Mode::Auto | Mode::Mtp),
            uses_lookup: matches!(mode, Mode::Auto | Mode::Lookup),
            is_fixed,
            limits: Limits { nodes: nodes.min(MAX_TREE_ROWS), depth, branches },
            max_costs: match (self.draft_nodes, mode) {
                (Some(_), _) => ALLOWED_COSTS,
                (None, Mode::Auto) => ANY_COSTS,
                (None, _) => NAMED_COSTS,
            },
        })
    }
}
