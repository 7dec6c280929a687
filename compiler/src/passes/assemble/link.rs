//! Joins ops to the kernels and weights that are written for them.

use anyhow::{Error, Result, anyhow};
use eitri_ir::artifact::{Arg, Entry, Launch, Plan, Shortlist, StateLayout};
use eitri_ir::operands::matmul::WEIGHTS;
use eitri_ir::{DRAFT, ENCODE, Function, Node, Op, SHORTLIST, Signature, Value};
use eitri_kernels_gen::{KernelError, Lowering, Packing, Target};

use super::heads::{self, Heads};
use super::kernels::Kernels;
use super::memory::Memory;
use super::weights::PackedWeights;
use super::{buckets, launched, prefetch};

/// Asks for the kernels of some functions, and lays out the weights that they share.
pub fn request(functions: &[Function], target: Target, kernels: &mut Kernels) -> Result<PackedWeights> {
    let mut packed = PackedWeights::default();
    for function in functions {
        for &plan_rows in buckets::of_plans(function, target) {
            let max_rows = buckets::of_kernels(function, plan_rows);
            for node in launched(function) {
                let lowering = kernels
                    .request(Signature::of(function, node), max_rows)
                    .map_err(|error| with_remedy(error, function))?;
                for packing in
                    lowering.packings.iter().filter(|packing| !is_shortlist(function, node, packing))
                {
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

fn with_remedy(error: KernelError, function: &Function) -> Error {
    if function.name == ENCODE {
        anyhow!("{error}; pass --no-vision to leave the vision tower out")
    } else {
        error.into()
    }
}

/// The runner fills that matrix, so it is a state and not among the weights.
fn is_shortlist(function: &Function, node: &Node, packing: &Packing) -> bool {
    function.name == SHORTLIST && function.weight_name(node.inputs[packing.inputs.start]) == Some(SHORTLIST)
}

fn commit(function: &Function, state: Value) -> Signature {
    Signature { op: Op::Commit, inputs: function.types(&[state]), outputs: function.types(&[state]) }
}

pub struct Linker<'a> {
    pub target: Target,
    pub kernels: &'a Kernels,
    pub packed: &'a PackedWeights,
}

impl Linker<'_> {
    pub fn entry(&self, function: &Function) -> Result<Entry> {
        let plans =
            buckets::of_plans(function, self.target).iter().map(|&max_rows| self.plan(function, max_rows));
        let mut entry = Entry {
            name: function.name.clone(),
            first_kv_index: usize::from(function.name == DRAFT),
            states: vec![],
            plans: plans.collect::<Result<_>>()?,
            commit: vec![],
            deferred_commit: vec![],
        };
        for (index, state) in function.states(&function.params).enumerate() {
            let ty = function.ty(state);
            entry.states.push(self.target.state_layout(ty));
            let lowered = self.kernels.get(&commit(function, state), self.target.buckets()[0]);
            let launches =
                if self.target.defers_commit(ty) { &mut entry.deferred_commit } else { &mut entry.commit };
            launches.extend(lowered.launches(vec![Arg::State(index)]));
        }
        if function.name == SHORTLIST {
            entry.states.push(StateLayout::Shared { bytes: self.matrix_of(function).1.layout.bytes() });
        }
        Ok(entry)
    }

    pub fn shortlist(&self, Heads { whole, shortlist }: &Heads) -> Shortlist {
        let (node, packing) = self.matrix_of(whole);
        let (short_node, _) = self.matrix_of(shortlist);
        Shortlist {
            head: self.packed.span(whole, node, packing),
            layout: packing.layout.clone(),
            places: shortlist.ty(short_node.results[0]).width(),
        }
    }

    /// A head's matmul, and how that packs its matrix.
    fn matrix_of<'f>(&self, head: &'f Function) -> (&'f Node, &Packing) {
        let node = heads::product(head).expect("a head has a matmul");
        let lowering = &self.kernels.get(&Signature::of(head, node), self.target.buckets()[0]).lowering;
        let packing = lowering.packings.iter().find(|packing| packing.inputs.contains(&WEIGHTS));
        (node, packing.expect("a matmul packs its weights"))
    }

    fn plan(&self, function: &Function, max_rows: usize) -> Result<Plan> {
        let kernel_rows = buckets::of_kernels(function, max_rows);
        let lowered = |node| self.kernels.get(&Signature::of(function, node), kernel_rows);
        let ops: Vec<(&Node, &Lowering)> =
            launched(function).map(|node| (node, &lowered(node).lowering)).collect();
        let temporaries: Vec<(&Node, usize)> = ops
            .iter()
            .map(|&(node, lowering)| (node, lowering.temporary_bytes * max_rows / kernel_rows))
            .collect();
        let memory = Memory::plan(function, &temporaries, self.target, max_rows);
        let mut launches: Vec<Launch> = vec![];
        let mut stacks = vec![];
        for (index, &(node, lowering)) in ops.iter().enumerate() {
            let input =
                |(position, &value)| match lowering.packings.iter().find(|p| p.inputs.contains(&position)) {
                    Some(packing) if is_shortlist(function, node, packing) => Arg::State(0),
                    Some(packing) => Arg::Weights(self.packed.span(function, node, packing)),
                    None => memory.arg(value),
                };
            let results = node.results.iter().filter(|&&result| !function.ty(result).is_state());
            let args =
                node.inputs.iter().enumerate().map(input).chain(results.map(|&result| memory.arg(result)));
            launches.extend(lowered(node).launches(args.chain(memory.temporary(index)).collect()));
            if node.op.reads_experts() {
                stacks.extend(
                    lowering.packings.iter().map(|packing| self.packed.span(function, node, packing)),
                );
            }
        }
        let stages = ops.iter().flat_map(|(_, lowering)| &lowering.stages);
        // A dry run has no kernels, and so no launches.
        let wishes: Vec<_> = stages.map(|stage| stage.prefetch).take(launches.len()).collect();
        prefetch::assign(&mut launches, &wishes, &stacks, max_rows > eitri_ir::step::MAX_TREE_ROWS);
        let inputs = memory.ports(&function.params)?;
        let outputs = memory.ports(&function.results)?;
        Ok(Plan { max_rows, arena_bytes: memory.arena_bytes, inputs, outputs, launches })
    }
}
