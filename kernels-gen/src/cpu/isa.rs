//! What differs between instruction sets: vector widths, tile shapes and the byte dot product.

use eitri_ir::artifact::DeviceNeeds;
use inkwell::targets::FileType;

use crate::emit::{Dialect, Int, Integer, Machine, Ptr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    Avx2,
    /// This is AVX-512 with VNNI.
    Avx512,
    /// This is aarch64 with dot products, which every Jetson from Orin on has.
    Neon,
    /// This is aarch64 that also multiplies small matrices of bytes, as the cores of Thor and Spark do.
    NeonI8mm,
}

/// A block of sums that stays in registers.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub rows: usize,
    pub vectors: usize,
}

impl Isa {
    /// The fastest comes first.
    pub const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::NeonI8mm, Self::Neon];

    pub fn needs(self) -> DeviceNeeds {
        const AVX2: &[&str] = &["avx2", "bmi1", "bmi2", "f16c", "fma", "lzcnt", "movbe"];
        const AVX512: &[&str] = &["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512vnni"];
        let (architecture, features) = match self {
            Self::Avx2 => ("x86_64", AVX2.to_vec()),
            Self::Avx512 => ("x86_64", [AVX2, AVX512].concat()),
            Self::Neon => ("aarch64", vec!["dotprod"]),
            Self::NeonI8mm => ("aarch64", vec!["dotprod", "i8mm"]),
        };
        let features = features.into_iter().map(String::from).collect();
        DeviceNeeds { target: "cpu".into(), architecture: architecture.into(), features, gpu: None }
    }

    pub(super) fn machine(self) -> Machine<'static> {
        const WIDE: &[(&str, &str)] =
            &[("prefer-vector-width", "512"), ("min-legal-vector-width", "512"), ("no-builtins", "")];
        const ORIN: &[(&str, &str)] = &[("tune-cpu", "cortex-a78"), ("no-builtins", "")];
        const THOR: &[(&str, &str)] = &[("tune-cpu", "neoverse-v3"), ("no-builtins", "")];
        let (triple, cpu, features, attributes) = match self {
            Self::Avx2 => ("x86_64-unknown-linux-gnu", "x86-64-v3", "", WIDE),
            Self::Avx512 => ("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512vnni", WIDE),
            Self::Neon => ("aarch64-unknown-linux-gnu", "generic", "+dotprod", ORIN),
            Self::NeonI8mm => ("aarch64-unknown-linux-gnu", "generic", "+dotprod,+i8mm", THOR),
        };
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

    pub(super) fn is_neon(self) -> bool {
        matches!(self, Self::Neon | Self::NeonI8mm)
    }

    /// Returns the number of 32-bit lanes in a register.
    pub(super) fn lanes(self) -> usize {
        match self {
            Self::Avx2 => 8,
            Self::Avx512 => 16,
            Self::Neon | Self::NeonI8mm => 4,
        }
    }

    /// Lists the register tiles from the largest down to one of a single row.
    pub(super) fn matmul_tiles(self) -> Vec<Tile> {
        let shapes = match self {
            Self::Avx2 => [(6, 1), (4, 1), (2, 2), (1, 4)],
            Self::Avx512 => [(6, 2), (4, 2), (2, 2), (1, 2)],
            Self::Neon | Self::NeonI8mm => [(6, 2), (4, 2), (2, 2), (1, 4)],
        };
        shapes.map(|(rows, vectors)| Tile { rows, vectors }).into()
    }

    /// The columns that attention multiplies at a time: with six queries, they fill the registers.
    pub(super) fn attention_columns(self) -> usize {
        match self {
            Self::Avx2 | Self::Neon | Self::NeonI8mm => 16,
            Self::Avx512 => 64,
        }
    }

    /// Maps each byte of a register, which must be below 16, through `table`.
    pub(super) fn look_up(self, table: [i64; 16], indices: Int<'_>) -> Int<'_> {
        let k = indices.k;
        let table = k.ints(8, table.into_iter().cycle().take(indices.lanes()));
        let (shuffle, overloads) = match self {
            Self::Avx2 => ("llvm.x86.avx2.pshuf.b", vec![]),
            Self::Avx512 => ("llvm.x86.avx512.pshuf.b.512", vec![]),
            Self::Neon | Self::NeonI8mm => ("llvm.aarch64.neon.tbl1", vec![table.raw.get_type()]),
        };
        k.intrinsic(shuffle, &overloads, &[table.raw, indices.raw])
    }

    /// For each word of the register at `pairs`, the sum of its two 16-bit halves' products with those at `word`.
    pub(super) fn pair_dot<'k>(self, pairs: Ptr<'k>, word: Ptr<'k>) -> Int<'k> {
        let halves = pairs.ints(16, 2 * self.lanes());
        if !self.is_neon() {
            return self.halves_dot(halves, word.ints(32, 1).splat(self.lanes()));
        }
        let [even, odd] = [0, 1].map(|half| {
            let own = halves.shuffle((half..halves.lanes()).step_by(2));
            own.sign_extend(32)
                * (word + half * size_of::<i16>()).ints(16, 1).splat(own.lanes()).sign_extend(32)
        });
        even + odd
    }

    /// The same for two registers, which only x86 does in one instruction.
    pub(super) fn halves_dot<'k>(self, a: Int<'k>, b: Int<'k>) -> Int<'k> {
        let name = if self == Self::Avx2 { "llvm.x86.avx2.pmadd.wd" } else { "llvm.x86.avx512.pmaddw.d.512" };
        a.k.intrinsic(name, &[], &[a.as_ints(16).raw, b.as_ints(16).raw])
    }

    /// One of the four words at `block`, in every lane. x86 repeats a word as it loads it, and NEON as it multiplies.
    pub(super) fn repeated_word(self, block: Ptr<'_>, word: usize) -> Int<'_> {
        if self.is_neon() {
            block.ints(32, 4).shuffle([word; 4])
        } else {
            block.words(word).ints(32, 1).splat(self.lanes())
        }
    }

    /// Adds the products of the four bytes in each word. Weights are unsigned on x86, and signed on NEON. AVX2 adds
    /// each two of the products to one half of the word.
    pub(super) fn add_products<'k>(self, sums: Int<'k>, weights: Int<'k>, inputs: Int<'k>) -> Int<'k> {
        let k = sums.k;
        let operands = [sums.raw, weights.raw, inputs.as_ints(8).raw];
        match self {
            Self::Avx2 => {
                sums.as_ints(16) + k.intrinsic::<Integer>("llvm.x86.avx2.pmadd.ub.sw", &[], &operands[1..])
            }
            Self::Avx512 => k.intrinsic("llvm.x86.avx512.vpdpbusd.512", &[], &operands),
            Self::Neon | Self::NeonI8mm => {
                k.intrinsic("llvm.aarch64.neon.sdot", &[k.int_type(32, 4), k.int_type(8, 16)], &operands)
            }
        }
    }

    /// Does what [`Isa::dot`] does, for weights that are any signed bytes plus 128. `correction` cancels that
    /// offset.
    pub(super) fn wide_dot<'k>(self, correction: Int<'k>, weights: [Int<'k>; 4], inputs: Ptr<'k>) -> Int<'k> {
        let signed = || weights.map(|bytes| bytes ^ 0x80);
        match self {
            Self::Avx2 => signed_dot(signed(), inputs),
            Self::Avx512 => self.dot(correction, weights, inputs),
            Self::Neon | Self::NeonI8mm => self.dot(inputs.k.int(32, 0), signed(), inputs),
        }
    }

    /// `start` plus, in each 32-bit lane, the products of its 16 weights with the 16 signed bytes at
    /// `inputs`. Each register has four weights for a lane. Weights from 0 to 31 suit every set.
    pub(super) fn dot<'k>(self, start: Int<'k>, weights: [Int<'k>; 4], inputs: Ptr<'k>) -> Int<'k> {
        let k = start.k;
        let start = start.splat(self.lanes());
        let add_to = |start: Int<'k>| {
            (0..4).fold(start, |sum, word| {
                self.add_products(sum, weights[word], self.repeated_word(inputs, word))
            })
        };
        if self != Self::Avx2 {
            return add_to(start);
        }
        start + self.halves_dot(add_to(k.int(16, 0).splat(16)), k.int(16, 1).splat(16))
    }
}

/// AVX2 adds each two products in 16 bits, and takes one side as unsigned. Two products of magnitudes up to 127 just
/// fit, so the weights give their signs to the inputs.
fn signed_dot<'k>(weights: [Int<'k>; 4], inputs: Ptr<'k>) -> Int<'k> {
    let k = inputs.k;
    let call = |name: &str, a: Int<'k>, b: Int<'k>| k.intrinsic::<Integer>(name, &[], &[a.raw, b.raw]);
    let [a, b, c, d] = std::array::from_fn(|word| {
        let signed = weights[word];
        let repeated = inputs.words(word).ints(32, 1).splat(Isa::Avx2.lanes()).as_ints(8);
        let magnitudes = call("llvm.x86.avx2.psign.b", signed, signed);
        let pairs =
            call("llvm.x86.avx2.pmadd.ub.sw", magnitudes, call("llvm.x86.avx2.psign.b", repeated, signed));
        call("llvm.x86.avx2.pmadd.wd", pairs, k.int(16, 1).splat(pairs.lanes()))
    });
    (a + b) + (c + d)
}
