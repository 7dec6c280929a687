//! The artifact: one file that holds everything a runner needs.
//!
//! | Bytes | Content |
//! |---|---|
//! | 8 | `EITRI\r\n\x1a` |
//! | 4 + 4 | format version; zero |
//! | 8 | length of the file |
//! | 8 | XXH3-64 of all that follows |
//! | | blobs, each aligned to 64 bytes |
//! | | the manifest, as JSON |
//! | 8 | offset of the manifest |

mod manifest;
mod mapped;
mod partial;
mod read;
mod references;
mod wire;
mod write;

use bytemuck::{Pod, Zeroable};
pub use manifest::*;
pub use mapped::{MappedFile, Overwritten};
pub use partial::Partial;
pub use read::{Artifact, ArtifactError, GGUF_ADVICE};
pub use write::ArtifactWriter;

/// The newest format version that this Eitri reads. It reads every earlier one too.
pub const FORMAT_VERSION: u32 = 6;
/// The alignment of every blob and buffer: a cache line, and the widest vector.
pub const ALIGNMENT: usize = 64;
const MAGIC: [u8; 8] = *b"EITRI\r\n\x1a";

const _: () = assert!(cfg!(target_endian = "little"), "artifacts are little-endian");

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    magic: [u8; 8],
    version: u32,
    reserved: u32,
    length: u64,
    checksum: u64,
}

const HEADER_BYTES: usize = size_of::<Header>();
