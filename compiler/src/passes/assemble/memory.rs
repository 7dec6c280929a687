//! Where each value of an entry point lives while one bucket's plan runs.

use std::collections::HashMap;

use anyhow::{Result, bail};
use eitri_ir::artifact::{Arg, Port};
use eitri_ir::{Format, Function, Node, Type, Value};
use eitri_kernels_gen::Target;
use indexmap::IndexMap;

use crate::passes::plan::{Buffer, place};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Owner {
    Value(Value),
    /// The temporary of the op with this index.
    Op(usize),
}

pub struct Memory<'f> {
    pub arena_bytes: usize,
    target: Target,
    function: &'f Function,
    offsets: HashMap<Owner, usize>,
    /// All versions of a state share its index.
    states: HashMap<Value, usize>,
}

impl<'f> Memory<'f> {
    /// Each op comes with the bytes of its temporary.
    pub fn plan(function: &'f Function, ops: &[(&Node, usize)], target: Target, max_rows: usize) -> Self {
        let mut buffers: IndexMap<Owner, Buffer> = IndexMap::new();
        let mut touch = |owner: Owner, bytes: usize, op: usize| {
            let buffer = buffers.entry(owner).or_insert(Buffer { bytes, live: op..=op });
            buffer.live = *buffer.live.start()..=op;
        };
        let activations = |values: &[Value]| -> Vec<(Owner, usize)> {
            values
                .iter()
                .filter(|&&value| function.ty(value).row_words().is_some())
                .map(|&value| (Owner::Value(value), target.buffer_bytes(function.ty(value), max_rows)))
                .collect()
        };
        let mut states: HashMap<Value, usize> = function.states(&function.params).zip(0..).collect();

        for (owner, bytes) in activations(&function.params) {
            touch(owner, bytes, 0);
        }
        for (op, &(node, temporary_bytes)) in ops.iter().enumerate() {
            let temporary = (temporary_bytes > 0).then_some((Owner::Op(op), temporary_bytes));
            let used =
                activations(&node.inputs).into_iter().chain(activations(&node.results)).chain(temporary);
            for (owner, bytes) in used {
                touch(owner, bytes, op);
            }
            for (old, new) in function.updates(node) {
                states.insert(new, states[&old]);
            }
        }
        for (owner, bytes) in activations(&function.results) {
            touch(owner, bytes, ops.len());
        }

        let (owners, buffers): (Vec<Owner>, Vec<Buffer>) = buffers.into_iter().unzip();
        let (offsets, arena_bytes) = place(&buffers);
        Self { arena_bytes, target, function, offsets: owners.into_iter().zip(offsets).collect(), states }
    }

    /// Returns the launch argument for a value that is not a weight.
    pub fn arg(&self, value: Value) -> Arg {
        match self.function.ty(value) {
            Type::Tokens => Arg::Descriptor,
            ty if ty.is_state() => Arg::State(self.states[&value]),
            _ => Arg::Arena(self.offsets[&Owner::Value(value)]),
        }
    }

    pub fn temporary(&self, op: usize) -> Option<Arg> {
        self.offsets.get(&Owner::Op(op)).copied().map(Arg::Arena)
    }

    /// Says where in the arena the runner finds the activations among `values`.
    pub fn ports(&self, values: &[Value]) -> Result<Vec<Port>> {
        let mut ports = vec![];
        for &value in values {
            let ty = self.function.ty(value);
            let is_rounded = ty.format() != Format::F32 && !ty.is_state();
            if is_rounded || matches!(ty, Type::Weight { .. }) {
                bail!("the entry point @{} cannot take or return {ty}", self.function.name)
            }
            let Some(words) = ty.row_words() else { continue };
            ports.push(Port {
                offset: self.offsets[&Owner::Value(value)],
                row_bytes: self.target.row_bytes(ty),
                words,
                extent: ty.extent(),
            });
        }
        Ok(ports)
    }
}
