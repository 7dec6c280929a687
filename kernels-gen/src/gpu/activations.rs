//! How activations lie in memory, and rounding on the way there. A thread moves a block at a time.
//!
//! What a matmul reads lies in slabs. Everything else is f32, in rows padded to whole strips.

use eitri_ir::gpu::GpuSpec;
use eitri_ir::layout::STRIP;
use eitri_ir::layout::fragments::DEPTH;
use eitri_ir::layout::slabs::{CHUNK, SHEET_BYTES, SHEET_ROWS, SLAB_BLOCKS, Slabs};
use eitri_ir::number::BLOCK;
use eitri_ir::step::MAX_TREE_ROWS;
use eitri_ir::{Format, Type};

use super::Bucket;
use super::ptx::{self, Half};
use super::target::storage;
use crate::Checked;
use crate::emit::{Float, Int, Integer, Operand, Ptr};
use crate::math::divide;
use crate::rounding::{
    E4M3_OVER_F16, decode_bf16, decode_e2m1, decode_e4m3_reduced, encode_e4m3, round_e2m1, round_e4m3,
    round_f16, scale_nvfp4,
};

/// Two tiles of sums and their block scales fill tensor memory.
const PREFILL_TILE_ROWS: usize = 192;
const HEADER_BYTES: usize = 128;

fn lies_in_slabs(ty: &Type) -> bool {
    matches!(ty, Type::Rows { format: Format::Bf16 | Format::Fp8 | Format::Nvfp4, .. })
}

pub fn check(ty: &Type) -> Checked<()> {
    match ty {
        Type::Rows { format: Format::Int8, .. } => Err("int8 activations are for the CPU".into()),
        Type::Rows { width, .. } if lies_in_slabs(ty) && !width.is_multiple_of(DEPTH) => {
            Err(format!("the inputs of a linear must come in multiples of {DEPTH}, and there are {width}"))
        }
        _ => Ok(()),
    }
}

pub fn slabs(ty: &Type, bucket: Bucket) -> Slabs {
    let rows = bucket.rows(ty.extent());
    Slabs {
        format: storage(bucket.gpu, ty.format()),
        tile_rows: if rows > MAX_TREE_ROWS { PREFILL_TILE_ROWS } else { rows },
        depth: ty.width(),
        header_bytes: HEADER_BYTES,
    }
}

/// The distance between rows of f32, or of a `top` value.
pub(crate) fn row_bytes(ty: &Type) -> usize {
    let words = if let Type::Top { k } = ty { 2 * k + 1 } else { ty.width() };
    words.next_multiple_of(STRIP) * size_of::<f32>()
}

pub(crate) fn buffer_bytes(ty: &Type, gpu: &'static GpuSpec, max_rows: usize) -> usize {
    let rows = ty.extent().most_rows(max_rows);
    if lies_in_slabs(ty) { slabs(ty, Bucket { gpu, max_rows }).bytes(rows) } else { rows * row_bytes(ty) }
}

/// Rows of f32 in any memory.
#[derive(Clone, Copy)]
pub struct Floats<'k> {
    pub base: Ptr<'k>,
    pub stride: usize,
}

impl<'k> Floats<'k> {
    pub fn at(self, row: Int<'k>, column: impl Operand<'k, Integer>) -> Ptr<'k> {
        (self.base + row * self.stride).words(column)
    }

    pub fn load(self, row: Int<'k>, column: impl Operand<'k, Integer>) -> Float<'k> {
        self.at(row, column).floats(BLOCK)
    }

    /// The same rows from `column` on.
    pub fn starting_at(self, column: impl Operand<'k, Integer>) -> Self {
        Self { base: self.base.words(column), ..self }
    }
}

/// One of an op's activations.
#[derive(Clone, Copy)]
pub struct Rows<'k> {
    /// The numbers lie here, unless they are held in slabs.
    pub floats: Floats<'k>,
    slabs: Option<Slabs>,
    format: Format,
    gpu: &'static GpuSpec,
    tensor_scale: Ptr<'k>,
}

impl<'k> Rows<'k> {
    /// `tensor_scale` is read only if the format has one.
    pub fn new(base: Ptr<'k>, ty: &Type, bucket: Bucket, tensor_scale: Ptr<'k>) -> Self {
        let floats = Floats { base, stride: row_bytes(ty) };
        let slabs = lies_in_slabs(ty).then(|| slabs(ty, bucket));
        Self { floats, slabs, format: ty.format(), gpu: bucket.gpu, tensor_scale }
    }

    pub fn tensor_scale(self) -> Float<'k> {
        if self.format.has_tensor_scale() {
            self.tensor_scale.floats(1)
        } else {
            self.tensor_scale.k.float(1.0)
        }
    }

    /// Leaves the tensor scale where the rows' readers find it.
    pub fn write_header(self) {
        self.floats.base.store(self.tensor_scale());
    }

    /// Where the byte at `offset` in a row lies among slabs.
    pub fn byte(self, row: Int<'k>, offset: Int<'k>) -> Ptr<'k> {
        let slabs = self.slabs.expect("the rows are rounded for a matmul");
        let slab = slab(slabs, self.floats.base, row / slabs.tile_rows, offset / (2 * CHUNK));
        slab + (offset / CHUNK % 2 * slabs.half_bytes() + row % slabs.tile_rows * CHUNK + offset % CHUNK)
    }

    /// Where a block's codes lie, with the 32-bit words of each piece.
    fn pieces(self, slabs: Slabs, row: Int<'k>, column: Int<'k>) -> (Vec<Ptr<'k>>, usize) {
        let bytes = slabs.format.element_bytes(BLOCK);
        let first = self.byte(row, column / BLOCK * bytes);
        let places = (0..bytes.div_ceil(CHUNK)).map(|half| first + half * slabs.half_bytes());
        (places.collect(), bytes.min(CHUNK) / size_of::<u32>())
    }

    fn block_scale(self, slabs: Slabs, row: Int<'k>, column: Int<'k>) -> Ptr<'k> {
        let block = column / BLOCK;
        let within = row % slabs.tile_rows;
        let sheets = slab(slabs, self.floats.base, row / slabs.tile_rows, block / SLAB_BLOCKS)
            + 2 * slabs.half_bytes();
        let in_sheet = within % 32 * CHUNK + within % SHEET_ROWS / 32 * SLAB_BLOCKS + block % SLAB_BLOCKS;
        sheets + (within / SHEET_ROWS * SHEET_BYTES + in_sheet)
    }

    pub fn load(self, row: Int<'k>, column: Int<'k>) -> Float<'k> {
        let Some(slabs) = self.slabs else { return self.floats.load(row, column) };
        let (places, words) = self.pieces(slabs, row, column);
        let codes = Int::of_lanes(places.iter().flat_map(|place| place.ints(32, words).each_lane()));
        let decode_e4m3 = |codes: Int<'k>| decode_e4m3_reduced(codes) * E4M3_OVER_F16;
        match slabs.format {
            Format::Nvfp4 => {
                let nibbles = codes.shuffle((0..BLOCK).map(|lane| lane / 8))
                    >> row.k.ints(32, (0..16).map(|lane| lane % 8 * 4));
                decode_e2m1(nibbles)
                    * (decode_e4m3(self.block_scale(slabs, row, column).ints(8, 1)) * self.tensor_scale())
            }
            Format::Fp8 => decode_e4m3(codes.as_ints(8)) * self.tensor_scale(),
            _ => decode_bf16(codes.as_ints(16)) * self.tensor_scale(),
        }
    }

    /// Rounds a block to the rows' format and stores it.
    pub fn store(self, row: Int<'k>, column: Int<'k>, block: Float<'k>) {
        let Some(slabs) = self.slabs else {
            return self.floats.at(row, column).store(match self.format {
                Format::F16 => round_f16(block),
                Format::E4m3 => round_e4m3(block),
                _ => block,
            });
        };
        let codes = match (self.format, slabs.format) {
            (Format::Nvfp4, stored) => {
                let (scaled, block_scale) = scale_nvfp4(block, self.tensor_scale());
                if stored == Format::Nvfp4 {
                    self.block_scale(slabs, row, column).store(encode_e4m3(block_scale));
                    ptx::pack_e2m1(scaled)
                } else {
                    Half::Bf16.pack_all(round_e2m1(scaled) * block_scale)
                }
            }
            (Format::Fp8, Format::Fp8) => ptx::pack_e4m3(self.gpu, divide(block, self.tensor_scale())),
            (Format::Fp8, _) => Half::Bf16.pack_all(round_e4m3(divide(block, self.tensor_scale()))),
            _ => Half::Bf16.pack_all(block),
        };
        let (places, words) = self.pieces(slabs, row, column);
        for (piece, place) in places.into_iter().enumerate() {
            place.store(codes.shuffle(piece * words..(piece + 1) * words));
        }
    }
}

/// Where a tile's `index`-th slab lies in a matrix.
pub fn slab<'k>(slabs: Slabs, matrix: Ptr<'k>, tile: Int<'k>, index: Int<'k>) -> Ptr<'k> {
    (matrix + slabs.header_bytes).nth(tile * slabs.count() + index, slabs.slab_bytes())
}
