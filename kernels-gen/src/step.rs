//! The step's descriptor, as kernels read it.

use std::mem::offset_of;
use std::ops::Range;

use eitri_ir::image::{Coordinates, GROUP_PATCHES, GROUP_SIDE};
use eitri_ir::step::{Descriptor, MAX_TREE_ROWS, Segment, Snapshot};
use eitri_ir::visits::Visit;
use eitri_ir::{Extent, Rope};

use crate::emit::{Int, Ptr};

/// The rows of all sequences in the step.
#[derive(Clone, Copy)]
pub struct StepView<'k> {
    descriptor: Ptr<'k>,
}

impl<'k> StepView<'k> {
    pub fn read(descriptor: Ptr<'k>) -> Self {
        Self { descriptor }
    }

    pub fn start(self) -> Ptr<'k> {
        self.descriptor
    }

    pub fn count(self, extent: Extent) -> Int<'k> {
        match extent {
            Extent::Rows => (self.descriptor + offset_of!(Descriptor, row_count)).index(),
            Extent::Picked => (self.descriptor + offset_of!(Descriptor, picked_count)).index(),
            Extent::Groups => self.count(Extent::Rows) / GROUP_PATCHES,
        }
    }

    pub fn segment_count(self) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, segment_count)).index()
    }

    /// The number of the segment that `row` is in.
    pub fn segment_index(self, row: Int<'k>) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, segment_of_row)).words(row.min(MAX_TREE_ROWS - 1)).index()
    }

    pub fn segment(self, index: Int<'k>) -> SegmentView<'k> {
        let descriptor = self.descriptor;
        let first = descriptor + (descriptor + offset_of!(Descriptor, segments)).ints(64, 1);
        let stride = (descriptor + offset_of!(Descriptor, segment_stride)).index();
        SegmentView::read(descriptor, first + index * stride)
    }

    pub fn segment_of(self, row: Int<'k>) -> SegmentView<'k> {
        self.segment(self.segment_index(row))
    }

    pub fn token(self, row: Int<'k>) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, tokens)).words(row).index()
    }

    pub fn position(self, row: Int<'k>) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, positions)).words(row).index()
    }

    fn coordinates(self, row: Int<'k>) -> Ptr<'k> {
        let first = self.descriptor + (self.descriptor + offset_of!(Descriptor, coordinates)).index();
        first + row * size_of::<Coordinates>()
    }

    /// The time, the height and the width that `rope` turns a row by.
    pub fn axes(self, row: Int<'k>, rope: Rope) -> [Int<'k>; 3] {
        if rope.axes.is_none() {
            return [self.position(row); 3];
        }
        std::array::from_fn(|axis| {
            (self.coordinates(row) + offset_of!(Coordinates, axes)).words(axis).index()
        })
    }

    pub fn is_image(self, row: Int<'k>) -> Int<'k> {
        (self.coordinates(row) + offset_of!(Coordinates, is_image)).index().ne(0)
    }

    /// The height and the width, in tokens, of the image that is being encoded.
    pub fn image_size(self) -> [Int<'k>; 2] {
        [offset_of!(Descriptor, image_height), offset_of!(Descriptor, image_width)]
            .map(|field| (self.descriptor + field).index())
    }

    /// How many patches lie above one of that image, and how many to its left.
    pub fn place_of(self, patch: Int<'k>) -> [Int<'k>; 2] {
        let [_, width] = self.image_size();
        let group = patch / GROUP_PATCHES;
        let within = patch % GROUP_PATCHES;
        [group / width * GROUP_SIDE + within / GROUP_SIDE, group % width * GROUP_SIDE + within % GROUP_SIDE]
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

    /// The half of the log that this step writes.
    pub fn log_half(self) -> Int<'k> {
        (self.descriptor + offset_of!(Descriptor, log_half)).index()
    }

    /// The row at `depth` on the path to `row` of a tree.
    pub fn ancestor(self, row: Int<'k>, depth: Int<'k>) -> Int<'k> {
        self.lineage(row).nth_bit(depth)
    }
}

/// One stop of a recurrent kernel.
#[derive(Clone, Copy)]
pub struct VisitView<'k> {
    pub applied: Int<'k>,
    pub replayed: Int<'k>,
    flags: Int<'k>,
    taken: Taken<'k>,
}

#[derive(Clone, Copy)]
enum Taken<'k> {
    OneRow(Int<'k>),
    InBytes(Int<'k>),
}

impl<'k> VisitView<'k> {
    pub fn of_record(words: Int<'k>) -> Self {
        let half_word = |offset: usize| words.as_ints(16).lane(offset / size_of::<u16>()).zero_extend(32);
        Self {
            applied: half_word(offset_of!(Visit, applied)),
            replayed: words.as_ints(64).lane(offset_of!(Visit, replayed) / size_of::<u64>()),
            flags: half_word(offset_of!(Visit, flags)),
            taken: Taken::InBytes(words.lane(offset_of!(Visit, taken) / size_of::<u32>())),
        }
    }

    pub fn has(self, flag: u16) -> Int<'k> {
        (self.flags & usize::from(flag)).ne(0)
    }

    /// Whether it has just these flags.
    pub fn has_only(self, flags: u16) -> Int<'k> {
        self.flags.eq(usize::from(flags))
    }

    /// The `index`-th of the rows that it takes.
    pub fn taken(self, index: Int<'k>) -> Int<'k> {
        match self.taken {
            Taken::OneRow(row) => row,
            Taken::InBytes(rows) => rows >> (index * 8) & 0xff,
        }
    }
}

/// One sequence's rows, and where its state lies. What is seldom needed is loaded at each use, to save registers.
#[derive(Clone, Copy)]
pub struct SegmentView<'k> {
    pub first_row: Int<'k>,
    pub row_count: Int<'k>,
    pub first_kv_index: Int<'k>,
    pub next_kv_index: Int<'k>,
    page_table: Ptr<'k>,
    descriptor: Ptr<'k>,
    segment: Ptr<'k>,
}

impl<'k> SegmentView<'k> {
    fn read(descriptor: Ptr<'k>, segment: Ptr<'k>) -> Self {
        let field = |offset: usize| (segment + offset).index();
        Self {
            first_row: field(offset_of!(Segment, first_row)),
            row_count: field(offset_of!(Segment, row_count)),
            first_kv_index: field(offset_of!(Segment, first_kv_index)),
            next_kv_index: field(offset_of!(Segment, next_kv_index)),
            page_table: descriptor + (segment + offset_of!(Segment, page_table)).ints(64, 1),
            descriptor,
            segment,
        }
    }

    /// This segment if `condition` holds, and otherwise `other`.
    pub fn or_else(self, condition: Int<'k>, other: Self) -> Self {
        Self::read(self.descriptor, condition.select(self.segment, other.segment))
    }

    pub fn rows(self) -> Range<Int<'k>> {
        self.first_row..self.first_row + self.row_count
    }

    pub fn last_row(self) -> Int<'k> {
        self.rows().end - 1
    }

    pub fn is_tree(self) -> Int<'k> {
        (self.segment + offset_of!(Segment, is_tree)).index().ne(0)
    }

    pub fn is_chain(self) -> Int<'k> {
        self.is_tree().eq(0)
    }

    pub fn state_slot(self) -> Int<'k> {
        (self.segment + offset_of!(Segment, state_slot)).index()
    }

    /// The slot that has the state before the step.
    pub fn source_slot(self) -> Int<'k> {
        (self.segment + offset_of!(Segment, source_slot)).index()
    }

    /// The last row of the path that `commit` applies.
    pub fn accepted(self) -> Int<'k> {
        (self.segment + offset_of!(Segment, accepted)).index()
    }

    /// A bit for each row of the step before that the state still lacks.
    pub fn pending(self) -> Int<'k> {
        (self.segment + offset_of!(Segment, pending)).ints(64, 1)
    }

    /// Its own among the descriptor's visits.
    pub fn visits(self) -> Range<Int<'k>> {
        let first = (self.segment + offset_of!(Segment, first_visit)).index();
        first..first + (self.segment + offset_of!(Segment, visit_count)).index()
    }

    /// The words of a visit's record.
    pub fn visit_record(self, index: Int<'k>) -> Int<'k> {
        let visit = self.descriptor + offset_of!(Descriptor, visits) + index * size_of::<Visit>();
        visit.ints(32, size_of::<Visit>() / size_of::<u32>())
    }

    /// A long chain has no visits in the descriptor. Each applies one row, and takes the next.
    pub fn visit_of_chain(self, index: Int<'k>) -> VisitView<'k> {
        let flag = |holds: Int<'k>, flag: u16| holds.select(index.k.index(flag.into()), 0);
        VisitView {
            applied: self.first_row + index - 1,
            replayed: index.k.int(64, 0),
            flags: flag(index.gt(0), Visit::APPLIES) | flag(index.lt(self.row_count), Visit::TAKES),
            taken: Taken::OneRow(self.first_row + index),
        }
    }

    /// Where the step writes the key and the value of `row`.
    pub fn kv_index(self, row: Int<'k>) -> Int<'k> {
        self.next_kv_index + (row - self.first_row)
    }

    pub fn snapshot_count(self) -> Int<'k> {
        (self.segment + offset_of!(Segment, snapshot_count)).index()
    }

    /// Visits the row and the state slot of each snapshot.
    pub fn each_snapshot(self, visit: impl FnOnce(Int<'k>, Int<'k>)) {
        let k = self.segment.k;
        k.each(k.index(0)..self.snapshot_count(), |index| {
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
