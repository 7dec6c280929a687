//! The step's descriptor, as kernels read it.

use std::mem::offset_of;

use eitri_ir::Extent;
use eitri_ir::step::{Descriptor, Segment, Snapshot};

use crate::emit::{Int, Ptr};

/// The step's descriptor and its one segment.
#[derive(Clone, Copy)]
pub struct StepView<'k> {
    pub is_tree: Int<'k>,
    pub first_kv_index: Int<'k>,
    pub next_kv_index: Int<'k>,
    pub state_slot: Int<'k>,
    snapshot_count: Int<'k>,
    page_table: Ptr<'k>,
    segment: Ptr<'k>,
    descriptor: Ptr<'k>,
}

impl<'k> StepView<'k> {
    pub fn read(descriptor: Ptr<'k>) -> Self {
        let segment = descriptor + (descriptor + offset_of!(Descriptor, segments)).ints(64, 1);
        Self {
            is_tree: (segment + offset_of!(Segment, is_tree)).index().ne(0),
            first_kv_index: (segment + offset_of!(Segment, first_kv_index)).index(),
            next_kv_index: (segment + offset_of!(Segment, next_kv_index)).index(),
            state_slot: (segment + offset_of!(Segment, state_slot)).index(),
            snapshot_count: (segment + offset_of!(Segment, snapshot_count)).index(),
            segment,
            page_table: descriptor + (segment + offset_of!(Segment, page_table)).ints(64, 1),
            descriptor,
        }
    }

    pub fn count(self, extent: Extent) -> Int<'k> {
        let field = match extent {
            Extent::Rows => offset_of!(Descriptor, row_count),
            Extent::Picked => offset_of!(Descriptor, picked_count),
        };
        (self.descriptor + field).index()
    }

    pub fn is_chain(self) -> Int<'k> {
        self.is_tree.eq(0)
    }

    pub fn accepted(self) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, accepted)).index()
    }

    pub fn token(self, row: Int<'k>) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, tokens)).words(row).index()
    }

    pub fn position(self, row: Int<'k>) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, positions)).words(row).index()
    }

    pub fn parent(self, row: Int<'k>) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, parents)).words(row).index()
    }

    /// The row that is `index`-th among those that ask for logits.
    pub fn picked(self, index: Int<'k>) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, picked)).words(index).index()
    }

    /// A bit for `row` of a tree and for each of its ancestors.
    pub fn lineage(self, row: Int<'k>) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, lineages) + row * size_of::<u64>()).ints(64, 1)
    }

    /// A bit for each ancestor of `row` of a tree.
    pub fn ancestors(self, row: Int<'k>) -> Int<'k> {
        self.lineage(row) ^ (row.k.int(64, 1) << row.zero_extend(64))
    }

    /// The row at `depth` on the path to `row` of a tree.
    pub fn ancestor(self, row: Int<'k>, depth: Int<'k>) -> Int<'k> {
        let k = row.k;
        k.fold(k.index(0)..depth, 1, &[self.lineage(row)], |_, rest| vec![rest[0] & (rest[0] - 1)])[0]
            .lowest_bit()
    }

    /// Visits the row and the state slot of each snapshot.
    pub fn each_snapshot(self, visit: impl FnOnce(Int<'k>, Int<'k>)) {
        let k = self.segment.k;
        k.each(k.index(0)..self.snapshot_count, |index| {
            let snapshot = self.segment + offset_of!(Segment, snapshots) + index * size_of::<Snapshot>();
            visit(
                (snapshot + offset_of!(Snapshot, row)).index(),
                (snapshot + offset_of!(Snapshot, slot)).index(),
            );
        });
    }

    /// Where the sequence's `index`-th page lies in the pool.
    pub fn page(self, index: Int<'k>) -> Int<'k> {
        self.page_table.words(index).index()
    }
}
