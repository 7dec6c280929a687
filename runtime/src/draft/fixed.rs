//! A tree whose shape is known before its tokens are, so that a GPU can run a whole round unwatched.
//!
//! The head follows its likeliest tokens. Every node takes one of that chain's guesses for its depth.

use eitri_ir::step::Row;

use super::tree::Limits;

/// Orders the nodes beside the chain: each token counts for less than its parent, and one that was
/// not the best guess for much less.
const BEST_GUESS: f32 = 0.85;
const SECOND_GUESS: f32 = 0.1;

#[derive(Clone, Copy)]
pub struct Place {
    pub row: Row,
    pub depth: usize,
    pub rank: usize,
    weight: f32,
}

/// The root, the chain, and then the other nodes, likeliest first. Any prefix is a tree.
pub fn shape(limits: Limits) -> Vec<Place> {
    let child = |places: &[Place], parent: usize, rank: usize| Place {
        row: Row { token: 0, parent: Some(parent), wants_logits: true },
        depth: places[parent].depth + 1,
        rank,
        weight: places[parent].weight * if rank == 0 { BEST_GUESS } else { SECOND_GUESS / rank as f32 },
    };
    let mut places = vec![Place {
        row: Row { token: 0, parent: None, wants_logits: true },
        depth: 0,
        rank: 0,
        weight: 1.0,
    }];
    for parent in 0..limits.depth.min(limits.nodes - 1) {
        places.push(child(&places, parent, 0));
    }
    while places.len() < limits.nodes {
        let all = (0..places.len()).flat_map(|parent| (0..limits.branches).map(move |rank| (parent, rank)));
        let is_new =
            |new: &Place| places.iter().all(|old| (old.row.parent, old.rank) != (new.row.parent, new.rank));
        let open = all
            .map(|(parent, rank)| child(&places, parent, rank))
            .filter(|new| new.depth <= limits.depth && is_new(new));
        let Some(best) = open.max_by(|a, b| a.weight.total_cmp(&b.weight)) else { break };
        places.push(best);
    }
    places
}
