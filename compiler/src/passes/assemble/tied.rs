//! Finds the embeddings that are also a matmul's weight, so that both read one copy.

use std::collections::HashMap;

use eitri_ir::layout::WeightLayout;
use eitri_ir::operands::matmul::WEIGHTS;
use eitri_ir::{Function, Op, Signature, Type};
use eitri_kernels_gen::Target;

use super::launched;

/// An embedding's table is its second input.
const TABLE: usize = 1;

/// Kernels are chosen by the types of their operands, so a layout holds for all embeddings of one type.
#[derive(Default)]
pub struct TiedTables(HashMap<Type, WeightLayout>);

impl TiedTables {
    /// `entries` are inlined.
    pub fn of(entries: &[Function], target: Target) -> Self {
        let mut layouts = HashMap::new();
        for function in entries {
            for node in launched(function).filter(|node| is_embedding(&node.op)) {
                let table = node.inputs[TABLE];
                let ty = function.ty(table);
                let name = function.weight_name(table);
                if let Some(layout) = name.and_then(|name| matmul_layout(function, name, ty, target)) {
                    layouts.entry(ty.clone()).or_insert(layout);
                }
            }
        }
        Self(layouts)
    }

    pub fn layout_for(&self, signature: &Signature) -> Option<&WeightLayout> {
        if is_embedding(&signature.op) { self.0.get(&signature.inputs[TABLE]) } else { None }
    }
}

fn is_embedding(op: &Op) -> bool {
    matches!(op, Op::Embed | Op::EmbedOrInput)
}

/// The layout of a weight, if a matmul packs it alone.
fn matmul_layout(function: &Function, name: &str, ty: &Type, target: Target) -> Option<WeightLayout> {
    let matmul = launched(function).find(|node| {
        let has_the_weight =
            |&weight| function.ty(weight) == ty && function.weight_name(weight) == Some(name);
        matches!(node.op, Op::Linear | Op::Matmul(_)) && node.inputs.get(WEIGHTS).is_some_and(has_the_weight)
    })?;
    let lowering = target.lower(&Signature::of(function, matmul), target.buckets()[0]).ok()?;
    let packing = lowering.packings.into_iter().find(|packing| packing.inputs == (WEIGHTS..WEIGHTS + 1))?;
    Some(packing.layout)
}
