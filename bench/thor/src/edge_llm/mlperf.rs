//! NVIDIA's MLPerf run under its own launch pattern: two prefill passes a turn, and eight whole heads a round.

use rayon::prelude::*;

use super::launches::{Engine, Pass, QWEN_27B, Recipe};
use super::round;
use crate::constants::{Constants, SERVER_SECONDS};
use crate::fit::solve;
use crate::library::Precision;
use crate::residual::Residual;
use crate::turns::{Head, Turn, median};

/// MLPerf Inference v6.1, and NVIDIA's blog on it.
pub const MEASURED_TURN: f64 = 1.466;
const MEASURED_FIRST_TOKEN_MS: f64 = 247.12;
const MEASURED_LATER_TOKEN_MS: f64 = 14.68;
const MEASURED_TREE_OVER_CHAIN: f64 = 1.4;

const RECIPE: Recipe =
    Recipe { layers: Precision::Nvfp4, head: Precision::Nvfp4, draft_head: Precision::Nvfp4, kv_bytes: 1 };

#[derive(Clone, Copy)]
struct Draft {
    depth: usize,
    branches: usize,
    /// The root is one of them.
    nodes: usize,
}

const TREE: Draft = Draft { depth: 8, branches: 2, nodes: 16 };
const CHAIN: Draft = Draft { depth: 3, branches: 1, nodes: 4 };

/// The seconds of one turn's parts that do not depend on the head.
struct Costs {
    first_token: f64,
    tree_round: f64,
    chain_round: f64,
}

pub struct Record<'a> {
    turns: &'a [Turn],
    costs: Vec<Costs>,
}

impl<'a> Record<'a> {
    pub fn new(turns: &'a [Turn], constants: Constants) -> Self {
        let engine = Engine { shape: QWEN_27B, recipe: RECIPE, constants };
        let costs = |index: usize| {
            let turn = &turns[index];
            // It keeps the last turn's snapshot, and no other.
            let cached = if turn.opens_a_conversation { 0 } else { turns[index - 1].stable_tokens() };
            let prefill = |from: usize, to: usize| {
                let [rows, context] = [to - from, from].map(|count| count as u64);
                let pass = engine.pass(Pass { rows, context, is_tree: false }) + engine.draft(rows, context);
                pass + engine.moving_the_states() + constants.host_wait
            };
            let prompt = turn.prompt.tokens.len();
            let context = (prompt + turn.reply.len() / 2) as u64;
            let [tree_round, chain_round] =
                [TREE, CHAIN].map(|draft| round(engine, draft.depth as u64, draft.nodes as u64, context));
            let first_token = SERVER_SECONDS
                + prefill(cached, turn.stable_tokens())
                + prefill(turn.stable_tokens(), prompt);
            Costs { first_token, tree_round, chain_round }
        };
        Self { turns, costs: (0..turns.len()).into_par_iter().map(costs).collect() }
    }

    /// Each turn's seconds of decoding.
    fn decoding(&self, head: Head, draft: Draft) -> impl Iterator<Item = f64> {
        self.turns.iter().zip(&self.costs).map(move |(turn, costs)| {
            rounds(turn, head, draft) as f64
                * if draft.branches > 1 { costs.tree_round } else { costs.chain_round }
        })
    }

    pub fn mean_turn(&self, head: Head) -> f64 {
        let first_tokens: f64 = self.costs.iter().map(|costs| costs.first_token).sum();
        (first_tokens + self.decoding(head, TREE).sum::<f64>()) / self.turns.len() as f64
    }

    pub fn tokens_a_round(&self, head: Head) -> f64 {
        let tokens: usize = self.turns.iter().map(Turn::decoded_tokens).sum();
        tokens as f64 / self.turns.iter().map(|turn| rounds(turn, head, TREE)).sum::<usize>() as f64
    }

    fn tree_over_chain(&self, head: Head) -> f64 {
        self.decoding(head, CHAIN).sum::<f64>() / self.decoding(head, TREE).sum::<f64>()
    }

    /// The head with which a turn takes NVIDIA so long.
    pub fn head_for_turn(&self, seconds: f64) -> Head {
        Head::new(solve([0.0, 1.0], seconds, |doubt| self.mean_turn(Head::new(doubt))))
    }

    /// Nobody has published the head's acceptance, so one figure has to fix it, and only the others are tests.
    pub fn residuals(&self) -> Vec<Residual> {
        let head = self.head_for_turn(MEASURED_TURN);
        let by_ratio = Head::new(solve([1.0, 0.0], MEASURED_TREE_OVER_CHAIN, |doubt| {
            self.tree_over_chain(Head::new(doubt))
        }));
        let later_tokens = self
            .decoding(head, TREE)
            .zip(self.turns)
            .map(|(seconds, turn)| seconds / turn.decoded_tokens() as f64);
        let first_token = median(self.costs.iter().map(|costs| costs.first_token).collect());
        [
            ("Median time to the first token, ms", MEASURED_FIRST_TOKEN_MS, 1e3 * first_token),
            (
                "Mean turn, ms, with the acceptance that gives the tree's gain",
                1e3 * MEASURED_TURN,
                1e3 * self.mean_turn(by_ratio),
            ),
            (
                "Median time of a later token, ms, with the acceptance that gives the turn",
                MEASURED_LATER_TOKEN_MS,
                1e3 * median(later_tokens.collect()),
            ),
            (
                "The tree's gain over a chain of 3, likewise",
                MEASURED_TREE_OVER_CHAIN,
                self.tree_over_chain(head),
            ),
        ]
        .map(|(name, measured, modelled)| Residual::new(name, measured, modelled).within(0.1))
        .into()
    }
}

/// Prefill gives a reply's first token, and each round one more than it accepts.
fn rounds(turn: &Turn, head: Head, draft: Draft) -> usize {
    let mut rounds = 0;
    let mut done = 1;
    while done < turn.reply.len() {
        done += accepted(turn, done, head, draft) + 1;
        rounds += 1;
    }
    rounds
}

/// The head follows its likeliest tokens, and the tree takes the likeliest paths through each depth's guesses. So
/// the guesses after a side branch were made for another token, and are wrong.
fn accepted(turn: &Turn, first: usize, head: Head, draft: Draft) -> usize {
    struct Node {
        depth: usize,
        reach: f32,
        /// Whether its path is the reply's, and whether the head went along it.
        is_right: bool,
        is_followed: bool,
    }
    let mut offered = vec![Node { depth: 0, reach: 1.0, is_right: true, is_followed: true }];
    let mut deepest = 0;
    for _ in 0..draft.nodes {
        let Some(best) = (0..offered.len()).max_by(|&a, &b| offered[a].reach.total_cmp(&offered[b].reach))
        else {
            break;
        };
        let node = offered.swap_remove(best);
        if node.is_right {
            deepest = deepest.max(node.depth);
        }
        if node.depth < draft.depth {
            let guess = head.guess(turn, first + node.depth, node.depth + 1);
            offered.extend((0..draft.branches).map(|rank| Node {
                depth: node.depth + 1,
                reach: node.reach * guess.probability(rank),
                is_right: node.is_right && node.is_followed && guess.right_rank == Some(rank),
                is_followed: node.is_followed && rank == 0,
            }));
        }
    }
    deepest
}
