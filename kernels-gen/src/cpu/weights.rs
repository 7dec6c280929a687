//! How weights are packed for the loops that read them.
//!
//! A matmul's weights are stored strip after strip, so that a task reads one run of memory.
//! - bf16: for each input, the strip's 32 weights.
//! - NVFP4: an f32 factor for each column, then groups of four blocks: their codes, then their
//!   scales. A block's codes are two halves of eight inputs. A half has one 32-bit word for each
//!   column, with four inputs in the low nibbles and four in the high, so nothing is summed
//!   across lanes.

use std::io::{self, Write};
use std::ops::Range;

use eitri_ir::number::{BLOCK, Nvfp4};
use eitri_ir::tensor::Tensor;
use eitri_ir::{Format, Op, Type};
use half::bf16;
use rayon::prelude::*;

use super::{Checked, whole_blocks};
use crate::Signature;
use crate::rounding::E4M3_OVER_F16;
use crate::strips::{STRIP, Strips};

/// An E2M1 element is multiplied as the unsigned byte `2 * value + ELEMENT_OFFSET`.
pub const ELEMENT_OFFSET: i64 = 12;
pub const FACTOR_BYTES: usize = STRIP * size_of::<f32>();
pub const HALF_BYTES: usize = STRIP * size_of::<u32>();
pub const GROUP_BLOCKS: usize = 4;
pub const GROUP_CODE_BYTES: usize = GROUP_BLOCKS * 2 * HALF_BYTES;
pub const GROUP_BYTES: usize = GROUP_CODE_BYTES + GROUP_BLOCKS * STRIP;
/// Strips or rows that are packed in parallel before they are written.
const BATCH: usize = 256;

/// Inputs of an op that are packed together. Each of their arguments points to the whole.
pub struct Packing {
    pub inputs: Range<usize>,
    pub layout: WeightLayout,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum WeightLayout {
    /// f32, with the last dimension outermost: a vector, or a filter tap by tap.
    Columns {
        rows: usize,
        columns: usize,
    },
    /// bf16, row by row.
    Table {
        rows: usize,
        width: usize,
    },
    Strips(Strips),
}

pub fn packings(signature: &Signature) -> Checked<Vec<Packing>> {
    let merged = Strips::of(signature).map(|(_, strips)| strips);
    let mut packings = vec![];
    for (index, ty) in signature.inputs.iter().enumerate() {
        let Type::Weight { format, shape } = ty else { continue };
        let layout = match (&signature.op, format, &merged) {
            (_, _, Some(strips)) if strips.inputs().contains(&index) => continue,
            (Op::Embed, Format::Bf16, _) => {
                whole_blocks("the embedding's width", &shape[1..])?;
                WeightLayout::Table { rows: shape[0], width: shape[1] }
            }
            (Op::Embed, ..) => return Err("the embedding must be bf16".into()),
            (_, Format::F32, _) => {
                WeightLayout::Columns { rows: shape[0], columns: shape[1..].iter().product() }
            }
            _ => return Err(format!("the weight {ty} must be f32")),
        };
        packings.push(Packing { inputs: index..index + 1, layout });
    }
    packings.extend(
        merged.map(|strips| Packing { inputs: strips.inputs(), layout: WeightLayout::Strips(strips) }),
    );
    Ok(packings)
}

pub fn strip_bytes(strips: &Strips) -> usize {
    match strips.format {
        Format::Nvfp4 => FACTOR_BYTES + (strips.depth / BLOCK).div_ceil(GROUP_BLOCKS) * GROUP_BYTES,
        _ => strips.depth * STRIP * size_of::<bf16>(),
    }
}

impl WeightLayout {
    /// `tensors` are the values of the packing's inputs.
    pub fn write(&self, tensors: &[Tensor], out: &mut dyn Write) -> io::Result<()> {
        match *self {
            Self::Columns { rows, columns } => {
                let values = tensors[0].values(0..rows * columns);
                let mut packed: Vec<f32> = (0..columns)
                    .flat_map(|column| values[column..].iter().step_by(columns))
                    .copied()
                    .collect();
                packed.resize(packed.len().next_multiple_of(STRIP), 0.0);
                out.write_all(bytemuck::cast_slice(&packed))
            }
            Self::Table { rows, width } => in_batches(rows, out, |row| {
                tensors[0].values(row * width..(row + 1) * width).into_iter().flat_map(bf16_bytes).collect()
            }),
            Self::Strips(ref strips) => {
                in_batches(strips.count(), out, |strip| pack_strip(strips, strip, tensors))
            }
        }
    }
}

fn in_batches(count: usize, out: &mut dyn Write, pack: impl Fn(usize) -> Vec<u8> + Sync) -> io::Result<()> {
    for first in (0..count).step_by(BATCH) {
        let batch: Vec<Vec<u8>> = (first..count.min(first + BATCH)).into_par_iter().map(&pack).collect();
        batch.iter().try_for_each(|bytes| out.write_all(bytes))?;
    }
    Ok(())
}

fn bf16_bytes(value: f32) -> [u8; 2] {
    bf16::from_f32(value).to_le_bytes()
}

fn pack_strip(strips: &Strips, strip: usize, tensors: &[Tensor]) -> Vec<u8> {
    let mut packed = vec![0; strip_bytes(strips)];
    for (column, source) in strips.sources(strip).into_iter().enumerate() {
        let Some((weight, row)) = source else { continue };
        let elements = row * strips.depth..(row + 1) * strips.depth;
        match &tensors[weight] {
            Tensor::Nvfp4(tensor) => pack_nvfp4_column(tensor, elements, column, &mut packed),
            Tensor::Dense(tensor) => {
                let places = packed.as_chunks_mut().0[column..].iter_mut().step_by(STRIP);
                places.zip(tensor.values(elements)).for_each(|(place, value)| *place = bf16_bytes(value));
            }
        }
    }
    packed
}

fn pack_nvfp4_column(tensor: &Nvfp4, elements: Range<usize>, column: usize, strip: &mut [u8]) {
    // The loop sees doubled elements and reduced block scales.
    let factor = tensor.tensor_scale.multiplier() * E4M3_OVER_F16 / 2.0;
    strip.as_chunks_mut().0[column] = factor.to_le_bytes();
    for (block, first) in elements.step_by(BLOCK).enumerate() {
        let (group, within) =
            (&mut strip[FACTOR_BYTES + block / GROUP_BLOCKS * GROUP_BYTES..], block % GROUP_BLOCKS);
        group[GROUP_CODE_BYTES + within * STRIP + column] = tensor.block_scales[first / BLOCK];
        for half in 0..2 {
            let code = |index: usize| tensor.code(first + half * BLOCK / 2 + index);
            let word = [0, 1, 2, 3].map(|index| code(index) | code(index + 4) << 4);
            group[(2 * within + half) * HALF_BYTES..].as_chunks_mut().0[column] = word;
        }
    }
}
