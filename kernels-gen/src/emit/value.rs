//! Scalars and vectors: conversions, comparisons and moves between lanes.

use std::marker::PhantomData;

use inkwell::types::{BasicType, BasicTypeEnum};
use inkwell::values::{BasicValueEnum, InstructionOpcode as Opcode};
use inkwell::{FloatPredicate, IntPredicate};

use super::{Emitter, built};

pub type Raw<'k> = BasicValueEnum<'k>;

pub enum Floating {}
pub enum Integer {}
pub enum Pointer {}

/// A scalar or a vector. Where the two meet, the scalar is repeated in every lane.
pub struct Value<'k, K> {
    pub k: Emitter<'k>,
    pub raw: Raw<'k>,
    kind: PhantomData<K>,
}

pub type Float<'k> = Value<'k, Floating>;
/// Integers are signed, unless a method says otherwise. Comparisons give one-bit integers.
pub type Int<'k> = Value<'k, Integer>;
/// Offsets are in bytes.
pub type Ptr<'k> = Value<'k, Pointer>;

impl<K> Clone for Value<'_, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Value<'_, K> {}

impl<'k, K> Value<'k, K> {
    pub(super) fn new(k: Emitter<'k>, raw: Raw<'k>) -> Self {
        Self { k, raw, kind: PhantomData }
    }

    pub fn lanes(self) -> usize {
        match self.raw {
            Raw::VectorValue(vector) => vector.get_type().get_size() as usize,
            _ => 1,
        }
    }

    /// The width of one lane.
    pub fn bits(self) -> u32 {
        let scalar = match self.raw.get_type() {
            BasicTypeEnum::VectorType(vector) => vector.get_element_type(),
            scalar => scalar,
        };
        match scalar {
            BasicTypeEnum::IntType(int) => int.get_bit_width(),
            BasicTypeEnum::FloatType(float) => float.get_bit_width(),
            _ => 64,
        }
    }

    pub fn splat(self, lanes: usize) -> Self {
        if self.lanes() == lanes { self } else { Self::of_lanes([self]).shuffle(vec![0; lanes]) }
    }

    /// A vector of these scalars.
    pub fn of_lanes(lanes: impl IntoIterator<Item = Self>) -> Self {
        let lanes: Vec<Self> = lanes.into_iter().collect();
        let k = lanes[0].k;
        let count = lanes.len() as u32;
        let ty = match lanes[0].raw.get_type() {
            BasicTypeEnum::IntType(int) => int.vec_type(count),
            BasicTypeEnum::FloatType(float) => float.vec_type(count),
            other => panic!("a vector cannot hold {other}"),
        };
        k.wrap(lanes.iter().enumerate().fold(ty.get_poison(), |vector, (index, lane)| {
            built(k.builder.build_insert_element(vector, lane.raw, k.index(index).raw.into_int_value(), ""))
        }))
    }

    /// Applies `f` to a scalar, or to each lane of a vector.
    pub fn map(self, f: impl Fn(Self) -> Self) -> Self {
        if self.lanes() == 1 { f(self) } else { Self::of_lanes(self.each_lane().map(f)) }
    }

    pub fn each_lane(self) -> impl Iterator<Item = Self> {
        (0..self.lanes()).map(move |index| self.lane(index))
    }

    pub fn lane(self, index: usize) -> Self {
        let index = self.k.index(index).raw.into_int_value();
        self.k.wrap(built(self.k.builder.build_extract_element(self.raw.into_vector_value(), index, "")))
    }

    /// A vector of the given lanes of this one.
    pub fn shuffle(self, lanes: impl IntoIterator<Item = usize>) -> Self {
        let mask = self.k.ints(32, lanes.into_iter().map(|lane| lane as i64)).raw.into_vector_value();
        let vector = self.raw.into_vector_value();
        self.k.wrap(built(self.k.builder.build_shuffle_vector(vector, vector, mask, "")))
    }

    /// The lanes of this vector, and then those of another of its type.
    pub fn concat(self, other: Self) -> Self {
        let mask = self.k.ints(32, 0..2 * self.lanes() as i64).raw.into_vector_value();
        let [first, second] = [self, other].map(|vector| vector.raw.into_vector_value());
        self.k.wrap(built(self.k.builder.build_shuffle_vector(first, second, mask, "")))
    }

    /// The same vector, in a CPU's register at this point. LLVM would otherwise reorder long chains of integer sums
    /// until they no longer fit the registers.
    pub fn pinned(self) -> Self {
        let k = self.k;
        let is_x86 = k.module.get_triple().as_str().to_bytes().starts_with(b"x86");
        let constraints = if is_x86 { "=v,0" } else { "=w,0" };
        let ty = self.raw.get_type().fn_type(&[self.raw.get_type().into()], false);
        let nothing =
            k.context.create_inline_asm(ty, String::new(), constraints.into(), true, false, None, false);
        let call = built(k.builder.build_indirect_call(ty, nothing, &[self.raw.into()], ""));
        k.wrap(call.try_as_basic_value().basic().expect("it returns its operand"))
    }

    /// Combines the lanes by halving, in an order that depends only on their count.
    pub fn reduce(self, combine: impl Fn(Self, Self) -> Self) -> Self {
        let pair = self.fold_to(2, &combine);
        combine(pair.lane(0), pair.lane(1))
    }

    /// Combines the two halves until `lanes` lanes are left.
    pub fn fold_to(mut self, lanes: usize, combine: impl Fn(Self, Self) -> Self) -> Self {
        while self.lanes() > lanes {
            let half = self.lanes() / 2;
            self = combine(self.shuffle(0..half), self.shuffle(half..2 * half));
        }
        self
    }

    /// The same bits as integers of another width.
    pub fn as_ints(self, bits: u32) -> Int<'k> {
        self.cast(Opcode::BitCast, self.k.int_type(bits, self.lanes() * self.bits() as usize / bits as usize))
    }

    pub(super) fn cast<To>(self, opcode: Opcode, to: BasicTypeEnum<'k>) -> Value<'k, To> {
        self.k.wrap(built(self.k.builder.build_cast(opcode, self.raw, to, "")))
    }

    /// Both operands with the same number of lanes.
    pub(super) fn pair(self, other: impl Operand<'k, K>) -> (Self, Self) {
        let other = other.like(self);
        let lanes = self.lanes().max(other.lanes());
        (self.splat(lanes), other.splat(lanes))
    }

    fn unary(self, name: &str) -> Self {
        self.k.intrinsic(name, &[self.raw.get_type()], &[self.raw])
    }
}

macro_rules! comparisons {
    ($kind:ident, $build:ident, $scalar:ident: $($name:ident => $predicate:expr),*) => {
        impl<'k> Value<'k, $kind> {$(
            pub fn $name(self, other: impl Operand<'k, $kind>) -> Int<'k> {
                let (a, b) = self.pair(other);
                match (a.raw, b.raw) {
                    (Raw::VectorValue(a), Raw::VectorValue(b)) => self.k.wrap(built(self.k.builder.$build($predicate, a, b, ""))),
                    (a, b) => self.k.wrap(built(self.k.builder.$build($predicate, a.$scalar(), b.$scalar(), ""))),
                }
            }
        )*

            /// The greater of the two, or `other` if either is NaN.
            pub fn max(self, other: impl Operand<'k, $kind>) -> Self {
                let other = other.like(self);
                self.gt(other).select(self, other)
            }

            /// The lesser of the two, or `other` if either is NaN.
            pub fn min(self, other: impl Operand<'k, $kind>) -> Self {
                let other = other.like(self);
                self.lt(other).select(self, other)
            }
        }
    };
}

comparisons!(Integer, build_int_compare, into_int_value:
    lt => IntPredicate::SLT, gt => IntPredicate::SGT, ge => IntPredicate::SGE, eq => IntPredicate::EQ, ne => IntPredicate::NE);
comparisons!(Floating, build_float_compare, into_float_value:
    lt => FloatPredicate::OLT, gt => FloatPredicate::OGT, eq => FloatPredicate::OEQ);

impl<'k> Int<'k> {
    /// `yes` where this condition holds, `no` elsewhere.
    pub fn select<K>(self, yes: Value<'k, K>, no: impl Operand<'k, K>) -> Value<'k, K> {
        let (yes, no) = yes.pair(no);
        let lanes = yes.lanes().max(self.lanes());
        let yes = yes.splat(lanes).raw;
        let no = no.splat(lanes).raw;
        self.k.wrap(built(match self.raw {
            Raw::VectorValue(mask) => self.k.builder.build_select(mask, yes, no, ""),
            condition => self.k.builder.build_select(condition.into_int_value(), yes, no, ""),
        }))
    }

    pub fn zero_extend(self, bits: u32) -> Self {
        self.cast(Opcode::ZExt, self.k.int_type(bits, self.lanes()))
    }

    pub fn sign_extend(self, bits: u32) -> Self {
        self.cast(Opcode::SExt, self.k.int_type(bits, self.lanes()))
    }

    pub fn truncate(self, bits: u32) -> Self {
        self.cast(Opcode::Trunc, self.k.int_type(bits, self.lanes()))
    }

    pub fn to_float(self) -> Float<'k> {
        self.cast(Opcode::SIToFP, self.k.float_type(32, self.lanes()))
    }

    /// The same bits as floats.
    pub fn as_floats(self) -> Float<'k> {
        self.cast(Opcode::BitCast, self.k.float_type(self.bits(), self.lanes()))
    }

    /// The index of the lowest set bit.
    pub fn lowest_bit(self) -> Self {
        let index: Self =
            self.k.intrinsic("llvm.cttz", &[self.raw.get_type()], &[self.raw, self.k.int(1, 0).raw]);
        index.truncate(self.k.index_bits())
    }

    /// The index of the set bit that has `lower` set bits below it.
    pub fn nth_bit(self, lower: Self) -> Self {
        let k = self.k;
        k.fold(k.index(0)..lower, 1, &[self], |_, rest| vec![rest[0] & (rest[0] - 1)])[0].lowest_bit()
    }

    pub fn count_ones(self) -> Self {
        self.unary("llvm.ctpop")
    }

    pub fn div_ceil(self, divisor: impl Operand<'k, Integer>) -> Self {
        (self + divisor - 1) / divisor
    }
}

impl<'k> Float<'k> {
    /// `self * factor + addend`, rounded once.
    pub fn mul_add(self, factor: impl Operand<'k, Floating>, addend: impl Operand<'k, Floating>) -> Self {
        let (a, b) = self.pair(factor);
        let (a, c) = a.pair(addend);
        self.k.intrinsic("llvm.fma", &[a.raw.get_type()], &[a.raw, b.splat(a.lanes()).raw, c.raw])
    }

    pub fn abs(self) -> Self {
        self.unary("llvm.fabs")
    }

    pub fn sqrt(self) -> Self {
        self.unary("llvm.sqrt")
    }

    /// Rounds to the nearest integer, with ties to even.
    pub fn round(self) -> Self {
        self.unary("llvm.roundeven")
    }

    pub fn with_sign_of(self, other: Self) -> Self {
        self.k.intrinsic("llvm.copysign", &[self.raw.get_type()], &[self.raw, other.raw])
    }

    /// Converts to a float of another width, rounding to nearest.
    pub fn convert(self, bits: u32) -> Self {
        self.cast(
            if bits > self.bits() { Opcode::FPExt } else { Opcode::FPTrunc },
            self.k.float_type(bits, self.lanes()),
        )
    }

    /// Converts to a 32-bit integer. The value must be in range.
    pub fn to_int(self) -> Int<'k> {
        self.cast(Opcode::FPToSI, self.k.int_type(32, self.lanes()))
    }

    pub fn sum(self) -> Self {
        self.reduce(|a, b| a + b)
    }

    pub fn greatest(self) -> Self {
        self.reduce(Self::max)
    }
}

/// A kernel value, or a Rust number that takes the type of the other operand.
pub trait Operand<'k, K>: Copy {
    fn like(self, other: Value<'k, K>) -> Value<'k, K>;
}

impl<'k, K> Operand<'k, K> for Value<'k, K> {
    fn like(self, _: Self) -> Self {
        self
    }
}

impl<'k> Operand<'k, Floating> for f32 {
    fn like(self, other: Float<'k>) -> Float<'k> {
        other.k.float(self)
    }
}

impl<'k> Operand<'k, Integer> for usize {
    fn like(self, other: Int<'k>) -> Int<'k> {
        other.k.int(other.bits(), self as i64)
    }
}
