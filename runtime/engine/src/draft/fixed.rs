//! A tree whose shape is known before its tokens are, so that a GPU can run a whole round unwatched.
//!
//! The MTP layer follows its likeliest tokens. Every node takes one of that chain's guesses for its depth.

use anyhow::Result;
use eitri_device::{Device, Links, RowLink};
use eitri_ir::step::{MAX_TREE_ROWS, Row, Step};

use super::chains::Chains;
use super::mtp::Mtp;
use super::round::Round;
use super::tree::{Limits, ROOT, Tree};

/// These order the nodes beside the chain. Each token counts for less than its parent, and one that
/// was not the best guess counts for much less.
const BEST_GUESS: f32 = 0.85;
const SECOND_GUESS: f32 = 0.1;

#[derive(Clone, Copy)]
struct Place {
    parent: Option<usize>,
    depth: usize,
    /// Which of its depth's guesses it takes, from the likeliest.
    rank: usize,
    weight: f32,
}

pub struct FixedTree {
    /// The root comes first, then the chain, then the other nodes from the likeliest. So any prefix is a tree.
    places: Vec<Place>,
    depth: usize,
    chains: Chains,
    // These two are kept between rounds, so that their storage is used again.
    depths: Vec<usize>,
    token_links: Vec<RowLink>,
}

impl FixedTree {
    pub fn new(device: &Device, mtp: &Mtp, limits: Limits) -> Result<Self> {
        Ok(Self {
            places: shape(Limits { branches: limits.branches.min(mtp.ranks()), ..limits }),
            depth: limits.depth,
            chains: Chains::new(device, mtp, limits.depth)?,
            depths: vec![],
            token_links: vec![],
        })
    }

    /// Starts the MTP passes, and adds a row to each step for each guess. The rows' tokens stay on the
    /// device, and the links say where. There are none if the trees' limits leave room for the roots alone.
    pub fn start(
        &mut self,
        mtp: &mut Mtp,
        rounds: &mut [Round],
        trees: &[Tree],
        steps: &mut [Step],
    ) -> Result<Option<Links<'_>>> {
        self.depths.clear();
        self.token_links.clear();
        let mut first_row = 0;
        for (round, (Tree { limits, .. }, step)) in trees.iter().zip(steps).enumerate() {
            // Nothing tells one request's guesses from another's yet, so they share the rows equally.
            let share = (MAX_TREE_ROWS - first_row) / (trees.len() - round);
            let mut rows = self.places.len().min(limits.nodes).min(share);
            if limits.depth < self.depth {
                // The chain comes first, so a cut there keeps it as deep as the reply can use.
                rows = rows.min(limits.depth + 1);
            }
            let guesses = &self.places[1..rows];
            for place in guesses {
                let offset = self.chains.layout.token(round, place.depth, place.rank);
                self.token_links.push(RowLink { row: first_row + step.rows.len(), offset });
                step.rows.push(Row { token: 0, parent: place.parent, wants_logits: true });
            }
            step.is_tree = rows > 1;
            self.depths.push(guesses.iter().map(|place| place.depth).max().unwrap_or(0));
            first_row += rows;
        }
        if self.token_links.is_empty() {
            return Ok(None);
        }
        self.chains.start(mtp, rounds, &self.depths)?;
        Ok(Some(Links { tokens: &self.token_links, ..Links::to(&mut self.chains.relay) }))
    }
}

fn shape(limits: Limits) -> Vec<Place> {
    let child = |places: &[Place], parent: usize, rank: usize| Place {
        parent: Some(parent),
        depth: places[parent].depth + 1,
        rank,
        weight: places[parent].weight * if rank == 0 { BEST_GUESS } else { SECOND_GUESS / rank as f32 },
    };
    let mut places = vec![Place { parent: None, depth: 0, rank: 0, weight: 1.0 }];
    for parent in ROOT..limits.depth.min(limits.nodes - 1) {
        places.push(child(&places, parent, 0));
    }
    while places.len() < limits.nodes {
        let all = (0..places.len()).flat_map(|parent| (0..limits.branches).map(move |rank| (parent, rank)));
        let is_new = |new: &Place| places.iter().all(|old| (old.parent, old.rank) != (new.parent, new.rank));
        let open = all
            .map(|(parent, rank)| child(&places, parent, rank))
            .filter(|new| new.depth <= limits.depth && is_new(new));
        let Some(best) = open.max_by(|a, b| a.weight.total_cmp(&b.weight)) else { break };
        places.push(best);
    }
    places
}
