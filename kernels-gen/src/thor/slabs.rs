//! NVFP4 matrices as the tensor cores read them, so that one bulk copy needs no rearranging.
//!
//! A matrix is a header of f32 tensor scales, then tiles of rows, each a run of slabs of 64 inputs.
//! A slab holds the first 16 bytes of each row, the second 16 bytes of each row, then a chunk of
//! block scales. Activations have one tensor scale; merged weights have one for each row.

use eitri_ir::number::BLOCK;

use super::ptx::{MatrixDescriptor, pack_e2m1};
use crate::emit::{Float, Int, Ptr};
use crate::rounding::{encode_e4m3, scale_nvfp4};

pub const SLAB_DEPTH: usize = 64;
pub const MAX_TILE_ROWS: usize = 128;
const HALF_ROW_BYTES: usize = 16;
const SLAB_BLOCKS: usize = SLAB_DEPTH / BLOCK;

#[derive(Clone, Copy)]
pub struct Slabs {
    pub tile_rows: usize,
    pub depth: usize,
    pub tensor_scales: usize,
}

impl Slabs {
    fn half_bytes(self) -> usize {
        self.tile_rows * HALF_ROW_BYTES
    }

    pub fn slab_bytes(self) -> usize {
        2 * self.half_bytes() + MAX_TILE_ROWS * SLAB_BLOCKS
    }

    pub fn slab<'k>(self, matrix: Ptr<'k>, tile: Int<'k>, index: Int<'k>) -> Ptr<'k> {
        let header = (self.tensor_scales * size_of::<f32>()).next_multiple_of(128);
        matrix + header + (tile * (self.depth / SLAB_DEPTH) + index) * self.slab_bytes()
    }

    /// The elements of a slab in shared memory.
    pub fn elements(self, slab: Ptr<'_>) -> MatrixDescriptor<'_> {
        MatrixDescriptor::new(slab, self.half_bytes())
    }

    pub fn block_scales(self, slab: Ptr<'_>) -> Ptr<'_> {
        slab + 2 * self.half_bytes()
    }

    /// Rounds one block of a row and stores it.
    pub fn store<'k>(
        self,
        matrix: Ptr<'k>,
        row: Int<'k>,
        column: Int<'k>,
        block: Float<'k>,
        tensor_scale: Float<'k>,
    ) {
        let (scaled, block_scale) = scale_nvfp4(block, tensor_scale);
        let slab = self.slab(matrix, row / self.tile_rows, column / SLAB_DEPTH);
        let (row, within) = (row % self.tile_rows, column / BLOCK % SLAB_BLOCKS);
        let codes = slab + within / 2 * self.half_bytes() + row * HALF_ROW_BYTES + within % 2 * (BLOCK / 2);
        (0..2).for_each(|word| codes.words(word).store(pack_e2m1(scaled.shuffle(8 * word..8 * word + 8))));
        (self.block_scales(slab) + row % 32 * 16 + row / 32 * SLAB_BLOCKS + within)
            .store(encode_e4m3(block_scale));
    }
}
