//! How a `routes` value lies in memory, on every target.
//!
//! Each row's choices come first. Then come the same choices sorted by expert, and a table of groups: runs of those
//! that share an expert. A matmul takes a group as it would a tile of rows, so it reads each chosen expert once.

use eitri_ir::layout::{STRIP, Strips};
use eitri_ir::number::BLOCK;
use eitri_ir::operands::matmul::X;
use eitri_ir::{Signature, Type};

use crate::emit::{Float, Int, Integer, Operand, Ptr};
use crate::{Checked, not_lowerable};

const MAX_CHOSEN: usize = 32;
const WORD: usize = size_of::<u32>();
/// A group has its expert, its first sorted choice, its number of rows and a spare word.
const GROUP_WORDS: usize = 4;
const GROUP_BYTES: usize = GROUP_WORDS * WORD;

#[derive(Clone, Copy)]
pub struct RouteLayout {
    pub experts: usize,
    pub chosen: usize,
    pub max_rows: usize,
}

impl RouteLayout {
    pub fn of(ty: &Type, max_rows: usize) -> Checked<Self> {
        let Type::Routes { experts, chosen } = *ty else { return not_lowerable() };
        if chosen > MAX_CHOSEN {
            return Err(format!("a row chooses at most {MAX_CHOSEN} experts"));
        }
        Ok(Self { experts, chosen, max_rows })
    }

    pub fn row_bytes(self) -> usize {
        2 * self.chosen * WORD
    }

    /// The most groups, if one has at most `group_rows` rows.
    pub fn max_groups(self, group_rows: usize) -> usize {
        let choices = self.max_rows * self.chosen;
        let further = if group_rows < self.max_rows { choices / group_rows } else { 0 };
        choices.min(self.experts + further)
    }

    fn sorted_offset(self) -> usize {
        self.max_rows * self.row_bytes()
    }

    /// The table starts with a record that has only the number of groups.
    fn table_offset(self) -> usize {
        (self.sorted_offset() + self.max_rows * self.chosen * WORD).next_multiple_of(GROUP_BYTES)
    }

    pub fn bytes(self) -> usize {
        self.table_offset() + (1 + self.max_groups(1)) * GROUP_BYTES
    }

    pub fn at(self, base: Ptr<'_>) -> Routes<'_> {
        Routes { layout: self, base }
    }
}

/// One row's choice of one expert.
#[derive(Clone, Copy)]
pub struct Choice<'k> {
    pub row: Int<'k>,
    pub rank: Int<'k>,
}

/// Some sorted choices of one expert.
#[derive(Clone, Copy)]
pub struct Group<'k> {
    pub expert: Int<'k>,
    pub first: Int<'k>,
    pub rows: Int<'k>,
}

#[derive(Clone, Copy)]
pub struct Routes<'k> {
    layout: RouteLayout,
    base: Ptr<'k>,
}

impl<'k> Routes<'k> {
    /// Where the number of a chosen expert lies.
    pub fn expert(self, row: Int<'k>, rank: impl Operand<'k, Integer>) -> Ptr<'k> {
        (self.base + row * self.layout.row_bytes()).words(rank)
    }

    pub fn weight(self, row: Int<'k>, rank: impl Operand<'k, Integer>) -> Ptr<'k> {
        self.expert(row, rank).words(self.layout.chosen)
    }

    pub fn sorted(self, index: Int<'k>) -> Choice<'k> {
        let word = (self.base + self.layout.sorted_offset()).words(index).index();
        Choice { row: word / MAX_CHOSEN, rank: word % MAX_CHOSEN }
    }

    pub fn set_sorted(self, index: Int<'k>, Choice { row, rank }: Choice<'k>) {
        (self.base + self.layout.sorted_offset()).words(index).store((row * MAX_CHOSEN + rank).truncate(32));
    }

    /// Where the number of groups lies.
    pub fn group_count(self) -> Ptr<'k> {
        self.base + self.layout.table_offset()
    }

    pub fn group(self, index: Int<'k>) -> Group<'k> {
        let words = (self.group_count() + (index + 1) * GROUP_BYTES).ints(32, GROUP_WORDS);
        let [expert, first, rows] = [0, 1, 2].map(|lane| words.lane(lane).zero_extend(index.bits()));
        Group { expert, first, rows }
    }

    pub fn set_group(self, index: Int<'k>, Group { expert, first, rows }: Group<'k>) {
        let words = [expert, first, rows, index.k.index(0)].map(|word| word.truncate(32));
        (self.group_count() + (index + 1) * GROUP_BYTES).store(Int::of_lanes(words));
    }

    /// The weighted sum of a row's results in the order of rank, so that no other row can change its bits.
    pub fn combine(self, row: Int<'k>, result: impl Fn(usize) -> Float<'k>) -> Float<'k> {
        let weight = |rank: usize| self.weight(row, rank).floats(1);
        (1..self.layout.chosen)
            .fold(result(0) * weight(0), |sum, rank| result(rank).mul_add(weight(rank), sum))
    }
}

/// How an experts' matmul finds the input and the result of a choice.
#[derive(Clone, Copy)]
pub struct Routing {
    pub layout: RouteLayout,
    /// The position of the routes among the op's inputs.
    pub operand: usize,
    /// The columns from one rank to the next. Where all ranks have the same input, that stride is 0.
    pub input_stride: usize,
    pub result_stride: usize,
}

impl Routing {
    /// A dense matmul has none.
    pub fn of(signature: &Signature, strips: &Strips, max_rows: usize) -> Checked<Option<Self>> {
        if !signature.op.reads_experts() {
            return Ok(None);
        }
        let operand = strips.inputs().end;
        let layout = RouteLayout::of(&signature.inputs[operand], max_rows)?;
        let result_stride = signature.outputs[0].width() / layout.chosen;
        // A strip's padding would land on the next rank's result.
        let unit = if strips.swiglu { BLOCK } else { STRIP };
        if !result_stride.is_multiple_of(unit) {
            return Err(format!("an expert's outputs must be a multiple of {unit}, and are {result_stride}"));
        }
        let input_stride = if signature.inputs[X].width() == strips.depth { 0 } else { strips.depth };
        Ok(Some(Self { layout, operand, input_stride, result_stride }))
    }
}
