//! Pointer arithmetic, loads and stores.

use std::ops::Add;

use inkwell::AddressSpace;
use inkwell::types::BasicTypeEnum;
use inkwell::values::{BasicValue, InstructionOpcode as Opcode};

use super::value::Integer;
use super::{Dialect, Float, Int, Operand, Ptr, Value, built};

/// A CPU's cache line has this many bytes.
pub const CACHE_LINE: usize = 64;

impl<'k, T: Operand<'k, Integer>> Add<T> for Ptr<'k> {
    type Output = Self;

    fn add(self, bytes: T) -> Self {
        let k = self.k;
        let base = self.raw.into_pointer_value();
        let bytes = bytes.like(k.index(0)).raw.into_int_value();
        // SAFETY: inkwell's concern is indexing outside an aggregate type; one index over bytes has none.
        k.wrap(built(unsafe { k.builder.build_gep(k.context.i8_type(), base, &[bytes], "") }))
    }
}

impl<'k> Ptr<'k> {
    /// The address `count` 32-bit words further on.
    pub fn words(self, count: impl Operand<'k, Integer>) -> Self {
        self + count.like(self.k.index(0)) * 4
    }

    /// Returns the address of the `index`-th item of `bytes` bytes. The offset is computed in 64 bits, since
    /// it may not fit an index.
    pub fn nth(self, index: Int<'k>, bytes: usize) -> Self {
        self + index.zero_extend(64) * bytes
    }

    pub fn floats(self, lanes: usize) -> Float<'k> {
        self.load(self.k.float_type(32, lanes))
    }

    pub fn ints(self, bits: u32, lanes: usize) -> Int<'k> {
        self.load(self.k.int_type(bits, lanes))
    }

    /// Loads a 32-bit integer as an index.
    pub fn index(self) -> Int<'k> {
        self.ints(32, 1).sign_extend(self.k.index_bits())
    }

    pub fn pointer(self) -> Self {
        self.load(self.k.context.ptr_type(AddressSpace::default()).into())
    }

    pub fn store<K>(self, value: Value<'k, K>) {
        let store = built(self.k.builder.build_store(self.raw.into_pointer_value(), value.raw));
        store.set_alignment(alignment(value)).expect("a store has an alignment");
    }

    /// Copies `count` 32-bit words, a multiple of 16, from `source`.
    pub fn copy_words(self, source: Self, count: usize) {
        self.k.each_by(0..count, 16, |word| self.words(word).store(source.words(word).ints(32, 16)));
    }

    /// The address as a 64-bit integer.
    pub fn address(self) -> Int<'k> {
        self.cast(Opcode::PtrToInt, self.k.int_type(64, 1))
    }

    /// Starts to bring these bytes into a CPU's cache. It never faults.
    pub fn prefetch(self, bytes: usize) {
        let [read, nearest, data] = [0, 3, 1].map(|flag| self.k.int(32, flag).raw);
        for line in (0..bytes).step_by(CACHE_LINE).map(|offset| (self + offset).raw) {
            self.k.effect("llvm.prefetch", &[line.get_type()], &[line, read, nearest, data]);
        }
    }

    fn load<K>(self, ty: BasicTypeEnum<'k>) -> Value<'k, K> {
        let value: Value<K> =
            self.k.wrap(built(self.k.builder.build_load(ty, self.raw.into_pointer_value(), "")));
        let load = value.raw.as_instruction_value().expect("a load is an instruction");
        load.set_alignment(alignment(value)).expect("a load has an alignment");
        value
    }
}

fn alignment<K>(value: Value<'_, K>) -> u32 {
    let lanes = if value.k.dialect == Dialect::Gpu { value.lanes() as u32 } else { 1 };
    (lanes * value.bits() / 8).min(16)
}

impl<'k> super::Emitter<'k> {
    /// A reference to memory in `address_space` that the launch provides.
    pub fn external_memory(self, name: &str, address_space: u16, alignment: u32) -> Ptr<'k> {
        let global =
            self.module.add_global(self.context.i8_type().array_type(0), Some(address_space.into()), name);
        global.set_alignment(alignment);
        self.wrap(global.as_pointer_value())
    }
}
