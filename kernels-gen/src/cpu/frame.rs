//! What a running task can see: its arguments, its share of the grid, and the step.

use std::ops::Range;

use eitri_ir::Extent;
use eitri_ir::Signature;
use eitri_ir::artifact::{Grid, StateLayout};
use inkwell::AddressSpace;
use inkwell::context::Context;
use inkwell::types::FunctionType;

use super::activations::{Grouping, Rows, STASH_BYTES};
use super::{Isa, MAX_ROWS};
use crate::emit::{Emitter, Int, Ptr};
use crate::step::{SegmentView, StepView};

/// A grid for work that is light, and the same for each row.
pub fn by_rows(extent: Extent) -> Grid {
    Grid { extent, tile_rows: 16, tasks_per_tile: 1 }
}

/// A grid whose tasks each visit all rows in order.
pub fn by_parts(parts: usize) -> Grid {
    Grid { extent: Extent::Rows, tile_rows: MAX_ROWS, tasks_per_tile: parts }
}

pub struct Frame<'k> {
    pub k: Emitter<'k>,
    pub isa: Isa,
    pub step: StepView<'k>,
    pub scratch: Ptr<'k>,
    /// The rows of this task's tile.
    pub rows: Range<Int<'k>>,
    /// Which of the tile's tasks this is.
    pub part: Int<'k>,
    grouping: Grouping<'k>,
    args: Ptr<'k>,
    signature: Signature,
}

impl<'k> Frame<'k> {
    pub fn function_type(context: &Context) -> FunctionType<'_> {
        let pointer = context.ptr_type(AddressSpace::default()).into();
        context.void_type().fn_type(&[pointer, pointer, pointer, context.i64_type().into()], false)
    }

    pub fn enter(k: Emitter<'k>, isa: Isa, signature: &Signature, grid: Grid) -> Self {
        let step: StepView = StepView::read(k.param(1));
        let task: Int = k.param(3);
        let first = task / grid.tasks_per_tile * grid.tile_rows;
        let rows = first..(first + grid.tile_rows).min(step.count(grid.extent));
        let part = task % grid.tasks_per_tile;
        let grouping = Grouping { isa, stash: k.param(2) };
        let scratch = grouping.stash + STASH_BYTES;
        Self { k, isa, step, scratch, rows, part, grouping, args: k.param(0), signature: signature.clone() }
    }

    pub fn each_row(&self, body: impl FnOnce(Int<'k>)) {
        self.k.each(self.rows.clone(), body);
    }

    /// Visits each segment that has rows in the tile, with those rows.
    pub fn each_segment(&self, body: impl FnOnce(SegmentView<'k>, Range<Int<'k>>)) {
        let [first, last] = [self.rows.start, self.rows.end - 1].map(|row| self.step.segment_index(row));
        self.k.each(first..last + 1, |index| {
            let segment = self.step.segment(index);
            let Range { start, end } = segment.rows();
            body(segment, start.max(self.rows.start)..end.min(self.rows.end));
        });
    }

    /// Visits the segments that `commit` applies to. A chain has committed itself.
    pub fn each_tree(&self, body: impl FnOnce(SegmentView<'k>)) {
        self.each_segment(|segment, _| self.k.when(segment.is_tree(), || body(segment)));
    }

    pub fn pointer(&self, arg: usize) -> Ptr<'k> {
        (self.args + arg * size_of::<u64>()).pointer()
    }

    pub fn input(&self, index: usize) -> Rows<'k> {
        Rows::new(self.pointer(index), &self.signature.inputs[index], None).with_grouping(self.grouping)
    }

    /// Activations among the results come before states, so `index` counts both alike.
    pub fn output(&self, index: usize) -> Rows<'k> {
        let ty = &self.signature.outputs[index];
        let inputs = self.signature.inputs.len();
        let tensor_scale = ty.format().has_tensor_scale().then(|| self.pointer(inputs - 1).floats(1));
        Rows::new(self.pointer(inputs + index), ty, tensor_scale).with_grouping(self.grouping)
    }

    pub fn temporary(&self) -> Ptr<'k> {
        self.pointer(self.signature.inputs.len() + self.signature.activation_results())
    }

    /// One copy of a slotted state. The state's log lies at its argument.
    pub fn slot(&self, arg: usize, layout: StateLayout, slot: Int<'k>) -> Ptr<'k> {
        let StateLayout::Slotted { log_bytes, slot_bytes } = layout else {
            unreachable!("pages have no slots")
        };
        self.pointer(arg) + log_bytes + slot * slot_bytes
    }
}
