//! What a running task can see: its arguments, its share of the grid, and the step.

use std::mem::offset_of;
use std::ops::Range;

use eitri_ir::Extent;
use eitri_ir::artifact::{Grid, StateLayout};
use eitri_ir::step::{Descriptor, MAX_ROWS, Segment};
use inkwell::AddressSpace;
use inkwell::context::Context;
use inkwell::types::FunctionType;

use super::Isa;
use super::activations::Rows;
use crate::Signature;
use crate::emit::{Emitter, Int, Ptr};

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
    args: Ptr<'k>,
    signature: Signature,
}

impl<'k> Frame<'k> {
    pub fn function_type(context: &Context) -> FunctionType<'_> {
        let pointer = context.ptr_type(AddressSpace::default()).into();
        context.void_type().fn_type(&[pointer, pointer, pointer, context.i64_type().into()], false)
    }

    pub fn enter(k: Emitter<'k>, isa: Isa, signature: &Signature, grid: Grid) -> Self {
        let (step, task): (StepView, Int) = (StepView::read(k.param(1)), k.param(3));
        let first = task / grid.tasks_per_tile * grid.tile_rows;
        let rows = first..(first + grid.tile_rows).min(step.count(grid.extent));
        let part = task % grid.tasks_per_tile;
        Self { k, isa, step, scratch: k.param(2), rows, part, args: k.param(0), signature: signature.clone() }
    }

    pub fn each_row(&self, body: impl FnOnce(Int<'k>)) {
        self.k.each(self.rows.clone(), body);
    }

    pub fn pointer(&self, arg: usize) -> Ptr<'k> {
        (self.args + arg * size_of::<u64>()).pointer()
    }

    pub fn input(&self, index: usize) -> Rows<'k> {
        Rows::new(self.pointer(index), &self.signature.inputs[index], None)
    }

    /// Activations among the results come before states, so `index` counts both alike.
    pub fn output(&self, index: usize) -> Rows<'k> {
        let (ty, inputs) = (&self.signature.outputs[index], self.signature.inputs.len());
        let tensor_scale = ty.format().has_tensor_scale().then(|| self.pointer(inputs - 1).floats(1));
        Rows::new(self.pointer(inputs + index), ty, tensor_scale)
    }

    pub fn temporary(&self) -> Ptr<'k> {
        let activations = self.signature.outputs.iter().filter(|ty| !ty.is_state()).count();
        self.pointer(self.signature.inputs.len() + activations)
    }

    /// The log of a slotted state, and this sequence's copy of the state.
    pub fn slotted(&self, arg: usize, layout: StateLayout) -> (Ptr<'k>, Ptr<'k>) {
        let StateLayout::Slotted { log_bytes, slot_bytes } = layout else {
            unreachable!("pages have no slots")
        };
        let log = self.pointer(arg);
        (log, log + log_bytes + self.step.state_slot * slot_bytes)
    }
}

/// The step's descriptor and its one segment.
#[derive(Clone, Copy)]
pub struct StepView<'k> {
    pub is_tree: Int<'k>,
    pub first_kv_slot: Int<'k>,
    pub next_kv_slot: Int<'k>,
    state_slot: Int<'k>,
    page_table: Ptr<'k>,
    descriptor: Ptr<'k>,
}

impl<'k> StepView<'k> {
    fn read(descriptor: Ptr<'k>) -> Self {
        let segment = descriptor + (descriptor + offset_of!(Descriptor, segments)).ints(64, 1);
        Self {
            is_tree: (segment + offset_of!(Segment, is_tree)).index().ne(0),
            first_kv_slot: (segment + offset_of!(Segment, first_kv_slot)).index(),
            next_kv_slot: (segment + offset_of!(Segment, next_kv_slot)).index(),
            state_slot: (segment + offset_of!(Segment, state_slot)).index(),
            page_table: descriptor + (segment + offset_of!(Segment, page_table)).ints(64, 1),
            descriptor,
        }
    }

    fn count(self, extent: Extent) -> Int<'k> {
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

    /// Where the sequence's `index`-th page lies in the pool.
    pub fn page(self, index: Int<'k>) -> Int<'k> {
        self.page_table.words(index).index()
    }
}
