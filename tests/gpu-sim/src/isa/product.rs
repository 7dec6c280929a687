//! What both generations of tensor cores share: their elements, and the product itself.
//!
//! Products are summed in f32 in order of k, and then added to the accumulator. Hardware rounds
//! differently, so only exact sums agree with it bit for bit. Loose rounding imitates its way.

use std::sync::LazyLock;

use crate::float::{Float, decode_ue8m0};

/// How the codes of an operand become numbers.
#[derive(Clone, Copy)]
pub enum Element {
    Table {
        bits: u32,
        values: &'static [f32],
    },
    /// The low 13 bits of the word are ignored.
    Tf32,
    /// It is the high half of an f32, so it needs no table.
    Bf16,
}

impl Element {
    pub fn of(format: Float) -> Option<Self> {
        const FORMATS: [Float; 6] =
            [Float::F16, Float::E5M2, Float::E4M3, Float::E3M2, Float::E2M3, Float::E2M1];
        static TABLES: LazyLock<[Vec<f32>; 6]> = LazyLock::new(|| {
            FORMATS.map(|format| (0..1 << format.bits()).map(|code| format.decode(code) as f32).collect())
        });
        match format {
            Float::TF32 => Some(Self::Tf32),
            Float::BF16 => Some(Self::Bf16),
            _ => {
                let index = FORMATS.iter().position(|&known| known == format)?;
                Some(Self::Table { bits: format.bits(), values: &TABLES[index] })
            }
        }
    }

    pub fn byte(is_signed: bool) -> Self {
        static TABLES: LazyLock<[Vec<f32>; 2]> = LazyLock::new(|| {
            [(0..=255u8).map(f32::from).collect(), (0..=255u8).map(|code| f32::from(code as i8)).collect()]
        });
        Self::Table { bits: 8, values: &TABLES[usize::from(is_signed)] }
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Table { bits, .. } => bits,
            Self::Tf32 => 32,
            Self::Bf16 => 16,
        }
    }

    /// Fills `out` from codes that are packed with the first lowest.
    #[inline(always)]
    pub fn unpack(self, codes: &[u8], out: &mut [f32]) {
        match self {
            Self::Table { bits: 4, values } => {
                let pair = |byte: u8| [values[usize::from(byte & 15)], values[usize::from(byte >> 4)]];
                for (out, &byte) in out.as_chunks_mut().0.iter_mut().zip(codes) {
                    *out = pair(byte);
                }
            }
            Self::Table { bits: 8, values } => {
                for (out, &byte) in out.iter_mut().zip(codes) {
                    *out = values[usize::from(byte)];
                }
            }
            Self::Table { bits: 16, values } => {
                for (out, &code) in out.iter_mut().zip(codes.as_chunks().0) {
                    *out = values[usize::from(u16::from_le_bytes(code))];
                }
            }
            Self::Table { bits, values } => {
                let packed = codes.iter().rfold(0u128, |all, &byte| all << 8 | u128::from(byte));
                for (index, out) in (0..).zip(out) {
                    *out = values[(packed >> (index * bits)) as usize % values.len()];
                }
            }
            Self::Bf16 => {
                for (out, &code) in out.iter_mut().zip(codes.as_chunks().0) {
                    *out = f32::from_bits(u32::from(u16::from_le_bytes(code)) << 16);
                }
            }
            Self::Tf32 => {
                for (out, &code) in out.iter_mut().zip(codes.as_chunks().0) {
                    *out = f32::from_bits(u32::from_le_bytes(code) & !0x1fff);
                }
            }
        }
    }
}

/// The block scales of one row: `count` bytes of a word, from byte `first`.
#[derive(Clone, Copy)]
pub struct Scales {
    pub count: usize,
    pub first: usize,
    pub is_power_of_two: bool,
}

impl Scales {
    pub fn is_valid(self) -> bool {
        self.first.is_multiple_of(self.count) && self.first < 4
    }

    #[inline]
    pub fn apply(self, word: u32, row: &mut [f32]) {
        let len = row.len() / self.count;
        for (block, &code) in row.chunks_mut(len).zip(&word.to_le_bytes()[self.first..]) {
            let scale = if self.is_power_of_two {
                decode_ue8m0(code)
            } else {
                Float::E4M3.decode((code & 0x7f).into()) as f32
            };
            for value in block.iter_mut() {
                *value *= scale;
            }
        }
    }
}

/// Makes each of the rows of `panel` one column of `columns`.
#[inline(always)]
fn transpose<const WIDTH: usize>(panel: &[f32], columns: &mut [[f32; WIDTH]]) {
    for (column, row) in panel.chunks(columns.len()).enumerate() {
        for (columns, &number) in columns.iter_mut().zip(row) {
            columns[column] = number;
        }
    }
}

/// `a bᵀ`, row by row, for rows of `depth` numbers. Both have a multiple of eight rows.
#[multiversion::multiversion(targets("x86_64+avx2"))]
pub fn multiply(a: &[f32], b: &[f32], depth: usize) -> Vec<f32> {
    const HEIGHT: usize = 4;
    const WIDTH: usize = 8;
    let n = b.len() / depth;
    let mut out = vec![0.0; a.len() / depth * n];
    let mut columns = vec![[0.0; WIDTH]; depth];
    for (panel, b) in b.chunks(WIDTH * depth).enumerate() {
        transpose(b, &mut columns);
        for (a, out) in a.chunks(HEIGHT * depth).zip(out.chunks_mut(HEIGHT * n)) {
            let rows: [&[f32]; HEIGHT] = std::array::from_fn(|row| &a[row * depth..][..depth]);
            let mut sums = [[0.0; WIDTH]; HEIGHT];
            for (k, columns) in columns[..depth].iter().enumerate() {
                for (sums, row) in sums.iter_mut().zip(rows) {
                    for (sum, column) in sums.iter_mut().zip(columns) {
                        *sum += row[k] * column;
                    }
                }
            }
            for (out, sums) in out.chunks_mut(n).zip(sums) {
                out[panel * WIDTH..][..WIDTH].copy_from_slice(&sums);
            }
        }
    }
    out
}

/// Adds `a bᵀ` to `sums` as loosely as tensor cores are known to (Fasi et al., "Numerical behavior of NVIDIA
/// tensor cores"). Eight products at a time and the sum so far are aligned to the largest of them and cut to its
/// 24 bits, and their total is cut again.
#[multiversion::multiversion(targets("x86_64+avx2"))]
pub fn accumulate_loosely(a: &[f32], b: &[f32], depth: usize, sums: &mut [f32]) {
    const WIDTH: usize = 8;
    const GROUP: usize = 8;
    let n = b.len() / depth;
    let mut columns = vec![[0.0; WIDTH]; depth];
    for (panel, b) in b.chunks(WIDTH * depth).enumerate() {
        transpose(b, &mut columns);
        for (a, sums) in a.chunks(depth).zip(sums.chunks_mut(n)) {
            let sums = &mut sums.as_chunks_mut::<WIDTH>().0[panel];
            for (a, columns) in a.chunks(GROUP).zip(columns.chunks(GROUP)) {
                let mut terms = [*sums; GROUP + 1];
                terms[1..].fill([0.0; WIDTH]);
                for (term, (factor, column)) in terms[1..].iter_mut().zip(a.iter().zip(columns)) {
                    *term = column.map(|number| factor * number);
                }
                *sums = cut_sums(&terms);
            }
        }
    }
}

/// Sums each column of `terms`. The arithmetic is in f64, where it is exact.
#[inline(always)]
fn cut_sums<const WIDTH: usize>(terms: &[[f32; WIDTH]]) -> [f32; WIDTH] {
    const EXPONENT: u32 = 0x7f80_0000;
    const BEYOND_F32: u64 = (1 << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS)) - 1;
    let mut exponents = [f32::MIN_POSITIVE.to_bits(); WIDTH];
    for term in terms {
        for (exponent, number) in exponents.iter_mut().zip(term) {
            // An infinity or a NaN must not become the unit, or the sum would lose it.
            *exponent = (*exponent).max((number.to_bits() & EXPONENT).min(f32::MAX.to_bits() & EXPONENT));
        }
    }
    let units = exponents.map(|exponent| f64::from(f32::from_bits(exponent)) * f64::from(f32::EPSILON));
    let scales = units.map(f64::recip);
    let mut totals = [0.0; WIDTH];
    for term in terms {
        for column in 0..WIDTH {
            totals[column] += (f64::from(term[column]) * scales[column]).trunc();
        }
    }
    std::array::from_fn(|column| {
        f64::from_bits((totals[column] * units[column]).to_bits() & !BEYOND_F32) as f32
    })
}
