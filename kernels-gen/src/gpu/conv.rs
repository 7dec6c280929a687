//! The depthwise causal convolution, which looks back along a row's ancestors. A thread takes a vector of channels.
//!
//! A slot holds the last `taps - 1` inputs, oldest first. Each half of the log holds a tree's inputs, in f32 or
//! in f16 as they came. Before them it notes which, for each row, since the op `commit` cannot know.

use eitri_ir::artifact::StateLayout;
use eitri_ir::operands::commit;
use eitri_ir::operands::conv::{FILTER, HISTORY, X};
use eitri_ir::step::MAX_TREE_ROWS;
use eitri_ir::{Format, Type};

use super::activations::{Floats, Rows};
use super::frame::Frame;
use super::ptx::{VECTOR_BYTES, VECTOR_FLOATS};
use super::{Bucket, Stage};
use crate::emit::{Float, Int, Ptr};
use crate::step::SegmentView;
use crate::{Checked, shapes};

const MAX_TAPS: usize = 8;
const NOTES_BYTES: usize = MAX_TREE_ROWS * size_of::<u32>();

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
        StateLayout::Slotted {
            log_bytes: 2 * (NOTES_BYTES + MAX_TREE_ROWS * row),
            slot_bytes: (self.taps - 1) * row,
        }
    }

    /// The convolution of an op whose first arguments are the inputs, the filter and the history.
    pub fn of_op<'f, 'k>(self, f: &'f Frame<'k>, segment: SegmentView<'k>) -> Convolution<'f, 'k> {
        Convolution { history: History { f, segment, window: self, arg: HISTORY }, x: f.input(X) }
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

    /// Where a half of the log says how many bytes each of a row's numbers has.
    fn note(self, half: Int<'k>, row: Int<'k>) -> Ptr<'k> {
        self.f.log(self.arg, self.window.layout(), half).words(row)
    }

    fn log(self, half: Int<'k>, format: Format) -> Rows<'k> {
        let base = self.f.log(self.arg, self.window.layout(), half) + NOTES_BYTES;
        Rows::new(self.f, base, &Type::rows(self.window.channels).with_format(format), base)
    }

    /// Replaces the inputs of rows that lie before the step. Committed inputs count as rows -1, -2 and so on.
    fn complete(self, inputs: &[Float<'k>], rows: &[Int<'k>], channel: Int<'k>) -> Vec<Float<'k>> {
        let committed = self.slot(self.segment.source_slot());
        let input = |(&input, &row): (&Float<'k>, &Int<'k>)| {
            let old = committed
                .at(row.min(row.k.int(32, -1)) + (self.window.taps - 1), channel)
                .floats(VECTOR_FLOATS);
            row.lt(0).select(old, input)
        };
        self.f.k.update_when(rows[0].lt(0), inputs, || inputs.iter().zip(rows).map(input).collect())
    }

    fn store(self, slot: Int<'k>, inputs: Vec<Float<'k>>, channel: Int<'k>) {
        for (index, input) in inputs.into_iter().enumerate() {
            self.slot(slot).at(slot.k.index(index), channel).store(input);
        }
    }

    /// Moves the history on along a path of the rows in one half of the log.
    fn commit(self, path: Int<'k>, log: Rows<'k>, channel: Int<'k>) {
        let k = self.f.k;
        let committed: Vec<Int> = (1..self.window.taps).rev().map(|back| k.int(32, -(back as i64))).collect();
        let rows =
            k.fold_bits(path, &committed, |row, rows| rows.iter().copied().chain([row]).skip(1).collect());
        // The last row is always in the log.
        let logged =
            |&row: &Int<'k>| log.numbers(row.lt(0).select(rows[rows.len() - 1], row), channel, VECTOR_FLOATS);
        let inputs: Vec<Float> = rows.iter().map(logged).collect();
        self.store(self.segment.state_slot(), self.complete(&inputs, &rows, channel), channel);
    }
}

/// The convolution of one sequence's rows.
#[derive(Clone, Copy)]
pub struct Convolution<'f, 'k> {
    history: History<'f, 'k>,
    x: Rows<'k>,
}

impl<'k> Convolution<'_, 'k> {
    /// `row` and those before it, oldest first. Rows beyond the segment's repeat its last.
    fn rows_to(self, row: Int<'k>, count: usize) -> Vec<Int<'k>> {
        let History { f, segment, .. } = self.history;
        let mut rows: Vec<Int> = if f.bucket.is_prefill() {
            // Neighbouring rows of a chain can then share their loads.
            (0..count).map(|back| (row - back).min(segment.last_row())).collect()
        } else {
            let before = |&row: &Int<'k>| Some(row.lt(0).select(row - 1, f.step.parent(row.max(0))));
            std::iter::successors(Some(row.min(segment.last_row())), before).take(count).collect()
        };
        rows.reverse();
        rows
    }

    /// Rows before the step get another's inputs, for [`History::complete`] to replace.
    fn load(self, rows: &[Int<'k>], channel: Int<'k>) -> Vec<Float<'k>> {
        rows.iter().map(|row| self.x.numbers(row.max(0), channel, VECTOR_FLOATS)).collect()
    }

    /// Convolves some rows, whose loads are then in flight together.
    pub fn of_rows(self, rows: &[Int<'k>], channel: Int<'k>) -> Vec<Float<'k>> {
        let History { f, window, .. } = self.history;
        let filter = window.rows(f.pointer(FILTER));
        let taps: Vec<Float> =
            (0..window.taps).map(|tap| filter.at(f.k.index(tap), channel).floats(VECTOR_FLOATS)).collect();
        let lineages: Vec<Vec<Int>> = rows.iter().map(|&row| self.rows_to(row, window.taps)).collect();
        let loaded: Vec<Vec<Float>> = lineages.iter().map(|rows| self.load(rows, channel)).collect();
        let convolve = |(inputs, rows): (&Vec<Float<'k>>, &Vec<Int<'k>>)| {
            let terms = self.history.complete(inputs, rows, channel).into_iter().zip(&taps);
            terms.fold(f.k.zeros(VECTOR_FLOATS), |sum, (input, &tap)| input.mul_add(tap, sum))
        };
        loaded.iter().zip(&lineages).map(convolve).collect()
    }

    /// Applies the pending rows of the step before. Prefill has none.
    pub fn catch_up(self, channel: Int<'k>) {
        let History { f, segment, .. } = self.history;
        f.k.when(segment.pending().ne(0), || {
            self.history.commit(
                segment.pending(),
                self.history.log(f.step.log_half() ^ 1, self.x.format),
                channel,
            )
        });
    }

    /// Once nothing needs the old history, a chain takes its snapshots and advances it.
    pub fn advance(self, channel: Int<'k>) {
        let History { f, segment, window, .. } = self.history;
        let save = |row, slot| {
            let rows = self.rows_to(row, window.taps - 1);
            self.history.store(
                slot,
                self.history.complete(&self.load(&rows, channel), &rows, channel),
                channel,
            );
        };
        f.k.when(segment.is_chain(), || {
            segment.each_snapshot(save);
            save(segment.last_row(), segment.state_slot());
        });
    }

    /// So many channels fill a vector of the log.
    pub fn logged_channels(self) -> usize {
        VECTOR_BYTES / self.x.number_bytes()
    }

    /// The bits of some inputs, and where a tree must leave them.
    pub fn input_to_log(self, row: Int<'k>, channel: Int<'k>) -> (Float<'k>, Ptr<'k>) {
        let log = self.history.log(self.history.f.step.log_half(), self.x.format);
        (self.x.at(row, channel).floats(VECTOR_FLOATS), log.at(row, channel))
    }

    /// One thread must do this for each row of a tree.
    pub fn note_format(self, row: Int<'k>) {
        let f = self.history.f;
        self.history.note(f.step.log_half(), row).store(f.k.index(self.x.number_bytes()));
    }
}

pub fn stage(history: &Type, bucket: Bucket) -> Checked<Stage> {
    let window = Window::of(history)?;
    Ok(Stage::by_segments(window.channels / VECTOR_FLOATS, bucket, move |f, segment, item| {
        let convolution = window.of_op(f, segment);
        let channel = item * VECTOR_FLOATS;
        convolution.catch_up(channel);
        f.k.each(segment.rows(), |row| {
            f.output(0).at(row, channel).store(convolution.of_rows(&[row], channel)[0]);
            let (input, logged) = convolution.input_to_log(row, channel);
            f.k.when(segment.is_tree(), || logged.store(input));
            f.k.when(segment.is_tree() & item.eq(0), || convolution.note_format(row));
        });
        convolution.advance(channel);
    }))
}

pub fn commit_stage(history: &Type, bucket: Bucket) -> Checked<Stage> {
    let window = Window::of(history)?;
    Ok(Stage::by_trees(window.channels / VECTOR_FLOATS, bucket, move |f, tree, item| {
        let history = History { f, segment: tree, window, arg: commit::STATE };
        let half = f.step.log_half();
        let number_bytes = history.note(half, tree.accepted()).index();
        for log in [Format::F16, Format::F32].map(|format| history.log(half, format)) {
            f.k.when(number_bytes.eq(log.number_bytes()), || {
                history.commit(f.step.lineage(tree.accepted()), log, item * VECTOR_FLOATS)
            });
        }
    }))
}
