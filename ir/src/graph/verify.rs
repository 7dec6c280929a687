//! Checks a module's invariants:
//!
//! - Function names are unique, and a callee comes before its caller.
//! - Every value is defined before it is used, and every dimension is positive and of sane size.
//! - Each node's result types are those that its op gives for its inputs.
//! - The stacks of experts, and no other weights, have a `*` in their names.
//! - Each version of a state has at most one writer, so that updates can happen in place.
//! - A function that returns states returns the last version of each, in the order it took them.

use std::collections::HashSet;

use super::{Format, Function, Module, Node, Op, Type, Value};
use crate::experts::EACH;
use crate::list;

pub(super) const MAX_DIMENSION: usize = 1 << 24;
/// Kernels are unrolled over a head, so their code grows with it.
pub const MAX_HEAD_DIM: usize = 4096;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("in @{function}, {place}: {cause}")]
pub struct VerifyError {
    pub function: String,
    /// The node at fault, as it is printed.
    pub place: String,
    /// This is the node's index. The count of nodes stands for `return`, and `None` for the function's
    /// header.
    pub node: Option<usize>,
    pub cause: String,
}

impl Module {
    pub fn verify(&self) -> Result<(), VerifyError> {
        for (index, function) in self.functions.iter().enumerate() {
            verify_function(function, &self.functions[..index])?;
        }
        Ok(())
    }
}

fn verify_function(function: &Function, earlier: &[Function]) -> Result<(), VerifyError> {
    let error = |node: Option<usize>, place: &str, cause: String| VerifyError {
        function: function.name.clone(),
        place: place.into(),
        node,
        cause,
    };
    if earlier.iter().any(|other| other.name == function.name) {
        return Err(error(None, "its header", "another function has this name".into()));
    }
    check_shapes(function, &function.params).map_err(|cause| error(None, "its parameters", cause))?;

    let mut defined: HashSet<Value> = function.params.iter().copied().collect();
    let mut latest: Vec<Value> = function.states(&function.params).collect();
    for (index, node) in function.nodes.iter().enumerate() {
        let blame = |cause| error(Some(index), &format!("`{}`", function.node_text(node)), cause);
        check_defined(function, &node.inputs, &defined).map_err(blame)?;
        check_shapes(function, &node.results).map_err(blame)?;
        check_types(function, node, earlier).map_err(blame)?;
        check_stacks(function, node).map_err(blame)?;
        advance_states(function, node, &mut latest).map_err(blame)?;
        defined.extend(&node.results);
    }

    check_defined(function, &function.results, &defined)
        .map_err(|cause| error(Some(function.nodes.len()), "`return`", cause))?;
    let returned: Vec<Value> = function.states(&function.results).collect();
    let only_reads = returned.is_empty() && latest.iter().all(|state| function.params.contains(state));
    if returned != latest && !only_reads {
        return Err(error(
            Some(function.nodes.len()),
            "`return`",
            format!("it must give the last version of each state, in order: {}", function.names(&latest)),
        ));
    }
    Ok(())
}

fn check_defined(function: &Function, values: &[Value], defined: &HashSet<Value>) -> Result<(), String> {
    match values.iter().find(|value| !defined.contains(value)) {
        Some(&value) => Err(format!("%{} is used before it is defined", function.value_name(value))),
        None => Ok(()),
    }
}

fn check_shapes(function: &Function, values: &[Value]) -> Result<(), String> {
    function.types(values).iter().try_for_each(Type::check)
}

impl Type {
    /// The typing rules take this for granted.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.shape().iter().any(|dim| !(1..=MAX_DIMENSION).contains(dim)) {
            return Err(format!("the dimensions of {self} must be between 1 and {MAX_DIMENSION}"));
        }
        let is_matrix = matches!(self, Type::Weight { shape, .. } if shape.len() > 1);
        if self.format() == Format::BlockFp8 && !is_matrix {
            return Err(format!("{self} is no matrix of weights, so it cannot have that format"));
        }
        if self.format() == Format::Int8x64 && !matches!(self, Type::Rows { .. }) {
            return Err(format!("{self} is not made of activations, so it cannot have that format"));
        }
        let run = self.format().scaled_run();
        if !self.width().is_multiple_of(run) {
            return Err(format!("the last dimension of {self} must be a multiple of {run}"));
        }
        Ok(())
    }
}

fn check_types(function: &Function, node: &Node, earlier: &[Function]) -> Result<(), String> {
    let inputs = function.types(&node.inputs);
    let declared = function.types(&node.results);
    let expected = match &node.op {
        op if op.is_leaf() => {
            return match (&inputs[..], &declared[..]) {
                ([], [Type::Weight { .. }]) => Ok(()),
                _ => Err("a leaf takes nothing and gives one weight".into()),
            };
        }
        Op::Call { function: name, .. } => {
            let callee = earlier.iter().find(|callee| callee.name == *name);
            let callee = callee.ok_or_else(|| format!("@{name} must be defined before it is called"))?;
            let params = callee.types(&callee.params);
            if params != inputs {
                return Err(format!("@{name} takes ({}), not ({})", list(&params), list(&inputs)));
            }
            callee.types(&callee.results)
        }
        op => op.infer(&inputs)?,
    };
    if expected == declared {
        Ok(())
    } else {
        Err(format!("it gives {}, not {}", list(&expected), list(&declared)))
    }
}

fn check_stacks(function: &Function, node: &Node) -> Result<(), String> {
    for &input in &node.inputs {
        let Type::Weight { shape, .. } = function.ty(input) else { continue };
        if shape.len() != 3 {
            continue;
        }
        let is_stack = function.weight_name(input).is_some_and(|name| name.contains(EACH));
        if is_stack != node.op.reads_experts() {
            return Err(format!(
                "the ops of experts, and no others, take a `weight` with a `{EACH}` for the expert's number in its name"
            ));
        }
    }
    Ok(())
}

fn advance_states(function: &Function, node: &Node, latest: &mut [Value]) -> Result<(), String> {
    for (old, new) in function.updates(node) {
        let state = latest.iter_mut().find(|state| **state == old);
        *state.ok_or_else(|| {
            format!("%{} was already updated; use its next version", function.value_name(old))
        })? = new;
    }
    Ok(())
}
