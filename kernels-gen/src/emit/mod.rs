//! A small typed builder over inkwell: values with operators, and structured control flow.
//!
//! It never sets fast-math flags, so LLVM keeps every floating-point operation as written. That
//! is what makes a row's result independent of how rows are tiled.

mod code_cache;
mod control;
mod machine;
mod memory;
mod operators;
mod value;

pub use code_cache::CODE_CACHE_VARIABLE;
use inkwell::builder::{Builder, BuilderError};
use inkwell::context::Context;
use inkwell::intrinsics::Intrinsic;
use inkwell::module::Module;
use inkwell::types::{BasicMetadataTypeEnum, BasicType, BasicTypeEnum, FunctionType, VectorType};
use inkwell::values::{BasicMetadataValueEnum, BasicValueEnum, FunctionValue};
pub use machine::Machine;
pub use memory::CACHE_LINE;
pub use value::{Float, Int, Integer, Operand, Ptr, Raw, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Indices have 64 bits, and accesses are aligned to one lane.
    Cpu,
    /// Indices have 32 bits, and accesses are aligned to their size, up to 16 bytes.
    Gpu,
}

/// Appends instructions to one kernel.
#[derive(Clone, Copy)]
pub struct Emitter<'k> {
    pub context: &'k Context,
    pub module: &'k Module<'k>,
    pub function: FunctionValue<'k>,
    builder: &'k Builder<'k>,
    pub dialect: Dialect,
}

/// A builder error means that the generator mixed up its types, which no input can cause.
fn built<T>(result: Result<T, BuilderError>) -> T {
    result.expect("the kernel generator emits well-typed instructions")
}

impl<'k> Emitter<'k> {
    fn wrap<K>(self, raw: impl Into<BasicValueEnum<'k>>) -> Value<'k, K> {
        Value::new(self, raw.into())
    }

    pub fn param<K>(self, index: u32) -> Value<'k, K> {
        self.wrap(self.function.get_nth_param(index).expect("the kernel has this parameter"))
    }

    fn index_bits(self) -> u32 {
        if self.dialect == Dialect::Gpu { 32 } else { 64 }
    }

    /// A constant index or size.
    pub fn index(self, value: usize) -> Int<'k> {
        self.int(self.index_bits(), value as i64)
    }

    pub fn int(self, bits: u32, value: i64) -> Int<'k> {
        self.wrap(self.int_type(bits, 1).into_int_type().const_int(value as u64, true))
    }

    pub fn truth(self, holds: bool) -> Int<'k> {
        self.int(1, holds.into())
    }

    pub fn float(self, value: f32) -> Float<'k> {
        self.wrap(self.context.f32_type().const_float(value.into()))
    }

    pub fn double(self, value: f64) -> Float<'k> {
        self.wrap(self.context.f64_type().const_float(value))
    }

    pub fn zeros(self, lanes: usize) -> Float<'k> {
        self.float(0.0).splat(lanes)
    }

    pub fn ints(self, bits: u32, values: impl IntoIterator<Item = i64>) -> Int<'k> {
        let lanes: Vec<Raw> = values.into_iter().map(|value| self.int(bits, value).raw).collect();
        self.wrap(VectorType::const_vector(&lanes))
    }

    pub fn floats(self, values: &[f32]) -> Float<'k> {
        let lanes: Vec<Raw> = values.iter().map(|&value| self.float(value).raw).collect();
        self.wrap(VectorType::const_vector(&lanes))
    }

    /// Returns a scalar type if `lanes` is 1, or else a vector type.
    pub fn int_type(self, bits: u32, lanes: usize) -> BasicTypeEnum<'k> {
        let scalar = match bits {
            1 => self.context.bool_type(),
            8 => self.context.i8_type(),
            16 => self.context.i16_type(),
            32 => self.context.i32_type(),
            64 => self.context.i64_type(),
            _ => panic!("kernels have no {bits}-bit integers"),
        };
        if lanes == 1 { scalar.into() } else { scalar.vec_type(lanes as u32).into() }
    }

    pub fn float_type(self, bits: u32, lanes: usize) -> BasicTypeEnum<'k> {
        let scalar = match bits {
            16 => self.context.f16_type(),
            32 => self.context.f32_type(),
            64 => self.context.f64_type(),
            _ => panic!("kernels have no {bits}-bit floats"),
        };
        if lanes == 1 { scalar.into() } else { scalar.vec_type(lanes as u32).into() }
    }

    /// Calls an LLVM intrinsic that returns a value. `overloads` are the types that it is generic in.
    pub fn intrinsic<K>(self, name: &str, overloads: &[BasicTypeEnum<'k>], args: &[Raw<'k>]) -> Value<'k, K> {
        self.wrap(self.effect(name, overloads, args).expect("this intrinsic returns a value"))
    }

    /// Calls an LLVM intrinsic for its effect.
    pub fn effect(self, name: &str, overloads: &[BasicTypeEnum<'k>], args: &[Raw<'k>]) -> Option<Raw<'k>> {
        let declared =
            Intrinsic::find(name).and_then(|intrinsic| intrinsic.get_declaration(self.module, overloads));
        let callee = declared.unwrap_or_else(|| panic!("LLVM has no intrinsic {name}"));
        built(self.builder.build_call(callee, &metadata(args), "")).try_as_basic_value().basic()
    }

    /// Runs inline assembly that has `outputs` 32-bit results. LLVM neither moves nor copies it.
    pub fn assembly(self, text: &str, constraints: &str, args: &[Raw<'k>], outputs: usize) -> Vec<Int<'k>> {
        let params: Vec<BasicMetadataTypeEnum> = args.iter().map(|arg| arg.get_type().into()).collect();
        let word = self.int_type(32, 1);
        let ty: FunctionType = match outputs {
            0 => self.context.void_type().fn_type(&params, false),
            1 => word.fn_type(&params, false),
            _ => self.context.struct_type(&vec![word; outputs], false).fn_type(&params, false),
        };
        let code =
            self.context.create_inline_asm(ty, text.into(), constraints.into(), true, false, None, false);
        let call = built(self.builder.build_indirect_call(ty, code, &metadata(args), ""));
        call.add_attribute(
            inkwell::attributes::AttributeLoc::Function,
            machine::flag(self.context, "convergent"),
        );
        match call.try_as_basic_value().basic() {
            Some(Raw::StructValue(all)) => (0..outputs as u32)
                .map(|index| self.wrap(built(self.builder.build_extract_value(all, index, ""))))
                .collect(),
            one => one.into_iter().map(|raw| self.wrap(raw)).collect(),
        }
    }
}

fn metadata<'k>(args: &[Raw<'k>]) -> Vec<BasicMetadataValueEnum<'k>> {
    args.iter().map(|&arg| arg.into()).collect()
}
