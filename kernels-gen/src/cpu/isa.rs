//! What differs between x86-64 instruction sets: vector widths, tile shapes and the byte dot product.

use eitri_ir::artifact::DeviceNeeds;
use inkwell::targets::FileType;

use crate::emit::{Dialect, Int, Integer, Machine};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    Avx2,
    /// AVX-512 with VNNI.
    Avx512,
}

/// A block of sums that stays in registers.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub rows: usize,
    pub vectors: usize,
}

impl Isa {
    /// Fastest first.
    pub const ALL: [Self; 2] = [Self::Avx512, Self::Avx2];

    pub fn needs(self) -> DeviceNeeds {
        let baseline = ["avx2", "bmi1", "bmi2", "f16c", "fma", "lzcnt", "movbe"];
        let wider: &[&str] = match self {
            Self::Avx2 => &[],
            Self::Avx512 => &["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512vnni"],
        };
        let features = baseline.iter().chain(wider).map(ToString::to_string).collect();
        DeviceNeeds { target: "cpu".into(), architecture: "x86_64".into(), features }
    }

    pub(super) fn machine(self) -> Machine<'static> {
        let (cpu, features) = match self {
            Self::Avx2 => ("x86-64-v3", ""),
            Self::Avx512 => ("x86-64-v4", "+avx512vnni"),
        };
        let attributes =
            &[("prefer-vector-width", "512"), ("min-legal-vector-width", "512"), ("no-builtins", "")];
        let triple = "x86_64-unknown-linux-gnu";
        Machine {
            triple,
            cpu,
            features,
            attributes,
            calling_convention: 0,
            output: FileType::Object,
            dialect: Dialect::Cpu,
        }
    }

    /// The 32-bit lanes of a register.
    pub(super) fn lanes(self) -> usize {
        match self {
            Self::Avx2 => 8,
            Self::Avx512 => 16,
        }
    }

    /// Largest first, down to one row.
    pub(super) fn matmul_tiles(self) -> Vec<Tile> {
        let shapes = match self {
            Self::Avx2 => [(6, 1), (4, 1), (2, 2), (1, 4)],
            Self::Avx512 => [(6, 2), (4, 2), (2, 2), (1, 2)],
        };
        shapes.map(|(rows, vectors)| Tile { rows, vectors }).into()
    }

    /// The columns that attention multiplies at a time: with six queries, they fill the registers.
    pub(super) fn attention_columns(self) -> usize {
        match self {
            Self::Avx2 => 16,
            Self::Avx512 => 64,
        }
    }

    /// Maps each byte of a register, which must be below 16, through `table`.
    pub(super) fn look_up(self, table: [i64; 16], indices: Int<'_>) -> Int<'_> {
        let k = indices.k;
        let table = k.ints(8, table.into_iter().cycle().take(indices.lanes()));
        let shuffle = match self {
            Self::Avx2 => "llvm.x86.avx2.pshuf.b",
            Self::Avx512 => "llvm.x86.avx512.pshuf.b.512",
        };
        k.intrinsic(shuffle, &[], &[table.raw, indices.raw])
    }

    /// [`Isa::dot`] for any unsigned bytes. AVX2's sums of 16 bits hold only half a byte at a time.
    pub(super) fn wide_dot<'k>(self, start: Int<'k>, pairs: [(Int<'k>, Int<'k>); 4]) -> Int<'k> {
        let halves = |shift: usize| {
            pairs.map(|(bytes, word)| ((bytes.as_ints(32) >> shift & 0x0f0f_0f0f).as_ints(8), word))
        };
        match self {
            Self::Avx512 => self.dot(start, pairs),
            Self::Avx2 => self.dot(start, halves(0)) + self.dot(start.k.int(32, 0), halves(4)) * 16,
        }
    }

    /// `start` plus, in each 32-bit lane, the products of its four unsigned bytes with the four
    /// signed bytes of a word, over all pairs. On AVX2 the unsigned bytes must be below 32.
    pub(super) fn dot<'k>(self, start: Int<'k>, pairs: [(Int<'k>, Int<'k>); 4]) -> Int<'k> {
        let (k, start) = (start.k, start.splat(self.lanes()));
        let pairs = pairs.map(|(unsigned, word)| [unsigned.raw, word.splat(self.lanes()).as_ints(8).raw]);
        match self {
            Self::Avx512 => pairs.into_iter().fold(start, |sum, [unsigned, signed]| {
                k.intrinsic("llvm.x86.avx512.vpdpbusd.512", &[], &[sum.raw, unsigned, signed])
            }),
            Self::Avx2 => {
                let [a, b, c, d]: [Int; 4] =
                    pairs.map(|pair| k.intrinsic("llvm.x86.avx2.pmadd.ub.sw", &[], &pair));
                let (halves, ones) = ((a + b) + (c + d), k.int(16, 1).splat(16));
                start + k.intrinsic::<Integer>("llvm.x86.avx2.pmadd.wd", &[], &[halves.raw, ones.raw])
            }
        }
    }
}
