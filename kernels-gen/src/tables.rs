//! Reads rows of an embedding. One that is tied to an LM head lies as that matmul packs it, so it is stored once.

use eitri_ir::layout::lanes::{
    self, FACTOR_BYTES, GROUP_BLOCKS, GROUP_BYTES, GROUP_CODE_BYTES, HALF_BYTES, INT8_OFFSET,
};
use eitri_ir::layout::slabs::{CHUNK, SLAB_BLOCKS, Slabs, WEIGHT_TILE_ROWS};
use eitri_ir::layout::{STRIP, Strips, WeightLayout, fragments};
use eitri_ir::number::BLOCK;
use eitri_ir::{Format, Type};

use crate::emit::{Float, Int, Ptr};
use crate::rounding::{E4M3_OVER_F16, decode_bf16, decode_e2m1, decode_e4m3_reduced};
use crate::{Checked, whole_blocks};

/// `tied` is the layout of a matmul that has the same weight.
pub fn layout(table: &Type, tied: Option<&WeightLayout>) -> Checked<WeightLayout> {
    whole_blocks("the embedding's width", &[table.width()])?;
    match (table.format(), tied) {
        (Format::Bf16 | Format::Fp8 | Format::Int8 | Format::Nvfp4, Some(layout)) => Ok(layout.clone()),
        (Format::Bf16, None) => Ok(WeightLayout::Table { rows: table.shape()[0], width: table.width() }),
        (Format::Fp8 | Format::Int8 | Format::Nvfp4, None) => {
            Ok(WeightLayout::Lanes(Strips::of_table(table)))
        }
        _ => Err("the embedding must be bf16, fp8, int8 or nvfp4".into()),
    }
}

/// The block of a row that starts at `column`.
pub fn block<'k>(layout: &WeightLayout, table: Ptr<'k>, row: Int<'k>, column: Int<'k>) -> Float<'k> {
    match layout {
        &WeightLayout::Table { width, .. } => bf16_block(table, width, row, column),
        WeightLayout::Lanes(strips) => in_lanes(strips, table, row, column).decode(strips.format),
        WeightLayout::Slabs(strips) => in_slabs(strips, table, row, column).decode(strips.format),
        WeightLayout::Fragments(strips) => in_fragments(strips, table, row, column).decode(strips.format),
        WeightLayout::Columns { .. } => unreachable!("no table has this layout"),
    }
}

/// The same for a table of bf16 that lies row by row.
pub fn bf16_block<'k>(table: Ptr<'k>, width: usize, row: Int<'k>, column: Int<'k>) -> Float<'k> {
    let start = table.nth(row, Format::Bf16.element_bytes(width));
    decode_bf16((start + column * 2).ints(16, BLOCK))
}

/// Where the parts of one block lie.
struct Places<'k> {
    /// Each element's first byte, and its first bit there.
    elements: [(Ptr<'k>, usize); BLOCK],
    /// Only NVFP4 has one.
    block_scale: Ptr<'k>,
    factor: Ptr<'k>,
}

impl<'k> Places<'k> {
    fn decode(self, format: Format) -> Float<'k> {
        let bits = format.element_bits().max(8) as u32;
        let codes = Int::of_lanes(self.elements.map(|(byte, first_bit)| byte.ints(bits, 1) >> first_bit));
        let factor = || self.factor.floats(1);
        let e4m3 = |codes| decode_e4m3_reduced(codes) * E4M3_OVER_F16;
        match format {
            Format::Nvfp4 => {
                decode_e2m1(codes.zero_extend(32)) * (e4m3(self.block_scale.ints(8, 1)) * factor())
            }
            Format::Int8 => (codes.zero_extend(32).to_float() - f32::from(INT8_OFFSET)) * factor(),
            Format::Fp8 => e4m3(codes) * factor(),
            _ => decode_bf16(codes),
        }
    }
}

fn in_lanes<'k>(strips: &Strips, table: Ptr<'k>, row: Int<'k>, column: Int<'k>) -> Places<'k> {
    let strip = table.nth(row / STRIP, lanes::strip_bytes(strips));
    let lane = row % STRIP;
    let body = strip + FACTOR_BYTES;
    let group = body + column / BLOCK / GROUP_BLOCKS * GROUP_BYTES;
    let within = column / BLOCK % GROUP_BLOCKS;
    let element = |index: usize| match strips.format {
        Format::Nvfp4 => {
            let half = group + (within * 2 + index / 8) * HALF_BYTES;
            (half.words(lane) + index % 4, index % 8 / 4 * 4)
        }
        Format::Int8 => ((body + (column + index / 4 * 4) * STRIP).words(lane) + index % 4, 0),
        format => (body + ((column + index) * STRIP + lane) * format.element_bytes(1), 0),
    };
    Places {
        elements: std::array::from_fn(element),
        block_scale: group + GROUP_CODE_BYTES + within * STRIP + lane,
        factor: strip.words(lane),
    }
}

fn in_slabs<'k>(strips: &Strips, table: Ptr<'k>, row: Int<'k>, column: Int<'k>) -> Places<'k> {
    let slabs = Slabs::of_weights(strips);
    let bits = strips.format.element_bits();
    let tile = (table + slabs.header_bytes).nth(row / WEIGHT_TILE_ROWS, slabs.tile_bytes());
    let within = row % WEIGHT_TILE_ROWS;
    let block = column / BLOCK;
    let element = |index: usize| {
        let byte = block * strips.format.element_bytes(BLOCK) + index * bits / 8;
        let chunk = byte / CHUNK;
        let half = tile + chunk / 2 * slabs.slab_bytes() + chunk % 2 * slabs.half_bytes();
        (half + within * CHUNK + byte % CHUNK, index * bits % 8)
    };
    let sheet = tile + block / SLAB_BLOCKS * slabs.slab_bytes() + 2 * slabs.half_bytes();
    Places {
        elements: std::array::from_fn(element),
        block_scale: sheet + within % 32 * CHUNK + within / 32 * SLAB_BLOCKS + block % SLAB_BLOCKS,
        factor: table.words(row),
    }
}

fn in_fragments<'k>(strips: &Strips, table: Ptr<'k>, row: Int<'k>, column: Int<'k>) -> Places<'k> {
    use fragments::{DEPTH, LANES, PIECE};
    let format = strips.format;
    let strip = (table + strips.factor_bytes()).nth(row / STRIP, fragments::strip_bytes(strips));
    let fragment = strip + column / DEPTH * fragments::fragment_bytes(format);
    let lane = row % 8 * 4 + column % DEPTH / BLOCK;
    let turn = row % STRIP / 8;
    let element = |index: usize| {
        let per_word = 32 / format.element_bits();
        let within = index % per_word;
        let bit = index / per_word * 32 + within % 2 * 16 + within / 2 * format.element_bits();
        let offset = turn * format.element_bytes(BLOCK) + bit / 8;
        (fragment + (offset / PIECE * LANES + lane) * PIECE + offset % PIECE, bit % 8)
    };
    Places {
        elements: std::array::from_fn(element),
        block_scale: (fragment + fragments::code_bytes(format)).words(lane) + turn,
        factor: table.words(row),
    }
}
