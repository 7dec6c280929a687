//! A block's shared memory.

use std::fmt;
use std::ops::Range;

use super::copy_bytes;
use super::history::{Access, History};
use crate::arch::RESERVED_SHARED_BYTES;
use crate::fault::{Checked, require};
use crate::order::{Order, Stamp};

const CHUNK: usize = 16;
const PAGE_CHUNKS: usize = 64;

/// Sixteen bytes have one history, until something accesses only some of them.
#[derive(Clone)]
enum Chunk {
    Whole(History),
    Split(Box<[History]>),
}

impl Chunk {
    /// The histories of exactly these bytes.
    #[inline(always)]
    fn parts(&mut self, bytes: Range<usize>, order: &Order) -> &mut [History] {
        if bytes.len() == CHUNK {
            return self.all();
        }
        let part_bytes = 1 << (bytes.start | bytes.end).trailing_zeros();
        if CHUNK > part_bytes * self.all().len() {
            self.split(CHUNK / part_bytes, order);
        }
        let all = self.all();
        let count = all.len();
        &mut all[bytes.start * count / CHUNK..bytes.end * count / CHUNK]
    }

    fn split(&mut self, count: usize, order: &Order) {
        let old = self.all();
        let mut parts = Vec::with_capacity(count);
        for history in old.iter() {
            for _ in 0..count / old.len() {
                parts.push(history.pruned(order));
            }
        }
        *self = Self::Split(parts.into());
    }

    #[inline(always)]
    fn all(&mut self) -> &mut [History] {
        match self {
            Self::Whole(history) => std::slice::from_mut(history),
            Self::Split(parts) => parts,
        }
    }
}

#[derive(Clone, Copy)]
struct Place(usize);

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shared memory at offset {}", self.0)
    }
}

pub struct Shared {
    bytes: Vec<u8>,
    /// Pages of chunks, each made when it is first touched.
    pages: Vec<Option<Box<[Chunk; PAGE_CHUNKS]>>>,
}

impl Shared {
    pub fn new(len: usize) -> Self {
        Self { bytes: vec![0; len], pages: vec![None; len.div_ceil(CHUNK * PAGE_CHUNKS)] }
    }

    #[inline]
    fn range(&self, address: u64, len: usize) -> Checked<Range<usize>> {
        let offset = address.wrapping_sub(RESERVED_SHARED_BYTES as u64);
        let size = self.bytes.len();
        let fits = offset.checked_add(len as u64).is_some_and(|end| end <= size as u64);
        require!(
            fits,
            OutOfBounds,
            "{len} bytes at offset {} of the block's {size} bytes of shared memory",
            offset as i64
        );
        Ok(offset as usize..offset as usize + len)
    }

    #[inline]
    pub fn read(&mut self, access: &Access, address: u64, len: usize) -> Checked<&[u8]> {
        let range = self.range(address, len)?;
        for (index, within) in pieces(range.clone()) {
            let place = Place(index * CHUNK + within.start);
            for history in chunk(&mut self.pages, index).parts(within, access.order).iter_mut() {
                history.read(access, place)?;
            }
        }
        Ok(&self.bytes[range])
    }

    #[inline]
    pub fn write(&mut self, access: &Access, address: u64, data: &[u8]) -> Checked<()> {
        let range = self.range(address, data.len())?;
        // Compilers have several threads store the same value to one place, which is harmless.
        let repeats =
            |earlier: Stamp| earlier.agent == access.stamp.agent && self.bytes[range.clone()] == *data;
        for (index, within) in pieces(range.clone()) {
            let chunk = chunk(&mut self.pages, index);
            let place = Place(index * CHUNK + within.start);
            for history in chunk.parts(within.clone(), access.order).iter_mut() {
                history.write(access, place, repeats)?;
            }
            if let (Chunk::Split(parts), CHUNK) = (&*chunk, within.len()) {
                *chunk = Chunk::Whole(parts[0].clone());
            }
        }
        copy_bytes(&mut self.bytes[range], data);
        Ok(())
    }

    pub fn write_strongly(&mut self, access: &Access, address: u64, data: &[u8]) -> Checked<()> {
        let range = self.range(address, data.len())?;
        for (index, within) in pieces(range.clone()) {
            let place = Place(index * CHUNK + within.start);
            for history in chunk(&mut self.pages, index).parts(within, access.order).iter_mut() {
                history.write_strongly(access, place)?;
            }
        }
        copy_bytes(&mut self.bytes[range], data);
        Ok(())
    }

    /// The bytes as they are, for state that the hardware keeps there.
    pub fn peek(&self, address: u64, len: usize) -> Checked<&[u8]> {
        self.range(address, len).map(|range| &self.bytes[range])
    }
}

#[inline(always)]
fn chunk(pages: &mut [Option<Box<[Chunk; PAGE_CHUNKS]>>], index: usize) -> &mut Chunk {
    #[cold]
    fn untouched() -> Box<[Chunk; PAGE_CHUNKS]> {
        Box::new(std::array::from_fn(|_| Chunk::Whole(History::default())))
    }
    &mut pages[index / PAGE_CHUNKS].get_or_insert_with(untouched)[index % PAGE_CHUNKS]
}

/// Each chunk that `range` touches, with its bytes there.
#[inline]
fn pieces(range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (range.start / CHUNK..range.end.div_ceil(CHUNK)).map(move |index| {
        (index, range.start.saturating_sub(index * CHUNK)..(range.end - index * CHUNK).min(CHUNK))
    })
}
