//! Where each row of a packed matrix lies, so that a runner can copy rows from one matrix into another.

use std::ops::Range;

use super::fragments::{self, PIECE};
use super::lanes::{self, FACTOR_BYTES, GROUP_BLOCKS, GROUP_BYTES, GROUP_CODE_BYTES, HALF_BYTES};
use super::slabs::{CHUNK, SLAB_BLOCKS, Slabs, WEIGHT_TILE_ROWS};
use super::{STRIP, Strips, WeightLayout};
use crate::Format;
use crate::number::BLOCK;

const WORD: usize = size_of::<u32>();

/// Gathers the ranges of one row.
#[derive(Default)]
struct Pieces(Vec<Range<usize>>);

impl Pieces {
    fn add(&mut self, start: usize, len: usize) {
        self.0.push(start..start + len);
    }
}

impl WeightLayout {
    /// The same matrix with another number of rows, if it is one that is merged with no other.
    pub fn with_rows(&self, rows: usize) -> Option<Self> {
        let mut layout = self.clone();
        let (Self::Lanes(strips) | Self::Slabs(strips) | Self::Fragments(strips)) = &mut layout else {
            return None;
        };
        let [width] = &mut strips.widths[..] else { return None };
        *width = rows;
        Some(layout)
    }

    /// The bytes of a row of such a matrix, with its scales. All rows have pieces of the same sizes.
    pub fn row_pieces(&self, row: usize) -> Vec<Range<usize>> {
        let mut pieces = Pieces::default();
        match self {
            Self::Lanes(strips) => in_lanes(strips, row, &mut pieces),
            Self::Slabs(strips) => in_slabs(strips, row, &mut pieces),
            Self::Fragments(strips) => in_fragments(strips, row, &mut pieces),
            Self::Columns { .. } | Self::Table { .. } => unreachable!("it is no matmul's matrix"),
        }
        pieces.0
    }
}

fn in_lanes(strips: &Strips, row: usize, pieces: &mut Pieces) {
    let strip = row / STRIP * lanes::strip_bytes(strips);
    let column = row % STRIP;
    let body = strip + FACTOR_BYTES;
    pieces.add(strip + column * WORD, WORD);
    if strips.format == Format::Nvfp4 {
        for block in 0..strips.depth / BLOCK {
            let group = body + block / GROUP_BLOCKS * GROUP_BYTES;
            let within = block % GROUP_BLOCKS;
            for half in 0..2 {
                pieces.add(group + (2 * within + half) * HALF_BYTES + column * WORD, WORD);
            }
            pieces.add(group + GROUP_CODE_BYTES + within * STRIP + column, 1);
        }
        return;
    }
    let size = if strips.format == Format::Int8 { WORD } else { strips.format.element_bytes(1) };
    for index in 0..strips.format.element_bytes(strips.depth) / size {
        pieces.add(body + (index * STRIP + column) * size, size);
    }
}

fn in_slabs(strips: &Strips, row: usize, pieces: &mut Pieces) {
    let slabs = Slabs::of_weights(strips);
    let tile = slabs.header_bytes + row / WEIGHT_TILE_ROWS * slabs.tile_bytes();
    let within = row % WEIGHT_TILE_ROWS;
    pieces.add(row * WORD, WORD);
    for slab in (0..slabs.count()).map(|index| tile + index * slabs.slab_bytes()) {
        for half in 0..2 {
            pieces.add(slab + half * slabs.half_bytes() + within * CHUNK, CHUNK);
        }
        if slabs.sheets() > 0 {
            pieces.add(
                slab + 2 * slabs.half_bytes() + within % 32 * CHUNK + within / 32 * SLAB_BLOCKS,
                SLAB_BLOCKS,
            );
        }
    }
}

fn in_fragments(strips: &Strips, row: usize, pieces: &mut Pieces) {
    let format = strips.format;
    let strip = strips.factor_bytes() + row / STRIP * fragments::strip_bytes(strips);
    let column = row % STRIP;
    let block_bytes = format.element_bytes(BLOCK);
    pieces.add(row * WORD, WORD);
    for block in 0..strips.depth / BLOCK {
        let fragment = strip + block / 4 * fragments::fragment_bytes(format);
        let lane = column % 8 * 4 + block % 4;
        for offset in (column / 8 * block_bytes..).take(block_bytes).step_by(PIECE) {
            pieces.add(fragment + fragments::place(lane, offset), block_bytes.min(PIECE));
        }
        if format.has_blocks() {
            pieces.add(fragment + fragments::code_bytes(format) + lane * WORD + column / 8, 1);
        }
    }
}
