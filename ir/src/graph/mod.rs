//! The graph IR: functions of typed values in single-assignment form.

mod builder;
mod fused;
mod infer;
mod inline;
mod op;
pub mod operands;
mod rope;
mod signature;
mod types;
mod verify;

use std::collections::{HashMap, HashSet};

pub use builder::Builder;
pub use op::*;
pub use signature::Signature;
pub use types::{Extent, Format, Type};
pub use verify::{MAX_HEAD_DIM, VerifyError};

use crate::experts;

/// The entry point that runs the model: `(tokens, states..) -> (hidden, logits, top, states..)`.
pub const STEP: &str = "step";
/// The entry point that runs the MTP layer. It takes `hidden` after `tokens` and returns as `step` does.
pub const DRAFT: &str = "draft";
/// The entry point that runs a vision tower on one image: `(patches) -> (embeddings)`. In a model that has it, `step`
/// takes those embeddings after `tokens`.
pub const ENCODE: &str = "encode";
/// The compiler cuts these two entry points from `draft`, and both are `(hidden) -> (top)`. The first ranks all
/// tokens, and the second only the places of a shortlist, whose rows the runner copies from the LM head.
pub const WHOLE_HEAD: &str = "whole-head";
pub const SHORTLIST: &str = "shortlist";

/// A list of functions, each after those it calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Module {
    pub functions: Vec<Function>,
}

impl Module {
    pub fn function(&self, name: &str) -> Option<&Function> {
        self.functions.iter().find(|function| function.name == name)
    }

    /// Each weight's full name and type, once for each use. A stack counts as its matrices. The module must be
    /// verified.
    pub fn weights(&self) -> Vec<(String, Type)> {
        let mut all = vec![];
        for flat in self.entries().map(|entry| self.inline(entry)) {
            for node in flat.nodes.iter().filter(|node| node.op.is_leaf()) {
                for (leaf, ty) in experts::members(&node.op, flat.ty(node.results[0])) {
                    if let Op::Weight { name } = leaf {
                        all.push((name, ty));
                    }
                }
            }
        }
        all
    }

    /// How many numbers each weight has. One that is used twice counts once.
    pub fn parameters(&self) -> HashMap<String, usize> {
        self.weights().into_iter().map(|(name, ty)| (name, ty.shape().iter().product())).collect()
    }

    /// The same for the weights that one token uses, so a stack counts only as many experts as a row chooses, and
    /// a vision tower does not count.
    pub fn active_parameters(&self) -> HashMap<String, usize> {
        let mut sizes = HashMap::new();
        for flat in self.entries().filter(|entry| entry.name != ENCODE).map(|entry| self.inline(entry)) {
            for node in &flat.nodes {
                let routing = Signature::of(&flat, node).routing();
                for &input in &node.inputs {
                    let Some(name) = flat.weight_name(input) else { continue };
                    let size: usize = flat.ty(input).shape().iter().product();
                    let active = routing.map_or(size, |[experts, chosen]| size / experts * chosen);
                    sizes.insert(name.to_string(), active);
                }
            }
        }
        sizes
    }

    /// The module without its other entry points, or what only those call.
    pub fn only(&self, entry: &str) -> Self {
        let mut needed = HashSet::from([entry]);
        let mut functions = vec![];
        for function in self.functions.iter().rev() {
            if needed.contains(function.name.as_str()) {
                for node in &function.nodes {
                    if let Op::Call { function: callee, .. } = &node.op {
                        needed.insert(callee);
                    }
                }
                functions.push(function.clone());
            }
        }
        functions.reverse();
        Self { functions }
    }

    /// The functions that no other function calls.
    pub fn entries(&self) -> impl Iterator<Item = &Function> {
        self.functions.iter().filter(|candidate| {
            let mut nodes = self.functions.iter().flat_map(|function| &function.nodes);
            !nodes.any(|node| matches!(&node.op, Op::Call { function, .. } if *function == candidate.name))
        })
    }
}

/// A parameter or a node's result, local to its function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(usize);

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Value>,
    pub results: Vec<Value>,
}

/// State is a value: the n-th state among the results is the next version of the n-th among the
/// parameters. Nodes follow the same convention.
#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    pub name: String,
    pub params: Vec<Value>,
    pub nodes: Vec<Node>,
    pub results: Vec<Value>,
    values: Vec<ValueInfo>,
}

#[derive(Clone, Debug, PartialEq)]
struct ValueInfo {
    name: String,
    ty: Type,
}

impl Function {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), params: vec![], nodes: vec![], results: vec![], values: vec![] }
    }

    /// A function that applies `op` to its parameters and does nothing else.
    pub fn of_op(name: &str, op: Op, inputs: &[Type], results: Vec<Type>) -> Self {
        let mut function = Self::new(name);
        let params = inputs.iter().map(|ty| function.add_param(ty.clone())).collect();
        function.results = function.push(op, params, results);
        function
    }

    pub fn add_param(&mut self, ty: Type) -> Value {
        let value = self.add_value(ty);
        self.params.push(value);
        value
    }

    /// Appends a node whose result types are already known; the verifier checks them.
    pub fn push(&mut self, op: Op, inputs: Vec<Value>, types: Vec<Type>) -> Vec<Value> {
        let results: Vec<Value> = types.into_iter().map(|ty| self.add_value(ty)).collect();
        self.nodes.push(Node { op, inputs, results: results.clone() });
        results
    }

    pub fn ty(&self, value: Value) -> &Type {
        &self.values[value.0].ty
    }

    pub fn types(&self, values: &[Value]) -> Vec<Type> {
        values.iter().map(|&value| self.ty(value).clone()).collect()
    }

    pub fn set_type(&mut self, value: Value, ty: Type) {
        self.values[value.0].ty = ty;
    }

    /// The node that gives `value`, unless it is a parameter.
    pub fn producer(&self, value: Value) -> Option<&Node> {
        self.nodes.iter().find(|node| node.results.contains(&value))
    }

    pub fn readers(&self, value: Value) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(move |node| node.inputs.contains(&value))
    }

    /// The name that `value` is loaded by, if it is a weight.
    pub fn weight_name(&self, value: Value) -> Option<&str> {
        if let Op::Weight { name } = &self.producer(value)?.op { Some(name) } else { None }
    }

    /// The states among `values`, in order.
    pub fn states<'a>(&'a self, values: &'a [Value]) -> impl Iterator<Item = Value> + 'a {
        values.iter().copied().filter(|&value| self.ty(value).is_state())
    }

    /// The states that `node` updates, as (old version, new version).
    pub fn updates<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = (Value, Value)> + 'a {
        self.states(&node.inputs).zip(self.states(&node.results))
    }

    pub(crate) fn value_name(&self, value: Value) -> &str {
        &self.values[value.0].name
    }

    pub(crate) fn rename(&mut self, value: Value, name: &str) {
        self.values[value.0].name = name.into();
    }

    fn add_value(&mut self, ty: Type) -> Value {
        let index = self.values.len();
        self.values.push(ValueInfo { name: index.to_string(), ty });
        Value(index)
    }
}
