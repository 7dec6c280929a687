//! Ops whose result is made block by block, with no reduction and no state.

use eitri_ir::image::{GROUP_PATCHES, GROUP_SIDE};
use eitri_ir::layout::WeightLayout;
use eitri_ir::layout::routes::RouteLayout;
use eitri_ir::number::BLOCK;
use eitri_ir::operands::combine;
use eitri_ir::{Format, Op, Signature, Slice};

use crate::emit::{Float, Int, Ptr};
use crate::math::{decay, gelu, gelu_by_tanh, sigmoid, silu, soft_cap};
use crate::routes::{Routes, route_layout};
use crate::shapes::check_slice;
use crate::step::StepView;
use crate::{Checked, not_lowerable, tables, whole_blocks};

/// An op that [`Operands::block`] can compute, with the sizes that it needs.
pub enum Elementwise {
    Add,
    Bias,
    Mul,
    MulRows,
    Silu,
    Sigmoid,
    Gelu,
    GeluByTanh,
    Scale(f32),
    SoftCap(f32),
    Decay,
    /// Loading and storing do the work of `quantize` and `widen`.
    Convert,
    Slice(Slice),
    Pick,
    Embed(WeightLayout),
    EmbedOrInput(WeightLayout),
    AddGrid {
        side: usize,
        width: usize,
    },
    Merge {
        patch_width: usize,
    },
    Concat {
        first_width: usize,
    },
    Combine {
        routes: RouteLayout,
        width: usize,
        has_shared: bool,
    },
}

impl Elementwise {
    pub fn of(signature: &Signature, tied: Option<&WeightLayout>) -> Checked<Self> {
        Ok(match (&signature.op, &signature.inputs[..]) {
            (Op::Add, _) => Self::Add,
            (Op::Bias, _) => Self::Bias,
            (Op::Mul, _) => Self::Mul,
            (Op::MulRows, _) => Self::MulRows,
            (Op::Silu, _) => Self::Silu,
            (Op::Sigmoid, _) => Self::Sigmoid,
            (Op::Gelu { tanh: false }, _) => Self::Gelu,
            (Op::Gelu { tanh: true }, _) => Self::GeluByTanh,
            (Op::Scale { factor }, _) => Self::Scale(factor.0 as f32),
            (Op::SoftCap { limit }, _) => Self::SoftCap(limit.0 as f32),
            (Op::Decay, _) => Self::Decay,
            (Op::Quantize { .. } | Op::Widen, _) => Self::Convert,
            (Op::Pick, _) => Self::Pick,
            (&Op::Slice(slice), _) => {
                check_slice(slice)?;
                Self::Slice(slice)
            }
            (Op::Embed, [_, table]) => Self::Embed(tables::layout(table, tied)?),
            (Op::EmbedOrInput, [_, table, _]) => Self::EmbedOrInput(tables::layout(table, tied)?),
            (Op::AddGrid, [_, table]) if table.format() == Format::Bf16 => {
                Self::AddGrid { side: table.shape()[0].isqrt(), width: table.width() }
            }
            (Op::Merge, [x]) => {
                whole_blocks("a patch's width", &[x.width()])?;
                Self::Merge { patch_width: x.width() }
            }
            (Op::Concat, [first, second]) => {
                whole_blocks("each part's width", &[first.width(), second.width()])?;
                Self::Concat { first_width: first.width() }
            }
            (Op::Combine | Op::FusedCombine, inputs) => {
                let width = signature.outputs[0].width();
                whole_blocks("the width of an expert's result", &[width])?;
                // It reads only the choices, whose places do not depend on the plan.
                let routes = route_layout(&inputs[combine::ROUTES], 1)?;
                Self::Combine { routes, width, has_shared: signature.op.is_fused() }
            }
            _ => return not_lowerable(),
        })
    }
}

pub fn source_column(slice: Slice, column: Int<'_>) -> Int<'_> {
    column / slice.len * slice.period + slice.start + column % slice.len
}

/// How a target reaches an op's inputs, by their positions.
pub struct Operands<'a, 'k> {
    pub step: StepView<'k>,
    /// Loads the block of an input at a row and a column.
    pub load: &'a dyn Fn(usize, Int<'k>, Int<'k>) -> Float<'k>,
    pub pointer: &'a dyn Fn(usize) -> Ptr<'k>,
}

impl<'k> Operands<'_, 'k> {
    pub fn block(&self, op: &Elementwise, row: Int<'k>, column: Int<'k>) -> Float<'k> {
        let Self { step, load, pointer } = self;
        let x = |input: usize| load(input, row, column);
        let vector = |input: usize| pointer(input).words(column).floats(BLOCK);
        let only_number = |input: usize| load(input, row, row.k.index(0)).lane(0);
        let embedded = |layout: &WeightLayout| {
            let token = step.token(row);
            tables::block(layout, pointer(1), token, column)
        };
        match *op {
            Elementwise::Add => x(0) + x(1),
            Elementwise::Bias => x(0) + vector(1),
            Elementwise::Mul => x(0) * x(1),
            Elementwise::MulRows => x(0) * only_number(1),
            Elementwise::Silu => silu(x(0)),
            Elementwise::Sigmoid => sigmoid(x(0)),
            Elementwise::Gelu => gelu(x(0)),
            Elementwise::GeluByTanh => gelu_by_tanh(x(0)),
            Elementwise::Scale(factor) => x(0) * factor,
            Elementwise::SoftCap(limit) => soft_cap(x(0), limit),
            Elementwise::Decay => decay(x(0), vector(1), vector(2)),
            Elementwise::Convert => x(0),
            Elementwise::Slice(slice) => load(0, row, source_column(slice, column)),
            Elementwise::Pick => load(0, step.picked(row), column),
            Elementwise::Embed(ref layout) => embedded(layout),
            Elementwise::EmbedOrInput(ref layout) => {
                row.k.update_when(step.is_image(row), &[embedded(layout)], || vec![x(2)])[0]
            }
            Elementwise::AddGrid { side, width } => {
                let size = step.image_size();
                let place = step.place_of(row);
                let mut sum = x(0);
                for (down, down_share) in grid_lines(place[0], size[0], side) {
                    for (across, across_share) in grid_lines(place[1], size[1], side) {
                        let point = tables::bf16_block(pointer(1), width, down * side + across, column);
                        sum = point.mul_add(down_share * across_share, sum);
                    }
                }
                sum
            }
            Elementwise::Merge { patch_width } => {
                load(0, row * GROUP_PATCHES + column / patch_width, column % patch_width)
            }
            Elementwise::Concat { first_width } => {
                let is_first = column.lt(first_width);
                let of_first = load(0, row, column.min(first_width - BLOCK));
                let of_second = load(1, row, (column - first_width).max(0));
                is_first.select(of_first, of_second)
            }
            Elementwise::Combine { routes, width, has_shared } => {
                use combine::{GATE, RESIDUAL, RESULTS, ROUTES, SHARED};
                let routed = Routes::at(pointer(ROUTES), routes)
                    .combine(row, |rank| load(RESULTS, row, column + rank * width));
                if has_shared {
                    x(RESIDUAL) + (routed + x(SHARED) * sigmoid(only_number(GATE)))
                } else {
                    routed
                }
            }
        }
    }
}

/// Along a side of so many tokens, the two lines of a grid that are nearest to a patch, each with its share.
fn grid_lines<'k>(place: Int<'k>, tokens: Int<'k>, side: usize) -> [(Int<'k>, Float<'k>); 2] {
    let last_place = tokens * GROUP_SIDE - 1;
    let stretched = place * (side - 1);
    let before = stretched / last_place;
    let beyond = (stretched % last_place).to_float() / last_place.to_float();
    [(before, -beyond + 1.0), ((before + 1).min(side - 1), beyond)]
}
