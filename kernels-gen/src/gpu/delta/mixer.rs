//! What `gated-delta` does before and after the delta rule, whichever way that runs.

use std::ops::Range;

use eitri_ir::operands::gated_delta::{A, A_LOG, B, BIAS, HISTORY, NORM_WEIGHT, STATE};
use eitri_ir::{GatedDelta, Signature};

use super::state::Matrices;
use crate::emit::{Float, Int};
use crate::gpu::conv::Window;
use crate::gpu::frame::Frame;
use crate::gpu::ptx::VECTOR_FLOATS;
use crate::gpu::team::{Member, Teams};
use crate::math::{log_decay, sigmoid, silu};
use crate::step::SegmentView;
use crate::{Checked, shapes};

/// A thread convolves this many rows at once, so that it seldom waits for a load.
const BATCH_ROWS: usize = 4;

#[derive(Clone, Copy)]
pub struct Mixer {
    op: GatedDelta,
    pub window: Window,
    pub shape: Matrices,
    pub key_heads: usize,
    /// One key head serves this many value heads.
    pub group: usize,
    key_teams: Teams,
    pub value_teams: Teams,
}

impl Mixer {
    pub fn of(signature: &Signature, op: GatedDelta) -> Checked<Self> {
        let window = Window::of(&signature.inputs[HISTORY])?;
        let shape = Matrices::of(&signature.inputs[STATE])?;
        let key_heads = shapes::delta_key_heads(signature, op)?;
        let key_teams = Teams::of_head_in_vectors(shape.key_dim)?;
        let value_teams = Teams::of_head(shape.value_dim)?;
        Ok(Self { op, window, shape, key_heads, group: shape.heads / key_heads, key_teams, value_teams })
    }

    /// A key head's own columns are its query's, its key's, and its group's values'.
    pub fn width(self) -> usize {
        2 * self.shape.key_dim + self.group * self.shape.value_dim
    }

    /// The channel of one of a key head's own columns.
    pub fn channel<'k>(self, key_head: Int<'k>, column: Int<'k>) -> Int<'k> {
        let keys = self.shape.key_dim;
        let values = self.group * self.shape.value_dim;
        let of_key = (column / keys * self.key_heads + key_head) * keys + column % keys;
        column.lt(2 * keys).select(of_key, key_head * values + column + 2 * (self.key_heads - 1) * keys)
    }

    /// Has the block convolve and normalise a key head's columns for some rows. `put` gets the row, the own
    /// column and a vector.
    pub fn convolve<'k>(
        self,
        f: &Frame<'k>,
        segment: SegmentView<'k>,
        key_head: Int<'k>,
        rows: Range<Int<'k>>,
        put: impl Fn(Int<'k>, Int<'k>, Float<'k>),
    ) {
        let keys = self.shape.key_dim;
        let convolution = self.window.of_op(f, segment);
        let batches = (rows.end - rows.start).div_ceil(BATCH_ROWS);
        let convolve = |batch: Int<'k>, column| {
            let own: Vec<Int> =
                (0..BATCH_ROWS).map(|index| rows.start + batch * BATCH_ROWS + index).collect();
            let vectors = convolution.of_rows(&own, self.channel(key_head, column));
            own.into_iter().zip(vectors.into_iter().map(silu))
        };
        self.key_teams.each(f, batches * 2, |run, member| {
            let column = run % 2 * keys + member.column;
            let normed =
                convolve(run / 2, column).map(|(row, vector)| (row, member.l2_norm(vector, self.op.l2)));
            for (row, vector) in normed.collect::<Vec<_>>() {
                member.write(|| f.k.when(row.lt(rows.end), || put(row, column, vector)));
            }
        });
        let vectors = self.group * self.shape.value_dim / VECTOR_FLOATS;
        f.spread(batches * vectors, |item| {
            let column = item % vectors * VECTOR_FLOATS + 2 * keys;
            for (row, vector) in convolve(item / vectors, column).collect::<Vec<_>>() {
                f.k.when(row.lt(rows.end), || put(row, column, vector));
            }
        });
    }

    /// The logarithm of a head's decay, and its beta.
    pub fn gates<'k>(f: &Frame<'k>, row: Int<'k>, head: Int<'k>) -> [Float<'k>; 2] {
        let [a, b] = [A, B].map(|input| f.input(input).numbers(row, head, 1));
        let [a_log, bias] = [A_LOG, BIAS].map(|weight| f.pointer(weight).words(head).floats(1));
        [log_decay(a, a_log, bias), sigmoid(b)]
    }

    /// Normalises, gates and stores a member's block of a head's result.
    pub fn finish<'k>(
        self,
        f: &Frame<'k>,
        member: Member<'_, 'k>,
        [row, head]: [Int<'k>; 2],
        [out, z]: [Float<'k>; 2],
    ) {
        let gain = member.gain(f.pointer(NORM_WEIGHT), self.op.norm);
        let gated = member.rms_norm(out, gain, self.op.norm) * silu(z);
        member.write(|| f.output(0).store(row, head * self.shape.value_dim + member.column, gated));
    }
}
