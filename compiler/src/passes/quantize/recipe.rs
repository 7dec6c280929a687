//! Which formats each linear gets.

use std::fmt;

use eitri_ir::number::BLOCK;
use eitri_ir::tensor::{WeightError, Weights};
use eitri_ir::{Format, Module, Op, STEP, Type};

pub const INPUT_SCALE: &str = "input_scale";

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Precision {
    /// This format is for the linears that are not quantized already. Vectors and filters stay f32.
    pub weights: Format,
    /// This format is for the inputs of those linears whose weights it goes with.
    pub activations: Format,
    pub kv: Format,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} weights, {} activations, {} KV", self.weights, self.activations, self.kv)
    }
}

#[derive(Clone)]
pub struct Recipe<'a> {
    pub precision: Precision,
    /// The inputs of any other linear get this 16-bit format.
    pub sixteen: Format,
    /// This names the LM head's weight, if that has a format of its own.
    pub head: Option<(String, Format)>,
    pub weights: Option<&'a dyn Weights>,
}

pub struct Formats {
    pub weight: Format,
    pub activations: Format,
    pub input_scale: Option<f32>,
}

impl Recipe<'_> {
    pub fn uniform(precision: Precision) -> Self {
        Self { precision, sixteen: precision.activations, head: None, weights: None }
    }

    /// An embedding that is tied to an int8 LM head shares its table, since int8 is exact enough.
    pub fn embedding(&self, name: &str) -> Format {
        if self.head == Some((name.into(), Format::Int8)) { Format::Int8 } else { Format::Bf16 }
    }

    /// A published format is kept. Published weights without an input scale take no 4- or 8-bit floats.
    pub fn linear(&self, name: &str, ty: &Type) -> Result<Formats, WeightError> {
        let (published, scale) = match self.weights {
            Some(weights) if ty.width().is_multiple_of(BLOCK) => {
                (weights.find(name, ty)?.format(), weights.scale(&sibling(name, INPUT_SCALE))?)
            }
            _ => (None, None),
        };
        let head = self.head.as_ref().filter(|(head, _)| head == name).map(|&(_, format)| format);
        let weight = published.or(head).unwrap_or(self.precision.weights);
        let wanted = self.precision.activations;
        let activations = match (weight, wanted) {
            (Format::Nvfp4 | Format::Int8, Format::Int8) | (_, Format::F16 | Format::Bf16 | Format::F32) => {
                wanted
            }
            (Format::Nvfp4, Format::Nvfp4) | (Format::Fp8, Format::Nvfp4 | Format::Fp8)
                if scale.is_some() =>
            {
                weight
            }
            _ if weight == wanted && published.is_none() => weight,
            _ => self.sixteen,
        };
        Ok(Formats { weight, activations, input_scale: scale.filter(|_| activations.has_tensor_scale()) })
    }
}

/// The name of another tensor of a weight's module.
pub fn sibling(weight: &str, part: &str) -> String {
    format!("{}.{part}", weight.strip_suffix(".weight").unwrap_or(weight))
}

/// The weight that makes the model's logits.
pub fn head_of(module: &Module) -> Option<String> {
    let step = module.inline(module.function(STEP)?);
    let linear = step.producer(*step.results.get(1)?).filter(|node| node.op == Op::Linear)?;
    step.weight_name(linear.inputs[1]).map(String::from)
}
