//! Takes one kernel through LLVM to machine code or PTX.

use std::mem::ManuallyDrop;
use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::context::Context;
use inkwell::passes::PassBuilderOptions;
use inkwell::support::get_llvm_version;
use inkwell::targets::{
    CodeModel, FileType, InitializationConfig, RelocMode, Target, TargetMachineOptions, TargetTriple,
};
use inkwell::types::FunctionType;

use super::code_cache::cached;
use super::{Dialect, Emitter, built};
use crate::KernelError;

/// Kernels arrive vectorised, unrolled and in SSA form, so they need only tidying.
const CPU_PASSES: &str = "function(early-cse<memssa>,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(loop-rotate,licm),instcombine<no-verify-fixpoint>,simplifycfg,adce)";
/// Vectors are split into their lanes. Hoisting is left to ptxas, which knows the registers.
const GPU_PASSES: &str =
    "function(scalarizer,early-cse<memssa>,instcombine<no-verify-fixpoint>,simplifycfg,adce)";

pub struct Machine<'a> {
    pub triple: &'a str,
    pub cpu: &'a str,
    pub features: &'a str,
    pub attributes: &'a [(&'a str, &'a str)],
    pub calling_convention: u32,
    pub output: FileType,
    pub dialect: Dialect,
}

pub(super) fn flag(context: &Context, name: &str) -> Attribute {
    context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), 0)
}

impl Machine<'_> {
    /// Compiles a module that holds the one function that `body` writes.
    pub fn compile(
        &self,
        name: &str,
        ty: impl FnOnce(&Context) -> FunctionType<'_>,
        body: impl for<'k> FnOnce(Emitter<'k>),
    ) -> Result<Vec<u8>, KernelError> {
        static INITIALISE: Once = Once::new();
        INITIALISE.call_once(|| {
            Target::initialize_x86(&InitializationConfig::default());
            Target::initialize_aarch64(&InitializationConfig::default());
            Target::initialize_nvptx(&InitializationConfig::default());
        });
        let triple = TargetTriple::create(self.triple);
        let target = Target::from_triple(&triple).map_err(KernelError::backend)?;
        let (abi, passes) = match self.dialect {
            Dialect::Cpu => ("", CPU_PASSES),
            // This ABI gives pointers to shared memory 32 bits.
            Dialect::Gpu => ("shortptr", GPU_PASSES),
        };
        let options = TargetMachineOptions::new()
            .set_cpu(self.cpu)
            .set_features(self.features)
            .set_abi(abi)
            .set_level(OptimizationLevel::Aggressive)
            .set_reloc_mode(RelocMode::PIC)
            .set_code_model(CodeModel::Small);
        let machine = target
            .create_target_machine_from_options(&triple, options)
            .ok_or_else(|| KernelError::backend(format!("LLVM cannot target {}", self.cpu)))?;

        let context = Context::create();
        // The context frees its modules. Having no destructor lets values borrow the module for
        // as long as they borrow the context, so that one lifetime serves both.
        let module = ManuallyDrop::new(context.create_module(name));
        module.set_triple(&triple);
        module.set_data_layout(&machine.get_target_data().get_data_layout());
        let function = module.add_function(name, ty(&context), None);
        function.set_call_conventions(self.calling_convention);
        function.add_attribute(AttributeLoc::Function, flag(&context, "nounwind"));
        for (key, value) in self.attributes {
            function.add_attribute(AttributeLoc::Function, context.create_string_attribute(key, value));
        }

        let builder = context.create_builder();
        builder.position_at_end(context.append_basic_block(function, "entry"));
        body(Emitter {
            context: &context,
            module: &module,
            function,
            builder: &builder,
            dialect: self.dialect,
        });
        built(builder.build_return(None));

        let input = || {
            let settings =
                format!("{:?} {} {} {abi} {passes}\n", get_llvm_version(), self.cpu, self.features);
            [settings.as_bytes(), module.write_bitcode_to_memory().as_slice()].concat()
        };
        cached(input, || {
            module.verify().map_err(KernelError::backend)?;
            module
                .run_passes(passes, &machine, PassBuilderOptions::create())
                .map_err(KernelError::backend)?;
            let code = machine.write_to_memory_buffer(&module, self.output).map_err(KernelError::backend)?;
            Ok(code.as_slice().to_vec())
        })
    }
}
