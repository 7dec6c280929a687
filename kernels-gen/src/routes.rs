//! How kernels read and write a `routes` value.

use eitri_ir::layout::routes::{GROUP_BYTES, GROUP_WORDS, MAX_CHOSEN, RouteLayout};
use eitri_ir::layout::{STRIP, Strips};
use eitri_ir::number::BLOCK;
use eitri_ir::operands::matmul::X;
use eitri_ir::{Signature, Type};

use crate::emit::{Float, Int, Integer, Operand, Ptr};
use crate::{Checked, not_lowerable};

pub fn route_layout(ty: &Type, max_rows: usize) -> Checked<RouteLayout> {
    let Type::Routes { experts, chosen } = *ty else { return not_lowerable() };
    if chosen > MAX_CHOSEN {
        return Err(format!("a row chooses at most {MAX_CHOSEN} experts"));
    }
    Ok(RouteLayout { experts, chosen, max_rows })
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
    pub fn at(base: Ptr<'k>, layout: RouteLayout) -> Self {
        Self { layout, base }
    }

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
        let layout = route_layout(&signature.inputs[operand], max_rows)?;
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
