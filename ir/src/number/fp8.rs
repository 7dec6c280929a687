//! FP8 weights: E4M3 codes, with an f32 scale for the tensor, for each row, or for each square block.

use std::borrow::Cow;
use std::ops::Range;

use super::e4m3;
use crate::Format;

/// A block has this many rows and this many columns. Those at a matrix's edges may be cut short.
pub const FP8_BLOCK: usize = 128;

/// What one scale covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Granularity {
    Tensor,
    Row,
    Block,
}

#[derive(Clone, Debug)]
pub struct Fp8<'a> {
    pub codes: Cow<'a, [u8]>,
    /// The scales of blocks lie row by row.
    pub scales: Vec<f32>,
    pub granularity: Granularity,
    /// The elements of one row.
    pub width: usize,
}

impl Granularity {
    /// The rows and the columns of the scales of a matrix.
    pub fn shape(self, [rows, width]: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Tensor => [1, 1],
            Self::Row => [rows, 1],
            Self::Block => [rows.div_ceil(FP8_BLOCK), width.div_ceil(FP8_BLOCK)],
        }
    }
}

impl Fp8<'_> {
    /// Gives each block the scale that its largest magnitude needs.
    pub fn in_blocks(values: &[f32], width: usize) -> Fp8<'static> {
        let granularity = Granularity::Block;
        let [down, across] = granularity.shape([values.len() / width, width]);
        let mut fp8 = Fp8 { codes: vec![].into(), scales: vec![0.0; down * across], granularity, width };
        for (element, value) in values.iter().enumerate() {
            let index = fp8.scale_index(element);
            fp8.scales[index] = fp8.scales[index].max(value.abs());
        }
        for scale in &mut fp8.scales {
            *scale = Self::fitting_scale(*scale);
        }
        let encode = |(element, value): (usize, &f32)| e4m3::encode(value / fp8.scale(element));
        fp8.codes = values.iter().enumerate().map(encode).collect();
        fp8
    }

    pub fn fitting_scale(max_magnitude: f32) -> f32 {
        if max_magnitude > 0.0 { max_magnitude / e4m3::MAX } else { 1.0 }
    }

    /// Kernels apply a row's scale after its sum, as they do the tensor's, so only blocks need another format.
    pub fn format(&self) -> Format {
        if self.granularity == Granularity::Block { Format::BlockFp8 } else { Format::Fp8 }
    }

    pub fn scale(&self, element: usize) -> f32 {
        self.scales[self.scale_index(element)]
    }

    fn scale_index(&self, element: usize) -> usize {
        let row = element / self.width;
        let column = element % self.width;
        match self.granularity {
            Granularity::Tensor => 0,
            Granularity::Row => row,
            Granularity::Block => row / FP8_BLOCK * self.width.div_ceil(FP8_BLOCK) + column / FP8_BLOCK,
        }
    }

    pub fn decode(&self, range: Range<usize>) -> Vec<f32> {
        range.map(|element| e4m3::decode(self.codes[element]) * self.scale(element)).collect()
    }

    /// Whether no code is NaN, and no scale negative or infinite. A row of zeros may have the scale 0.
    pub fn is_sound(&self) -> bool {
        let greatest = self.codes.iter().fold(0, |greatest, code| greatest.max(code & !e4m3::SIGN));
        e4m3::decode(greatest).is_finite()
            && self.scales.iter().all(|scale| (0.0..f32::INFINITY).contains(scale))
    }
}
