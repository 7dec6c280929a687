//! A group of `int8x64` activations, as matmuls read it.
//!
//! It has 64 signed bytes and their scale. Sums follow that cancel the offsets which make x86's weights unsigned.

use eitri_ir::layout::lanes::INT8_OFFSET;
use eitri_ir::number::{BLOCK, GROUP};

use super::Isa;
use super::activations::ELEMENT_OFFSET;
use crate::emit::{Float, Int, Ptr};
use crate::rounding::scale_int8;

const UNIT: usize = GROUP;
const BLOCK_CORRECTIONS: usize = UNIT + size_of::<f32>();
const WHOLE_CORRECTION: usize = BLOCK_CORRECTIONS + GROUP / BLOCK * size_of::<i16>();

#[derive(Clone, Copy)]
pub struct IntGroup<'k> {
    pub isa: Isa,
    pub start: Ptr<'k>,
}

impl<'k> IntGroup<'k> {
    pub const BYTES: usize = WHOLE_CORRECTION + size_of::<i32>();

    /// The byte that holds an input. AVX2 sums the halves of a word apart, so each half serves a block of its own.
    pub fn place_of(isa: Isa, input: usize) -> usize {
        if isa != Isa::Avx2 {
            return input;
        }
        let block = input / BLOCK;
        let pair = input % BLOCK / 2;
        block / 2 * 2 * BLOCK + pair * 4 + block % 2 * 2 + input % 2
    }

    pub fn store(self, values: Float<'k>) {
        let k = values.k;
        let (integers, unit) = scale_int8(values);
        // `max` also turns NaN into a number, which the conversion needs.
        let integers = integers.max(-127.0).to_int();
        let mut inputs: Vec<usize> = (0..GROUP).collect();
        inputs.sort_by_key(|&input| Self::place_of(self.isa, input));
        self.start.store(integers.truncate(8).shuffle(inputs));
        (self.start + UNIT).store(unit);

        let sum_of = |first: usize| integers.shuffle(first..first + BLOCK).reduce(|a, b| a + b);
        let sums = Int::of_lanes((0..GROUP).step_by(BLOCK).map(sum_of));
        (self.start + BLOCK_CORRECTIONS).store((sums * k.int(32, -ELEMENT_OFFSET)).truncate(16));
        (self.start + WHOLE_CORRECTION).store(sums.reduce(|a, b| a + b) * k.int(32, -i64::from(INT8_OFFSET)));
    }

    /// The values of one of its blocks.
    pub fn block(self, index: Int<'k>) -> Float<'k> {
        let bytes = if self.isa == Isa::Avx2 {
            let words = (self.start + index / 2 * (2 * BLOCK)).ints(32, BLOCK / 2);
            (words >> (index % 2 * 16).truncate(32)).truncate(16).as_ints(8)
        } else {
            (self.start + index * BLOCK).ints(8, BLOCK)
        };
        bytes.to_float() * self.unit()
    }

    pub fn unit(self) -> Float<'k> {
        (self.start + UNIT).floats(1)
    }

    /// The low half of this word cancels the offset of a block of NVFP4 weights, and the high half that of the next.
    /// They are right modulo 2¹⁶, which is enough for a block's sum.
    pub fn block_corrections(self, block: usize) -> Int<'k> {
        (self.start + BLOCK_CORRECTIONS + block * size_of::<i16>()).ints(32, 1)
    }

    /// It cancels the offset of int8 weights.
    pub fn whole_correction(self) -> Int<'k> {
        (self.start + WHOLE_CORRECTION).ints(32, 1)
    }
}
