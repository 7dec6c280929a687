//! Modules, their functions, and the checks on a launch.

use std::collections::HashMap;
use std::ffi::c_char;
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute_enum::*;
use cudarc::driver::sys::CUjit_option_enum::*;
use cudarc::driver::sys::cudaError_enum::*;

use super::host::{Buffer, In};
use super::work::Work;
use super::{Driver, Handle, Status, Table, ensure, explain};
use crate::arch::{DEFAULT_SHARED_BYTES, MAX_BLOCK_THREADS};
use crate::machine::Limit;
use crate::{FaultKind, Kernel, Launch, LoadError};

struct Module {
    functions: HashMap<String, Handle>,
    variables: HashMap<String, (u64, usize)>,
}

struct Function {
    kernel: Arc<Kernel>,
    max_dynamic_shared_bytes: usize,
}

#[derive(Default)]
pub struct Modules {
    modules: Table<Module>,
    functions: Table<Function>,
}

/// What the launch functions have in common.
pub struct Config {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub is_cooperative: bool,
}

/// Where a program wants to be told why its PTX was refused.
pub struct ErrorLog {
    buffer: Buffer,
    room: usize,
}

impl ErrorLog {
    pub fn among(options: &[u32], values: &[usize]) -> Option<Self> {
        let value = |name: u32| Some(values[options.iter().position(|&option| option == name)?]);
        Some(Self {
            buffer: Buffer::at(value(CU_JIT_ERROR_LOG_BUFFER as u32)?),
            room: value(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES as u32)?.checked_sub(1)?,
        })
    }

    fn write(&self, text: &str) {
        _ = self.buffer.write(&[&text.as_bytes()[..text.len().min(self.room)], &[0]].concat());
    }
}

impl Driver {
    pub fn load_image(&mut self, image: In<c_char>, log: Option<ErrorLog>) -> Status<Handle> {
        let text = match self.cubins.ptx_of(image) {
            Some(ptx) => ptx.into(),
            None => image.text()?,
        };
        self.load_module(&text, log)
    }

    pub fn load_module(&mut self, image: &str, log: Option<ErrorLog>) -> Status<Handle> {
        // An unknown cubin cannot be run. A program that has PTX too is expected to fall back on it.
        ensure(!image.starts_with("\x7fELF"), CUDA_ERROR_NO_BINARY_FOR_GPU)?;
        let loaded = self.gpu.load(image);
        if let (Err(error), Some(log)) = (&loaded, log) {
            log.write(&error.to_string());
        }
        let module = loaded.map_err(|error| match error {
            LoadError::TooNew(..) => explain(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, error),
            LoadError::Variable(_) => explain(CUDA_ERROR_OUT_OF_MEMORY, error),
            _ => explain(CUDA_ERROR_INVALID_PTX, error),
        })?;
        let mut register = |kernel: Arc<Kernel>| {
            self.modules.functions.insert(Function {
                max_dynamic_shared_bytes: DEFAULT_SHARED_BYTES - kernel.static_shared_bytes,
                kernel,
            })
        };
        let functions = module.kernels.into_iter().map(|(name, kernel)| (name, register(kernel))).collect();
        Ok(self.modules.modules.insert(Module { functions, variables: module.variables }))
    }

    pub fn unload_module(&mut self, module: Handle) -> Status {
        self.synchronise_all()?;
        let Module { functions, variables } = self.modules.modules.remove(module)?;
        for (address, _) in variables.into_values() {
            self.gpu.memory.free(address);
        }
        for function in functions.into_values() {
            self.modules.functions.remove(function)?;
        }
        Ok(())
    }

    pub fn function(&mut self, module: Handle, name: &str) -> Status<Handle> {
        self.modules.modules.get(module)?.functions.get(name).copied().ok_or(CUDA_ERROR_NOT_FOUND)
    }

    pub fn variable(&mut self, module: Handle, name: &str) -> Status<(u64, usize)> {
        self.modules.modules.get(module)?.variables.get(name).copied().ok_or(CUDA_ERROR_NOT_FOUND)
    }

    /// Only ptxas knows how many registers a kernel takes, so that reads 0.
    pub fn function_attribute(&mut self, function: Handle, attribute: u32) -> Status<i32> {
        let Function { kernel, max_dynamic_shared_bytes } = self.modules.functions.get(function)?;
        let required = kernel
            .required_block
            .map(|block| block.iter().fold(1, |all: usize, &side| all.saturating_mul(side as usize)));
        let known = [
            (
                CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                required.or(kernel.max_threads).unwrap_or(MAX_BLOCK_THREADS),
            ),
            (CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel.static_shared_bytes),
            (CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, kernel.local_bytes),
            (CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, *max_dynamic_shared_bytes),
            (CU_FUNC_ATTRIBUTE_BINARY_VERSION, self.gpu.arch.sm as usize),
        ];
        ensure(attribute < CU_FUNC_ATTRIBUTE_MAX as u32, CUDA_ERROR_INVALID_VALUE)?;
        Ok(known.into_iter().find(|&(name, _)| name as u32 == attribute).map_or(0, |(_, value)| value as i32))
    }

    pub fn set_function_attribute(&mut self, function: Handle, attribute: u32, value: i32) -> Status {
        let function = self.modules.functions.get(function)?;
        if attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as u32 {
            return ensure(
                attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT as u32,
                CUDA_ERROR_INVALID_VALUE,
            );
        }
        let Kernel { name, static_shared_bytes, .. } = &*function.kernel;
        let arch = self.gpu.arch;
        let limit = arch.shared_bytes_per_block() - static_shared_bytes;
        let refusal = || {
            explain(
                CUDA_ERROR_INVALID_VALUE,
                format!(
                    "kernel `{name}` asks for {value} bytes of dynamic shared memory, and {arch} has {limit}"
                ),
            )
        };
        function.max_dynamic_shared_bytes =
            usize::try_from(value).ok().filter(|&bytes| bytes <= limit).ok_or_else(refusal)?;
        Ok(())
    }

    pub fn occupancy(&mut self, function: Handle, threads: i32, shared_bytes: usize) -> Status<i32> {
        let threads = usize::try_from(threads).map_err(|_| CUDA_ERROR_INVALID_VALUE)?;
        Ok(self.gpu.occupancy(&self.modules.functions.get(function)?.kernel, threads, shared_bytes) as i32)
    }

    /// The parameters are copied now.
    pub fn launch(&mut self, function: Handle, config: Config, params: In<Buffer>) -> Status {
        let Config { grid, block, shared_bytes, stream, is_cooperative } = config;
        let Function { kernel, max_dynamic_shared_bytes: allowed } = self.modules.functions.get(function)?;
        let values =
            kernel.params.iter().enumerate().map(|(index, range)| params.get(index)?.read(range.len()));
        let params = kernel
            .pack_params(&values.collect::<Status<Vec<_>>>()?)
            .map_err(|reason| explain(CUDA_ERROR_INVALID_VALUE, reason))?;
        let launch = Launch {
            kernel: kernel.clone(),
            grid,
            block,
            dynamic_shared_bytes: shared_bytes as usize,
            params,
            is_cooperative,
        };

        let opt_in = || {
            format!(
                "it asks for {shared_bytes} bytes of dynamic shared memory; cuFuncSetAttribute has allowed {allowed}"
            )
        };
        let checked = self.gpu.check(&launch).and_then(|()| {
            if launch.dynamic_shared_bytes <= *allowed { Ok(()) } else { Err(Limit::Shape(opt_in())) }
        });
        checked.map_err(|limit| {
            let code = match limit {
                Limit::Shape(_) => CUDA_ERROR_INVALID_VALUE,
                Limit::Registers(_) => CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
                Limit::Residency { .. } => CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
            };
            explain(code, launch.kernel.fault(FaultKind::BeyondLimits, None, None, limit.to_string()))
        })?;
        self.streams.submit(stream, Work::Launch(launch))
    }
}
