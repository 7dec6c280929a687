//! How activations lie in memory, and rounding on the way there.
//!
//! Rows are padded to whole strips, so that a kernel may touch whole blocks of any width. Float
//! formats are held as rounded f32. int8 and NVFP4 share [`IntBlock`], so one matmul reads both.
//! `int8x64` lies in [`IntGroup`]s.

use eitri_ir::artifact::ALIGNMENT;
use eitri_ir::layout::STRIP;
use eitri_ir::number::{BLOCK, GROUP};
use eitri_ir::{Format, Type};

use super::Isa;
use super::int_group::IntGroup;
use crate::emit::{Emitter, Float, Int, Integer, Operand, Ptr};
use crate::rounding::{round_bf16, round_e2m1, round_e4m3, round_f16, scale_int8, scale_nvfp4};

/// The matmul multiplies an E2M1 weight as the unsigned byte `2 * value + ELEMENT_OFFSET`.
pub const ELEMENT_OFFSET: i64 = 16;

/// A small integer that is added to this float's bits is added to its value, with no conversion.
pub const CARRIER: f32 = (3 << 22) as f32;

/// The distance between rows of activations, or of a `top` value.
pub fn row_bytes(ty: &Type) -> usize {
    let bytes = match *ty {
        Type::Top { k } => (2 * k + 1) * size_of::<f32>(),
        _ => ty.width().next_multiple_of(STRIP) / BLOCK * block_bytes(ty.format()),
    };
    // Rows that are a multiple of the page size apart would crowd into one set of the cache.
    let bytes = bytes.next_multiple_of(ALIGNMENT);
    if bytes.is_multiple_of(1024) { bytes + ALIGNMENT } else { bytes }
}

fn block_bytes(format: Format) -> usize {
    match format {
        Format::Int8x64 => IntGroup::BYTES / (GROUP / BLOCK),
        Format::Int8 | Format::Nvfp4 => IntBlock::BYTES,
        _ => BLOCK * size_of::<f32>(),
    }
}

pub fn each_block<'k>(k: Emitter<'k>, width: usize, body: impl FnOnce(Int<'k>)) {
    k.each_by(0..width, BLOCK, body);
}

#[derive(Clone, Copy)]
pub struct Rows<'k> {
    base: Ptr<'k>,
    pub stride: usize,
    format: Format,
    tensor_scale: Option<Float<'k>>,
    grouping: Option<Grouping<'k>>,
}

/// What rows of `int8x64` need.
#[derive(Clone, Copy)]
pub struct Grouping<'k> {
    pub isa: Isa,
    /// A group's blocks wait here as f32 until its last is stored.
    pub stash: Ptr<'k>,
}

pub const STASH_BYTES: usize = GROUP * size_of::<f32>();

impl<'k> Rows<'k> {
    pub fn new(base: Ptr<'k>, ty: &Type, tensor_scale: Option<Float<'k>>) -> Self {
        Self { base, stride: row_bytes(ty), format: ty.format(), tensor_scale, grouping: None }
    }

    pub fn with_grouping(self, grouping: Grouping<'k>) -> Self {
        Self { grouping: Some(grouping), ..self }
    }

    /// Unrounded rows in a kernel's own memory.
    pub fn of_width(base: Ptr<'k>, width: usize) -> Self {
        Self::new(base, &Type::rows(width), None)
    }

    pub fn has_blocks(self) -> bool {
        self.format.has_blocks()
    }

    /// The distance between a row's blocks.
    pub fn block_bytes(self) -> usize {
        block_bytes(self.format)
    }

    /// The same rows from `column` on.
    pub fn starting_at(self, column: impl Operand<'k, Integer>) -> Self {
        Self { base: self.at(self.base.k.index(0), column), ..self }
    }

    /// In a format with blocks, `column` must start one, and in `int8x64` a group.
    pub fn at(self, row: Int<'k>, column: impl Operand<'k, Integer>) -> Ptr<'k> {
        let column = column.like(row);
        let bytes = block_bytes(self.format);
        let offset = if self.format.has_blocks() { column / BLOCK * bytes } else { column * (bytes / BLOCK) };
        self.base + offset + row * self.stride
    }

    pub fn load(self, row: Int<'k>, column: impl Operand<'k, Integer>) -> Float<'k> {
        let column = column.like(row);
        let place = self.at(row, column);
        if self.format == Format::Int8x64 {
            self.group(row, column).0.block(column % GROUP / BLOCK)
        } else if self.format.has_blocks() {
            place.ints(8, BLOCK).to_float() * IntBlock(place).unit()
        } else {
            place.floats(BLOCK)
        }
    }

    /// The group that a column lies in, and the stash.
    fn group(self, row: Int<'k>, column: Int<'k>) -> (IntGroup<'k>, Ptr<'k>) {
        let Grouping { isa, stash } = self.grouping.expect("an op's rows of this format have a grouping");
        (IntGroup { isa, start: self.at(row, column / GROUP * GROUP) }, stash)
    }

    /// Prefetches a block some rows further on. The hardware's prefetcher does not cross from page to page.
    pub fn prefetch(self, row: Int<'k>, column: Int<'k>) {
        const ROWS_AHEAD: usize = 4;
        self.at(row + ROWS_AHEAD, column).prefetch(block_bytes(self.format));
    }

    /// Rounds a block to the rows' format and stores it. The blocks of a group must come in order.
    pub fn store(self, row: Int<'k>, column: impl Operand<'k, Integer>, block: Float<'k>) {
        let place = self.at(row, column);
        let tensor_scale = || self.tensor_scale.expect("an op that rounds to this format has a tensor scale");
        match self.format {
            Format::F32 => place.store(block),
            Format::Bf16 => place.store(round_bf16(block)),
            Format::F16 => place.store(round_f16(block)),
            Format::E4m3 => place.store(round_e4m3(block)),
            Format::Fp8 => place.store(round_e4m3(block / tensor_scale()) * tensor_scale()),
            Format::BlockFp8 => unreachable!("only weights have square blocks"),
            Format::Int8 => {
                let (integers, unit) = scale_int8(block);
                IntBlock(place).store(integers, unit);
            }
            Format::Int8x64 => {
                let column = column.like(row);
                let (group, stash) = self.group(row, column);
                stash.words(column % GROUP).store(block);
                row.k.when((column % GROUP).eq(GROUP - BLOCK), || group.store(stash.floats(GROUP)));
            }
            Format::Nvfp4 => {
                let (scaled, block_scale) = scale_nvfp4(block, tensor_scale());
                IntBlock(place).store(round_e2m1(scaled) * 2.0, block_scale * tensor_scale() * 0.5);
            }
        }
    }
}

/// A block of activations for integer dot products: 16 signed bytes, their scale, and [`IntBlock::start`].
#[derive(Clone, Copy)]
pub struct IntBlock<'k>(pub Ptr<'k>);

impl<'k> IntBlock<'k> {
    const BYTES: usize = BLOCK + 8;

    fn store(self, integers: Float<'k>, unit: Float<'k>) {
        // `max` also turns NaN into a number, which the conversion needs.
        let integers = integers.max(-127.0).to_int();
        self.0.store(integers.truncate(8));
        (self.0 + BLOCK).store(unit);
        let correction = integers.reduce(|a, b| a + b) * self.0.k.int(32, -ELEMENT_OFFSET);
        (self.0 + BLOCK + 4).store(correction + CARRIER.to_bits() as usize);
    }

    pub fn unit(self) -> Float<'k> {
        (self.0 + BLOCK).floats(1)
    }

    /// A dot product with offset weights starts from this, so that it ends as the float [`CARRIER`] plus its
    /// value.
    pub fn start(self) -> Int<'k> {
        (self.0 + BLOCK + 4).ints(32, 1)
    }

    /// The term that cancels the weights' offset.
    pub fn correction(self) -> Int<'k> {
        self.start() - CARRIER.to_bits() as usize
    }
}
