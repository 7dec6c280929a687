//! Shares a step's rows among the trees of all requests, where they gain most tokens.

use eitri_ir::step::MAX_TREE_ROWS;

use super::acceptance::AcceptanceModel;
use super::lookup::{Continuation, Cursor, Lookup};
use super::row_load::RowLoad;
use super::tree::{ROOT, Tree};

/// What a choice of rows is expected to bring.
#[derive(Clone, Copy)]
pub struct Choice {
    /// The tokens for the time of a step of one row.
    pub rate: f32,
    /// The reach that a further node would need to be chosen.
    pub least_reach: f32,
}

/// It looks up each node that it chooses, and knows how guesses have fared.
#[derive(Default)]
pub struct Chooser {
    lookup: Option<Lookup>,
    pub(super) acceptance: AcceptanceModel,
    pub(super) load: RowLoad,
    // These two are kept between lookups, so that a lookup does not allocate.
    recent: Vec<u32>,
    found: Vec<Continuation>,
}

impl Chooser {
    pub fn new(uses_lookup: bool) -> Self {
        Self { lookup: uses_lookup.then(Lookup::default), ..Self::default() }
    }

    pub fn with_load(self, load: RowLoad) -> Self {
        Self { load, ..self }
    }

    /// Takes each root and then the likeliest nodes of any tree, for as long as each raises the tokens expected
    /// for the time: a step, `spent` steps of drafting, and `row_cost` for each unit of the further rows' load.
    pub fn choose(&mut self, trees: &mut [Tree], spent: f32, row_cost: f32) -> Choice {
        for tree in trees.iter_mut() {
            tree.clear_choice();
            self.take(tree, ROOT);
        }
        let mut tokens = trees.len() as f32;
        let mut time = 1.0 + spent + row_cost * self.load.of_rows(trees.len());
        let mut last_reach = 1.0;
        for rows in trees.len()..MAX_TREE_ROWS {
            let next_cost = row_cost * self.load.of_next(rows);
            let price = next_cost * tokens / time;
            let offers = trees.iter_mut().filter_map(|tree| Some((tree.best_offer()?, tree)));
            let best = offers.max_by(|((_, a), _), ((_, b), _)| a.total_cmp(b));
            let Some(((node, reach), tree)) = best.filter(|((_, reach), _)| *reach > price) else {
                return Choice { rate: tokens / time, least_reach: price };
            };
            self.take(tree, node);
            tokens += reach;
            time += next_cost;
            last_reach = reach;
        }
        // In a full step, a new node must push the least likely out.
        Choice { rate: tokens / time, least_reach: last_reach }
    }

    fn take(&mut self, tree: &mut Tree, node: usize) {
        if let Some(lookup) = &mut self.lookup
            && !tree.nodes[node].is_looked_up
        {
            tree.nodes[node].is_looked_up = true;
            self.recent.clear();
            self.recent.extend(tree.recent_tokens(node));
            lookup.continuations(&self.recent, &mut self.found);
            tree.add_lookups(node, &self.found, &self.acceptance);
        }
        tree.choose(node);
    }

    /// Lets later lookups find a prompt, and returns where its reply goes on.
    pub fn add_prompt(&mut self, prompt: &[u32]) -> Cursor {
        self.lookup.as_mut().map(|lookup| lookup.add_prompt(prompt)).unwrap_or_default()
    }

    pub fn add_reply(&mut self, cursor: &mut Cursor, tokens: &[u32]) {
        if let Some(lookup) = &mut self.lookup {
            for &token in tokens {
                lookup.push(cursor, token);
            }
        }
    }

    /// Learns from the tokens that followed a tree's root.
    pub fn learn(&mut self, tree: &Tree, tokens: &[u32]) {
        tree.teach(tokens, &mut self.acceptance);
    }
}

#[cfg(test)]
mod tests {
    use super::super::tree::Limits;
    use super::*;

    #[test]
    fn rows_go_to_the_request_that_repeats_itself() {
        let mut chooser = Chooser::new(true);
        let text: Vec<u32> = (100..300).collect();
        chooser.add_prompt(&text);
        let mut trees = [&[7, 8, 150][..], &text[..40], &[9]].map(|tokens| {
            let mut tree = Tree::default();
            tree.reset(tokens, &[], Limits { nodes: MAX_TREE_ROWS, depth: 100, branches: 2 });
            tree
        });
        chooser.choose(&mut trees, 0.0, 0.0);
        let [unsure, sure, unknown] = trees.each_ref().map(|tree| tree.chosen.len());
        assert!(sure > 3 * unsure && unsure > 1 && unknown == 1, "{unsure} {sure} {unknown}");
        assert_eq!(unsure + sure + unknown, MAX_TREE_ROWS);

        // Dear rows go only to guesses that are nearly sure.
        chooser.choose(&mut trees, 0.0, 0.3);
        assert!(trees[0].chosen.len() == 1 && (2..8).contains(&trees[1].chosen.len()));
    }
}
