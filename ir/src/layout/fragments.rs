//! Weights in the order that a warp's lanes decode them for `mma.sync`.
//!
//! After a factor for each column come the strips, each a run of fragments of 64 inputs. Lane
//! `4g + t` has block t of columns g, g + 8, g + 16 and g + 24, in that order, in pieces of 16 bytes.
//! A fragment holds each lane's first piece, then each lane's second and so on, and for NVFP4 then
//! each lane's four scales. With block FP8, a last piece starts with the f32 scales of the strip's
//! two halves. A word has its even elements in its low half and its odd ones in its
//! high half, so that one shift and mask yields a pair of neighbours. Zeros pad the last fragment.

use super::{STRIP, Strips};
use crate::Format;
use crate::number::BLOCK;
use crate::tensor::Tensor;

pub const DEPTH: usize = 4 * BLOCK;
pub const PIECE: usize = 16;
pub const LANES: usize = 32;

pub fn code_bytes(format: Format) -> usize {
    format.element_bytes(STRIP * DEPTH)
}

pub fn fragment_bytes(format: Format) -> usize {
    let scale_bytes = match format {
        Format::Nvfp4 => STRIP * DEPTH / BLOCK,
        Format::BlockFp8 => PIECE,
        _ => 0,
    };
    code_bytes(format) + scale_bytes
}

pub fn strip_bytes(strips: &Strips) -> usize {
    strips.depth.div_ceil(DEPTH) * fragment_bytes(strips.format)
}

/// Where the byte at `offset` among a lane's own lies in a fragment.
pub(super) fn place(lane: usize, offset: usize) -> usize {
    (offset / PIECE * LANES + lane) * PIECE + offset % PIECE
}

pub(super) fn pack(strips: &Strips, strip: usize, tensors: &[Tensor]) -> Vec<u8> {
    let format = strips.format;
    let mut packed = vec![0; strip_bytes(strips)];
    let block_bytes = format.element_bytes(BLOCK);
    for (column, tensor, elements) in strips.sources(strip, tensors) {
        let codes = tensor.codes(elements.clone());
        let scales = tensor.block_scales(elements.clone());
        for (block, codes) in codes.chunks(block_bytes).enumerate() {
            let fragment = &mut packed[block / 4 * fragment_bytes(format)..];
            let lane = column % 8 * 4 + block % 4;
            for (index, &word) in codes.as_chunks().0.iter().enumerate() {
                let offset = column / 8 * block_bytes + index * size_of::<u32>();
                let word = evens_first(u32::from_le_bytes(word), format.element_bits() as u32);
                fragment[place(lane, offset)..][..size_of::<u32>()].copy_from_slice(&word.to_le_bytes());
            }
            if let Some(&scale) = scales.get(block) {
                fragment[code_bytes(format) + lane * size_of::<u32>() + column / 8] = scale;
            }
            if format == Format::BlockFp8 {
                let scale = tensor.square_scale(elements.start + block * BLOCK);
                fragment[code_bytes(format)..].as_chunks_mut().0[column / BLOCK] = scale.to_le_bytes();
            }
        }
    }
    packed
}

fn evens_first(word: u32, bits: u32) -> u32 {
    let element = |index: u32| word >> (index * bits) & ((1 << bits) - 1);
    (0..u32::BITS / bits).fold(0, |all, index| all | element(index) << (index / 2 * bits + index % 2 * 16))
}
