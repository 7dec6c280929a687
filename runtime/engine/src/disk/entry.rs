//! One file of the disk cache. `docs/disk-cache.md` gives its layout, which is frozen.
//!
//! An entry is a *page* of 64 tokens, or a *tail*: fewer tokens with their page, and the state after them.
//! Each names the page before it, so entries form a tree, and conversations with one opening share its files.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Read, Write};

use bytemuck::{Pod, Zeroable};
use eitri_ir::step::PAGE_TOKENS;
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_64;

use crate::cache::Symbol;

const MAGIC: [u8; 8] = *b"EITRIKV\n";
/// Only an entry that has tokens of an image needs version 2. There the upper halves of the symbols follow the header.
const VERSION: u32 = 2;
const EXTENSION: &str = ".kv";
const IS_SHARED: u32 = 1;
/// The upper halves of the symbols of text.
const NO_IMAGE: [u32; PAGE_TOKENS] = [0; PAGE_TOKENS];
pub const HEADER_BYTES: usize = size_of::<Header>();

/// Stands for an artifact and all the tokens up to an entry's end. Clients choose the tokens, so the hash is one
/// for which they cannot make two prompts collide.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default, Pod, Zeroable)]
pub struct Key(pub [u8; 32]);

impl Key {
    /// The key of no tokens. With an MTP layer, a page holds that layer's part too.
    pub fn root(artifact_checksum: u64, has_mtp: bool) -> Self {
        Self(
            Sha256::new()
                .chain_update(artifact_checksum.to_le_bytes())
                .chain_update([has_mtp.into()])
                .finalize()
                .into(),
        )
    }

    /// A tail has fewer tokens than a page, so the two never have one key.
    pub fn followed_by(self, tokens: &[Symbol]) -> Self {
        let [lower, upper] = halves(tokens);
        let mut hash =
            Sha256::new().chain_update(self.0).chain_update(bytemuck::cast_slice(&lower[..tokens.len()]));
        if upper != NO_IMAGE {
            hash.update(bytemuck::bytes_of(&upper));
        }
        Self(hash.finalize().into())
    }

    pub fn file_name(self) -> String {
        let mut name = String::new();
        for byte in self.0 {
            _ = write!(name, "{byte:02x}");
        }
        name + EXTENSION
    }

    /// Any file that is not named so is not the cache's, and is left alone.
    pub fn of_file_name(name: &str) -> Option<Self> {
        let mut key = Self::default();
        for (index, byte) in key.0.iter_mut().enumerate() {
            *byte = u8::from_str_radix(name.get(2 * index..2 * index + 2)?, 16).ok()?;
        }
        (key.file_name() == name).then_some(key)
    }
}

/// The lower and the upper 32 bits of an entry's symbols, each filled up with zeros.
fn halves(tokens: &[Symbol]) -> [[u32; PAGE_TOKENS]; 2] {
    [0, u32::BITS].map(|shift| {
        std::array::from_fn(|index| tokens.get(index).map_or(0, |symbol| (symbol >> shift) as u32))
    })
}

/// What an entry is for.
#[derive(Clone, Default)]
pub struct Label {
    pub root: Key,
    pub parent: Key,
    pub tokens: Vec<Symbol>,
    /// Whether several conversations are expected to go on from it.
    pub is_shared: bool,
    /// About how many tokens of work it saves.
    pub worth: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    magic: [u8; 8],
    version: u32,
    flags: u32,
    root: Key,
    parent: Key,
    token_count: u32,
    worth: f32,
    tokens: [u32; PAGE_TOKENS],
    payload_bytes: u64,
    payload_checksum: u64,
    /// This covers all the fields before it.
    checksum: u64,
}

impl Header {
    fn sum(&self) -> u64 {
        xxh3_64(&bytemuck::bytes_of(self)[..HEADER_BYTES - size_of::<u64>()])
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("it is from a newer Eitri")]
    Newer,
    #[error("it is damaged")]
    Damaged,
    #[error(transparent)]
    Unreadable(#[from] io::Error),
}

impl Label {
    pub fn key(&self) -> Key {
        self.parent.followed_by(&self.tokens)
    }

    pub fn is_tail(&self) -> bool {
        self.tokens.len() < PAGE_TOKENS
    }

    fn has_an_image(&self) -> bool {
        halves(&self.tokens)[1] != NO_IMAGE
    }

    /// The bytes of its file that come before the payload.
    pub fn header_bytes(&self) -> usize {
        HEADER_BYTES + if self.has_an_image() { size_of_val(&NO_IMAGE) } else { 0 }
    }

    pub fn write(&self, payload: &[u8], out: &mut impl Write) -> io::Result<()> {
        let [lower, upper] = halves(&self.tokens);
        let mut header = Header {
            magic: MAGIC,
            version: if self.has_an_image() { VERSION } else { 1 },
            flags: if self.is_shared { IS_SHARED } else { 0 },
            root: self.root,
            parent: self.parent,
            token_count: self.tokens.len() as u32,
            worth: self.worth,
            tokens: lower,
            payload_bytes: payload.len() as u64,
            payload_checksum: xxh3_64(payload),
            checksum: 0,
        };
        header.checksum = header.sum();
        out.write_all(bytemuck::bytes_of(&header))?;
        if self.has_an_image() {
            out.write_all(bytemuck::bytes_of(&upper))?;
        }
        out.write_all(payload)
    }
}

/// A file whose header is sound, and is that of the key that it is named for.
pub struct Opened {
    pub label: Label,
    header: Header,
    file: File,
}

impl Opened {
    pub fn check(mut file: File, key: Key) -> Result<Self, Unusable> {
        let file_bytes = file.metadata()?.len();
        if file_bytes < HEADER_BYTES as u64 {
            return Err(Unusable::Damaged);
        }
        let mut header = Header::zeroed();
        file.read_exact(bytemuck::bytes_of_mut(&mut header))?;
        if header.magic == MAGIC && header.version > VERSION {
            return Err(Unusable::Newer);
        }
        let mut upper = NO_IMAGE;
        if header.version > 1 {
            file.read_exact(bytemuck::bytes_of_mut(&mut upper)).map_err(|_| Unusable::Damaged)?;
        }
        let lower = header.tokens.get(..header.token_count as usize).ok_or(Unusable::Damaged)?;
        let join = |(&lower, upper): (&u32, u32)| Symbol::from(upper) << u32::BITS | Symbol::from(lower);
        let tokens = lower.iter().zip(upper).map(join).collect();
        let Header { root, parent, worth, .. } = header;
        let label = Label { root, parent, tokens, is_shared: header.flags & IS_SHARED != 0, worth };
        if header.checksum != header.sum()
            || label.key() != key
            || header.payload_bytes != file_bytes - label.header_bytes() as u64
        {
            return Err(Unusable::Damaged);
        }
        Ok(Self { label, header, file })
    }

    pub fn payload(mut self) -> Result<Vec<u8>, Unusable> {
        let mut payload = vec![];
        self.file.read_to_end(&mut payload)?;
        if xxh3_64(&payload) == self.header.payload_checksum { Ok(payload) } else { Err(Unusable::Damaged) }
    }
}
