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
use crate::step::SegmentView;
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

    /// Which of the pool's entries one head has in one of a sequence's KV indices.
    pub fn entry_number<'k>(self, segment: SegmentView<'k>, head: Int<'k>, kv_index: Int<'k>) -> Int<'k> {
        (segment.page(kv_index / PAGE_TOKENS) * self.heads + head) * PAGE_TOKENS + kv_index % PAGE_TOKENS
    }

    /// Where the step writes one head's entry for `row`, in the pool at argument `arg`.
    pub fn entry_of_row<'k>(self, f: &Frame<'k>, arg: usize, head: Int<'k>, row: Int<'k>) -> Ptr<'k> {
        let segment = f.step.segment_of(row);
        f.pointer(arg).nth(self.entry_number(segment, head, segment.kv_index(row)), self.entry_bytes())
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
            let entry = pages.entry_of_row(f, CACHE, column / pages.dim, row);
            for (input, start) in [(KEYS, 0), (VALUES, pages.dim)] {
                pages.write(f, entry, column % pages.dim + start, f.input(input).load(row, column));
            }
        });
    }))
}

/// Entries only move towards the front, in order, so none is overwritten before it is read.
pub fn commit_stage(cache: &Type, bucket: Bucket) -> Checked<Stage> {
    let pages = Pages::of(cache)?;
    let vectors = pages.entry_bytes() / VECTOR_BYTES;
    Ok(Stage::by_trees(pages.heads * vectors, bucket, move |f, tree, item| {
        let vector = |kv_index| {
            let entry = pages.entry_number(tree, item / vectors, kv_index);
            f.pointer(commit::STATE).nth(entry, pages.entry_bytes()) + item % vectors * VECTOR_BYTES
        };
        f.k.each_bit(f.step.lineage(tree.accepted()), |row| {
            let from = tree.kv_index(row);
            let to = tree.first_kv_index + f.step.position(row);
            f.k.when(from.ne(to), || vector(to).store(vector(from).ints(32, VECTOR_BYTES / 4)));
        });
    }))
}
