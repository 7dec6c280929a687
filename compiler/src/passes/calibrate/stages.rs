//! Cuts an entry point into stages, each of which ends at a value that calibration looks at.

use std::collections::{HashMap, HashSet};

use eitri_ir::step::Output;
use eitri_ir::{Function, Node, Op, Type, Value};

/// A function of its own, with its own states. Only unrounded rows pass from one stage to another.
pub struct Stage {
    pub function: Function,
    /// The values of the entry point that are its activation parameters, and those that are its results.
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    pub goal: Value,
    /// No later stage reads these.
    pub spent: Vec<Value>,
}

/// The same inlined entry point for text, with logits for every row. It returns the hidden vectors and those.
pub fn for_every_row(entry: &Function) -> Function {
    let mut new = Function::new(&entry.name);
    let mut copies: HashMap<Value, Value> =
        entry.params.iter().map(|&param| (param, new.add_param(entry.ty(param).clone()))).collect();
    for node in &entry.nodes {
        let mut inputs: Vec<Value> = node.inputs.iter().map(|input| copies[input]).collect();
        let results = match &node.op {
            Op::Pick | Op::TopK { .. } => inputs,
            Op::EmbedOrInput => {
                inputs.pop();
                new.push(Op::Embed, inputs, entry.types(&node.results))
            }
            op => {
                let of_every_row =
                    |ty: Type| if let Type::Rows { width, .. } = ty { Type::rows(width) } else { ty };
                new.push(
                    op.clone(),
                    inputs,
                    entry.types(&node.results).into_iter().map(of_every_row).collect(),
                )
            }
        };
        copies.extend(node.results.iter().copied().zip(results));
    }
    new.results =
        [Output::Hidden, Output::Logits].map(|output| copies[&entry.results[output.index()]]).into();
    new
}

/// Makes a stage for each goal, in order. It is empty if earlier ones have computed its goal.
pub fn cut(entry: &Function, goals: &[Value]) -> Vec<Stage> {
    let is_rows = |value: &Value| matches!(entry.ty(*value), Type::Rows { .. });
    let mut known: HashSet<Value> = entry.params.iter().copied().filter(is_rows).collect();
    let mut parts = vec![];
    for &goal in goals {
        let nodes = needed_for(entry, goal, &known);
        let mut inputs = vec![];
        for &input in nodes.iter().flat_map(|node| &node.inputs) {
            if known.contains(&input) && !inputs.contains(&input) {
                inputs.push(input);
            }
        }
        let results = nodes.iter().flat_map(|node| &node.results).copied();
        let made: Vec<Value> = results.filter(|result| is_rows(result) && known.insert(*result)).collect();
        parts.push((goal, nodes, inputs, made));
    }

    let mut wanted = HashSet::new();
    let mut stages = vec![];
    for (goal, nodes, inputs, mut outputs) in parts.into_iter().rev() {
        let spent = inputs.iter().copied().chain([goal]).filter(|&value| wanted.insert(value)).collect();
        outputs.retain(|output| wanted.contains(output));
        stages.push(Stage { function: copy(entry, &nodes, &inputs, &outputs), inputs, outputs, goal, spent });
    }
    stages.reverse();
    stages
}

/// The nodes that lead from known values to `goal`, in order.
fn needed_for<'f>(entry: &'f Function, goal: Value, known: &HashSet<Value>) -> Vec<&'f Node> {
    let mut needed = HashSet::from([goal]);
    let mut nodes = vec![];
    for node in entry.nodes.iter().rev() {
        if node.results.iter().any(|result| needed.contains(result) && !known.contains(result)) {
            needed.extend(&node.inputs);
            nodes.push(node);
        }
    }
    nodes.reverse();
    nodes
}

fn copy(entry: &Function, nodes: &[&Node], inputs: &[Value], outputs: &[Value]) -> Function {
    let mut stage = Function::new("stage");
    let is_read = |param: &&Value| nodes.iter().any(|node| node.inputs.contains(param));
    let others = entry.params.iter().filter(|param| !inputs.contains(param)).filter(is_read);
    let params: Vec<Value> = inputs.iter().chain(others).copied().collect();
    let mut copies: HashMap<Value, Value> =
        params.iter().map(|&param| (param, stage.add_param(entry.ty(param).clone()))).collect();
    let mut states: Vec<Value> = entry.states(&params).collect();
    for node in nodes {
        let operands = node.inputs.iter().map(|input| copies[input]).collect();
        let results = stage.push(node.op.clone(), operands, entry.types(&node.results));
        copies.extend(node.results.iter().copied().zip(results));
        for (old, new) in entry.updates(node) {
            states.iter_mut().filter(|state| **state == old).for_each(|state| *state = new);
        }
    }
    stage.results = outputs.iter().chain(&states).map(|result| copies[result]).collect();
    stage
}
