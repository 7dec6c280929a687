//! Rotary positions: alone, or between the q/k norms and the append to the cache.
//!
//! A block takes a row. It tabulates the position's sines and cosines once, and a team turns each head.

use eitri_ir::number::BLOCK;
use eitri_ir::operands::rope_append::{CACHE, KEY_NORM, KEYS, QUERIES, QUERY_NORM, VALUES};
use eitri_ir::{Op, RmsNorm, Rope, RopeAppend, Signature};

use super::activations::Rows;
use super::frame::Frame;
use super::kv::Pages;
use super::team::{Member, Teams};
use super::{Bucket, Stage};
use crate::elementwise::source_column;
use crate::emit::{Float, Int, Ptr};
use crate::math::sin_cos;
use crate::{Checked, even_part, shapes};

const THREADS: usize = 256;

pub fn stage(signature: &Signature, bucket: Bucket) -> Checked<Stage> {
    let rope = shapes::rotation(signature)?;
    let teams = Teams::of_head(rope.dim)?;
    let heads = signature.outputs[0].width() / rope.dim;
    let fused = match signature.op {
        Op::RopeAppend(op) => Some((op, Pages::of(&signature.inputs[CACHE])?)),
        _ => None,
    };
    let stage = Stage::new(bucket.max_rows, THREADS, move |f| {
        f.each_task(f.rows, |row| {
            let turn = Turn::tabulate(f, rope, f.step.axes(row, rope));
            f.sync();
            teams.each(f, heads, |head, member| {
                let start = head * rope.dim;
                let op = fused.map(|(op, _)| op);
                let source = op.and_then(|op| op.query).map_or(start, |slice| source_column(slice, start));
                let norm = op.and_then(|op| op.norm).map(|norm| (norm, f.pointer(QUERY_NORM)));
                let query = turn.apply(member, head_of(f.input(QUERIES), row, source), norm);
                member.write(|| f.output(0).store(row, start + member.column, query));
            });
            if let Some((op, pages)) = fused {
                teams.each(f, pages.heads, |head, member| append(f, (op, pages), turn, [row, head], member));
            }
            f.sync();
        });
    });
    Ok(stage.with_shared(2 * rope.dim * size_of::<f32>()))
}

fn append<'k>(
    f: &Frame<'k>,
    (op, pages): (RopeAppend, Pages),
    turn: Turn<'k>,
    [row, head]: [Int<'k>; 2],
    member: Member<'_, 'k>,
) {
    let value = f.input(VALUES).load(row, head * pages.dim + member.column);
    let key = turn.apply(
        member,
        head_of(f.input(KEYS), row, head * pages.dim),
        op.norm.map(|norm| (norm, f.pointer(KEY_NORM))),
    );
    let entry = pages.entry_of_row(f, CACHE, head, row);
    member.write(|| entry.write(f, member.column, key, value));
}

/// Loads so many of a head's numbers from a column on.
trait Numbers<'k>: Fn(Int<'k>, usize) -> Float<'k> {}

impl<'k, T: Fn(Int<'k>, usize) -> Float<'k>> Numbers<'k> for T {}

fn head_of<'k>(rows: Rows<'k>, row: Int<'k>, start: Int<'k>) -> impl Numbers<'k> {
    move |column, count| rows.numbers(row, start + column, count)
}

/// For each column of a head, what it and its partner are multiplied by.
#[derive(Clone, Copy)]
struct Turn<'k> {
    rope: Rope,
    cosines: Ptr<'k>,
    sines: Ptr<'k>,
}

impl<'k> Turn<'k> {
    fn tabulate(f: &Frame<'k>, rope: Rope, [time, height, width]: [Int<'k>; 3]) -> Self {
        let k = f.k;
        let half = rope.rotary / 2;
        let turn = Self { rope, cosines: f.shared, sines: f.shared.words(rope.dim) };
        f.spread(rope.dim, |column| {
            // Columns that do not turn get the angle 0.
            let pair = column.lt(half).select(column, column - half);
            let choose = |others, (index, &frequency)| pair.eq(index).select(k.float(frequency), others);
            let frequency = rope.frequencies().iter().enumerate().fold(k.float(0.0), choose);
            let position = rope.axes.map_or(time, |axes| {
                let takes = |axis: usize, pairs: usize| (pair % 3).eq(axis) & (pair / 3).lt(pairs.min(half));
                takes(1, axes.height).select(height, takes(2, axes.width).select(width, time))
            });
            let (sin, cos) = sin_cos(frequency * position.to_float());
            let gain = column.lt(rope.rotary).select(k.float(rope.gain()), 1.0);
            turn.cosines.words(column).store(cos * gain);
            turn.sines.words(column).store(column.lt(half).select(-sin, sin) * gain);
        });
        turn
    }

    /// A member's block of `head`, normalised if there is a norm, and turned.
    fn apply(
        self,
        member: Member<'_, 'k>,
        head: impl Numbers<'k>,
        norm: Option<(RmsNorm, Ptr<'k>)>,
    ) -> Float<'k> {
        let half = self.rope.rotary / 2;
        let lanes = even_part(self.rope.rotary / 2, BLOCK);
        let own = |numbers: &dyn Numbers<'k>| numbers(member.column, BLOCK);
        let partners = |numbers: &dyn Numbers<'k>| {
            Float::of_lanes((0..BLOCK).step_by(lanes).flat_map(|offset| {
                let column = member.column + offset;
                let partners = numbers(column.lt(half).select(column + half, column - half), lanes);
                (0..lanes).map(move |lane| if lanes == 1 { partners } else { partners.lane(lane) })
            }))
        };
        let table = |floats: Ptr<'k>| move |column: Int<'k>, count: usize| floats.words(column).floats(count);
        let [mut x, mut partner] = [own(&head), partners(&head)];
        if let Some((norm, weight)) = norm {
            let factor = member.rms_factor(x, norm);
            let offset = norm.offset.0 as f32;
            [x, partner] = [
                x * factor * (own(&table(weight)) + offset),
                partner * factor * (partners(&table(weight)) + offset),
            ];
        }
        x.mul_add(own(&table(self.cosines)), partner * own(&table(self.sines)))
    }
}
