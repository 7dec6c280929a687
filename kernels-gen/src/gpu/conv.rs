//! The depthwise causal convolution, which looks back along a row's ancestors. A thread takes a vector of channels.
//!
//! A slot holds the last `taps - 1` inputs, oldest first. Each half of the log holds a tree's inputs.

use eitri_ir::Type;
use eitri_ir::artifact::StateLayout;
use eitri_ir::operands::commit;
use eitri_ir::operands::conv::{FILTER, HISTORY, X};
use eitri_ir::step::MAX_TREE_ROWS;

use super::activations::Floats;
use super::frame::Frame;
use super::ptx::VECTOR_FLOATS;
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
        StateLayout::Slotted { log_bytes: 2 * MAX_TREE_ROWS * row, slot_bytes: (self.taps - 1) * row }
    }

    /// The convolution of an op whose first arguments are the inputs, the filter and the history.
    pub fn of_op<'f, 'k>(self, f: &'f Frame<'k>, segment: SegmentView<'k>) -> Convolution<'f, 'k> {
        Convolution { history: History { f, segment, window: self, arg: HISTORY }, x: f.input(X).floats }
    }

    fn rows(self, base: Ptr<'_>) -> Floats<'_> {
        Floats { base, stride: self.channels * size_of::<f32>() }
    }
}

/// One sequence's history, in the state at argument `arg`.
#[derive(Clone, Copy)]
struct History<'f, 'k> {
    f: &'f Frame<'k>,
    segment: SegmentView<'k>,
    window: Window,
    arg: usize,
}

impl<'k> History<'_, 'k> {
    fn slot(self, slot: Int<'k>) -> Floats<'k> {
        self.window.rows(self.f.slot(self.arg, self.window.layout(), slot))
    }

    fn log(self, half: Int<'k>) -> Floats<'k> {
        self.window.rows(self.f.log(self.arg, self.window.layout(), half))
    }

    /// Loads some rows of `x`. Committed inputs count as rows -1, -2 and so on.
    fn load(self, x: Floats<'k>, rows: &[Int<'k>], channel: Int<'k>) -> Vec<Float<'k>> {
        let committed = self.slot(self.segment.state_slot());
        let input = |&row: &Int<'k>| {
            let place =
                row.lt(0).select(committed.at(row + (self.window.taps - 1), channel), x.at(row, channel));
            place.floats(VECTOR_FLOATS)
        };
        rows.iter().map(input).collect()
    }

    fn store(self, slot: Int<'k>, inputs: Vec<Float<'k>>, channel: Int<'k>) {
        for (index, input) in inputs.into_iter().enumerate() {
            self.slot(slot).at(slot.k.index(index), channel).store(input);
        }
    }

    /// Moves the history on along a path of the rows in one half of the log.
    fn commit(self, path: Int<'k>, half: Int<'k>, channel: Int<'k>) {
        let k = self.f.k;
        let committed: Vec<Int> = (1..self.window.taps).rev().map(|back| k.int(32, -(back as i64))).collect();
        let rows =
            k.fold_bits(path, &committed, |row, rows| rows.iter().copied().chain([row]).skip(1).collect());
        self.store(self.segment.state_slot(), self.load(self.log(half), &rows, channel), channel);
    }
}

/// The convolution of one sequence's rows.
#[derive(Clone, Copy)]
pub struct Convolution<'f, 'k> {
    history: History<'f, 'k>,
    x: Floats<'k>,
}

impl<'k> Convolution<'_, 'k> {
    /// The inputs of `row` and of those before it, oldest first. Rows beyond the segment's repeat its last.
    fn inputs(self, row: Int<'k>, channel: Int<'k>, count: usize) -> Vec<Float<'k>> {
        let History { f, segment, .. } = self.history;
        let mut rows: Vec<Int> = if f.bucket.is_prefill() {
            // Neighbouring rows of a chain can then share their loads.
            (0..count).map(|back| (row - back).min(segment.last_row())).collect()
        } else {
            let before = |&row: &Int<'k>| Some(row.lt(0).select(row - 1, f.step.parent(row.max(0))));
            std::iter::successors(Some(row.min(segment.last_row())), before).take(count).collect()
        };
        rows.reverse();
        self.history.load(self.x, &rows, channel)
    }

    /// Convolves some rows, whose loads are then in flight together.
    pub fn of_rows(self, rows: &[Int<'k>], channel: Int<'k>) -> Vec<Float<'k>> {
        let History { f, window, .. } = self.history;
        let filter = window.rows(f.pointer(FILTER));
        let taps: Vec<Float> =
            (0..window.taps).map(|tap| filter.at(f.k.index(tap), channel).floats(VECTOR_FLOATS)).collect();
        let convolve = |&row: &Int<'k>| {
            let terms = self.inputs(row, channel, window.taps).into_iter().zip(&taps);
            terms.fold(f.k.zeros(VECTOR_FLOATS), |sum, (input, &tap)| input.mul_add(tap, sum))
        };
        rows.iter().map(convolve).collect()
    }

    /// Applies the pending rows of the step before. Prefill has none.
    pub fn catch_up(self, channel: Int<'k>) {
        let History { f, segment, .. } = self.history;
        f.k.when(segment.pending().ne(0), || {
            self.history.commit(segment.pending(), f.step.log_half() ^ 1, channel)
        });
    }

    /// Once nothing needs the old history, a chain takes its snapshots and advances it.
    pub fn advance(self, channel: Int<'k>) {
        let History { f, segment, window, .. } = self.history;
        let save = |row, slot| self.history.store(slot, self.inputs(row, channel, window.taps - 1), channel);
        f.k.when(segment.is_chain(), || {
            segment.each_snapshot(save);
            save(segment.last_row(), segment.state_slot());
        });
    }

    /// Where an input lies, and where a tree must leave it.
    pub fn input_and_log(self, row: Int<'k>, channel: Int<'k>) -> [Ptr<'k>; 2] {
        [self.x, self.history.log(self.history.f.step.log_half())].map(|rows| rows.at(row, channel))
    }
}

pub fn stage(history: &Type, bucket: Bucket) -> Checked<Stage> {
    let window = Window::of(history)?;
    Ok(Stage::by_segments(window.channels / VECTOR_FLOATS, bucket, move |f, segment, item| {
        let convolution = window.of_op(f, segment);
        let channel = item * VECTOR_FLOATS;
        convolution.catch_up(channel);
        f.k.each(segment.rows(), |row| {
            f.output(0).floats.at(row, channel).store(convolution.of_rows(&[row], channel)[0]);
            let [input, logged] = convolution.input_and_log(row, channel);
            f.k.when(segment.is_tree(), || logged.store(input.floats(VECTOR_FLOATS)));
        });
        convolution.advance(channel);
    }))
}

pub fn commit_stage(history: &Type, bucket: Bucket) -> Checked<Stage> {
    let window = Window::of(history)?;
    Ok(Stage::by_trees(window.channels / VECTOR_FLOATS, bucket, move |f, tree, item| {
        let history = History { f, segment: tree, window, arg: commit::STATE };
        history.commit(f.step.lineage(tree.accepted()), f.step.log_half(), item * VECTOR_FLOATS);
    }))
}
