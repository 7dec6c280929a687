//! Takes many sequences through a function together, one op at a time, so that a caller can look at
//! each op's inputs and needs only one op's weights in memory.

use std::collections::HashMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::state::State;
use super::{Data, Rows, evaluate, leaf};
use crate::step::Step;
use crate::tensor::{WeightError, Weights};
use crate::{Function, Node, Type, Value};

pub struct Walks<'w>(Vec<(Step, HashMap<Value, Data<'w>>)>);

impl<'w> Walks<'w> {
    /// Each sequence is one chain from its start, and all its rows are picked. `function` has only
    /// plain ops, and its activation parameters have no rows until they are set.
    pub fn new<'t>(function: &Function, sequences: impl Iterator<Item = &'t [u32]>) -> Self {
        let start = |&param: &Value| match function.ty(param) {
            Type::Tokens => (param, Data::Tokens),
            ty if ty.is_state() => (param, Data::State(Arc::new(State::empty(ty)))),
            _ => (param, Data::Rows(Arc::default())),
        };
        let walk = |tokens| {
            let mut step = Step::chain(0, tokens, true);
            for row in step.rows.iter_mut() {
                row.wants_logits = true;
            }
            (step, function.params.iter().map(start).collect())
        };
        Self(sequences.map(walk).collect())
    }

    pub fn rows(&self, value: Value) -> Vec<&Rows> {
        self.0.iter().map(|(_, values)| values[&value].rows()).collect()
    }

    pub fn set_rows(&mut self, value: Value, all: Vec<Rows>) {
        for ((_, values), rows) in self.0.iter_mut().zip(all) {
            values.insert(value, Data::Rows(Arc::new(rows)));
        }
    }

    pub fn set_leaf(
        &mut self,
        function: &Function,
        node: &Node,
        weights: &'w dyn Weights,
    ) -> Result<(), WeightError> {
        let value = node.results[0];
        let data = leaf(&node.op, function.ty(value), weights)?;
        for (_, values) in &mut self.0 {
            values.insert(value, data.clone());
        }
        Ok(())
    }

    pub fn apply(&mut self, node: &Node) {
        self.0.par_iter_mut().for_each(|(step, values)| {
            let inputs: Vec<Data> = node.inputs.iter().map(|input| values[input].clone()).collect();
            values.extend(node.results.iter().copied().zip(evaluate(&node.op, &inputs, step, &[])));
        });
    }

    pub fn forget(&mut self, value: Value) {
        for (_, values) in &mut self.0 {
            values.remove(&value);
        }
    }
}
