//! Maps generated code and calls it. An artifact is trusted like any other program.

use std::io;

use eitri_ir::artifact::{ALIGNMENT, Artifact, Schedule};
use memmap2::{Mmap, MmapMut, MmapRaw};

/// An address that kernels may use. Rust code never reads through it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Address(pub usize);

/// Zeroed memory that kernels write. Pages take up room only once they are touched.
pub struct Memory(MmapRaw);

impl Memory {
    pub fn zeroed(bytes: usize) -> io::Result<Self> {
        Ok(Self(MmapMut::map_anon(bytes.max(1))?.into()))
    }

    pub fn address(&self, offset: usize) -> Address {
        Address(self.0.as_mut_ptr().expose_provenance() + offset)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the map is ours and initialised. Kernels write it only during a launch, for which
        // its owner is borrowed mutably.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and this borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr(), self.0.len()) }
    }
}

type KernelFn = unsafe extern "C" fn(args: *const Address, step: Address, scratch: Address, task: usize);

pub struct Kernels {
    code: Mmap,
    entries: Vec<usize>,
    /// Each thread has scratch memory of its own.
    scratch: Vec<Memory>,
}

impl Kernels {
    pub fn load(artifact: &Artifact, threads: usize) -> io::Result<Self> {
        let kernels = &artifact.manifest.kernels;
        let mut bytes = vec![];
        let mut entries = vec![];
        for kernel in kernels {
            bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
            entries.push(bytes.len() + kernel.entry_offset);
            bytes.extend(artifact.bytes(kernel.code));
        }
        let mut code = MmapMut::map_anon(bytes.len().max(1))?;
        code[..bytes.len()].copy_from_slice(&bytes);
        #[cfg(target_arch = "aarch64")]
        flush_to_instruction_cache(&code);
        let scratch_bytes = kernels.iter().fold(0, |most, kernel| match kernel.schedule {
            Schedule::Cpu { scratch_bytes, .. } => scratch_bytes.max(most),
            Schedule::Gpu { .. } => most,
        });
        let scratch = (0..threads).map(|_| Memory::zeroed(scratch_bytes)).collect::<io::Result<_>>()?;
        Ok(Self { code: code.make_exec()?, entries, scratch })
    }

    /// Runs one task of a kernel.
    ///
    /// # Safety
    /// The CPU must have the artifact's features. `args` must be those of a launch of this kernel,
    /// over live memory that Rust does not borrow, and `step` a descriptor that fits that memory.
    /// No two running tasks may have the same `thread` or `task`.
    pub unsafe fn call(&self, kernel: usize, args: &[Address], step: Address, thread: usize, task: usize) {
        // SAFETY: the compiler put a function of this type at the entry; the caller vouches for the rest.
        unsafe {
            let function =
                std::mem::transmute::<*const u8, KernelFn>(self.code[self.entries[kernel]..].as_ptr());
            function(args.as_ptr(), step, self.scratch[thread].address(0), task);
        }
    }
}

/// On aarch64, fetching an instruction does not see what was just stored there.
#[cfg(target_arch = "aarch64")]
fn flush_to_instruction_cache(code: &[u8]) {
    unsafe extern "C" {
        fn __clear_cache(start: *const u8, end: *const u8);
    }
    // SAFETY: the C runtime has this function, which changes no memory, and the range is mapped.
    unsafe { __clear_cache(code.as_ptr_range().start, code.as_ptr_range().end) }
}
