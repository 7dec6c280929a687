//! How a matmul's weights are merged.
//!
//! The merged columns are cut into strips of two blocks. Each weight starts a new strip, except
//! that SwiGLU pairs a block of gate with the same block of up. An epilogue therefore needs only
//! one strip of one row, on any target.

use std::ops::Range;

use crate::number::BLOCK;
use crate::tensor::Tensor;
use crate::{Epilogue, Format, Matmul, Op, Signature, Type};

pub const STRIP: usize = 2 * BLOCK;
/// Each half of a strip lies within one row of FP8's square blocks, so a strip has two of their scales at a time.
pub const HALF_SCALES_BYTES: usize = 2 * size_of::<f32>();

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strips {
    /// Each weight has this many outputs.
    pub(crate) widths: Vec<usize>,
    pub swiglu: bool,
    /// Every weight has this many inputs.
    pub depth: usize,
    pub format: Format,
}

impl Strips {
    /// The op and the strips of a `linear` or `matmul`, or those of one expert.
    pub fn of(signature: &Signature) -> Option<(Matmul, Self)> {
        let op = match signature.op {
            Op::Linear | Op::ExpertLinear => Matmul { epilogue: Epilogue::Split, to: Format::F32 },
            Op::Matmul(op) => op,
            Op::ExpertSwiglu { to } => Matmul { epilogue: Epilogue::Swiglu, to },
            _ => return None,
        };
        let is_routed = signature.op.reads_experts();
        let others =
            [is_routed, op.epilogue.has_residual(), op.epilogue.bias().is_some(), op.to.has_tensor_scale()];
        let later_inputs = others.into_iter().filter(|&is_there| is_there).count();
        let weights = &signature.inputs[1..signature.inputs.len() - later_inputs];
        let widths = weights.iter().map(|weight| weight.shape()[usize::from(is_routed)]).collect();
        let swiglu = op.epilogue == Epilogue::Swiglu;
        Some((op, Self { widths, swiglu, depth: weights[0].width(), format: weights[0].format() }))
    }

    /// The strips of one weight that is merged with no other.
    pub fn of_table(table: &Type) -> Self {
        Self { widths: vec![table.shape()[0]], swiglu: false, depth: table.width(), format: table.format() }
    }

    /// Which of the op's inputs are the weights.
    pub fn inputs(&self) -> Range<usize> {
        1..1 + self.widths.len()
    }

    /// The strips that make each of the op's results.
    pub fn results(&self) -> Vec<Range<usize>> {
        if self.swiglu {
            let only = 0..self.widths[0].div_ceil(BLOCK);
            return vec![only];
        }
        let mut results = vec![];
        let mut start = 0;
        for width in &self.widths {
            let end = start + width.div_ceil(STRIP);
            results.push(start..end);
            start = end;
        }
        results
    }

    pub fn count(&self) -> usize {
        self.results().last().map_or(0, |strips| strips.end)
    }

    /// Each column of `strip` that is not padding, with its weight and its elements there.
    pub(super) fn sources<'t>(
        &self,
        strip: usize,
        tensors: &'t [Tensor],
    ) -> impl Iterator<Item = (usize, &'t Tensor<'t>, Range<usize>)> {
        let result = self.results().into_iter().enumerate().find(|(_, strips)| strips.contains(&strip));
        (0..STRIP).filter_map(move |column| {
            let (result, strips) = result.as_ref()?;
            let (weight, row) = if self.swiglu {
                (column / BLOCK, strip * BLOCK + column % BLOCK)
            } else {
                (*result, (strip - strips.start) * STRIP + column)
            };
            (row < self.widths[weight])
                .then(|| (column, &tensors[weight], row * self.depth..(row + 1) * self.depth))
        })
    }

    /// The size of [`Strips::factors`], with which the GPU layouts begin.
    pub fn factor_bytes(&self) -> usize {
        self.count() * STRIP * size_of::<f32>()
    }

    /// Each column's tensor scale.
    pub(super) fn factors(&self, tensors: &[Tensor]) -> Vec<f32> {
        let mut factors = vec![0.0; self.count() * STRIP];
        for (strip, factors) in factors.chunks_mut(STRIP).enumerate() {
            for (column, tensor, elements) in self.sources(strip, tensors) {
                factors[column] = tensor.scale(elements.start);
            }
        }
        factors
    }
}
