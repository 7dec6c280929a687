//! Reads a strip of weights, laid out as `layout::lanes` describes.

use std::ops::Range;

use eitri_ir::Format;
use eitri_ir::layout::lanes::{
    FACTOR_BYTES, GROUP_BLOCKS, GROUP_BYTES, GROUP_CODE_BYTES, HALF_BYTES, INT8_OFFSET,
};
use eitri_ir::layout::{HALF_SCALES_BYTES, STRIP, Strips};
use eitri_ir::number::{BLOCK, FP8_BLOCK, e2m1};

use crate::cpu::activations::ELEMENT_OFFSET;
use crate::cpu::isa::Isa;
use crate::emit::{CACHE_LINE, Float, Int, Ptr};
use crate::rounding::{decode_bf16, decode_e4m3_reduced};

/// An unpacked block has each column's bytes, as an int8 weight has them, and then its scale.
pub const UNPACKED_BLOCK_BYTES: usize = STRIP * (BLOCK + size_of::<f32>());
const MEMORY_PAGE: usize = 4096;

#[derive(Clone, Copy)]
pub struct Strip<'k> {
    pub isa: Isa,
    pub format: Format,
    pub depth: usize,
    start: Ptr<'k>,
    /// If some blocks have been unpacked, this is where they lie and which is the first.
    unpacked: Option<(Ptr<'k>, Int<'k>)>,
}

impl<'k> Strip<'k> {
    pub fn new(isa: Isa, strips: &Strips, start: Ptr<'k>) -> Self {
        Self { isa, format: strips.format, depth: strips.depth, start, unpacked: None }
    }

    pub fn factors(self) -> Float<'k> {
        self.start.floats(STRIP)
    }

    /// What follows the factors.
    pub fn body(self) -> Ptr<'k> {
        self.start + FACTOR_BYTES
    }

    /// Where a group of NVFP4 blocks starts.
    pub fn group(self, index: Int<'k>) -> Ptr<'k> {
        self.body() + index * GROUP_BYTES
    }

    pub fn block(self, block: Int<'k>, column: Int<'k>) -> WeightBlock<'k> {
        WeightBlock { strip: self, block, column }
    }

    /// The same strip, with these blocks decoded into `buffer`.
    pub fn unpack(self, blocks: Range<Int<'k>>, buffer: Ptr<'k>) -> Self {
        let k = buffer.k;
        let unpacked = Self { unpacked: Some((buffer, blocks.start)), ..self };
        k.each(blocks, |block| {
            for column in (0..STRIP).step_by(self.isa.lanes()).map(|column| k.index(column)) {
                let from = self.block(block, column);
                let to = unpacked.block(block, column);
                let place = to.unpacked().expect("it was given a buffer");
                for (word, bytes) in from.bytes().into_iter().enumerate() {
                    place.words(word * STRIP).store(bytes);
                }
                (place + BLOCK * STRIP).store(from.scales());
            }
        });
        unpacked
    }

    /// Prefetches as many bytes as a block has, further along the strip or in the next one. It takes a line
    /// from each of the next few pages, because hardware follows one stream in a page and needs several
    /// streams to reach the memory's bandwidth. So a page arrives in slices, while the pages before it are
    /// read.
    pub fn prefetch(self, block: Int<'k>) {
        let bytes = self.block_bytes();
        let here = self.start + block * bytes;
        let streams = bytes.div_ceil(CACHE_LINE);
        let within = here.address() % MEMORY_PAGE;
        let next_page = here + (within / streams - within) + MEMORY_PAGE;
        for slice in 0..streams {
            (next_page + (streams - 1 - slice) * MEMORY_PAGE + slice * MEMORY_PAGE / streams)
                .prefetch(CACHE_LINE);
        }
    }

    /// The same in one stream, which costs less where arithmetic takes longer than the memory does.
    pub fn prefetch_in_order(self, block: Int<'k>) {
        (self.start + block * self.block_bytes() + MEMORY_PAGE / 2).prefetch(self.block_bytes());
    }

    fn block_bytes(self) -> usize {
        match self.format {
            Format::Nvfp4 => GROUP_BYTES / GROUP_BLOCKS,
            format => format.element_bytes(BLOCK * STRIP),
        }
    }
}

/// One block of inputs by one register of columns.
#[derive(Clone, Copy)]
pub struct WeightBlock<'k> {
    strip: Strip<'k>,
    block: Int<'k>,
    column: Int<'k>,
}

impl<'k> WeightBlock<'k> {
    pub fn isa(self) -> Isa {
        self.strip.isa
    }

    fn body(self) -> Ptr<'k> {
        self.strip.body()
    }

    fn group(self) -> Ptr<'k> {
        self.strip.group(self.block / GROUP_BLOCKS)
    }

    /// Returns where the block's bytes lie, if they need no decoding.
    fn unpacked(self) -> Option<Ptr<'k>> {
        let block = match self.strip.unpacked {
            Some((buffer, first)) => buffer + (self.block - first) * UNPACKED_BLOCK_BYTES,
            None if self.strip.format == Format::Int8 => self.body() + self.block * (BLOCK * STRIP),
            None => return None,
        };
        Some(block.words(self.column))
    }

    /// Loads the weights as offset bytes, in four registers of four inputs each.
    pub fn bytes(self) -> [Int<'k>; 4] {
        let lanes = self.isa().lanes();
        if let Some(place) = self.unpacked() {
            return std::array::from_fn(|word| place.words(word * STRIP).ints(8, 4 * lanes));
        }
        let table = std::array::from_fn(|code| (2.0 * e2m1::decode(code as u8)) as i64 + ELEMENT_OFFSET);
        let codes = (self.group() + self.block % GROUP_BLOCKS * (2 * HALF_BYTES)).words(self.column);
        std::array::from_fn(|word| {
            let words = (codes + word / 2 * HALF_BYTES).ints(32, lanes);
            self.isa().look_up(table, (words >> (word % 2 * 4) & 0x0f0f_0f0f).as_ints(8))
        })
    }

    /// Only NVFP4 has block scales.
    pub fn scales(self) -> Float<'k> {
        if let Some(place) = self.unpacked() {
            return (place + BLOCK * STRIP).floats(self.isa().lanes());
        }
        let codes = self.group() + GROUP_CODE_BYTES + self.block % GROUP_BLOCKS * STRIP + self.column;
        decode_e4m3_reduced(codes.ints(8, self.isa().lanes()))
    }

    /// The scale of block FP8. A register never spans both halves of a strip.
    fn square_scale(self) -> Float<'k> {
        let pairs = self.body() + self.strip.depth * STRIP;
        (pairs + self.block / (FP8_BLOCK / BLOCK) * HALF_SCALES_BYTES).words(self.column / BLOCK).floats(1)
    }

    /// The weights of one input, before the columns' factors.
    pub fn floats(self, element: usize) -> Float<'k> {
        let format = self.strip.format;
        let byte = || (self.bytes()[element / 4].as_ints(32) >> (element % 4 * 8) & 0xff).to_float();
        let codes = || {
            let index = (self.block * BLOCK + element) * STRIP + self.column;
            (self.body() + index * format.element_bytes(1))
                .ints(format.element_bits() as u32, self.isa().lanes())
        };
        match format {
            Format::Nvfp4 => (byte() - ELEMENT_OFFSET as f32) * self.scales(),
            Format::Int8 => byte() - f32::from(INT8_OFFSET),
            Format::Fp8 => decode_e4m3_reduced(codes()),
            Format::BlockFp8 => decode_e4m3_reduced(codes()) * self.square_scale(),
            _ => decode_bf16(codes()),
        }
    }
}
