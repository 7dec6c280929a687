//! Writes an optimised module as an artifact: its plans, their kernels and their weights.

mod buckets;
mod checks;
mod heads;
mod kernels;
mod link;
mod memory;
mod prefetch;
pub mod ptxas;
mod tied;
mod weights;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use eitri_ir::artifact::{ArtifactWriter, Check, Limits, Manifest, ModelInfo};
use eitri_ir::tensor::Weights;
use eitri_ir::{DRAFT, Function, Module, Node};
use eitri_kernels_gen::Target;
use eitri_models::Checkpoint;
use heads::Heads;
use kernels::Kernels;
use link::{Linker, request};
use tied::TiedTables;
use weights::PackedWeights;

use crate::passes::assemble::ptxas::Ptxas;
use crate::passes::fuse::Fusions;
use crate::passes::plan::ordered;

/// Each kernel takes LLVM a fraction of a second, and a real model has about a hundred.
const MAX_KERNELS: usize = 2000;

/// What an artifact holds besides the module.
#[derive(Default)]
pub struct Contents<'a> {
    pub model: ModelInfo,
    pub tokenizer: Option<String>,
    pub definition: Option<&'a Module>,
    pub formats: String,
    pub fusions: Fusions,
    pub weights: Option<&'a dyn Weights>,
    /// The files that the weights are read from, if there are any.
    pub checkpoint: Option<&'a Checkpoint>,
    pub checks: Checks,
    pub ptxas: Option<Ptxas>,
}

/// The functions that an artifact has for running over weights of the caller's.
#[derive(Default)]
pub enum Checks {
    #[default]
    None,
    /// One for each distinct op, as `verify` needs them.
    OfOps,
    /// They must be inlined.
    Given(Vec<Function>),
}

/// All that is settled before the long work, and so all that can be refused quickly.
struct Outline {
    entries: Vec<Function>,
    heads: Option<Heads>,
    kernels: Kernels,
    packed: PackedWeights,
    checks: Vec<(Function, PackedWeights)>,
}

impl Outline {
    fn of(module: &Module, weights: Option<&dyn Weights>, checks: &Checks, target: Target) -> Result<Self> {
        let mut entries = flat_entries(module)?;
        let heads = entries.iter().find(|entry| entry.name == DRAFT).and_then(Heads::of);
        entries.extend(heads.iter().flat_map(|heads| [heads.whole.clone(), heads.shortlist.clone()]));

        let mut kernels = Kernels::new(target, TiedTables::of(&entries, target));
        let packed = request(&entries, target, &mut kernels)?;
        ensure!(
            kernels.len() <= MAX_KERNELS,
            "the model needs {} different kernels, and may have {MAX_KERNELS}; give its layers the same shapes",
            kernels.len()
        );
        let functions = match checks {
            Checks::None => vec![],
            Checks::OfOps => checks::checks(&entries),
            Checks::Given(functions) => functions.iter().cloned().map(ordered).collect::<Result<_>>()?,
        };
        let mut checks = vec![];
        for check in functions {
            let own = request(std::slice::from_ref(&check), target, &mut kernels)?;
            checks.push((check, own));
        }
        if let Some(weights) = weights {
            packed.check(weights)?;
        }
        Ok(Self { entries, heads, kernels, packed, checks })
    }
}

/// It returns the bytes of the packed weights.
pub fn assemble(module: &Module, mut contents: Contents, target: Target, path: &Path) -> Result<usize> {
    let Outline { entries, heads, mut kernels, packed, checks } =
        Outline::of(module, contents.weights, &contents.checks, target)?;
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
        checks: checks.into_iter().map(check).collect::<Result<_>>()?,
        shortlist: heads.map(|heads| Linker { target, kernels: &kernels, packed: &packed }.shortlist(&heads)),
    };
    contents.checkpoint.map_or(Ok(()), Checkpoint::check_unchanged)?;
    out.finish(&manifest).with_context(unwritable)?;
    Ok(packed.bytes())
}

/// Plans a module without making code or reading weights, and returns the bytes that those will take.
pub fn plan(module: &Module, weights: Option<&dyn Weights>, target: Target) -> Result<usize> {
    let Outline { entries, kernels, packed, .. } = Outline::of(module, weights, &Checks::OfOps, target)?;
    let linker = Linker { target, kernels: &kernels, packed: &packed };
    for function in entries.iter() {
        linker.entry(function)?;
    }
    Ok(packed.bytes())
}

fn flat_entries(module: &Module) -> Result<Vec<Function>> {
    module.entries().map(|entry| ordered(module.inline(entry))).collect()
}

fn launched(function: &Function) -> impl Iterator<Item = &Node> {
    function.nodes.iter().filter(|node| !node.op.is_leaf())
}
