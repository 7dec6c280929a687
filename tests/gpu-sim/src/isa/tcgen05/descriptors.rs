//! The two descriptors of a product: where a matrix lies in shared memory, and what is multiplied.

use crate::fault::{Checked, FaultKind, require};
use crate::float::Float;
use crate::isa::product::{Element, Scales};
use crate::memory::{Access, Shared};
use crate::tensor_map::Swizzle;

/// Matrices are laid out, and swizzled, in chunks of this many bytes.
pub const CHUNK: usize = 16;

fn bits(descriptor: u64, first: u32, count: u32) -> usize {
    (descriptor >> first & ((1 << count) - 1)) as usize
}

#[derive(Clone, Copy)]
pub struct SharedMatrix {
    start: usize,
    leading: usize,
    stride: usize,
    first_line: usize,
    swizzle: Swizzle,
}

impl SharedMatrix {
    pub fn decode(descriptor: u64) -> Checked<Self> {
        require!(
            bits(descriptor, 46, 3) == 1,
            Undefined,
            "bits 46 to 48 of a matrix descriptor must hold 1, in {descriptor:#018x}"
        );
        require!(
            bits(descriptor, 52, 9) == 0,
            Unsupported,
            "a matrix descriptor with any of bits 52 to 60, as in {descriptor:#018x}"
        );
        let swizzle = match bits(descriptor, 61, 3) {
            0 => Swizzle::NONE,
            2 => Swizzle(128),
            4 => Swizzle(64),
            6 => Swizzle(32),
            mode => {
                return Err(
                    FaultKind::Unsupported.because(format!("swizzle mode {mode} in a matrix descriptor"))
                );
            }
        };
        let [start, leading, stride] = [0, 16, 32].map(|first| bits(descriptor, first, 14) * CHUNK);
        Ok(Self { start, leading, stride, first_line: bits(descriptor, 49, 3), swizzle })
    }

    /// The `chunk`-th 16 bytes of a row that runs along K.
    #[inline]
    pub fn k_major<'s>(
        self,
        shared: &'s mut Shared,
        access: &Access,
        row: usize,
        chunk: usize,
    ) -> Checked<&'s [u8]> {
        let along = if self.swizzle == Swizzle::NONE { chunk * self.leading } else { chunk * CHUNK };
        self.read(shared, access, row % 8 * self.swizzle.0 + row / 8 * self.stride + along)
    }

    /// The `chunk`-th 16 bytes along M or N, at one k.
    #[inline]
    pub fn mn_major<'s>(
        self,
        shared: &'s mut Shared,
        access: &Access,
        k: usize,
        chunk: usize,
    ) -> Checked<&'s [u8]> {
        let along = chunk * CHUNK;
        let width = self.swizzle.0;
        let (next_atom, next_eight) = if self.swizzle == Swizzle::NONE {
            (self.stride, self.leading)
        } else {
            (self.leading, self.stride)
        };
        self.read(
            shared,
            access,
            along % width + along / width * next_atom + k % 8 * width + k / 8 * next_eight,
        )
    }

    #[inline]
    fn read<'s>(self, shared: &'s mut Shared, access: &Access, offset: usize) -> Checked<&'s [u8]> {
        shared.read(access, self.swizzle.apply(self.start + offset, self.first_line) as u64, CHUNK)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    F16,
    Tf32,
    F8f6f4,
    Mxf8f6f4,
    Mxf4,
}

impl Kind {
    /// One instruction takes 32 bytes of each row.
    pub fn depth(self) -> usize {
        match self {
            Self::Tf32 => 8,
            Self::F16 => 16,
            Self::F8f6f4 | Self::Mxf8f6f4 => 32,
            Self::Mxf4 => 64,
        }
    }

    fn format(self, code: usize) -> Option<Float> {
        match (self, code) {
            (Self::F16, 0) => Some(Float::F16),
            (Self::F16, 1) => Some(Float::BF16),
            (Self::Tf32, 2) => Some(Float::TF32),
            (Self::Mxf4, 1) => Some(Float::E2M1),
            (Self::F8f6f4 | Self::Mxf8f6f4, _) => [
                Some(Float::E4M3),
                Some(Float::E5M2),
                None,
                Some(Float::E2M3),
                Some(Float::E3M2),
                Some(Float::E2M1),
            ]
            .get(code)
            .copied()?,
            _ => None,
        }
    }
}

/// What the instruction descriptor says of A or of B.
#[derive(Clone, Copy)]
pub struct Side {
    /// This is M for operand A, and N for operand B.
    pub rows: usize,
    pub element: Element,
    pub is_negated: bool,
    pub is_transposed: bool,
    pub scales: Option<Scales>,
}

pub struct Product {
    pub a: Side,
    pub b: Side,
    pub sums_in_f16: bool,
}

impl Product {
    /// `scale_count` is the number of block scales in a row, if the kind has them.
    pub fn decode(descriptor: u64, kind: Kind, scale_count: Option<usize>) -> Checked<Self> {
        let field = |first, count| bits(descriptor, first, count);
        let refusal = |why: &str| {
            FaultKind::Undefined.because(format!("the instruction descriptor {descriptor:#010x} {why}"))
        };
        let reserved: u64 = if scale_count.is_some() { 0x8700_004f } else { 0xe080_004f };
        if descriptor & reserved != 0 {
            return Err(refusal("sets a bit that is reserved, or for sparse or weight-stationary products"));
        }
        let side = |index: u32, rows: usize, scale_id: usize| {
            let element = kind
                .format(field(7 + 3 * index, 3))
                .and_then(Element::of)
                .ok_or_else(|| refusal("names a type that this kind lacks"))?;
            let scales = scale_count.map(|count| Scales {
                count,
                first: scale_id,
                is_power_of_two: field(23, 1) == 1,
            });
            let side = Side {
                rows,
                element,
                is_negated: field(13 + index, 1) == 1,
                is_transposed: field(15 + index, 1) == 1,
                scales,
            };
            match scales {
                Some(scales) if !scales.is_valid() || !(scales.is_power_of_two || scales.count == 4) => {
                    Err(refusal("has scales that this form lacks"))
                }
                _ if side.is_transposed && ![8, 16].contains(&element.bits()) => {
                    Err(refusal("transposes a type that is not of 8 or 16 bits"))
                }
                _ => Ok(side),
            }
        };
        let a = side(0, field(24, 5) * 16, field(29, 2))?;
        let b = side(1, field(17, 6) * 8, field(4, 2))?;
        let n_step = if b.is_transposed && b.element.bits() == 8 { 16 } else { 8 };
        if ![64, 128].contains(&a.rows) || !(1..=256).contains(&b.rows) || b.rows % n_step != 0 {
            return Err(refusal(&format!("has M = {} and N = {}, which no product has", a.rows, b.rows)));
        }
        match (scale_count, field(4, 2)) {
            (Some(_), _) | (None, 1) => Ok(Self { a, b, sums_in_f16: false }),
            (None, 0) if kind != Kind::Tf32 => Ok(Self { a, b, sums_in_f16: true }),
            _ => Err(refusal("names an accumulator type that this kind lacks")),
        }
    }
}
