//! Which formats each linear gets.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use eitri_ir::number::{BLOCK, GROUP};
use eitri_ir::tensor::{WeightError, Weights};
use eitri_ir::{ENCODE, Format, Function, Module, Node, Op, STEP, Type, Value, experts};
use indexmap::IndexMap;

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
    /// A router's input gets this format.
    pub router: Format,
    /// Whether int8 activations become `int8x64` where their width allows it, which is faster.
    pub groups_int8: bool,
    /// Whether the target multiplies experts with narrow floats. Elsewhere those would only cost precision.
    pub experts_take_narrow_floats: bool,
    /// These weights have formats of their own, unless they are quantized already.
    pub own_formats: HashMap<String, Format>,
    pub weights: Option<&'a dyn Weights>,
}

pub struct Formats {
    pub weight: Format,
    pub activations: Format,
    pub input_scale: Option<f32>,
}

/// A weight whose format can be chosen: an embedding, or that of a linear or a stack of experts.
pub struct Matrix {
    pub name: String,
    pub format: Format,
    pub is_published: bool,
}

impl Recipe<'_> {
    pub fn uniform(precision: Precision) -> Self {
        Self {
            precision,
            sixteen: precision.activations,
            router: Format::F32,
            groups_int8: true,
            experts_take_narrow_floats: false,
            own_formats: HashMap::new(),
            weights: None,
        }
    }

    /// Publishers leave a vision tower in bf16, since four bits cost it too much. Where the model multiplies
    /// integers, the tower does too, with eight bits in each weight. No format of the checkpoint's is kept.
    pub fn of_tower(&self) -> Self {
        let (weights, activations) = match self.precision.activations {
            Format::Int8 => (Format::Int8, Format::Int8),
            _ => (Format::Bf16, self.sixteen),
        };
        Self {
            precision: Precision { weights, activations, ..self.precision },
            groups_int8: false,
            weights: None,
            ..self.clone()
        }
    }

    /// An embedding that `is_tied` to a linear has its format, so that the weight is stored once.
    pub fn embedding(&self, name: &str, ty: &Type, is_tied: bool) -> Result<Format, WeightError> {
        if !is_tied {
            return Ok(self.own_formats.get(name).copied().unwrap_or(Format::Bf16));
        }
        Ok(match self.linear(name, ty)?.weight {
            format @ (Format::Nvfp4 | Format::Int8 | Format::Fp8) => format,
            _ => Format::Bf16,
        })
    }

    /// Lists them in the order of their first use. Routers and a vision tower have none.
    pub fn matrices(&self, module: &Module) -> Result<Vec<Matrix>, WeightError> {
        let tied = weights_of_linears(module);
        let mut matrices = IndexMap::new();
        for function in
            module.entries().filter(|entry| entry.name != ENCODE).map(|entry| module.inline(entry))
        {
            for node in &function.nodes {
                let Some(&weight) = node.inputs.get(1) else { continue };
                let Some(name) = function.weight_name(weight) else { continue };
                let ty = function.ty(weight);
                let format = match node.op {
                    Op::Embed | Op::EmbedOrInput => self.embedding(name, ty, tied.contains(name))?,
                    Op::Linear if weighs_experts(&function, node.results[0]) => continue,
                    Op::Linear | Op::ExpertLinear => self.formats(&function, node, name)?.weight,
                    _ => continue,
                };
                let is_published = self.published_in_all(name, ty)?.is_some();
                matrices.insert(name.to_string(), Matrix { name: name.into(), format, is_published });
            }
        }
        Ok(matrices.into_values().collect())
    }

    /// The formats of a `linear` or an `expert-linear`, whose weight has the full name `name`.
    pub fn formats(&self, function: &Function, node: &Node, name: &str) -> Result<Formats, WeightError> {
        let ty = function.ty(node.inputs[1]);
        let mut formats = if node.op.reads_experts() {
            self.experts(name, ty)?
        } else if weighs_experts(function, node.results[0]) {
            let weight = self.published(name, ty)?.unwrap_or(Format::Bf16);
            Formats { weight, activations: self.router, input_scale: None }
        } else {
            self.linear(name, ty)?
        };
        if formats.activations == Format::Int8 && self.groups_int8 && ty.width().is_multiple_of(GROUP) {
            formats.activations = Format::Int8x64;
        }
        Ok(formats)
    }

    fn unpublished(&self, name: &str) -> Format {
        self.own_formats.get(name).copied().unwrap_or(self.precision.weights)
    }

    fn published(&self, name: &str, ty: &Type) -> Result<Option<Format>, WeightError> {
        match self.weights {
            Some(weights) if ty.width().is_multiple_of(BLOCK) => Ok(weights.find(name, ty)?.format()),
            _ => Ok(None),
        }
    }

    /// The same for a weight that may be a stack.
    fn published_in_all(&self, name: &str, ty: &Type) -> Result<Option<Format>, WeightError> {
        let mut published = BTreeSet::new();
        for (member, ty) in experts::members(&Op::Weight { name: name.into() }, ty) {
            if let Op::Weight { name } = member {
                published.insert(self.published(&name, &ty)?);
            }
        }
        if published.len() > 1 {
            let problem = "has experts in different formats; use a checkpoint with one for all of a layer's";
            return Err(WeightError { name: name.into(), problem: problem.into() });
        }
        Ok(published.pop_first().flatten())
    }

    /// A row is rounded once for all of its experts, so they share one input scale.
    fn experts(&self, name: &str, ty: &Type) -> Result<Formats, WeightError> {
        let published = self.published_in_all(name, ty)?;
        let weight = published.unwrap_or(self.unpublished(name));
        if self.experts_take_narrow_floats {
            return self.with_activations(weight, published.is_some(), name, ty);
        }
        let activations = match (weight, self.precision.activations) {
            (Format::Nvfp4 | Format::Int8, Format::Int8) => Format::Int8,
            _ => self.sixteen,
        };
        Ok(Formats { weight, activations, input_scale: None })
    }

    /// A published format is kept.
    fn linear(&self, name: &str, ty: &Type) -> Result<Formats, WeightError> {
        let published = self.published(name, ty)?;
        self.with_activations(published.unwrap_or(self.unpublished(name)), published.is_some(), name, ty)
    }

    /// Published weights without an input scale take no 4- or 8-bit floats.
    fn with_activations(
        &self,
        weight: Format,
        is_published: bool,
        name: &str,
        ty: &Type,
    ) -> Result<Formats, WeightError> {
        let scale = match self.weights {
            Some(weights) if ty.width().is_multiple_of(BLOCK) => weights.scale(&input_scale_of(name))?,
            _ => None,
        };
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
            _ if weight == wanted && !is_published => weight,
            _ => self.sixteen,
        };
        Ok(Formats { weight, activations, input_scale: scale.filter(|_| activations.has_tensor_scale()) })
    }
}

/// Whether a value is a router's logits or a shared expert's gate. Their weights are tiny, and an error in them
/// swaps whole experts, so they are not rounded further.
fn weighs_experts(function: &Function, value: Value) -> bool {
    function.readers(value).any(|reader| match reader.op {
        Op::Route { .. } => true,
        Op::MulRows => reader.inputs[1] == value,
        Op::Sigmoid => weighs_experts(function, reader.results[0]),
        _ => false,
    })
}

/// The full names of the weights that a module's linears multiply by.
pub fn weights_of_linears(module: &Module) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for function in module.entries().map(|entry| module.inline(entry)) {
        for node in function.nodes.iter().filter(|node| node.op == Op::Linear) {
            names.extend(function.weight_name(node.inputs[1]).map(String::from));
        }
    }
    names
}

/// The name of another tensor of a weight's module.
pub fn sibling(weight: &str, part: &str) -> String {
    format!("{}.{part}", weight.strip_suffix(".weight").unwrap_or(weight))
}

/// The name of the scale of a weight's input. A stack has one for all of its experts, so that name has no number.
pub fn input_scale_of(weight: &str) -> String {
    sibling(&weight.replace(&format!("{}.", experts::EACH), ""), "input_scale")
}

/// The weight that makes the model's logits.
pub fn head_of(module: &Module) -> Option<String> {
    let step = module.inline(module.function(STEP)?);
    let mut node = step.producer(*step.results.get(1)?)?;
    while matches!(node.op, Op::Bias | Op::Scale { .. } | Op::SoftCap { .. }) {
        node = step.producer(node.inputs[0])?;
    }
    if node.op != Op::Linear {
        return None;
    }
    step.weight_name(node.inputs[1]).map(String::from)
}
