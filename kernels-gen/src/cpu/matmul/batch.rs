//! Which rows a task takes through which strips: a tile of the step's rows, or the rows that chose one expert.

use std::ops::Range;

use eitri_ir::Extent;
use eitri_ir::artifact::Grid;
use eitri_ir::layout::lanes::strip_bytes;
use eitri_ir::layout::{STRIP, Strips};
use eitri_ir::operands::matmul::{WEIGHTS, X};

use crate::cpu::frame::{Frame, by_parts};
use crate::emit::{Int, Ptr};
use crate::routes::{Choice, Routes, Routing};

const TILE_ROWS: usize = 128;
/// A task gets at least this many bytes of weights, so that taking it costs little beside doing it.
const TASK_BYTES: usize = 16 << 10;
/// Only a step knows how many experts it reads, so their strips are dealt out evenly to this many tasks.
const EXPERT_TASKS: usize = 256;

/// How a matmul is cut into tasks.
#[derive(Clone)]
pub struct Tasks {
    pub strips: Strips,
    pub routing: Option<Routing>,
    /// So many consecutive strips make one group of the result, and must go to one task.
    pub strips_together: usize,
}

impl Tasks {
    fn strips_per_task(&self) -> usize {
        TASK_BYTES.div_ceil(strip_bytes(&self.strips)).next_multiple_of(self.strips_together)
    }

    pub fn grid(&self, extent: Extent) -> Grid {
        let tasks_per_tile = self.strips.count().div_ceil(self.strips_per_task());
        match self.routing {
            Some(routing) => by_parts(EXPERT_TASKS.min(routing.layout.chosen * tasks_per_tile)),
            None => Grid { extent, tile_rows: TILE_ROWS, tasks_per_tile },
        }
    }

    /// The most rows of a batch.
    pub fn max_members(&self) -> usize {
        self.routing.map_or(TILE_ROWS, |routing| routing.layout.max_rows)
    }

    /// Visits each of the running task's strips, with its number within its matrix and its start.
    pub fn each_strip<'k>(&self, f: &Frame<'k>, body: impl FnOnce(&Batch<'_, 'k>, Int<'k>, Ptr<'k>)) {
        let count = self.strips.count();
        let start = |strip: Int<'k>| f.pointer(WEIGHTS) + strip * strip_bytes(&self.strips);
        let Some(routing) = self.routing else {
            let first = f.part * self.strips_per_task();
            let batch = Batch { f, members: f.rows.clone(), routing: None };
            let own = first..(first + self.strips_per_task()).min(count);
            return f.k.each(own, |strip| body(&batch, strip, start(strip)));
        };
        let routes = Routes::at(f.pointer(routing.operand), routing.layout);
        let all = routes.group_count().index() * (count / self.strips_together);
        let tasks = self.grid(Extent::Rows).tasks_per_tile;
        let first_of = |task: Int<'k>| all * task / tasks * self.strips_together;
        f.k.each(first_of(f.part)..first_of(f.part + 1), |index| {
            let group = routes.group(index / count);
            let strip = index % count;
            let batch = Batch { f, members: group.first..group.first + group.rows, routing: Some(routing) };
            body(&batch, strip, start(group.expert * count + strip));
        });
    }
}

/// The rows that share a strip's weights.
pub struct Batch<'f, 'k> {
    pub f: &'f Frame<'k>,
    /// These are rows of the step, or else places among the sorted choices.
    pub members: Range<Int<'k>>,
    routing: Option<Routing>,
}

impl<'k> Batch<'_, 'k> {
    fn choice(&self, routing: Routing, member: Int<'k>) -> Choice<'k> {
        Routes::at(self.f.pointer(routing.operand), routing.layout).sorted(member)
    }

    /// Where the inputs of `count` members start.
    pub fn inputs(&self, first: Int<'k>, count: usize) -> Vec<Ptr<'k>> {
        let x = self.f.input(X);
        let start = |index: usize| match self.routing {
            Some(routing) => {
                let Choice { row, rank } = self.choice(routing, first + index);
                x.at(row, rank * routing.input_stride)
            }
            None => x.at(first, 0) + index * x.stride,
        };
        (0..count).map(start).collect()
    }

    /// The row and the first column of a member's result.
    pub fn destination(&self, member: Int<'k>) -> (Int<'k>, Int<'k>) {
        let Some(routing) = self.routing else { return (member, self.f.k.index(0)) };
        let Choice { row, rank } = self.choice(routing, member);
        (row, rank * routing.result_stride)
    }

    /// Where a member's sums over the current strip wait for the epilogue.
    pub fn sums(&self, member: Int<'k>) -> Ptr<'k> {
        self.f.scratch.words((member - self.members.start) * STRIP)
    }

    pub fn each_member(&self, body: impl FnOnce(Int<'k>)) {
        self.f.k.each(self.members.clone(), body);
    }
}
