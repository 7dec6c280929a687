//! How activations lie in memory, and rounding on the way there. A thread moves a block at a time.
//!
//! What a matmul reads lies in slabs. Everything else is f16 or f32, in rows padded to whole strips.

use eitri_ir::gpu::GpuSpec;
use eitri_ir::layout::STRIP;
use eitri_ir::layout::fragments::DEPTH;
use eitri_ir::layout::slabs::{CHUNK, SHEET_BYTES, SHEET_ROWS, SLAB_BLOCKS, Slabs};
use eitri_ir::number::BLOCK;
use eitri_ir::step::MAX_TREE_ROWS;
use eitri_ir::{Format, Type};

use super::Bucket;
use super::frame::Frame;
use super::ptx::{self, Half};
use super::target::storage;
use crate::Checked;
use crate::emit::{Float, Int, Integer, Operand, Ptr};
use crate::math::divide;
use crate::rounding::{
    E4M3_OVER_F16, decode_bf16, decode_e2m1, decode_e4m3_reduced, encode_e4m3, round_e2m1, round_e4m3,
    scale_nvfp4,
};

/// Two tiles of sums and their block scales fill tensor memory.
const PREFILL_TILE_ROWS: usize = 224;
/// The rows of a product of slabs come in multiples of this.
pub const ROW_STEP: usize = 16;
const HEADER_BYTES: usize = 128;

fn lies_in_slabs(ty: &Type) -> bool {
    matches!(ty, Type::Rows { format: Format::Bf16 | Format::Fp8 | Format::Nvfp4, .. })
}

pub fn check(ty: &Type, max_rows: usize) -> Checked<()> {
    // Only bf16 is padded.
    let step = if ty.format() == Format::Bf16 { BLOCK } else { DEPTH };
    match ty {
        Type::Rows { format: Format::Int8 | Format::Int8x64, .. } => {
            Err("int8 activations are for the CPU".into())
        }
        Type::Rows { width, .. } if lies_in_slabs(ty) && !width.is_multiple_of(step) => {
            Err(format!("the inputs of a linear must come in multiples of {step}, and there are {width}"))
        }
        Type::Rows { extent, .. } if extent.most_rows(max_rows) * row_bytes(ty) > i32::MAX as usize => {
            Err(format!("{max_rows} rows of {ty} are beyond the 2 GiB that kernels address"))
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

/// The bytes of a number in rows that do not lie in slabs.
fn number_bytes(format: Format) -> usize {
    if format == Format::F16 { size_of::<u16>() } else { size_of::<f32>() }
}

/// The distance between such rows, or those of a `top` value.
pub(crate) fn row_bytes(ty: &Type) -> usize {
    let words = if let Type::Top { k } = ty { 2 * k + 1 } else { ty.width() };
    words.next_multiple_of(STRIP) * number_bytes(ty.format())
}

pub(crate) fn buffer_bytes(ty: &Type, gpu: &'static GpuSpec, max_rows: usize) -> usize {
    let rows = ty.extent().most_rows(max_rows);
    if lies_in_slabs(ty) { slabs(ty, Bucket { gpu, max_rows }).bytes(rows) } else { rows * row_bytes(ty) }
}

/// The tiles of one step's activations. In prefill, those that only tensor cores read share the rows equally, so that
/// no tile is mostly padding.
#[derive(Clone, Copy)]
pub struct Tiles<'k> {
    /// It describes the largest tiles.
    pub slabs: Slabs,
    pub rows: Int<'k>,
}

impl<'k> Tiles<'k> {
    pub fn new(slabs: Slabs, step_rows: Int<'k>) -> Self {
        let is_balanced = slabs.tile_rows == PREFILL_TILE_ROWS && slabs.format != Format::Bf16;
        let balanced = step_rows.div_ceil(step_rows.div_ceil(slabs.tile_rows)).div_ceil(ROW_STEP) * ROW_STEP;
        Self { slabs, rows: if is_balanced { balanced } else { step_rows.k.index(slabs.tile_rows) } }
    }

    pub fn half_bytes(self) -> Int<'k> {
        self.rows * CHUNK
    }

    pub fn slab_bytes(self) -> Int<'k> {
        self.half_bytes() * 2 + self.slabs.sheets() * SHEET_BYTES
    }

    /// Where a tile's `index`-th slab lies in a matrix.
    pub fn slab(self, matrix: Ptr<'k>, tile: Int<'k>, index: Int<'k>) -> Ptr<'k> {
        let offset = (tile * self.slabs.count() + index).zero_extend(64) * self.slab_bytes().zero_extend(64);
        matrix + self.slabs.header_bytes + offset
    }

    /// Where the first or the second chunk of a tile's row lies in a slab.
    pub fn chunk(self, slab: Ptr<'k>, row: Int<'k>, half: Int<'k>) -> Ptr<'k> {
        slab + (half * self.half_bytes() + row * CHUNK)
    }

    pub fn row_of(self, slab: Ptr<'k>, row: Int<'k>) -> SlabRow<'k> {
        let in_sheet = row % 32 * CHUNK + row % SHEET_ROWS / 32 * SLAB_BLOCKS;
        let scales = slab + self.half_bytes() * 2 + (row / SHEET_ROWS * SHEET_BYTES + in_sheet);
        SlabRow {
            chunks: [0, 1].map(|half| self.chunk(slab, row, row.k.index(half))),
            scales: (self.slabs.sheets() > 0).then_some(scales),
        }
    }
}

/// Where one row's part of a slab lies.
pub struct SlabRow<'k> {
    pub chunks: [Ptr<'k>; 2],
    /// NVFP4 has a word of them.
    pub scales: Option<Ptr<'k>>,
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
    base: Ptr<'k>,
    pub stride: usize,
    tiles: Option<Tiles<'k>>,
    pub format: Format,
    gpu: &'static GpuSpec,
    tensor_scale: Ptr<'k>,
}

impl<'k> Rows<'k> {
    /// `tensor_scale` is read only if the format has one.
    pub fn new(f: &Frame<'k>, base: Ptr<'k>, ty: &Type, tensor_scale: Ptr<'k>) -> Self {
        let tiles = lies_in_slabs(ty).then(|| Tiles::new(slabs(ty, f.bucket), f.rows));
        Self { base, stride: row_bytes(ty), tiles, format: ty.format(), gpu: f.bucket.gpu, tensor_scale }
    }

    /// The rows must be of f32.
    pub fn floats(self) -> Floats<'k> {
        assert_eq!(self.format, Format::F32);
        Floats { base: self.base, stride: self.stride }
    }

    /// The same rows, as copied to other memory. They must not lie in slabs.
    pub fn copied_to(self, base: Ptr<'k>, stride: usize) -> Self {
        Self { base, stride, ..self }
    }

    pub fn number_bytes(self) -> usize {
        number_bytes(self.format)
    }

    /// Where a number lies, in rows that do not lie in slabs.
    pub fn at(self, row: Int<'k>, column: impl Operand<'k, Integer>) -> Ptr<'k> {
        self.base + (row * self.stride + column.like(row) * self.number_bytes())
    }

    /// Loads so many numbers of such rows.
    pub fn numbers(self, row: Int<'k>, column: impl Operand<'k, Integer>, count: usize) -> Float<'k> {
        let place = self.at(row, column);
        match (self.format, count) {
            (Format::F16, 1) => place.ints(16, 1).as_floats().convert(32),
            (Format::F16, _) => place.ints(32, count / 2).as_ints(16).as_floats().convert(32),
            _ => place.floats(count),
        }
    }

    /// Rounds one number of such rows, and stores it at a place in them.
    pub fn store_number(self, place: Ptr<'k>, number: Float<'k>) {
        if self.format == Format::F16 {
            place.store(Half::F16.pack_finite(number, number).truncate(16))
        } else {
            place.store(number)
        }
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
        self.base.store(self.tensor_scale());
    }

    /// Where the byte at `offset` in a row lies among slabs.
    pub fn byte(self, row: Int<'k>, offset: Int<'k>) -> Ptr<'k> {
        let tiles = self.tiles();
        let slab = tiles.slab(self.base, row / tiles.rows, offset / (2 * CHUNK));
        slab + (offset / CHUNK % 2 * tiles.half_bytes() + row % tiles.rows * CHUNK + offset % CHUNK)
    }

    /// Where a row's part of its `index`-th slab lies.
    pub fn in_slab(self, row: Int<'k>, index: Int<'k>) -> SlabRow<'k> {
        let tiles = self.tiles();
        tiles.row_of(tiles.slab(self.base, row / tiles.rows, index), row % tiles.rows)
    }

    pub fn tiles(self) -> Tiles<'k> {
        self.tiles.expect("the rows are rounded for a matmul")
    }

    /// Where a block's codes lie, with the 32-bit words of each piece.
    fn pieces(self, row: Int<'k>, column: Int<'k>) -> (Vec<Ptr<'k>>, usize) {
        let bytes = self.tiles().slabs.format.element_bytes(BLOCK);
        let first = self.byte(row, column / BLOCK * bytes);
        let places = (0..bytes.div_ceil(CHUNK)).map(|half| first + self.tiles().half_bytes() * half);
        (places.collect(), bytes.min(CHUNK) / size_of::<u32>())
    }

    fn block_scale(self, row: Int<'k>, column: Int<'k>) -> Ptr<'k> {
        let block = column / BLOCK;
        let scales = self.in_slab(row, block / SLAB_BLOCKS).scales;
        scales.expect("the format has block scales") + block % SLAB_BLOCKS
    }

    pub fn load(self, row: Int<'k>, column: Int<'k>) -> Float<'k> {
        let Some(Tiles { slabs, .. }) = self.tiles else { return self.numbers(row, column, BLOCK) };
        let (places, words) = self.pieces(row, column);
        let codes = Int::of_lanes(places.iter().flat_map(|place| place.ints(32, words).each_lane()));
        let decode_e4m3 = |codes: Int<'k>| decode_e4m3_reduced(codes) * E4M3_OVER_F16;
        match slabs.format {
            Format::Nvfp4 => {
                let nibbles = codes.shuffle((0..BLOCK).map(|lane| lane / 8))
                    >> row.k.ints(32, (0..16).map(|lane| lane % 8 * 4));
                decode_e2m1(nibbles)
                    * (decode_e4m3(self.block_scale(row, column).ints(8, 1)) * self.tensor_scale())
            }
            Format::Fp8 => decode_e4m3(codes.as_ints(8)) * self.tensor_scale(),
            _ => decode_bf16(codes.as_ints(16)) * self.tensor_scale(),
        }
    }

    /// Rounds a block to the rows' format and stores it.
    pub fn store(self, row: Int<'k>, column: Int<'k>, block: Float<'k>) {
        let Some(Tiles { slabs, .. }) = self.tiles else {
            let place = self.at(row, column);
            return match self.format {
                Format::F16 => place.store(Half::F16.pack_all(block)),
                Format::E4m3 => place.store(round_e4m3(block)),
                _ => place.store(block),
            };
        };
        let codes = match (self.format, slabs.format) {
            (Format::Nvfp4, stored) => {
                let (scaled, block_scale) = scale_nvfp4(block, self.tensor_scale());
                if stored == Format::Nvfp4 {
                    self.block_scale(row, column).store(encode_e4m3(block_scale));
                    ptx::pack_e2m1(scaled)
                } else {
                    Half::Bf16.pack_all(round_e2m1(scaled) * block_scale)
                }
            }
            (Format::Fp8, Format::Fp8) => ptx::pack_e4m3(self.gpu, divide(block, self.tensor_scale())),
            (Format::Fp8, _) => Half::Bf16.pack_all(round_e4m3(divide(block, self.tensor_scale()))),
            _ => Half::Bf16.pack_all(block),
        };
        self.store_codes(row, column, codes);
        // The weights are padded with zeros, but those would not cancel a NaN that memory held.
        let padding = slabs.depth..slabs.depth.next_multiple_of(DEPTH);
        if !padding.is_empty() {
            row.k.when(column.eq(slabs.depth - BLOCK), || {
                for column in padding.step_by(BLOCK) {
                    self.store_codes(row, row.k.index(column), row.k.index(0).splat(codes.lanes()));
                }
            });
        }
    }

    fn store_codes(self, row: Int<'k>, column: Int<'k>, codes: Int<'k>) {
        let (places, words) = self.pieces(row, column);
        for (piece, place) in places.into_iter().enumerate() {
            place.store(codes.shuffle(piece * words..(piece + 1) * words));
        }
    }
}
