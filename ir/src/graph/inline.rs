//! Replaces calls with their callees' bodies.

use std::collections::HashMap;

use super::{Function, Module, Op, Value};

impl Module {
    /// Returns `entry` without calls, and with the full name of every weight. The module must be verified.
    pub fn inline(&self, entry: &Function) -> Function {
        let mut flat = Function::new(&entry.name);
        let params = entry.types(&entry.params).into_iter().map(|ty| flat.add_param(ty)).collect();
        flat.results = self.splice(&mut flat, entry, "", params);
        flat
    }

    fn splice(&self, flat: &mut Function, function: &Function, prefix: &str, args: Vec<Value>) -> Vec<Value> {
        let mut copies: HashMap<Value, Value> = function.params.iter().copied().zip(args).collect();
        for node in &function.nodes {
            let inputs = node.inputs.iter().map(|input| copies[input]).collect();
            let types = function.types(&node.results);
            let results = match &node.op {
                Op::Call { function, scope } => {
                    let callee = self.function(function).expect("the verifier found every callee");
                    self.splice(flat, callee, &format!("{prefix}{scope}"), inputs)
                }
                Op::Weight { name } => {
                    flat.push(Op::Weight { name: format!("{prefix}{name}") }, inputs, types)
                }
                op => flat.push(op.clone(), inputs, types),
            };
            copies.extend(node.results.iter().copied().zip(results));
        }
        function.results.iter().map(|result| copies[result]).collect()
    }
}
