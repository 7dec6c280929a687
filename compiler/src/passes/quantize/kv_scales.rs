//! Applies the scales of an FP8 KV cache at compile time.
//!
//! A scale only moves E4M3's range, so the next power of two serves as well, and that can go into
//! the weights exactly: keys are divided by it and queries multiplied, and values are divided by
//! theirs and the output projection multiplied. No kernel ever sees a scale.

use std::collections::HashMap;

use eitri_ir::number::{Nvfp4, TensorScale};
use eitri_ir::tensor::{SourceTensor, WeightError, Weights};
use eitri_ir::{Function, Module, Node, Op, Type, Value};

use super::{input_scale_of, sibling};

pub const SCALES: [&str; 2] = ["k_scale", "v_scale"];

/// A weight that can carry a scale, and the offset that its op adds to it before use.
type Carrier = (String, f32);

/// The model's weights, with the KV scales folded into them.
pub struct Rescaled<'a> {
    weights: &'a dyn Weights,
    /// Each weight's factor and offset.
    changes: HashMap<String, (f32, f32)>,
}

impl<'a> Rescaled<'a> {
    pub fn new(definition: &Module, weights: &'a dyn Weights) -> Result<Self, WeightError> {
        let mut rescaled = Self { weights, changes: HashMap::new() };
        for function in definition.entries().map(|entry| definition.inline(entry)) {
            for attention in function.nodes.iter().filter(|node| node.op.scores().is_some()) {
                rescaled.fold(&function, attention)?;
            }
        }
        Ok(rescaled)
    }

    fn fold(&mut self, function: &Function, attention: &Node) -> Result<(), WeightError> {
        let Some(append) = function.producer(attention.inputs[1]).filter(|node| node.op == Op::KvAppend)
        else {
            return Ok(());
        };
        let output = projection_after(function, attention.results[0]);
        let partners = [carriers(function, attention.inputs[0]), output.map(|name| vec![(name.into(), 0.0)])];
        for ((&value, part), partners) in append.inputs[1..].iter().zip(SCALES).zip(partners) {
            let Some(name) = scale_name(function, value, part) else { continue };
            let Some(scale) = self.weights.scale(&name)? else { continue };
            let (Some(own), Some(partners)) = (carriers(function, value), partners) else {
                log::warn!("this definition has no weight that can take in `{name}`, so that scale is 1");
                continue;
            };
            let power = scale.log2().ceil().exp2();
            // A checkpoint that has only its headers gives ones too, and has no numbers to change.
            if power == 1.0 {
                continue;
            }
            self.changes.extend(own.into_iter().map(|(name, offset)| (name, (power.recip(), offset))));
            self.changes.extend(partners.into_iter().map(|(name, offset)| (name, (power, offset))));
            self.changes.extend(
                output.filter(|_| part == SCALES[1]).map(|name| (input_scale_of(name), (power.recip(), 0.0))),
            );
        }
        Ok(())
    }
}

/// Warns if the weights have KV scales, because those cannot be folded into a graph that is already fused.
pub fn warn_of_unused_scales(fused: &Module, weights: &dyn Weights) -> Result<(), WeightError> {
    for (weight, _) in fused.weights() {
        for name in SCALES.map(|part| sibling(&weight, part)) {
            if weights.scale(&name)?.is_some() {
                log::warn!(
                    "a graph with formats or fused ops cannot take in KV scales such as `{name}`, so they \
                     are 1; to apply them, compile definition.ir"
                );
                return Ok(());
            }
        }
    }
    Ok(())
}

/// A key's or a value's scale is named after the linear that makes it.
pub fn scale_name(function: &Function, value: Value, part: &str) -> Option<String> {
    match function.producer(value)? {
        Node { op: Op::Linear, inputs, .. } => Some(sibling(function.weight_name(inputs[1])?, part)),
        node => scale_name(function, *node.inputs.first()?, part),
    }
}

fn only_reader(function: &Function, value: Value) -> Option<&Node> {
    let mut readers = function.readers(value);
    readers.next().filter(|_| readers.next().is_none() && !function.results.contains(&value))
}

/// The weights that `value` is proportional to, if nothing else depends on them.
fn carriers(function: &Function, value: Value) -> Option<Vec<Carrier>> {
    let node = only_reader(function, value).and(function.producer(value))?;
    let own = |offset: f32| Some(vec![(function.weight_name(node.inputs[1])?.into(), offset)]);
    match node.op {
        Op::Rope(_) | Op::Scale { .. } => carriers(function, node.inputs[0]),
        Op::Bias => Some([own(0.0)?, carriers(function, node.inputs[0])?].concat()),
        Op::Linear => own(0.0),
        Op::RmsNorm(norm) => own(norm.offset.0 as f32),
        _ => None,
    }
}

fn projection_after(function: &Function, value: Value) -> Option<&str> {
    match only_reader(function, value)? {
        Node { op: Op::Linear, inputs, .. } => function.weight_name(inputs[1]),
        Node { op: Op::Mul, inputs, results } if inputs[0] != inputs[1] => {
            projection_after(function, results[0])
        }
        _ => None,
    }
}

impl Weights for Rescaled<'_> {
    fn find(&self, name: &str, ty: &Type) -> Result<SourceTensor<'_>, WeightError> {
        let given = self.weights.find(name, ty)?;
        let Some(&(factor, offset)) = self.changes.get(name) else { return Ok(given) };
        Ok(match given {
            SourceTensor::Fp8(mut quantized) => {
                for scale in &mut quantized.scales {
                    *scale *= factor;
                }
                SourceTensor::Fp8(quantized)
            }
            SourceTensor::Nvfp4(quantized) => {
                let tensor_scale = match quantized.tensor_scale {
                    TensorScale::Multiplier(scale) => TensorScale::Multiplier(scale * factor),
                    TensorScale::Divisor(scale) => TensorScale::Divisor(scale / factor),
                };
                SourceTensor::Nvfp4(Nvfp4 { tensor_scale, ..quantized })
            }
            dense => {
                let values = dense.values(0..ty.shape().iter().product()).into_iter();
                SourceTensor::from_f32(
                    &values.map(|value| (value + offset) * factor - offset).collect::<Vec<_>>(),
                )
            }
        })
    }

    fn scale(&self, name: &str) -> Result<Option<f32>, WeightError> {
        Ok(self
            .weights
            .scale(name)?
            .map(|scale| scale * self.changes.get(name).map_or(1.0, |&(factor, _)| factor)))
    }
}
