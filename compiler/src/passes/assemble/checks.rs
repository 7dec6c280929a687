//! Makes the small functions with which `verify` tries each distinct op on a device.
//!
//! A check takes and returns f32, so the runner needs to know no layout but the weights'. Ops that
//! share a state go into one check, since only its readers can show what was written to it.

use std::collections::HashMap;

use eitri_ir::experts::EACH;
use eitri_ir::operands::delta_rule;
use eitri_ir::{ENCODE, Format, Function, L2Norm, Node, Op, Signature, Type, Value};
use indexmap::IndexMap;

/// This is not a power of two, so a misapplied scale shows. It is small enough that block scales stay normal.
const TENSOR_SCALE: f64 = 0.03;

/// `entries` are inlined and ordered.
pub fn checks(entries: &[Function]) -> Vec<Function> {
    let mut checks = IndexMap::new();
    for function in entries {
        for nodes in groups(function) {
            let signatures: Vec<Signature> = nodes.iter().map(|node| Signature::of(function, node)).collect();
            // A check of the tower has its name, and so its plans and kernels.
            let name = if function.name == ENCODE { ENCODE } else { "check" };
            checks.entry((name, signatures)).or_insert_with(|| Check::of(name, function, &nodes));
        }
    }
    checks.into_values().collect()
}

fn groups(function: &Function) -> Vec<Vec<&Node>> {
    let mut groups = Vec::<Vec<&Node>>::new();
    let mut group_of_state = HashMap::new();
    for node in super::launched(function) {
        let known = function.states(&node.inputs).find_map(|state| group_of_state.get(&state).copied());
        let group = known.unwrap_or_else(|| {
            groups.push(vec![]);
            groups.len() - 1
        });
        groups[group].push(node);
        group_of_state.extend(
            function.states(&node.inputs).chain(function.states(&node.results)).map(|state| (state, group)),
        );
    }
    groups
}

struct Check {
    function: Function,
    /// The latest version of each state, in the order of the parameters.
    states: Vec<Value>,
}

impl Check {
    fn of(name: &str, original: &Function, nodes: &[&Node]) -> Function {
        let mut check = Self { function: Function::new(name), states: vec![] };
        let mut copies = HashMap::<Value, Value>::new();
        let mut results = vec![];
        for node in nodes {
            let signature = Signature::of(original, node);
            let copy = |(position, &input)| {
                *copies.entry(input).or_insert_with(|| check.source(&signature, position))
            };
            let inputs: Vec<Value> = node.inputs.iter().enumerate().map(copy).collect();
            let made = check.function.push(node.op.clone(), inputs, signature.outputs);
            copies.extend(node.results.iter().copied().zip(made.iter().copied()));
            for (old, new) in original.updates(node) {
                if let Some(state) = check.states.iter_mut().find(|state| **state == copies[&old]) {
                    *state = copies[&new];
                }
            }
            results.extend(made);
        }
        results.retain(|&result| !check.function.ty(result).is_state());
        let widened: Vec<Value> = results.into_iter().map(|result| check.widened(result)).collect();
        check.function.results = [widened, check.states].concat();
        check.function
    }

    /// Makes a suitable value for one of an op's inputs.
    fn source(&mut self, signature: &Signature, position: usize) -> Value {
        let ty = signature.inputs[position].clone();
        let rounds = signature.outputs.iter().any(|result| result.format().has_tensor_scale());
        match ty {
            Type::Weight { .. } if rounds && position + 1 == signature.inputs.len() => self.tensor_scale(),
            Type::Weight { .. } => {
                let mut name = format!("weight{}", self.function.nodes.len());
                if signature.op.reads_experts() {
                    name.extend(['.', EACH]);
                }
                self.function.push(Op::Weight { name }, vec![], vec![ty])[0]
            }
            Type::Routes { experts, chosen } => {
                let logits = self.function.add_param(Type::rows(experts));
                self.function.push(Op::Route { chosen }, vec![logits], vec![ty])[0]
            }
            Type::Rows { format, .. } => {
                let x = self.function.add_param(ty.with_format(Format::F32));
                let mut inputs = vec![x];
                let op = match (&signature.op, position) {
                    // The rule is stable only for unit keys, and gates between 0 and 1.
                    (Op::DeltaRule, delta_rule::KEYS) => {
                        let key_dim = signature.inputs[delta_rule::STATE].shape()[1];
                        Op::L2Norm(L2Norm { dim: key_dim, eps: 0.0.into() })
                    }
                    (Op::DeltaRule, delta_rule::DECAY | delta_rule::BETA) => Op::Sigmoid,
                    _ if format == Format::F32 => return x,
                    _ => Op::Quantize { to: format },
                };
                if format.has_tensor_scale() {
                    inputs.push(self.tensor_scale());
                }
                self.function.push(op, inputs, vec![ty])[0]
            }
            _ => {
                let is_state = ty.is_state();
                let param = self.function.add_param(ty);
                if is_state {
                    self.states.push(param);
                }
                param
            }
        }
    }

    fn tensor_scale(&mut self) -> Value {
        let ty = Type::Weight { format: Format::F32, shape: vec![1] };
        self.function.push(Op::Constant { value: TENSOR_SCALE.into() }, vec![], vec![ty])[0]
    }

    fn widened(&mut self, value: Value) -> Value {
        let ty = self.function.ty(value).with_format(Format::F32);
        if ty == *self.function.ty(value) {
            value
        } else {
            self.function.push(Op::Widen, vec![value], vec![ty])[0]
        }
    }
}
