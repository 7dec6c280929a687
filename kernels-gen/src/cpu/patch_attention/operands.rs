//! Queries, keys and values as 16-bit integers. A word holds two that are multiplied and added together.

use std::f32::consts::LOG2_E;

use eitri_ir::{Extent, PatchAttention};

use crate::cpu::frame::Frame;
use crate::emit::{Float, Int, Ptr};
use crate::math::{nearest_int, sin_cos};

pub const BLOCK_KEYS: usize = 128;
/// The greatest weight of a block becomes two to this power.
pub const WEIGHT_BITS: usize = 12;
/// With this, a block's weighted sum just fits 32 bits.
const MAX_VALUE: f32 = (((1 << 31) >> WEIGHT_BITS) / BLOCK_KEYS - 1) as f32;
/// A query and a key get this length, which bounds each of their numbers and, squared, their product.
const LENGTH: f32 = i16::MAX as f32 - 1.0;
/// A vector of zeros is scaled as one of this size is.
const FLOOR: f32 = 1e-18;

#[derive(Clone, Copy)]
pub struct Operands {
    pub op: PatchAttention,
    pub heads: usize,
}

/// One head's operands for one block of rows.
pub struct Block<'k> {
    pub queries: Vectors<'k>,
    pub keys: Vectors<'k>,
    /// Each two rows have a word for each column.
    pub values: Ptr<'k>,
    /// Each column of the values has one.
    pub value_scales: Ptr<'k>,
}

/// Each row has a word for each of its turned pairs, and a scale.
#[derive(Clone, Copy)]
pub struct Vectors<'k> {
    pub pairs: Ptr<'k>,
    pub scales: Ptr<'k>,
}

impl Operands {
    /// The words of a block's queries, keys or values, without their scales.
    fn matrix_words(self) -> usize {
        BLOCK_KEYS * self.op.dim / 2
    }

    fn block_words(self) -> usize {
        3 * self.matrix_words() + 2 * BLOCK_KEYS + self.op.dim
    }

    pub fn bytes(self, max_rows: usize) -> usize {
        self.heads * max_rows.div_ceil(BLOCK_KEYS) * self.block_words() * size_of::<u32>()
    }

    /// The block that `row` is in.
    pub fn block<'k>(self, f: &Frame<'k>, head: Int<'k>, row: Int<'k>) -> Block<'k> {
        let blocks = f.step.count(Extent::Rows).div_ceil(BLOCK_KEYS);
        let vectors = |pairs: Ptr<'k>| Vectors { pairs, scales: pairs.words(self.matrix_words()) };
        let queries = vectors(f.temporary().words((head * blocks + row / BLOCK_KEYS) * self.block_words()));
        let keys = vectors(queries.scales.words(BLOCK_KEYS));
        let values = keys.scales.words(BLOCK_KEYS);
        Block { queries, keys, values, value_scales: values.words(self.matrix_words()) }
    }

    /// Writes the block of the task's rows, for every head.
    pub fn prepare_block(self, f: &Frame) {
        f.each_row(|row| self.turn(f, row));
        f.k.each(0..self.heads, |head| self.round_values(f, head));
    }

    /// `part` is 0 for the queries, 1 for the keys and 2 for the values.
    fn given<'k>(self, f: &Frame<'k>, part: usize, head: Int<'k>, row: Int<'k>) -> Ptr<'k> {
        f.input(0).at(row, (head + part * self.heads) * self.op.dim)
    }

    /// A query's scale also makes its scores powers of two.
    fn turn<'k>(self, f: &Frame<'k>, row: Int<'k>) {
        let half = self.op.dim / 2;
        let place = f.step.place_of(row).map(Int::to_float);
        let angles = self.op.pairs().into_iter().map(|(axis, frequency)| place[axis] * frequency);
        let (sin, cos) = sin_cos(Float::of_lanes(angles));
        f.k.each(0..self.heads, |head| {
            let Block { queries, keys, .. } = self.block(f, head, row);
            let score_scale = LOG2_E / (self.op.dim as f32).sqrt();
            for (part, (vectors, factor)) in [(queries, score_scale), (keys, 1.0)].into_iter().enumerate() {
                let [a, b] = [0, half].map(|first| self.given(f, part, head, row).words(first).floats(half));
                let squares =
                    a.mul_add(a, b * b).each_lane().fold(f.k.float(0.0), |sum, square| sum + square);
                let scale = squares.sqrt().max(FLOOR) / LENGTH;
                let turned = [a.mul_add(cos, -(b * sin)), b.mul_add(cos, a * sin)];
                let inverse = f.k.float(1.0) / scale;
                vectors
                    .pairs
                    .words(row % BLOCK_KEYS * half)
                    .store(paired(turned.map(|x| nearest_int(x * inverse))));
                vectors.scales.words(row % BLOCK_KEYS).store(scale * factor);
            }
        });
    }

    fn round_values<'k>(self, f: &Frame<'k>, head: Int<'k>) {
        let dim = self.op.dim;
        let block = self.block(f, head, f.rows.start);
        let values = |row: Int<'k>| self.given(f, 2, head, row).floats(dim);
        let floor = f.k.float(FLOOR).splat(dim);
        let greatest =
            f.k.fold(f.rows.clone(), 1, &[floor], |row, most| vec![values(row).abs().max(most[0])])[0];
        block.value_scales.store(greatest / MAX_VALUE);
        let inverse = f.k.float(MAX_VALUE) / greatest;
        f.k.each_by(f.rows.clone(), 2, |row| {
            let both = [row, row + 1].map(|row| nearest_int(values(row) * inverse));
            block.values.words(row % BLOCK_KEYS / 2 * dim).store(paired(both));
        });
    }
}

/// Joins the low halves of two words.
pub fn paired([low, high]: [Int<'_>; 2]) -> Int<'_> {
    low & 0xffff | high << 16
}
