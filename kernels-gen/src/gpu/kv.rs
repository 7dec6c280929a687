//! The paged KV cache: its layout, appending to it, and committing a path of a tree.
//!
//! A page holds, for each head and then each KV index, an entry: the key and then the value.

use eitri_ir::artifact::StateLayout;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::commit;
use eitri_ir::operands::kv_append::{CACHE, KEYS, VALUES};
use eitri_ir::step::PAGE_TOKENS;
use eitri_ir::{Format, Type};

use super::frame::Frame;
use super::ptx::{self, Half, VECTOR_BYTES};
use super::{Bucket, Stage};
use crate::emit::{Float, Int, Ptr};
use crate::{Checked, shapes};

#[derive(Clone, Copy)]
pub struct Pages {
    pub format: Format,
    pub heads: usize,
    pub dim: usize,
}

impl Pages {
    pub fn of(ty: &Type) -> Checked<Self> {
        shapes::cache(ty).map(|(format, heads, dim)| Self { format, heads, dim })
    }

    pub fn layout(self) -> StateLayout {
        StateLayout::Paged { page_bytes: self.heads * PAGE_TOKENS * self.entry_bytes() }
    }

    pub fn entry_bytes(self) -> usize {
        self.format.element_bytes(2 * self.dim)
    }

    /// One head's entry in one of the sequence's KV indices, in the pool at argument `arg`.
    pub fn entry<'k>(self, f: &Frame<'k>, arg: usize, head: Int<'k>, kv_index: Int<'k>) -> Ptr<'k> {
        f.pointer(arg).nth(self.entry_number(f, head, kv_index), self.entry_bytes())
    }

    pub fn entry_number<'k>(self, f: &Frame<'k>, head: Int<'k>, kv_index: Int<'k>) -> Int<'k> {
        (f.step.page(kv_index / PAGE_TOKENS) * self.heads + head) * PAGE_TOKENS + kv_index % PAGE_TOKENS
    }

    /// Rounds and stores a block of an entry, whose value's columns follow its key's.
    pub fn write<'k>(self, f: &Frame<'k>, entry: Ptr<'k>, column: Int<'k>, block: Float<'k>) {
        let codes = match self.format {
            Format::E4m3 => ptx::pack_e4m3(f.bucket.gpu, block),
            _ => Half::F16.pack_all(block),
        };
        (entry + column * self.format.element_bytes(1)).store(codes);
    }
}

pub fn append_stage(cache: &Type, bucket: Bucket) -> Checked<Stage> {
    let pages = Pages::of(cache)?;
    let blocks = pages.heads * pages.dim / BLOCK;
    Ok(Stage::of_items(bucket.max_rows * blocks, move |f| {
        f.each_item(f.rows * blocks, |item| {
            let row = item / blocks;
            let column = item % blocks * BLOCK;
            let entry = pages.entry(f, CACHE, column / pages.dim, f.step.next_kv_index + row);
            for (input, start) in [(KEYS, 0), (VALUES, pages.dim)] {
                pages.write(f, entry, column % pages.dim + start, f.input(input).load(row, column));
            }
        });
    }))
}

/// Entries only move towards the front, in order, so none is overwritten before it is read.
pub fn commit_stage(cache: &Type) -> Checked<Stage> {
    let pages = Pages::of(cache)?;
    let vectors = pages.entry_bytes() / VECTOR_BYTES;
    Ok(Stage::of_items(pages.heads * vectors, move |f| {
        f.each_item(pages.heads * vectors, |item| {
            let vector = |kv_index| {
                pages.entry(f, commit::STATE, item / vectors, kv_index) + item % vectors * VECTOR_BYTES
            };
            f.k.each_bit(f.step.lineage(f.step.accepted()), |row| {
                let from = f.step.next_kv_index + row;
                let to = f.step.first_kv_index + f.step.position(row);
                f.k.when(from.ne(to), || vector(to).store(vector(from).ints(32, VECTOR_BYTES / 4)));
            });
        });
    }))
}
