//! A CPU matmul's weights: strip after strip, so that a task reads one run of memory.
//!
//! A strip begins with an f32 factor for each column.
//! - bf16 and FP8: then, for each input, the strip's 32 weights.
//! - Block FP8: the same, and then for each 128 inputs the f32 scales of the strip's two halves.
//! - int8: then, for each four inputs, a 32-bit word for each column. A byte is its integer plus 128.
//! - NVFP4: then groups of four blocks: their codes, then their scales. A block's codes are two
//!   halves of eight inputs. A half has one 32-bit word for each column, with four inputs in the
//!   low nibbles and four in the high, so nothing is summed across lanes.

use super::{HALF_SCALES_BYTES, STRIP, Strips};
use crate::Format;
use crate::artifact::ALIGNMENT;
use crate::number::{BLOCK, FP8_BLOCK, e4m3};
use crate::tensor::Tensor;

pub const FACTOR_BYTES: usize = STRIP * size_of::<f32>();
pub const HALF_BYTES: usize = STRIP * size_of::<u32>();
pub const INT8_OFFSET: u8 = 128;
pub const GROUP_BLOCKS: usize = 4;
pub const GROUP_CODE_BYTES: usize = GROUP_BLOCKS * 2 * HALF_BYTES;
pub const GROUP_BYTES: usize = GROUP_CODE_BYTES + GROUP_BLOCKS * STRIP;

pub fn strip_bytes(strips: &Strips) -> usize {
    FACTOR_BYTES
        + match strips.format {
            Format::Nvfp4 => (strips.depth / BLOCK).div_ceil(GROUP_BLOCKS) * GROUP_BYTES,
            Format::BlockFp8 => {
                let scale_bytes = strips.depth.div_ceil(FP8_BLOCK) * HALF_SCALES_BYTES;
                strips.depth * STRIP + scale_bytes.next_multiple_of(ALIGNMENT)
            }
            format => format.element_bytes(strips.depth * STRIP),
        }
}

pub(super) fn pack(strips: &Strips, strip: usize, tensors: &[Tensor]) -> Vec<u8> {
    let mut packed = vec![0; strip_bytes(strips)];
    let (factors, body) = packed.split_at_mut(FACTOR_BYTES);
    for (column, tensor, elements) in strips.sources(strip, tensors) {
        let mut factor = tensor.scale(elements.start);
        let codes = tensor.codes(elements.clone());
        if strips.format == Format::Nvfp4 {
            let (scales, gain) = raised(tensor.block_scales(elements.clone()));
            factor /= gain;
            pack_nvfp4_column(&codes, &scales, column, body);
        } else if strips.format == Format::Int8 {
            let places = body.as_chunks_mut::<4>().0.iter_mut().skip(column).step_by(STRIP);
            for (place, word) in places.zip(codes.as_chunks().0) {
                *place = word.map(|code| code.wrapping_add(INT8_OFFSET));
            }
        } else {
            let size = strips.format.element_bytes(1);
            let places = body.chunks_mut(size).skip(column).step_by(STRIP);
            for (place, code) in places.zip(codes.chunks(size)) {
                place.copy_from_slice(code);
            }
        }
        factors.as_chunks_mut().0[column] = factor.to_le_bytes();
        if strips.format == Format::BlockFp8 {
            let pairs = body[strips.depth * STRIP..].chunks_mut(HALF_SCALES_BYTES);
            for (pair, element) in pairs.zip(elements.step_by(FP8_BLOCK)) {
                pair.as_chunks_mut().0[column / BLOCK] = tensor.square_scale(element).to_le_bytes();
            }
        }
    }
    packed
}

/// Multiplies a row's block scales by the largest power of two that they have room for, and returns that too. It
/// changes no product, and leaves most bits to a kernel that takes the scales as integers.
fn raised(scales: &[u8]) -> (Vec<u8>, f32) {
    let largest = e4m3::decode(scales.iter().copied().fold(1, u8::max));
    let mut gain = 1.0;
    while 2.0 * gain * largest <= e4m3::MAX {
        gain *= 2.0;
    }
    (scales.iter().map(|&scale| e4m3::encode(e4m3::decode(scale) * gain)).collect(), gain)
}

fn pack_nvfp4_column(codes: &[u8], scales: &[u8], column: usize, groups: &mut [u8]) {
    for (block, (codes, &scale)) in codes.chunks(BLOCK / 2).zip(scales).enumerate() {
        let group = &mut groups[block / GROUP_BLOCKS * GROUP_BYTES..];
        let within = block % GROUP_BLOCKS;
        group[GROUP_CODE_BYTES + within * STRIP + column] = scale;
        for (half, codes) in codes.chunks(BLOCK / 4).enumerate() {
            let code = |index: usize| codes[index / 2] >> (index % 2 * 4) & 0xf;
            let word = [0, 1, 2, 3].map(|index| code(index) | code(index + 4) << 4);
            group[(2 * within + half) * HALF_BYTES..].as_chunks_mut().0[column] = word;
        }
    }
}
