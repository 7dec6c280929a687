//! NVFP4 tensors, rounded as ModelOpt and compressed-tensors round them.

use std::borrow::Cow;
use std::ops::Range;

use super::{BLOCK, e2m1, e4m3, max_magnitude};

/// The largest product of an element and a block scale.
pub const RANGE: f32 = e2m1::MAX * e4m3::MAX;
/// The search tries this many scale codes below and above the one that fits a block's largest magnitude.
/// Larger scales put that magnitude near 4, where E2M1's values lie closer together.
const SEARCHED: [usize; 2] = [2, 6];

/// A tensor scale as its checkpoint dialect stores it. The two round differently in the last bit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TensorScale {
    /// ModelOpt: value = element x block scale x this.
    Multiplier(f32),
    /// compressed-tensors: value = element x block scale / this.
    Divisor(f32),
}

impl TensorScale {
    /// The scale under which a tensor of largest magnitude `max` uses the format's whole range.
    pub fn fitting(max: f32) -> Self {
        Self::Multiplier(if max > 0.0 { max / RANGE } else { 1.0 })
    }

    pub fn multiplier(self) -> f32 {
        self.step(1.0)
    }

    /// What an element of 1 is worth under this block scale.
    pub fn step(self, block_scale: f32) -> f32 {
        match self {
            Self::Multiplier(scale) => block_scale * scale,
            Self::Divisor(scale) => block_scale / scale,
        }
    }

    /// The scales that are worth trying for a block of largest magnitude `max`.
    #[inline]
    pub fn searched_scales(self, max: f32) -> [u8; SEARCHED[0] + 1 + SEARCHED[1]] {
        let fitting = usize::from(self.block_scale(max));
        let largest = usize::from(e4m3::NAN) - 1;
        std::array::from_fn(|index| (fitting + index).saturating_sub(SEARCHED[0]).clamp(1, largest) as u8)
    }

    /// The scale that gives a block the least squared error.
    fn best_block_scale(self, block: &[f32; BLOCK]) -> u8 {
        let magnitudes = block.map(f32::abs);
        let error = |code: u8| {
            let step = self.step(e4m3::decode(code));
            let mut sums = [0.0; 4];
            for run in magnitudes.as_chunks::<4>().0 {
                for lane in 0..sums.len() {
                    let miss = e2m1::round_magnitude(run[lane] * step.recip()) * step - run[lane];
                    sums[lane] += miss * miss;
                }
            }
            sums.iter().sum::<f32>()
        };
        let tried = self.searched_scales(max_magnitude(block)).map(|code| (code, error(code)));
        tried.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("some scales were tried").0
    }

    fn block_scale(self, max: f32) -> u8 {
        match self {
            Self::Multiplier(_) if max == 0.0 => e4m3::encode(1.0),
            Self::Multiplier(scale) => e4m3::encode((max / (e2m1::MAX * scale)).max(e4m3::MIN_POSITIVE)),
            Self::Divisor(scale) => match e4m3::encode(max / e2m1::MAX * scale) {
                0 => e4m3::encode(0.125),
                code => code,
            },
        }
    }
}

/// An NVFP4 matrix in row-major order, as checkpoints store it.
#[derive(Clone, Debug, PartialEq)]
pub struct Nvfp4<'a> {
    /// Each byte holds two elements, with the even one in the low nibble.
    pub codes: Cow<'a, [u8]>,
    pub block_scales: Cow<'a, [u8]>,
    pub tensor_scale: TensorScale,
}

impl Nvfp4<'_> {
    /// Scales each block by its largest magnitude. `values` must be whole blocks.
    pub fn encode(values: &[f32], tensor_scale: TensorScale) -> Self {
        Self::with_scales(values, tensor_scale, |block| tensor_scale.block_scale(max_magnitude(block)))
    }

    /// Searches for each block's best scale. That is slow, so it is only for weights.
    pub fn search(values: &[f32], tensor_scale: TensorScale) -> Self {
        Self::with_scales(values, tensor_scale, |block| tensor_scale.best_block_scale(block))
    }

    pub fn with_scales(
        values: &[f32],
        tensor_scale: TensorScale,
        mut scale_of: impl FnMut(&[f32; BLOCK]) -> u8,
    ) -> Self {
        let (blocks, _) = values.as_chunks::<BLOCK>();
        let mut codes = Vec::with_capacity(values.len() / 2);
        let mut block_scales = Vec::with_capacity(blocks.len());
        for block in blocks {
            let scale = scale_of(block);
            let step = tensor_scale.step(e4m3::decode(scale));
            let mut elements = [0; BLOCK];
            for (code, x) in elements.iter_mut().zip(block) {
                *code = e2m1::encode(x / step);
            }
            codes.extend(elements.as_chunks().0.iter().map(|[low, high]| low | high << 4));
            block_scales.push(scale);
        }
        Self { codes: codes.into(), block_scales: block_scales.into(), tensor_scale }
    }

    pub fn code(&self, index: usize) -> u8 {
        self.codes[index / 2] >> (index % 2 * 4) & 0xf
    }

    pub fn decode(&self, range: Range<usize>) -> Vec<f32> {
        let elements: [f32; 16] = std::array::from_fn(|code| match (code as u8, self.tensor_scale) {
            // ModelOpt's table has no negative zero.
            (e2m1::SIGN, TensorScale::Multiplier(_)) => 0.0,
            (code, _) => e2m1::decode(code),
        });
        let steps: Vec<f32> = self.block_scales[range.start / BLOCK..range.end.div_ceil(BLOCK)]
            .iter()
            .map(|&scale| self.tensor_scale.step(e4m3::decode(scale)))
            .collect();
        let first_block = range.start / BLOCK;
        range
            .map(|index| elements[usize::from(self.code(index))] * steps[index / BLOCK - first_block])
            .collect()
    }
}
