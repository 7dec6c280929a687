//! The depthwise causal convolution, which looks back along a row's ancestors.
//!
//! A slot holds the last `taps - 1` inputs, oldest first. The log holds a tree's inputs.

use eitri_ir::Type;
use eitri_ir::artifact::StateLayout;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::commit;
use eitri_ir::operands::conv::{FILTER, HISTORY, X};
use eitri_ir::step::MAX_TREE_ROWS;

use super::activations::{Rows, each_block, row_bytes};
use super::frame::{Frame, by_parts};
use super::{Checked, Stage, even_part};
use crate::emit::{Float, Int, Ptr};
use crate::shapes;
use crate::step::{SegmentView, StepView};

const MAX_TAPS: usize = 16;
const TASK_CHANNELS: usize = 512;

#[derive(Clone, Copy)]
pub struct Window {
    channels: usize,
    taps: usize,
}

impl Window {
    pub fn of(ty: &Type) -> Checked<Self> {
        shapes::window(ty, MAX_TAPS).map(|(channels, taps)| Self { channels, taps })
    }

    pub fn layout(self) -> StateLayout {
        let row = row_bytes(&Type::rows(self.channels));
        StateLayout::Slotted { log_bytes: MAX_TREE_ROWS * row, slot_bytes: (self.taps - 1) * row }
    }

    pub fn at<'k>(self, f: &Frame<'k>, arg: usize, segment: SegmentView<'k>) -> History<'k> {
        let slot = f.slot(arg, self.layout(), segment.state_slot());
        let [log, committed] = [f.pointer(arg), slot].map(|base| Rows::of_width(base, self.channels));
        History { window: self, step: f.step, segment, arg, log, committed }
    }

    fn task_channels(self) -> usize {
        even_part(self.channels, TASK_CHANNELS)
    }
}

/// One sequence's view of the state.
#[derive(Clone, Copy)]
pub struct History<'k> {
    window: Window,
    step: StepView<'k>,
    segment: SegmentView<'k>,
    arg: usize,
    log: Rows<'k>,
    committed: Rows<'k>,
}

impl<'k> History<'k> {
    /// The input of `row` and those before it, newest first, one for each tap.
    fn inputs(self, x: Rows<'k>, row: Int<'k>) -> Vec<Ptr<'k>> {
        // Committed inputs count as rows -1, -2 and so on.
        let before = |&row: &Int<'k>| Some(row.lt(0).select(row - 1, self.step.parent(row.max(0))));
        let input =
            |row: Int<'k>| row.lt(0).select(self.committed.at(row + (self.window.taps - 1), 0), x.at(row, 0));
        std::iter::successors(Some(row), before).take(self.window.taps).map(input).collect()
    }

    /// Convolves `len` channels from `first`, giving `put` each row, offset and block. A chain
    /// then advances the history, and a tree leaves its inputs in the log.
    pub fn convolve(
        self,
        f: &Frame<'k>,
        (x, filter): (Rows<'k>, Ptr<'k>),
        (first, len): (Int<'k>, usize),
        put: impl FnOnce(Int<'k>, Int<'k>, Float<'k>),
    ) {
        let k = f.k;
        let segment = self.segment;
        k.each(segment.rows(), |row| {
            let inputs = self.inputs(x, row);
            each_block(k, len, |offset| {
                let channel = first + offset;
                x.prefetch(row, channel);
                let sum = inputs.iter().rev().enumerate().fold(k.zeros(BLOCK), |sum, (tap, input)| {
                    let weight = filter.words(channel + tap * self.window.channels).floats(BLOCK);
                    input.words(channel).floats(BLOCK).mul_add(weight, sum)
                });
                put(row, offset, sum);
            });
            k.when(segment.is_tree(), || self.log.at(row, first).copy_words(x.at(row, first), len));
        });
        segment.each_snapshot(|row, slot| {
            let snapshot = Rows::of_width(f.slot(self.arg, self.window.layout(), slot), self.window.channels);
            self.save(x, row, (first, len), snapshot);
        });
        k.when(segment.is_chain(), || self.save(x, segment.last_row(), (first, len), self.committed));
    }

    /// Stores some channels' history as it is after row `last`.
    fn save(self, x: Rows<'k>, last: Int<'k>, (first, len): (Int<'k>, usize), to: Rows<'k>) {
        // The oldest input goes first, so that each committed input is read before it is overwritten.
        for (index, input) in self.inputs(x, last).into_iter().take(self.window.taps - 1).rev().enumerate() {
            to.at(last.k.index(index), first).copy_words(input.words(first), len);
        }
    }
}

pub fn stage(history: &Type) -> Checked<Stage> {
    let window = Window::of(history)?;
    let len = window.task_channels();
    Ok(Stage::new(by_parts(window.channels / len), move |f| {
        let first = f.part * len;
        let out = f.output(0);
        let put = |row, offset, block| out.store(row, first + offset, block);
        f.each_segment(|segment, _| {
            window.at(f, HISTORY, segment).convolve(f, (f.input(X), f.pointer(FILTER)), (first, len), put);
        });
    }))
}

pub fn commit_stage(history: &Type) -> Checked<Stage> {
    let window = Window::of(history)?;
    let len = window.task_channels();
    Ok(Stage::new(by_parts(window.channels / len), move |f| {
        f.each_tree(|tree| {
            let history = window.at(f, commit::STATE, tree);
            history.save(history.log, tree.accepted(), (f.part * len, len), history.committed);
        });
    }))
}
