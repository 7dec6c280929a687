//! A layer before and after fusion. Each op that runs gets a band: on the left are the plain ops
//! that it stands for, and on the right is the op itself.

use std::collections::HashMap;

use eitri_ir::{Function, Node, Op, Signature, Value};
use serde::Serialize;

use super::layout::{Block, Drawing};
use eitri_ir::cost::KernelOp;

const ROW: usize = 48;
const MARGIN: usize = 11;
const LETTER: usize = 7;
const FUSED_WIDTH: usize = 270;

#[derive(Serialize)]
pub struct Diagram {
    height: usize,
    /// Each band is given by its top and its height.
    bands: Vec<[usize; 2]>,
    pub before: Drawing,
    after: Drawing,
}

/// The matrices among `values`, without their scopes.
pub fn weight_names(function: &Function, values: &[Value]) -> Vec<String> {
    let matrices = values.iter().filter(|&&value| function.ty(value).shape().len() == 2);
    let names = matrices
        .filter_map(|&value| function.weight_name(value)?.trim_end_matches(".weight").rsplit('.').next());
    names.map(String::from).collect()
}

impl Diagram {
    /// `function` must have been verified.
    pub fn of(function: &Function, kernels: &[KernelOp]) -> Self {
        let mut before = Side::default();
        let mut after = Side::default();
        let mut bands = vec![];
        let mut top = 0;
        for node in function.nodes.iter().filter(|node| !node.op.is_leaf()) {
            let signature = Signature::of(function, node);
            let height = ROW * before.add_parts(function, node, top);
            let mut whole = block(function, node, weight_names(function, &node.inputs), top);
            if let Some(launched) =
                kernels.iter().find(|launched| whole.is_fused && launched.signature == signature)
            {
                whole.note = launched.kernel.fusions.join(", ");
            }
            after.producers.extend(node.results.iter().map(|&result| (result, after.blocks.len())));
            after.blocks.push(Block {
                width: FUSED_WIDTH,
                height: height - 2 * MARGIN,
                sources: after.sources(&node.inputs),
                ..whole
            });
            bands.push([top, height]);
            top += height;
        }
        Self { height: top, bands, before: Drawing::of(before.blocks), after: Drawing::of(after.blocks) }
    }
}

#[derive(Default)]
struct Side {
    blocks: Vec<Block>,
    producers: HashMap<Value, usize>,
}

impl Side {
    fn sources(&self, values: &[Value]) -> Vec<usize> {
        let mut sources: Vec<usize> =
            values.iter().filter_map(|value| self.producers.get(value)).copied().collect();
        sources.sort();
        sources.dedup();
        sources
    }

    /// Adds the plain ops that `node` stands for, and returns how many rows they take.
    fn add_parts(&mut self, function: &Function, node: &Node, top: usize) -> usize {
        let signature = Signature::of(function, node);
        let definition = node.op.definition(&signature.inputs).and_then(Result::ok);
        let is_fused = definition.is_some();
        let plain = definition.unwrap_or_else(|| signature.module().functions.remove(0));
        let arguments: HashMap<Value, Value> =
            plain.params.iter().copied().zip(node.inputs.iter().copied()).collect();

        // Each made value's block, and the row after that block's.
        let mut made = HashMap::<Value, (usize, usize)>::new();
        let mut rows = 0;
        for part in &plain.nodes {
            let given: Vec<Value> =
                part.inputs.iter().filter_map(|input| arguments.get(input)).copied().collect();
            let near = || part.inputs.iter().filter_map(|input| made.get(input));
            let row = near().map(|&(_, next_row)| next_row).max().unwrap_or(0);
            let sources = near().map(|&(block, _)| block).chain(self.sources(&given)).collect();
            made.extend(part.results.iter().map(|&result| (result, (self.blocks.len(), row + 1))));
            self.blocks.push(Block {
                is_fused,
                sources,
                ..block(&plain, part, weight_names(function, &given), top + row * ROW)
            });
            rows = rows.max(row + 1);
        }
        self.producers
            .extend(node.results.iter().zip(&plain.results).map(|(&result, own)| (result, made[own].0)));
        rows
    }
}

fn block(function: &Function, node: &Node, weights: Vec<String>, row_top: usize) -> Block {
    let op = node.op.name().to_string();
    let note = if let Op::Quantize { to } = node.op { to.to_string() } else { weights.join(", ") };
    Block {
        results: function.types(&node.results).into_iter().map(String::from).collect(),
        is_fused: node.op.is_fused(),
        top: row_top + MARGIN,
        height: ROW - 2 * MARGIN,
        width: (op.len() + note.len() + 3) * LETTER,
        op,
        note,
        ..Block::default()
    }
}
