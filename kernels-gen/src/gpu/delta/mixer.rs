//! What `gated-delta` does before and after the delta rule, whichever way that runs.

use eitri_ir::number::BLOCK;
use eitri_ir::operands::gated_delta::{A, A_LOG, B, BIAS, HISTORY, NORM_WEIGHT, STATE};
use eitri_ir::{GatedDelta, Signature};

use super::state::Matrices;
use crate::emit::{Float, Int, Integer, Operand};
use crate::gpu::conv::Window;
use crate::gpu::frame::Frame;
use crate::gpu::team::{Member, Teams};
use crate::math::{log_decay, sigmoid, silu};
use crate::step::SegmentView;
use crate::{Checked, shapes};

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
        let key_teams = Teams::of_head(shape.key_dim)?;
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

    /// Has the block convolve and normalise a key head's columns for `count` rows, of which `row_of`
    /// gives each one's place in the step. `put` gets the count, the own column and the block.
    pub fn convolve<'k>(
        self,
        f: &Frame<'k>,
        segment: SegmentView<'k>,
        key_head: Int<'k>,
        (count, row_of): (impl Operand<'k, Integer>, impl Fn(Int<'k>) -> Int<'k>),
        put: impl Fn(Int<'k>, Int<'k>, Float<'k>),
    ) {
        let count = count.like(key_head);
        let keys = self.shape.key_dim;
        let convolution = self.window.of_op(f, segment);
        let block = |index, column| silu(convolution.block(row_of(index), self.channel(key_head, column)));
        self.key_teams.each(f, count * 2, |run, member| {
            let index = run / 2;
            let column = run % 2 * keys + member.column;
            let normed = member.l2_norm(block(index, column), self.op.l2);
            member.write(|| put(index, column, normed));
        });
        let value_blocks = self.group * self.shape.value_dim / BLOCK;
        f.spread(count * value_blocks, |item| {
            let index = item / value_blocks;
            let column = item % value_blocks * BLOCK + 2 * keys;
            put(index, column, block(index, column));
        });
    }

    /// The logarithm of a head's decay, and its beta.
    pub fn gates<'k>(f: &Frame<'k>, row: Int<'k>, head: Int<'k>) -> [Float<'k>; 2] {
        let [a, b] = [A, B].map(|input| f.input(input).floats.at(row, head).floats(1));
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
        let gated = member.rms_norm(out, f.pointer(NORM_WEIGHT), self.op.norm) * silu(z);
        member.write(|| f.output(0).store(row, head * self.shape.value_dim + member.column, gated));
    }
}
