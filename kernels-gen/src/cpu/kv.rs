//! The paged KV cache: its layout, appending to it, and committing a path of a tree.
//!
//! A page holds, for each head, keys as `[dim][token]` and then values as `[token][dim]`. Both of
//! attention's products then run along vectors and sum nothing across lanes.

use eitri_ir::artifact::StateLayout;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::commit;
use eitri_ir::operands::kv_append::{CACHE, KEYS, VALUES};
use eitri_ir::step::PAGE_TOKENS;
use eitri_ir::{Extent, Format, Type};

use super::activations::each_block;
use super::frame::{Frame, by_parts, by_rows};
use super::{Checked, Stage};
use crate::emit::{Float, Int, Ptr};
use crate::rounding::{E4M3_OVER_F16, e4m3_as_f16, encode_e4m3, encode_f16};
use crate::shapes;
use crate::step::{SegmentView, StepView};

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
        StateLayout::Paged { page_bytes: self.heads * self.head_bytes() }
    }

    fn bits(self) -> u32 {
        self.format.element_bits() as u32
    }

    pub fn element_bytes(self) -> usize {
        self.bits() as usize / 8
    }

    /// One head's share of a page.
    pub fn head_bytes(self) -> usize {
        2 * PAGE_TOKENS * self.dim * self.element_bytes()
    }

    /// The room that [`Pages::as_halves`] needs.
    pub fn widened_bytes(self) -> usize {
        if self.format == Format::E4m3 { self.head_bytes() } else { 0 }
    }

    /// A head's keys or values as f16, divided by [`Pages::reduction`]. FP8 is widened once for all queries.
    pub fn as_halves<'k>(self, stored: Ptr<'k>, room: Ptr<'k>) -> Ptr<'k> {
        if self.format != Format::E4m3 {
            return stored;
        }
        stored.k.each_by(0..PAGE_TOKENS * self.dim, PAGE_TOKENS, |index| {
            (room + index * 2).store(e4m3_as_f16((stored + index).ints(8, PAGE_TOKENS)));
        });
        room
    }

    pub fn reduction(self) -> f32 {
        if self.format == Format::E4m3 { E4M3_OVER_F16 } else { 1.0 }
    }

    pub fn at<'k>(self, f: &Frame<'k>, arg: usize, segment: SegmentView<'k>) -> Cache<'k> {
        Cache { pages: self, pool: f.pointer(arg), step: f.step, segment }
    }
}

/// One sequence's view of a pool of pages.
#[derive(Clone, Copy)]
pub struct Cache<'k> {
    pages: Pages,
    pool: Ptr<'k>,
    step: StepView<'k>,
    pub segment: SegmentView<'k>,
}

impl<'k> Cache<'k> {
    pub fn page(self, head: Int<'k>, index: Int<'k>) -> HeadPage<'k> {
        let keys = self.pool + (self.segment.page(index) * self.pages.heads + head) * self.pages.head_bytes();
        HeadPage { pages: self.pages, keys }
    }

    pub fn entry(self, head: Int<'k>, kv_index: Int<'k>) -> Entry<'k> {
        self.page(head, kv_index / PAGE_TOKENS).entry(kv_index)
    }

    /// Where the step writes `row`.
    pub fn entry_of_row(self, head: Int<'k>, row: Int<'k>) -> Entry<'k> {
        self.entry(head, self.segment.kv_index(row))
    }

    /// Visits `row` of a tree and its ancestors: the KV index that each would have if the path were
    /// committed, and the entry where it lies now.
    pub fn each_ancestor(self, head: Int<'k>, row: Int<'k>, visit: impl FnOnce(Int<'k>, Entry<'k>)) {
        row.k.each_bit(self.step.lineage(row), |ancestor| {
            let kv_index = self.segment.first_kv_index + self.step.position(ancestor);
            visit(kv_index, self.entry_of_row(head, ancestor));
        });
    }
}

/// One head's share of a page.
#[derive(Clone, Copy)]
pub struct HeadPage<'k> {
    pub pages: Pages,
    pub keys: Ptr<'k>,
}

impl<'k> HeadPage<'k> {
    pub fn values(self) -> Ptr<'k> {
        self.keys + self.pages.head_bytes() / 2
    }

    pub fn entry(self, kv_index: Int<'k>) -> Entry<'k> {
        let offset = kv_index % PAGE_TOKENS * self.pages.element_bytes();
        Entry { pages: self.pages, key: self.keys + offset, value: self.values() + offset * self.pages.dim }
    }
}

/// The key and the value of one head in one KV index.
#[derive(Clone, Copy)]
pub struct Entry<'k> {
    pages: Pages,
    key: Ptr<'k>,
    value: Ptr<'k>,
}

impl<'k> Entry<'k> {
    /// `blocks` gives the block of the key and the block of the value that start at a column.
    pub fn write(self, blocks: impl FnOnce(Int<'k>) -> [Float<'k>; 2]) {
        let encode = if self.pages.format == Format::E4m3 { encode_e4m3 } else { encode_f16 };
        each_block(self.key.k, self.pages.dim, |column| {
            let [key, value] = blocks(column).map(encode);
            for lane in 0..BLOCK {
                self.key_at(column + lane).store(key.lane(lane));
            }
            self.value_at(column).store(value);
        });
    }

    pub fn copy_from(self, source: Self) {
        let k = self.key.k;
        let bits = self.pages.bits();
        k.each(0..self.pages.dim, |column| self.key_at(column).store(source.key_at(column).ints(bits, 1)));
        each_block(k, self.pages.dim, |column| {
            self.value_at(column).store(source.value_at(column).ints(bits, BLOCK))
        });
    }

    fn key_at(self, column: Int<'k>) -> Ptr<'k> {
        self.key + column * (PAGE_TOKENS * self.pages.element_bytes())
    }

    fn value_at(self, column: Int<'k>) -> Ptr<'k> {
        self.value + column * self.pages.element_bytes()
    }
}

pub fn append_stage(cache: &Type) -> Checked<Stage> {
    let pages = Pages::of(cache)?;
    Ok(Stage::new(by_rows(Extent::Rows), move |f| {
        let inputs = [f.input(KEYS), f.input(VALUES)];
        f.each_row(|row| {
            let cache = pages.at(f, CACHE, f.step.segment_of(row));
            f.k.each(0..pages.heads, |head| {
                let blocks = |column| inputs.map(|x| x.load(row, head * pages.dim + column));
                cache.entry_of_row(head, row).write(blocks);
            });
        });
    }))
}

/// Entries only move towards the front, in order, so none is overwritten before it is read.
pub fn commit_stage(cache: &Type) -> Checked<Stage> {
    let pages = Pages::of(cache)?;
    Ok(Stage::new(by_parts(pages.heads), move |f| {
        let head = f.part;
        f.each_tree(|tree| {
            let cache = pages.at(f, commit::STATE, tree);
            cache.each_ancestor(head, tree.accepted(), |kv_index, entry| {
                cache.entry(head, kv_index).copy_from(entry)
            });
        });
    }))
}
