//! Matrices as tcgen05 and `ldmatrix` read them, so that a bulk copy needs no rearranging. A GPU's rounded
//! activations lie this way too.
//!
//! A matrix is a header of f32 tensor scales, then tiles of rows, each a run of slabs. A slab is one
//! instruction's share: a chunk of 16 bytes of each row, the next chunk of each row, and for NVFP4
//! their block scales. Activations have one tensor scale; merged weights have one for each row. Zeros pad each row
//! to a multiple of [`DEPTH`].

use super::fragments::DEPTH;
use super::{STRIP, Strips};
use crate::Format;
use crate::tensor::Tensor;

pub const CHUNK: usize = 16;
pub const SLAB_BYTES_A_ROW: usize = 2 * CHUNK;
pub const WEIGHT_TILE_ROWS: usize = 128;
/// One row of an NVFP4 slab has this many block scales.
pub const SLAB_BLOCKS: usize = 4;
/// Scales come in sheets of this many rows. Row r's lie at `r % 32 * 16 + r / 32 * 4` in its sheet.
pub const SHEET_ROWS: usize = 128;
pub const SHEET_BYTES: usize = SHEET_ROWS * SLAB_BLOCKS;

#[derive(Clone, Copy)]
pub struct Slabs {
    pub format: Format,
    pub tile_rows: usize,
    pub depth: usize,
    pub header_bytes: usize,
}

impl Slabs {
    pub fn of_weights(strips: &Strips) -> Self {
        let Strips { format, depth, .. } = *strips;
        Self { format, tile_rows: WEIGHT_TILE_ROWS, depth, header_bytes: strips.factor_bytes() }
    }

    /// Returns the number of slabs in a tile.
    pub fn count(self) -> usize {
        self.format.element_bytes(self.depth.next_multiple_of(DEPTH)) / SLAB_BYTES_A_ROW
    }

    /// Returns the size of half a slab, which is one chunk of each of a tile's rows.
    pub fn half_bytes(self) -> usize {
        self.tile_rows * CHUNK
    }

    pub fn sheets(self) -> usize {
        if self.format == Format::Nvfp4 { self.tile_rows.div_ceil(SHEET_ROWS) } else { 0 }
    }

    pub fn slab_bytes(self) -> usize {
        2 * self.half_bytes() + self.sheets() * SHEET_BYTES
    }

    pub fn tile_bytes(self) -> usize {
        self.count() * self.slab_bytes()
    }

    pub fn bytes(self, rows: usize) -> usize {
        self.header_bytes + rows.div_ceil(self.tile_rows) * self.tile_bytes()
    }
}

pub(super) fn pack(strips: &Strips, tile: usize, tensors: &[Tensor]) -> Vec<u8> {
    const TILE_STRIPS: usize = WEIGHT_TILE_ROWS / STRIP;
    let slabs = Slabs::of_weights(strips);
    let mut packed = vec![0; slabs.tile_bytes()];
    for strip in 0..TILE_STRIPS {
        for (column, tensor, elements) in strips.sources(tile * TILE_STRIPS + strip, tensors) {
            let row = strip * STRIP + column;
            for (index, chunk) in tensor.codes(elements.clone()).chunks(CHUNK).enumerate() {
                let place = index / 2 * slabs.slab_bytes() + index % 2 * slabs.half_bytes() + row * CHUNK;
                packed[place..][..CHUNK].copy_from_slice(chunk);
            }
            for (slab, scales) in tensor.block_scales(elements).chunks(SLAB_BLOCKS).enumerate() {
                let sheet = slab * slabs.slab_bytes() + 2 * slabs.half_bytes();
                packed[sheet + row % 32 * CHUNK + row / 32 * SLAB_BLOCKS..][..SLAB_BLOCKS]
                    .copy_from_slice(scales);
            }
        }
    }
    packed
}
