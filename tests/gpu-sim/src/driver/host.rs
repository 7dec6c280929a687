//! The program's memory. All that the driver reads or writes there goes through these types.
//!
//! Only the C caller can make one, and the CUDA API obliges it to pass pointers that are null or
//! valid for the access that each function documents. That is the ground for every `unsafe` here.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use cudarc::driver::sys::cudaError_enum::*;

use super::{Status, ensure, explain};

/// Where a call puts a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(self, value: T) -> Status {
        ensure(!self.0.is_null(), CUDA_ERROR_INVALID_VALUE)?;
        // SAFETY: the caller gave room for one `T`.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    pub fn address(&self) -> usize {
        self.0.addr()
    }
}

/// An array that a call reads.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn get(self, index: usize) -> Status<T> {
        ensure(!self.is_null(), CUDA_ERROR_INVALID_VALUE)?;
        // SAFETY: callers stay within the length that the API gives this array.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    pub fn first(self, count: usize) -> Status<Vec<T>> {
        (0..count).map(|index| self.get(index)).collect()
    }
}

impl In<c_char> {
    pub fn text(self) -> Status<String> {
        ensure(!self.is_null(), CUDA_ERROR_INVALID_VALUE)?;
        // SAFETY: the API's strings end in a zero.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into())
    }
}

/// The host's side of a copy, which the caller keeps valid until the copy has been waited for.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Buffer(usize);

impl Buffer {
    /// A pointer that came in an array of integers.
    pub fn at(address: usize) -> Self {
        Self(address)
    }

    pub fn check(self) -> Status {
        ensure(self.0 != 0, CUDA_ERROR_INVALID_VALUE)
    }

    pub fn read(self, len: usize) -> Status<Vec<u8>> {
        self.check()?;
        // SAFETY: the caller gave `len` readable bytes.
        Ok(unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.0), len) }.to_vec())
    }

    /// Reads through the kernel, which reports memory that is gone instead of ending the process.
    pub fn read_if_mapped(self, len: usize) -> Status<Vec<u8>> {
        let mut bytes = vec![0; len];
        let read =
            File::open("/proc/self/mem").and_then(|memory| memory.read_exact_at(&mut bytes, self.0 as u64));
        let reason = "the pageable source of an asynchronous copy was freed before the copy was waited for";
        read.map(|()| bytes).map_err(|_| explain(CUDA_ERROR_ILLEGAL_ADDRESS, reason))
    }

    /// Where a GPU shares the host's page tables, a copy from a mapped file can crawl or hang.
    pub fn refuse_mapped_file(self) -> Status {
        let maps = fs::read_to_string("/proc/self/maps").map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)?;
        let file_at_source = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
            range.contains(&self.0).then_some(line[line.find('/')?..].to_string())
        };
        match maps.lines().find_map(file_at_source) {
            Some(file) => Err(explain(
                CUDA_ERROR_INVALID_VALUE,
                format!("an asynchronous copy reads the mapped file {file}; copy it to pinned memory first"),
            )),
            None => Ok(()),
        }
    }

    pub fn write(self, bytes: &[u8]) -> Status {
        self.check()?;
        // SAFETY: the caller gave room for as many bytes as it asked for.
        unsafe {
            std::ptr::copy_nonoverlapping(
                bytes.as_ptr(),
                std::ptr::with_exposed_provenance_mut(self.0),
                bytes.len(),
            )
        };
        Ok(())
    }
}

#[derive(Clone, Copy)]
#[repr(align(4096))]
struct Page(#[expect(dead_code, reason = "only the program touches it")] [u8; 4096]);

/// Page-locked allocations by address. Copies to and from them are truly asynchronous.
#[derive(Default)]
pub struct Pinned(BTreeMap<usize, Vec<Page>>);

impl Pinned {
    pub fn allocate(&mut self, bytes: usize) -> Status<usize> {
        let count = bytes.div_ceil(size_of::<Page>()).max(1);
        let mut pages = vec![];
        pages.try_reserve_exact(count).map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?;
        pages.resize(count, Page([0xff; _]));
        let address = pages.as_mut_ptr().expose_provenance();
        self.0.insert(address, pages);
        Ok(address)
    }

    pub fn free(&mut self, address: usize) -> Status {
        self.0.remove(&address).map(drop).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    pub fn holds(&self, buffer: Buffer) -> bool {
        self.0
            .range(..=buffer.0)
            .next_back()
            .is_some_and(|(start, pages)| buffer.0 - start < size_of_val(&pages[..]))
    }
}
