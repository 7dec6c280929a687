//! What the parts of Eitri must agree on about a mixture of experts.

use crate::{Op, Type};

/// In the name of a weight, this stands for the number of each matrix of a stack.
pub const EACH: char = '*';
/// A GPU's router holds a row's logits in the registers of one warp.
pub const MAX_EXPERTS: usize = 1024;

/// The leaves that a leaf consists of: each expert's matrix if it is a stack, or else only itself.
pub fn members(leaf: &Op, ty: &Type) -> Vec<(Op, Type)> {
    let (Op::Weight { name }, Some(count)) = (leaf, stack_len(leaf, ty)) else {
        return vec![(leaf.clone(), ty.clone())];
    };
    let matrix = Type::Weight { format: ty.format(), shape: ty.shape()[1..].to_vec() };
    let member = |index: usize| (Op::Weight { name: name.replace(EACH, &index.to_string()) }, matrix.clone());
    (0..count).map(member).collect()
}

/// How many matrices a leaf has, if it is a stack.
pub fn stack_len(leaf: &Op, ty: &Type) -> Option<usize> {
    match (leaf, &ty.shape()[..]) {
        (Op::Weight { name }, &[count, _, _]) if name.contains(EACH) => Some(count),
        _ => None,
    }
}

/// How many distinct experts some rows choose on average, if each row chooses on its own.
pub fn expected_in_use(experts: usize, chosen: usize, rows: usize) -> f64 {
    let passed_over = 1.0 - chosen as f64 / experts as f64;
    experts as f64 * (1.0 - passed_over.powi(rows as i32))
}

/// One row of a `routes` value: the experts from the best down, and then their weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choices<'a> {
    pub experts: &'a [u32],
    pub weights: &'a [f32],
}

impl<'a> Choices<'a> {
    pub fn from_words(words: &'a [f32]) -> Self {
        let (experts, weights) = words.split_at(words.len() / 2);
        Self { experts: bytemuck::cast_slice(experts), weights }
    }
}
