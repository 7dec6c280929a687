//! Gives weights and caches their formats, and makes every rounding of an activation a node.

use std::collections::HashMap;
use std::fmt;

use eitri_ir::{Format, Function, Module, Op, Type, Value};

/// Without calibration, activations rely on the range of their format alone.
const ACTIVATION_TENSOR_SCALE: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Precision {
    /// The weights of linears. Embeddings are bf16, and small weights f32.
    pub weights: Format,
    /// The inputs of linears.
    pub activations: Format,
    pub kv: Format,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} weights, {} activations, {} KV", self.weights, self.activations, self.kv)
    }
}

/// `module` must be verified, and hold no formats but f32.
pub fn quantize(module: &Module, precision: Precision) -> Module {
    let functions = module.functions.iter().map(|function| Pass::run(function, precision)).collect();
    Module { functions }
}

struct Pass<'f> {
    old: &'f Function,
    new: Function,
    precision: Precision,
    copies: HashMap<Value, Value>,
    /// Readers of one value share its rounding, which lets them be merged.
    rounded: HashMap<(Value, Format), Value>,
}

impl<'f> Pass<'f> {
    fn run(old: &'f Function, precision: Precision) -> Function {
        let new = Function::new(&old.name);
        let mut pass = Self { old, new, precision, copies: HashMap::new(), rounded: HashMap::new() };
        for &param in &old.params {
            let copy = pass.new.add_param(pass.retyped(param));
            pass.copies.insert(param, copy);
        }
        for node in &old.nodes {
            let mut inputs: Vec<Value> = node.inputs.iter().map(|input| pass.copies[input]).collect();
            pass.set_formats(&node.op, &mut inputs);
            let types = node.results.iter().map(|&result| pass.retyped(result)).collect();
            let results = pass.new.push(node.op.clone(), inputs, types);
            pass.copies.extend(node.results.iter().copied().zip(results));
        }
        pass.new.results = old.results.iter().map(|result| pass.copies[result]).collect();
        pass.new
    }

    fn retyped(&self, value: Value) -> Type {
        match self.old.ty(value) {
            cache @ Type::Kv { .. } => cache.with_format(self.precision.kv),
            other => other.clone(),
        }
    }

    fn set_formats(&mut self, op: &Op, inputs: &mut [Value]) {
        match (op, inputs) {
            (Op::Embed, [_, table]) => self.store_as(*table, Format::Bf16),
            (Op::Linear, [x, weight]) => {
                *x = self.round(*x, self.precision.activations);
                self.store_as(*weight, self.precision.weights);
            }
            (Op::KvAppend, [_, k, v]) => [*k, *v] = [*k, *v].map(|x| self.round(x, self.precision.kv)),
            _ => {}
        }
    }

    fn store_as(&mut self, weight: Value, format: Format) {
        self.new.set_type(weight, self.new.ty(weight).with_format(format));
    }

    fn round(&mut self, x: Value, to: Format) -> Value {
        *self.rounded.entry((x, to)).or_insert_with(|| {
            let mut inputs = vec![x];
            if to.has_tensor_scale() {
                let scale = Op::Constant { value: ACTIVATION_TENSOR_SCALE.into() };
                inputs.extend(self.new.push(
                    scale,
                    vec![],
                    vec![Type::Weight { format: Format::F32, shape: vec![1] }],
                ));
            }
            let ty = self.new.ty(x).with_format(to);
            self.new.push(Op::Quantize { to }, inputs, vec![ty])[0]
        })
    }
}
