//! Multiplies `int8x64` activations. The products of a whole group are summed as integers, with the weights' block
//! scales applied as integers too, and then converted to a float once.
//!
//! Those sums are exact, so each instruction set may reach them in its own way.

mod bytes;
mod nibbles;
mod spans;

use std::ops::Range;

use eitri_ir::Format;
use eitri_ir::layout::STRIP;
use eitri_ir::layout::lanes::GROUP_BLOCKS;
use eitri_ir::number::GROUP;
use eitri_ir::operands::matmul::X;
pub use spans::SCALE_STEPS;
use spans::{Source, UNPACKED_GROUP_BYTES};

use super::batch::Batch;
use super::weights::Strip;
use crate::cpu::int_group::IntGroup;
use crate::cpu::isa::{Isa, Tile};
use crate::emit::{Int, Ptr};

/// This many groups are unpacked at a time.
const RUN_GROUPS: usize = 4;
pub const BUFFER_BYTES: usize = RUN_GROUPS * UNPACKED_GROUP_BYTES;

/// The register tiles of each way to multiply, from the largest down to one of a single row.
struct Tiles {
    /// NVFP4 is decoded in registers for no more rows than the first of these has.
    packed: Vec<Tile>,
    unpacked: Vec<Tile>,
    bytes: Vec<Tile>,
}

impl Tiles {
    fn of(isa: Isa) -> Self {
        let shapes: [&[(usize, usize)]; 3] = match isa {
            Isa::Avx2 => {
                [&[(4, 1), (3, 1), (2, 2), (1, 2)], &[(4, 2), (2, 2), (1, 4)], &[(4, 2), (2, 2), (1, 4)]]
            }
            Isa::Avx512 => [
                &[(8, 1), (4, 2), (3, 2), (2, 2), (1, 2)],
                &[(6, 2), (4, 2), (2, 2), (1, 2)],
                &[(8, 2), (4, 2), (2, 2), (1, 2)],
            ],
            Isa::Neon | Isa::NeonI8mm => {
                [&[(2, 4), (1, 4)], &[(4, 4), (2, 4), (1, 4)], &[(4, 4), (2, 4), (1, 4)]]
            }
        };
        let [packed, unpacked, bytes] =
            shapes.map(|shapes| shapes.iter().map(|&(rows, vectors)| Tile { rows, vectors }).collect());
        Self { packed, unpacked, bytes }
    }
}

/// Adds the products of a whole strip to each member's sums.
pub fn multiply<'k>(batch: &Batch<'_, 'k>, strip: Strip<'k>, buffer: Ptr<'k>) {
    let k = buffer.k;
    let tiles = Tiles::of(batch.f.isa);
    let count = strip.depth / GROUP;
    let pass = |groups: Range<Int<'k>>| Pass { batch, strip, groups, lead: 0 };
    let whole = || pass(k.index(0)..k.index(count));
    if strip.format == Format::Int8 {
        return whole().each_tile(&tiles.bytes, |tile| bytes::multiply(tile, strip, buffer));
    }

    let rows = batch.members.end - batch.members.start;
    let most_packed = tiles.packed[0].rows;
    k.when(rows.lt(most_packed + 1), || {
        whole().each_tile(&tiles.packed, |tile| nibbles::multiply(tile, Source::Packed(strip)));
    });
    let run_groups = count.div_ceil(count.div_ceil(RUN_GROUPS));
    k.when(rows.gt(most_packed), || {
        k.each_by(0..count, run_groups, |first| {
            let run = first..(first + run_groups).min(count);
            let unpacked = Source::unpack(strip, run.clone(), buffer);
            let pass = Pass { lead: run_groups, ..pass(run) };
            pass.each_tile(&tiles.unpacked, |tile| nibbles::multiply(tile, unpacked));
        });
    });
}

/// Some groups of a strip, for all rows of a batch.
struct Pass<'a, 'f, 'k> {
    batch: &'a Batch<'f, 'k>,
    strip: Strip<'k>,
    groups: Range<Int<'k>>,
    /// So many groups have been read ahead of the one that is multiplied.
    lead: usize,
}

impl<'k> Pass<'_, '_, 'k> {
    fn each_tile(&self, tiles: &[Tile], body: impl Fn(&GroupTile<'k>)) {
        let Self { batch, strip, .. } = self;
        let f = batch.f;
        let stride = f.input(X).stride;
        let heights: Vec<usize> = tiles.iter().map(|tile| tile.rows).collect();
        f.k.each_tile(batch.members.clone(), &heights, |first, rows| {
            let Tile { vectors, .. } =
                *tiles.iter().find(|tile| tile.rows == rows).expect("a tile of this height");
            let starts = batch.inputs(first, rows);
            f.k.each(self.groups.clone(), |group| {
                let input =
                    |&start: &Ptr<'k>| IntGroup { isa: f.isa, start: start + group * IntGroup::BYTES };
                let inputs: Vec<IntGroup> = starts.iter().map(input).collect();
                if rows == heights[0] {
                    // The hardware does not follow so many short runs to the next tile's rows.
                    inputs.iter().for_each(|x| (x.start + rows * stride).prefetch(IntGroup::BYTES));
                }
                let sums = batch.sums(first);
                let is_first = first.eq(batch.members.start);
                body(&GroupTile {
                    isa: f.isa,
                    strip: *strip,
                    group,
                    is_first,
                    lead: self.lead,
                    inputs,
                    sums,
                    vectors,
                });
            });
        });
    }
}

/// One group of a few rows.
struct GroupTile<'k> {
    isa: Isa,
    strip: Strip<'k>,
    group: Int<'k>,
    /// Whether no other rows have met the group yet.
    is_first: Int<'k>,
    lead: usize,
    inputs: Vec<IntGroup<'k>>,
    /// The first row's sums, which those of the others follow.
    sums: Ptr<'k>,
    /// So many registers of columns are taken at a time.
    vectors: usize,
}

impl<'k> GroupTile<'k> {
    /// Prefetches as many weights as some columns of the group have. A core can have only so many under way.
    fn prefetch(&self, first_column: Int<'k>, width: usize) {
        let first_block = (self.group + self.lead) * GROUP_BLOCKS + first_column * GROUP_BLOCKS / STRIP;
        let is_unpacked = self.lead > 0;
        let waits_for_memory = self.inputs.len() == 1 || (self.isa == Isa::Avx512 && !is_unpacked);
        for block in (0..(GROUP_BLOCKS * width).div_ceil(STRIP)).map(|index| first_block + index) {
            if waits_for_memory {
                self.strip.prefetch(block);
            } else {
                self.strip.prefetch_in_order(block);
            }
        }
    }

    /// `totals` gets the first column of each register. It gives the group's integer sums, row by row.
    fn add(&self, totals: impl FnOnce(&[Int<'k>]) -> Vec<Int<'k>>) {
        let lanes = self.isa.lanes();
        let width = self.vectors * lanes;
        self.sums.k.each_by(0..STRIP, width, |first| {
            first.k.when(self.is_first, || self.prefetch(first, width));
            let columns: Vec<Int> = (0..self.vectors).map(|vector| first + vector * lanes).collect();
            let totals = totals(&columns);
            for (row, (x, totals)) in self.inputs.iter().zip(totals.chunks(self.vectors)).enumerate() {
                let unit = x.unit();
                for (&column, total) in columns.iter().zip(totals) {
                    let place = self.sums.words(column).words(row * STRIP);
                    place.store(total.to_float().mul_add(unit, place.floats(lanes)));
                }
            }
        });
    }
}
