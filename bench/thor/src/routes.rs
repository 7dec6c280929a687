//! The choices of a router, which a replay cannot compute.
//!
//! Rows choose on their own, and all experts are equally likely. A real router favours some experts, and rows of one
//! text choose alike, so real steps should read fewer.

use std::collections::BTreeSet;

use eitri_ir::experts::expected_in_use;
use eitri_ir::layout::routes::{GROUP_WORDS, MAX_CHOSEN, RouteLayout};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The bytes that a GPU's router would leave for so many rows. Their weights are 0.
pub fn scripted(layout: RouteLayout, rows: usize) -> Vec<u8> {
    let word = size_of::<u32>();
    let mut words = vec![0; layout.bytes() / word];
    let mut sorted = vec![];
    for (row, experts) in usual_choices(layout, rows).into_iter().enumerate() {
        for (rank, expert) in experts.into_iter().enumerate() {
            words[row * layout.row_bytes() / word + rank] = expert;
            sorted.push((expert, row * MAX_CHOSEN + rank));
        }
    }
    sorted.sort_unstable();
    for (index, &(_, choice)) in sorted.iter().enumerate() {
        words[layout.sorted_offset() / word + index] = choice;
    }

    let table = &mut words[layout.table_offset() / word..];
    let groups = sorted.chunk_by(|a, b| a.0 == b.0).flat_map(|run| run.chunks(layout.gpu_group_rows()));
    let mut first = 0;
    for (number, group) in (1..).zip(groups) {
        table[0] = number;
        table[number * GROUP_WORDS..][..3].copy_from_slice(&[group[0].0, first, group.len()]);
        first += group.len();
    }
    words.into_iter().flat_map(|word| (word as u32).to_le_bytes()).collect()
}

/// One replayed layer stands for all, so this takes the first draw that uses the mean number of experts.
fn usual_choices(layout: RouteLayout, rows: usize) -> Vec<BTreeSet<usize>> {
    let mean = expected_in_use(layout.experts, layout.chosen, rows).round() as usize;
    let mut seed = 0;
    loop {
        let choices: Vec<_> = (0..rows).map(|row| draw(layout, row, seed)).collect();
        if choices.iter().flatten().collect::<BTreeSet<_>>().len() == mean {
            return choices;
        }
        seed += 1;
    }
}

fn draw(layout: RouteLayout, row: usize, seed: u64) -> BTreeSet<usize> {
    let mut experts: Vec<usize> = (0..layout.experts).collect();
    experts.sort_by_cached_key(|&expert| xxh3_64_with_seed(bytemuck::bytes_of(&[row, expert]), seed));
    experts.into_iter().take(layout.chosen).collect()
}
