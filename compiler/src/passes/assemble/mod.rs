//! Writes an optimised module as an artifact: its plans, their kernels and their weights.

mod checks;
mod kernels;
mod memory;
pub mod ptxas;
mod weights;

use std::path::Path;

use anyhow::{Context, Result};
use eitri_ir::artifact::{Arg, ArtifactWriter, Check, Entry, Launch, Limits, Manifest, ModelInfo, Plan};
use eitri_ir::tensor::Weights;
use eitri_ir::{DRAFT, Function, Module, Node, Op, Signature, Value};
use eitri_kernels_gen::{Lowering, Target};
use kernels::Kernels;
use memory::Memory;
use weights::PackedWeights;

use crate::passes::assemble::ptxas::Ptxas;
use crate::passes::fuse::Fusions;
use crate::passes::plan::ordered;

/// What an artifact holds besides the module.
#[derive(Default)]
pub struct Contents<'a> {
    pub model: ModelInfo,
    pub tokenizer: Option<String>,
    pub definition: Option<&'a Module>,
    pub formats: String,
    pub fusions: Fusions,
    pub weights: Option<&'a dyn Weights>,
    pub has_checks: bool,
    pub ptxas: Option<Ptxas>,
}

pub fn assemble(module: &Module, mut contents: Contents, target: Target, path: &Path) -> Result<()> {
    let entries = flat_entries(module)?;
    let checks = if contents.has_checks { checks::checks(&entries) } else { vec![] };

    // All the quick checks come before the long work.
    let mut kernels = Kernels::new(target);
    let packed = request(&entries, target, &mut kernels)?;
    let checks_packed: Vec<PackedWeights> =
        checks.chunks(1).map(|check| request(check, target, &mut kernels)).collect::<Result<_>>()?;
    if let Some(weights) = contents.weights {
        packed.check(weights)?;
    }

    let unwritable = || format!("cannot write {}", path.display());
    let mut out = ArtifactWriter::create(path).with_context(unwritable)?;
    let kernel_table = kernels.compile(&contents.fusions, contents.ptxas.as_ref(), &mut out)?;
    let weights = contents.weights.map(|weights| packed.write(weights, &mut out)).transpose()?;
    contents.model.tokenizer =
        contents.tokenizer.map(|json| out.blob(json.as_bytes())).transpose().with_context(unwritable)?;

    let link = |function: &Function, packed: &PackedWeights| {
        Linker { target, kernels: &kernels, packed }.entry(function)
    };
    let check = |(function, packed): (Function, PackedWeights)| {
        let entry = link(&function, &packed)?;
        Ok(Check { entry, weights: packed.into_list(), ir: Module { functions: vec![function] }.to_string() })
    };
    let manifest = Manifest {
        compiler: format!("eitri {}", env!("CARGO_PKG_VERSION")),
        requires: vec![],
        limits: Limits::CURRENT,
        model: contents.model,
        device: target.needs(),
        roofline: target.roofline(),
        formats: contents.formats,
        ir: out.blob(module.to_string().as_bytes()).with_context(unwritable)?,
        definition: contents
            .definition
            .map(|module| out.blob(module.to_string().as_bytes()))
            .transpose()
            .with_context(unwritable)?,
        weights,
        kernels: kernel_table,
        entries: entries.iter().map(|function| link(function, &packed)).collect::<Result<_>>()?,
        checks: checks.into_iter().zip(checks_packed).map(check).collect::<Result<_>>()?,
    };
    out.finish(&manifest).with_context(unwritable)
}

/// Plans a module without making code or reading weights, and returns the bytes that those will take.
pub fn plan(module: &Module, weights: Option<&dyn Weights>, target: Target) -> Result<usize> {
    let entries = flat_entries(module)?;
    let mut kernels = Kernels::new(target);
    let packed = request(&entries, target, &mut kernels)?;
    if let Some(weights) = weights {
        packed.check(weights)?;
    }
    let linker = Linker { target, kernels: &kernels, packed: &packed };
    for function in entries.iter() {
        linker.entry(function)?;
    }
    Ok(packed.bytes())
}

fn flat_entries(module: &Module) -> Result<Vec<Function>> {
    module.entries().map(|entry| ordered(module.inline(entry))).collect()
}

/// Asks for the kernels of some functions, and lays out the weights that they share.
fn request(functions: &[Function], target: Target, kernels: &mut Kernels) -> Result<PackedWeights> {
    let mut packed = PackedWeights::default();
    for function in functions {
        for &max_rows in target.buckets() {
            for node in launched(function) {
                let lowering = kernels.request(Signature::of(function, node), max_rows)?;
                for packing in lowering.packings.iter() {
                    packed.request(function, node, packing)?;
                }
            }
        }
        for state in function.states(&function.params) {
            kernels.request(commit(function, state), target.buckets()[0])?;
        }
    }
    Ok(packed)
}

fn launched(function: &Function) -> impl Iterator<Item = &Node> {
    function.nodes.iter().filter(|node| !node.op.is_leaf())
}

fn commit(function: &Function, state: Value) -> Signature {
    Signature { op: Op::Commit, inputs: function.types(&[state]), outputs: function.types(&[state]) }
}

/// Joins ops to the kernels and weights that were written for them.
struct Linker<'a> {
    target: Target,
    kernels: &'a Kernels,
    packed: &'a PackedWeights,
}

impl Linker<'_> {
    fn entry(&self, function: &Function) -> Result<Entry> {
        let states = || function.states(&function.params);
        let commits = states().enumerate().flat_map(|(index, state)| {
            self.kernels
                .get(&commit(function, state), self.target.buckets()[0])
                .launches(vec![Arg::State(index)])
        });
        Ok(Entry {
            name: function.name.clone(),
            first_kv_index: usize::from(function.name == DRAFT),
            states: states().map(|state| self.target.state_layout(function.ty(state))).collect(),
            plans: self
                .target
                .buckets()
                .iter()
                .map(|&max_rows| self.plan(function, max_rows))
                .collect::<Result<_>>()?,
            commit: commits.collect(),
        })
    }

    fn plan(&self, function: &Function, max_rows: usize) -> Result<Plan> {
        let lowered = |node| self.kernels.get(&Signature::of(function, node), max_rows);
        let ops: Vec<(&Node, &Lowering)> =
            launched(function).map(|node| (node, &lowered(node).lowering)).collect();
        let memory = Memory::plan(function, &ops, self.target, max_rows);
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
        let inputs = memory.ports(&function.params)?;
        let outputs = memory.ports(&function.results)?;
        Ok(Plan { max_rows, arena_bytes: memory.arena_bytes, inputs, outputs, launches })
    }
}
