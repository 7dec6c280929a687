//! The integer sums of a group of int8 weights.

use eitri_ir::layout::STRIP;
use eitri_ir::layout::lanes::INT8_OFFSET;
use eitri_ir::number::{BLOCK, GROUP};

use super::GroupTile;
use crate::cpu::int_group::IntGroup;
use crate::cpu::isa::Isa;
use crate::cpu::matmul::weights::Strip;
use crate::emit::{Int, Ptr};

/// A word has four inputs.
const BLOCK_WORDS: usize = BLOCK / 4;
const WIDENED_ROW_BYTES: usize = GROUP * size_of::<i16>();

pub fn multiply<'k>(tile: &GroupTile<'k>, strip: Strip<'k>, buffer: Ptr<'k>) {
    let GroupTile { isa, group, ref inputs, .. } = *tile;
    let k = group.k;
    let widened = |row: usize| buffer + row * WIDENED_ROW_BYTES;
    if isa == Isa::Avx2 {
        inputs.iter().enumerate().for_each(|(row, &x)| widen(x, widened(row)));
    }
    tile.add(|columns| {
        let start = |x: &IntGroup<'k>| if isa.is_neon() { k.int(32, 0) } else { x.whole_correction() };
        let starts: Vec<Int> =
            inputs.iter().flat_map(|x| vec![start(x).splat(isa.lanes()); columns.len()]).collect();
        k.fold(0..GROUP, BLOCK, &starts, |first, sums| {
            let mut sums = sums.to_vec();
            for word in 0..BLOCK_WORDS {
                let place = (strip.body() + (group * GROUP + first) * STRIP).words(word * STRIP);
                let weights: Vec<Int> =
                    columns.iter().map(|&column| place.words(column).ints(8, 4 * isa.lanes())).collect();
                if isa == Isa::Avx2 {
                    add_in_halves(&mut sums, &weights, |row| (widened(row) + first * 2).words(2 * word));
                } else {
                    add_in_bytes(&mut sums, &weights, isa, |row| {
                        isa.repeated_word(inputs[row].start + first, word)
                    });
                }
            }
            sums
        })
    });
}

fn add_in_bytes<'k>(sums: &mut [Int<'k>], weights: &[Int<'k>], isa: Isa, word_of: impl Fn(usize) -> Int<'k>) {
    let offset = if isa.is_neon() { usize::from(INT8_OFFSET) } else { 0 };
    for (row, sums) in sums.chunks_mut(weights.len()).enumerate() {
        for (sum, &weights) in sums.iter_mut().zip(weights) {
            *sum = isa.add_products(*sum, weights ^ offset, word_of(row));
        }
    }
}

/// AVX2's products of whole bytes would saturate, so it multiplies the even inputs in 16 bits, and then the odd ones.
fn add_in_halves<'k>(sums: &mut [Int<'k>], weights: &[Int<'k>], words_of: impl Fn(usize) -> Ptr<'k>) {
    let isa = Isa::Avx2;
    for parity in 0..2 {
        let halves: Vec<Int> = weights.iter().map(|bytes| bytes.as_ints(16) >> (8 * parity) & 0xff).collect();
        for (row, sums) in sums.chunks_mut(weights.len()).enumerate() {
            let repeated = words_of(row).words(parity).ints(32, 1).splat(isa.lanes());
            for (sum, &halves) in sums.iter_mut().zip(&halves) {
                *sum = (*sum + isa.halves_dot(halves, repeated)).pinned();
            }
        }
    }
}

/// Stores the inputs in 16 bits, with the even ones of each four before the odd ones.
fn widen<'k>(x: IntGroup<'k>, to: Ptr<'k>) {
    let inputs = (0..GROUP).step_by(4).flat_map(|first| [first, first + 2, first + 1, first + 3]);
    to.store(
        x.start.ints(8, GROUP).shuffle(inputs.map(|input| IntGroup::place_of(x.isa, input))).sign_extend(16),
    );
}
