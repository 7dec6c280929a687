//! Rotary positions: alone, or between the q/k norms and the append to the cache.

use eitri_ir::Signature;
use eitri_ir::artifact::Grid;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::rope_append::{CACHE, KEY_NORM, KEYS, QUERIES, QUERY_NORM, VALUES};
use eitri_ir::{Extent, Op, RmsNorm, Rope, RopeAppend};

use super::activations::each_block;
use super::frame::{Frame, by_rows};
use super::kv::Pages;
use super::norm::rms_norm;
use super::{Checked, Stage, even_part};
use crate::elementwise::source_column;
use crate::emit::{Float, Int, Ptr};
use crate::math::sin_cos;
use crate::shapes;

pub fn stage(signature: &Signature, max_rows: usize) -> Checked<Stage> {
    let rope = shapes::rotation(signature)?;
    let width = signature.outputs[0].width();
    let Op::RopeAppend(op) = signature.op else {
        return Ok(Stage::new(by_rows(Extent::Rows), move |f| rope_only(f, rope, width)));
    };
    let pages = Pages::of(&signature.inputs[CACHE])?;
    // Rows of different sequences each miss the cache, so even a few are worth sharing among the cores.
    let grid = by_rows(Extent::Rows);
    let grid = if max_rows < grid.tile_rows { Grid { tile_rows: 2, ..grid } } else { grid };
    let stage = Stage::new(grid, move |f| rope_append(f, op, pages, width));
    Ok(stage.with_scratch(pages.dim * size_of::<f32>()))
}

fn rope_only(f: &Frame, rope: Rope, width: usize) {
    let x = f.input(0);
    let out = f.output(0);
    f.each_row(|row| {
        let turn = Turn::at(f.step.axes(row, rope), rope);
        f.k.each_by(0..width, rope.dim, |head| turn.apply(x.at(row, head), None, out.at(row, head)));
    });
}

fn rope_append(f: &Frame, op: RopeAppend, pages: Pages, query_width: usize) {
    let [q, keys, values] = [QUERIES, KEYS, VALUES].map(|input| f.input(input));
    let out = f.output(0);
    let [query_norm, key_norm] =
        [QUERY_NORM, KEY_NORM].map(|weight| op.norm.map(|norm| (norm, f.pointer(weight))));
    f.each_row(|row| {
        let turn = Turn::at(f.step.axes(row, op.rope), op.rope);
        f.k.each_by(0..query_width, pages.dim, |head| {
            let source = op.query.map_or(head, |slice| source_column(slice, head));
            turn.apply(q.at(row, source), query_norm, out.at(row, head));
        });
        let cache = pages.at(f, CACHE, f.step.segment_of(row));
        f.k.each(0..pages.heads, |head| {
            turn.apply(keys.at(row, head * pages.dim), key_norm, f.scratch);
            cache.entry_of_row(head, row).write(|column| {
                let key = f.scratch.words(column).floats(BLOCK);
                [key, values.load(row, head * pages.dim + column)]
            });
        });
    });
}

/// The sines and cosines of one row, in vectors of consecutive pairs.
struct Turn<'k> {
    rope: Rope,
    lanes: usize,
    angles: Vec<(Float<'k>, Float<'k>)>,
}

impl<'k> Turn<'k> {
    fn at(axes: [Int<'k>; 3], rope: Rope) -> Self {
        let lanes = even_part(rope.rotary / 2, BLOCK);
        let axes = axes.map(Int::to_float);
        let angle = |(index, frequencies): (usize, &[f32])| {
            let positions = Float::of_lanes((0..lanes).map(|lane| axes[rope.axis_of(index * lanes + lane)]));
            let (sin, cos) = sin_cos(positions.k.floats(frequencies) * positions);
            (sin * rope.gain(), cos * rope.gain())
        };
        Self { rope, lanes, angles: rope.frequencies().chunks(lanes).enumerate().map(angle).collect() }
    }

    /// Copies one head to `out`, normalised if there is a norm, and turns it there.
    fn apply(&self, head: Ptr<'k>, norm: Option<(RmsNorm, Ptr<'k>)>, out: Ptr<'k>) {
        let put = |column: Int<'k>, block: Float<'k>| out.words(column).store(block);
        match norm {
            Some((norm, weight)) => rms_norm(head, self.rope.dim, weight, norm, put),
            None => each_block(head.k, self.rope.dim, |column| put(column, head.words(column).floats(BLOCK))),
        }
        for (index, &(sin, cos)) in self.angles.iter().enumerate() {
            let [first, second] = [0, self.rope.rotary / 2].map(|half| out.words(half + index * self.lanes));
            let a = first.floats(self.lanes);
            let b = second.floats(self.lanes);
            first.store(a.mul_add(cos, -(b * sin)));
            second.store(b.mul_add(cos, a * sin));
        }
    }
}
