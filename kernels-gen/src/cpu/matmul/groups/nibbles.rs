//! The integer sums of a group of NVFP4 weights.

use eitri_ir::layout::lanes::GROUP_BLOCKS;
use eitri_ir::number::BLOCK;

use super::GroupTile;
use super::spans::{Source, Span, span_blocks, span_words};
use crate::cpu::int_group::IntGroup;
use crate::cpu::isa::Isa;
use crate::emit::Int;

pub fn multiply<'k>(tile: &GroupTile<'k>, source: Source<'k>) {
    let GroupTile { isa, group, ref inputs, .. } = *tile;
    let scaled_sums = match (isa, source) {
        (Isa::Avx2 | Isa::Avx512, _) => word_by_word,
        (Isa::NeonI8mm, Source::Unpacked { .. }) => in_squares,
        (Isa::Neon | Isa::NeonI8mm, _) => register_by_register,
    };
    tile.add(|columns| {
        let count = if isa == Isa::NeonI8mm { inputs.len().next_multiple_of(2) } else { inputs.len() };
        let mut totals = vec![group.k.int(32, 0); count * columns.len()];
        for block in (0..GROUP_BLOCKS).step_by(span_blocks(isa)) {
            let spans: Vec<Span> =
                columns.iter().map(|&column| Span { isa, source, group, block, column }).collect();
            scaled_sums(&spans, inputs, &mut totals);
        }
        if let (Isa::NeonI8mm, Source::Unpacked { .. }) = (isa, source) {
            squares_to_rows(&mut totals, columns.len());
        }
        totals
    });
}

/// x86 repeats a word of activations as it loads it, and uses that for all registers of columns. Only the low 16
/// bits of a block's sum count.
fn word_by_word<'k>(spans: &[Span<'k>], inputs: &[IntGroup<'k>], totals: &mut [Int<'k>]) {
    let Span { isa, block, .. } = spans[0];
    let mut sums: Vec<Int> = vec![];
    for &words in span_words(isa) {
        let twins: Vec<_> = spans.iter().map(|span| span.twins(words)).collect();
        for (twin, word) in words.into_iter().enumerate() {
            let weights: Vec<Int> = twins.iter().map(|of_span| of_span(twin)).collect();
            for (row, x) in inputs.iter().enumerate() {
                if word == 0 {
                    sums.extend(vec![x.block_corrections(block).splat(isa.lanes()); spans.len()]);
                }
                let repeated = isa.repeated_word(x.start + block * BLOCK, word);
                for (sum, &weights) in sums[row * spans.len()..].iter_mut().zip(&weights) {
                    *sum = isa.add_products(*sum, weights, repeated).pinned();
                }
            }
        }
    }
    let scales: Vec<Int> = spans.iter().map(|span| span.scales()).collect();
    for ((total, sum), &scales) in totals.iter_mut().zip(sums).zip(scales.iter().cycle()) {
        *total = *total + isa.halves_dot(sum, scales);
    }
}

/// NEON keeps a block of each row in a register, and repeats its words as it multiplies.
fn register_by_register<'k>(spans: &[Span<'k>], inputs: &[IntGroup<'k>], totals: &mut [Int<'k>]) {
    let Span { isa, block, column, .. } = spans[0];
    let blocks: Vec<Int> = inputs.iter().map(|x| (x.start + block * BLOCK).ints(32, 4)).collect();
    for (vector, span) in spans.iter().enumerate() {
        let mut sums = vec![column.k.int(32, 0).splat(4); inputs.len()];
        for &words in span_words(isa) {
            let twins = span.twins(words);
            for (twin, word) in words.into_iter().enumerate() {
                let weights = twins(twin);
                for (sum, x) in sums.iter_mut().zip(&blocks) {
                    *sum = isa.add_products(*sum, weights, x.shuffle([word; 4]));
                }
            }
        }
        let scales = span.scales();
        for (total, sum) in totals[vector..].iter_mut().step_by(spans.len()).zip(sums) {
            *total = (*total + sum * scales).pinned();
        }
    }
}

/// `smmla` sums two rows by two columns. The totals of two rows hold the left squares and then the right ones.
fn in_squares<'k>(spans: &[Span<'k>], inputs: &[IntGroup<'k>], totals: &mut [Int<'k>]) {
    let Span { block, column, .. } = spans[0];
    let k = column.k;
    let of_pair = |pair: &[IntGroup<'k>]| {
        let [upper, lower] = [pair[0], pair[pair.len() - 1]].map(|x| (x.start + block * BLOCK).ints(32, 4));
        [0, 1].map(|parity| upper.concat(lower).shuffle((parity..8).step_by(2)).as_ints(8))
    };
    let pairs: Vec<[Int; 2]> = inputs.chunks(2).map(of_pair).collect();
    let smmla = |sum: Int<'k>, x: Int<'k>, weights: Int<'k>| -> Int<'k> {
        k.intrinsic(
            "llvm.aarch64.neon.smmla",
            &[k.int_type(32, 4), k.int_type(8, 16)],
            &[sum.raw, x.raw, weights.raw],
        )
    };
    for (vector, span) in spans.iter().enumerate() {
        for half in 0..2 {
            let [even, odd, scales] = span.squares(half);
            for (pair, &[x_even, x_odd]) in pairs.iter().enumerate() {
                let sum = smmla(smmla(k.int(32, 0).splat(4), x_even, even), x_odd, odd);
                let total = &mut totals[(2 * pair + half) * spans.len() + vector];
                *total = (*total + sum * scales).pinned();
            }
        }
    }
}

fn squares_to_rows(totals: &mut [Int], vectors: usize) {
    for two_rows in totals.chunks_mut(2 * vectors) {
        let (upper, lower) = two_rows.split_at_mut(vectors);
        for (upper, lower) in upper.iter_mut().zip(lower) {
            let squares = upper.concat(*lower);
            *upper = squares.shuffle([0, 1, 4, 5]);
            *lower = squares.shuffle([2, 3, 6, 7]);
        }
    }
}
