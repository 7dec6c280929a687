//! Cubins whose PTX is known. The simulator cannot run machine code, so it runs that PTX instead.
//!
//! This tries a program's way of loading cubins. It says nothing about the code that ptxas made.

use std::ffi::c_char;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::host::In;
use crate::Arch;

/// In the ELF header of CUDA 13's cubins, this byte of `e_flags` holds the number of the architecture.
const SM_OFFSET: usize = 0x31;

struct Cubin {
    bytes: Vec<u8>,
    ptx: String,
}

#[derive(Default)]
pub struct Cubins(Vec<Cubin>);

impl Cubins {
    /// Reads each cubin of a folder that is for `arch`, with the PTX that it was made of.
    pub fn read(folder: &Path, arch: Arch) -> io::Result<Self> {
        let mut cubins = vec![];
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.extension() != Some("cubin".as_ref()) {
                continue;
            }
            let bytes = fs::read(&path)?;
            if bytes.get(SM_OFFSET).is_some_and(|&sm| u32::from(sm) == arch.sm) {
                cubins.push(Cubin { bytes, ptx: fs::read_to_string(source_of(&path))? });
            }
        }
        Ok(Self(cubins))
    }

    /// The API gives no length for an image. Comparing stops at the first difference, and the ELF
    /// headers of two cubins of different lengths differ, so it stays within the image.
    pub fn ptx_of(&self, image: In<c_char>) -> Option<&str> {
        let is_image = |cubin: &&Cubin| {
            cubin.bytes.iter().enumerate().all(|(index, &byte)| image.get(index) == Ok(byte as c_char))
        };
        self.0.iter().find(is_image).map(|cubin| cubin.ptx.as_str())
    }
}

/// `NAME.ptx` is the source of `NAME.cubin`, and also of `NAME.sm_90.cubin`.
fn source_of(cubin: &Path) -> PathBuf {
    let stem = cubin.with_extension("");
    match stem.extension() {
        Some(architecture) if architecture.as_encoded_bytes().starts_with(b"sm_") => {
            stem.with_extension("ptx")
        }
        _ => cubin.with_extension("ptx"),
    }
}
