//! Gives weights and caches their formats, and makes every rounding of an activation a node.
//!
//! Each linear has its own formats, so a function is rewritten for each call. Equal results are shared.

pub(crate) mod budget;
pub(crate) mod kv_scales;
mod patterns;
mod recipe;

use std::collections::{BTreeSet, HashMap};

use eitri_ir::tensor::WeightError;
use eitri_ir::{ENCODE, Format, Function, Module, Node, Op, Type, Value};
pub use patterns::FormatRule;
pub(crate) use patterns::named_formats;
use recipe::weights_of_linears;
pub use recipe::{Precision, Recipe};
pub(crate) use recipe::{head_of, input_scale_of, sibling};

/// Without a scale, activations rely on the range of their format alone.
const ACTIVATION_TENSOR_SCALE: f64 = 1.0;

/// Gives all linears the same formats.
pub fn quantize(module: &Module, precision: Precision) -> Module {
    Recipe::uniform(precision).apply(module).expect("it reads no weights")
}

impl Recipe<'_> {
    /// `module` must be verified, and hold no formats but f32.
    pub fn apply(&self, module: &Module) -> Result<Module, WeightError> {
        let of_tower = self.of_tower();
        let of_linears = weights_of_linears(module);
        let mut versions = Versions { old: module, recipe: self, of_linears: &of_linears, made: vec![] };
        for entry in module.entries() {
            versions.recipe = if entry.name == ENCODE { &of_tower } else { self };
            versions.name_of(&entry.name, "")?;
        }
        Ok(Module {
            functions: versions
                .made
                .into_iter()
                .map(|(name, mut function)| {
                    function.name = name;
                    function
                })
                .collect(),
        })
    }
}

struct Versions<'a> {
    old: &'a Module,
    recipe: &'a Recipe<'a>,
    of_linears: &'a BTreeSet<String>,
    /// Each function that was made keeps its old name here, beside its new one.
    made: Vec<(String, Function)>,
}

impl Versions<'_> {
    /// The version of a function for the weights under `prefix`.
    fn name_of(&mut self, name: &str, prefix: &str) -> Result<String, WeightError> {
        let old = self.old.function(name).expect("the verifier found every callee");
        let pass = Pass {
            old,
            prefix,
            recipe: self.recipe,
            of_linears: self.of_linears,
            new: Function::new(name),
            copies: HashMap::new(),
            rounded: HashMap::new(),
        };
        let new = pass.run(self)?;
        if let Some((known, _)) = self.made.iter().find(|(_, made)| *made == new) {
            return Ok(known.clone());
        }
        let is_free = |name: &String| self.made.iter().all(|(taken, _)| taken != name);
        let others =
            (2..).map(|number| format!("{name}.{number}")).filter(|other| self.old.function(other).is_none());
        let name = [name.into()].into_iter().chain(others).find(is_free).expect("there is no end of names");
        self.made.push((name.clone(), new));
        Ok(name)
    }
}

struct Pass<'a> {
    old: &'a Function,
    prefix: &'a str,
    recipe: &'a Recipe<'a>,
    /// An embedding is tied if its table is among these weights.
    of_linears: &'a BTreeSet<String>,
    new: Function,
    copies: HashMap<Value, Value>,
    /// Readers of one value share its rounding where their scales agree, which lets them be merged.
    rounded: HashMap<(Value, Format, Option<u32>), Value>,
}

impl Pass<'_> {
    fn run(mut self, versions: &mut Versions) -> Result<Function, WeightError> {
        for &param in &self.old.params {
            let copy = self.new.add_param(self.retyped(param));
            self.copies.insert(param, copy);
        }
        for node in &self.old.nodes {
            let mut inputs: Vec<Value> = node.inputs.iter().map(|input| self.copies[input]).collect();
            self.set_formats(node, &mut inputs)?;
            let mut op = node.op.clone();
            if let Op::Call { function, scope } = &mut op {
                *function = versions.name_of(function, &format!("{}{scope}", self.prefix))?;
            }
            let types = node.results.iter().map(|&result| self.retyped(result)).collect();
            let halves = self.is_projection(node) && self.new.ty(inputs[0]).format() == Format::Nvfp4;
            let mut results = self.new.push(op, inputs, types);
            if halves {
                let rounded = self.round(results[0], Format::F16, None);
                results = self.new.push(Op::Widen, vec![rounded], self.new.types(&results));
            }
            self.copies.extend(node.results.iter().copied().zip(results));
        }
        self.new.results = self.old.results.iter().map(|result| self.copies[result]).collect();
        Ok(self.new)
    }

    /// Whether a node is one of the linears that share an input to feed a mixer, which is an op with a state. Their
    /// results are a layer's largest, and after four-bit inputs f16 loses nothing that counts.
    fn is_projection(&self, node: &Node) -> bool {
        let is_linear = |node: &&Node| node.op == Op::Linear;
        let siblings = || self.old.readers(node.inputs[0]).filter(is_linear);
        is_linear(&node) && siblings().any(|sibling| self.feeds_a_mixer(sibling.results[0]))
    }

    fn feeds_a_mixer(&self, value: Value) -> bool {
        self.old.readers(value).any(|reader| match reader.op {
            Op::Conv | Op::DeltaRule | Op::KvAppend => true,
            Op::RmsNorm(_) | Op::Rope(_) | Op::Bias => self.feeds_a_mixer(reader.results[0]),
            _ => false,
        })
    }

    fn retyped(&self, value: Value) -> Type {
        match self.old.ty(value) {
            cache @ Type::Kv { .. } => cache.with_format(self.recipe.precision.kv),
            other => other.clone(),
        }
    }

    fn set_formats(&mut self, node: &Node, inputs: &mut [Value]) -> Result<(), WeightError> {
        let own_name =
            node.inputs.get(1).and_then(|&weight| self.old.weight_name(weight)).unwrap_or_default();
        let name = format!("{}{own_name}", self.prefix);
        match (&node.op, inputs) {
            (op, [_, table, ..]) if op.reads_a_table() => {
                let is_tied = self.of_linears.contains(&name);
                let format = self.recipe.embedding(&name, self.old.ty(node.inputs[1]), is_tied)?;
                self.store_as(*table, format);
            }
            (Op::Linear | Op::ExpertLinear, [x, weight, ..]) => {
                let formats = self.recipe.formats(self.old, node, &name)?;
                *x = self.round(
                    *x,
                    formats.activations,
                    formats.input_scale.map(|scale| (input_scale_of(own_name), scale)),
                );
                self.store_as(*weight, formats.weight);
            }
            (Op::KvAppend, [_, k, v]) => {
                [*k, *v] = [*k, *v].map(|x| self.round(x, self.recipe.precision.kv, None))
            }
            _ => {}
        }
        Ok(())
    }

    fn store_as(&mut self, weight: Value, format: Format) {
        self.new.set_type(weight, self.new.ty(weight).with_format(format));
    }

    /// A scale is loaded by name, so that layers which differ only in their scales stay one function.
    fn round(&mut self, x: Value, to: Format, scale: Option<(String, f32)>) -> Value {
        if to == Format::F32 {
            return x;
        }
        *self.rounded.entry((x, to, scale.as_ref().map(|(_, scale)| scale.to_bits()))).or_insert_with(|| {
            let mut inputs = vec![x];
            if to.has_tensor_scale() {
                let leaf = scale
                    .map_or(Op::Constant { value: ACTIVATION_TENSOR_SCALE.into() }, |(name, _)| Op::Weight {
                        name,
                    });
                inputs.extend(self.new.push(
                    leaf,
                    vec![],
                    vec![Type::Weight { format: Format::F32, shape: vec![1] }],
                ));
            }
            let ty = self.new.ty(x).with_format(to);
            self.new.push(Op::Quantize { to }, inputs, vec![ty])[0]
        })
    }
}
