//! Writes an optimised module as an artifact: its plans, their kernels and their weights.

mod kernels;
mod memory;
mod weights;

use std::path::Path;

use anyhow::{Context, Result};
use eitri_ir::artifact::{Arg, ArtifactWriter, Entry, Launch, Manifest, ModelInfo, Plan};
use eitri_ir::tensor::Weights;
use eitri_ir::{DRAFT, Function, Module, Node, Op, Value};
use eitri_kernels_gen::Signature;
use eitri_kernels_gen::cpu::{self, BUCKETS, Isa, Lowering};

use crate::plan::ordered;
use kernels::Kernels;
use memory::Memory;
use weights::PackedWeights;

/// What an artifact holds besides the module.
#[derive(Default)]
pub struct Contents {
    pub model: ModelInfo,
    pub tokenizer: Option<String>,
    pub formats: String,
}

pub fn assemble(
    module: &Module,
    weights: &dyn Weights,
    mut contents: Contents,
    isa: Isa,
    path: &Path,
) -> Result<()> {
    let entries: Vec<Function> =
        module.entries().map(|entry| ordered(module.inline(entry))).collect::<Result<_>>()?;
    // Everything that can be checked quickly is, before the long work starts.
    let (mut kernels, mut packed) = (Kernels::default(), PackedWeights::default());
    for function in &entries {
        for max_rows in BUCKETS {
            for node in launched(function) {
                let lowering = kernels.request(Signature::of(function, node), max_rows)?;
                lowering
                    .packings
                    .iter()
                    .try_for_each(|packing| packed.request(function, node, packing, weights))?;
            }
        }
        for state in function.states(&function.params) {
            kernels.request(commit(function, state), BUCKETS[0])?;
        }
    }

    let unwritable = || format!("cannot write {}", path.display());
    let mut out = ArtifactWriter::create(path).with_context(unwritable)?;
    let kernel_table = kernels.compile(isa, &mut out)?;
    packed.write(weights, &mut out)?;
    let linker = Linker { kernels: &kernels, packed: &packed };
    contents.model.tokenizer =
        contents.tokenizer.map(|json| out.blob(json.as_bytes())).transpose().with_context(unwritable)?;
    let manifest = Manifest {
        compiler: format!("eitri {}", env!("CARGO_PKG_VERSION")),
        model: contents.model,
        device: isa.needs(),
        formats: contents.formats,
        ir: out.blob(module.to_string().as_bytes()).with_context(unwritable)?,
        kernels: kernel_table,
        entries: entries.iter().map(|function| linker.entry(function)).collect::<Result<_>>()?,
    };
    out.finish(&manifest).with_context(unwritable)
}

fn launched(function: &Function) -> impl Iterator<Item = &Node> {
    function.nodes.iter().filter(|node| !node.op.is_leaf())
}

fn commit(function: &Function, state: Value) -> Signature {
    Signature { op: Op::Commit, inputs: function.types(&[state]), outputs: function.types(&[state]) }
}

/// Joins ops to the kernels and weights that were written for them.
struct Linker<'a> {
    kernels: &'a Kernels,
    packed: &'a PackedWeights,
}

impl Linker<'_> {
    fn entry(&self, function: &Function) -> Result<Entry> {
        let states = || function.states(&function.params);
        let commits = states().enumerate().flat_map(|(index, state)| {
            self.kernels.get(&commit(function, state), BUCKETS[0]).launches(vec![Arg::State(index)])
        });
        Ok(Entry {
            name: function.name.clone(),
            first_kv_slot: usize::from(function.name == DRAFT),
            states: states().map(|state| cpu::state_layout(function.ty(state))).collect(),
            plans: BUCKETS
                .into_iter()
                .map(|max_rows| self.plan(function, max_rows))
                .collect::<Result<_>>()?,
            commit: commits.collect(),
        })
    }

    fn plan(&self, function: &Function, max_rows: usize) -> Result<Plan> {
        let lowered = |node| self.kernels.get(&Signature::of(function, node), max_rows);
        let ops: Vec<(&Node, &Lowering)> =
            launched(function).map(|node| (node, &lowered(node).lowering)).collect();
        let memory = Memory::plan(function, &ops, max_rows);
        let mut launches: Vec<Launch> = vec![];
        for (index, &(node, lowering)) in ops.iter().enumerate() {
            let input =
                |(position, &value)| match lowering.packings.iter().find(|p| p.inputs.contains(&position)) {
                    Some(packing) => Arg::Weights(self.packed.span(function, node, packing)),
                    None => memory.arg(value),
                };
            let results = node.results.iter().filter(|&&result| !function.ty(result).is_state());
            let args =
                node.inputs.iter().enumerate().map(input).chain(results.map(|&result| memory.arg(result)));
            launches.extend(lowered(node).launches(args.chain(memory.temporary(index)).collect()));
        }
        let (inputs, outputs) = (memory.ports(&function.params)?, memory.ports(&function.results)?);
        Ok(Plan { max_rows, arena_bytes: memory.arena_bytes, inputs, outputs, launches })
    }
}
