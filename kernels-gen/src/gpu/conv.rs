//! The depthwise causal convolution, which looks back along a row's ancestors.
//!
//! A slot holds the last `taps - 1` inputs, oldest first. The log holds a tree's inputs.

use eitri_ir::Type;
use eitri_ir::artifact::StateLayout;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::commit;
use eitri_ir::operands::conv::{FILTER, HISTORY, X};
use eitri_ir::step::MAX_TREE_ROWS;

use super::activations::Floats;
use super::frame::Frame;
use super::{Bucket, Stage};
use crate::emit::{Float, Int, Ptr};
use crate::step::SegmentView;
use crate::{Checked, shapes};

const MAX_TAPS: usize = 8;

#[derive(Clone, Copy)]
pub struct Window {
    pub channels: usize,
    taps: usize,
}

impl Window {
    pub fn of(ty: &Type) -> Checked<Self> {
        shapes::window(ty, MAX_TAPS).map(|(channels, taps)| Self { channels, taps })
    }

    pub fn layout(self) -> StateLayout {
        let row = self.channels * size_of::<f32>();
        StateLayout::Slotted { log_bytes: MAX_TREE_ROWS * row, slot_bytes: (self.taps - 1) * row }
    }

    /// The convolution of an op whose first arguments are the inputs, the filter and the history.
    pub fn of_op<'f, 'k>(self, f: &'f Frame<'k>, segment: SegmentView<'k>) -> Convolution<'f, 'k> {
        Convolution { f, segment, window: self, x: f.input(X).floats, history: HISTORY }
    }

    fn rows(self, base: Ptr<'_>) -> Floats<'_> {
        Floats { base, stride: self.channels * size_of::<f32>() }
    }
}

/// The convolution of one sequence's rows.
#[derive(Clone, Copy)]
pub struct Convolution<'f, 'k> {
    f: &'f Frame<'k>,
    segment: SegmentView<'k>,
    window: Window,
    x: Floats<'k>,
    history: usize,
}

impl<'k> Convolution<'_, 'k> {
    fn slot(self, slot: Int<'k>) -> Floats<'k> {
        self.window.rows(self.f.slot(self.history, self.window.layout(), slot))
    }

    /// A block of the input of `row` and of those before it, oldest first.
    fn inputs(self, row: Int<'k>, channel: Int<'k>, count: usize) -> Vec<Float<'k>> {
        let step = self.f.step;
        let committed = self.slot(self.segment.state_slot());
        // Committed inputs count as rows -1, -2 and so on.
        let before = |&row: &Int<'k>| Some(row.lt(0).select(row - 1, step.parent(row.max(0))));
        let input = |row: Int<'k>| {
            row.lt(0).select(committed.at(row + (self.window.taps - 1), channel), self.x.at(row, channel))
        };
        let rows: Vec<Int> = std::iter::successors(Some(row), before).take(count).collect();
        rows.into_iter().rev().map(|row| input(row).floats(BLOCK)).collect()
    }

    pub fn block(self, row: Int<'k>, channel: Int<'k>) -> Float<'k> {
        let k = self.f.k;
        let filter = self.window.rows(self.f.pointer(FILTER));
        let inputs = self.inputs(row, channel, self.window.taps).into_iter().enumerate();
        inputs
            .fold(k.zeros(BLOCK), |sum, (tap, input)| input.mul_add(filter.load(k.index(tap), channel), sum))
    }

    /// Stores a block of the history as it is after `row`.
    fn save(self, row: Int<'k>, channel: Int<'k>, slot: Int<'k>) {
        for (index, input) in self.inputs(row, channel, self.window.taps - 1).into_iter().enumerate() {
            self.slot(slot).at(row.k.index(index), channel).store(input);
        }
    }

    /// Once nothing needs a block of the old history, a chain takes its snapshots and advances it.
    pub fn advance(self, channel: Int<'k>) {
        let Self { f, segment, .. } = self;
        f.k.when(segment.is_chain(), || {
            segment.each_snapshot(|row, slot| self.save(row, channel, slot));
            self.save(segment.last_row(), channel, segment.state_slot());
        });
    }

    /// A tree leaves its inputs in the log.
    pub fn log(self, row: Int<'k>, channel: Int<'k>) {
        let log = self.window.rows(self.f.pointer(self.history));
        self.f.k.when(self.segment.is_tree(), || log.at(row, channel).store(self.x.load(row, channel)));
    }
}

pub fn stage(history: &Type, bucket: Bucket) -> Checked<Stage> {
    let window = Window::of(history)?;
    Ok(Stage::by_segments(window.channels / BLOCK, bucket, move |f, segment, item| {
        let convolution = window.of_op(f, segment);
        let channel = item * BLOCK;
        f.k.each(segment.rows(), |row| {
            f.output(0).store(row, channel, convolution.block(row, channel));
            convolution.log(row, channel);
        });
        convolution.advance(channel);
    }))
}

pub fn commit_stage(history: &Type, bucket: Bucket) -> Checked<Stage> {
    let window = Window::of(history)?;
    Ok(Stage::by_trees(window.channels / BLOCK, bucket, move |f, tree, item| {
        let log = window.rows(f.pointer(commit::STATE));
        let logged = Convolution { f, segment: tree, window, x: log, history: commit::STATE };
        logged.save(tree.accepted(), item * BLOCK, tree.state_slot());
    }))
}
