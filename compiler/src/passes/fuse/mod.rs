//! Fusion: rules add fused ops to a function's e-graph, and the cheapest program is extracted.

mod extract;
mod graph;
mod rule;
mod rules;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use egg::{Id, Runner, SimpleScheduler, StopReason};
use eitri_ir::{Function, Module, Op};
use eitri_kernels_gen::Target;
use graph::Graph;
pub use rule::Rule;
pub use rules::rules;

const MAX_ITERATIONS: usize = 64;
const MAX_NODES: usize = 1 << 20;
/// Fusing takes more than linear time, and a layer has under 100 ops. These bound a function and a whole module.
const MAX_OPS: usize = 200;
const MAX_OPS_IN_ALL: usize = 10_000;
/// Each call may be a layer's.
const MAX_CALLS: usize = 1100;

/// The names of the rules that made each fused op.
pub type Fusions = HashMap<Op, Vec<&'static str>>;

pub struct Fused {
    pub module: Module,
    /// Each op's rules are in the order of the list that [`fuse`] was given.
    pub fusions: Fusions,
}

/// Optimises each function of a verified module once, for the kernels and the costs of `target`.
pub fn fuse(module: &Module, rules: &[Rule], target: Target) -> Result<Fused> {
    let mut functions = vec![];
    let mut fusions = Fusions::new();
    let mut ops_left = MAX_OPS_IN_ALL;
    let mut unfused = vec![];
    for function in &module.functions {
        let calls = function.nodes.iter().filter(|node| matches!(node.op, Op::Call { .. })).count();
        let ops = function.nodes.iter().filter(|node| !node.op.is_leaf()).count() - calls;
        let mut cheapest = None;
        if ops <= MAX_OPS.min(ops_left) && calls <= MAX_CALLS {
            ops_left -= ops;
            let failure = || format!("cannot fuse @{}", function.name);
            let (graph, roots) = saturate(module, function, rules).with_context(failure)?;
            cheapest = extract::cheapest(&graph, function, &roots, target).with_context(failure)?;
            fusions.extend(graph.analysis.fusions);
        }
        functions.push(cheapest.unwrap_or_else(|| {
            unfused.push(&function.name);
            function.clone()
        }));
    }
    if let Some(name) = unfused.first() {
        log::warn!(
            "@{name} is too large to fuse, and so runs slowly; put each kind of layer into one function or `repeat`"
        );
    }
    for names in fusions.values_mut() {
        names.sort_by_key(|&name| rules.iter().position(|rule| rule.name == name));
    }
    let module = Module { functions };
    module.verify().context("fusion broke the graph, which is a bug in Eitri; try --no-fuse")?;
    Ok(Fused { module, fusions })
}

/// The function's e-graph with all that the rules add, and the classes of its results.
fn saturate(module: &Module, function: &Function, rules: &[Rule]) -> Result<(Graph, Vec<Id>)> {
    let (graph, roots) = graph::import(module, function);
    let rewrites: Vec<_> = rules.iter().flat_map(Rule::rewrites).collect();
    // A time limit would make the result depend on the machine.
    let runner = Runner::<_, _, ()>::new(graph.analysis.clone())
        .with_egraph(graph)
        .with_scheduler(SimpleScheduler)
        .with_iter_limit(MAX_ITERATIONS)
        .with_node_limit(MAX_NODES)
        .with_time_limit(Duration::MAX)
        .run(&rewrites);
    let stop = runner.stop_reason;
    ensure!(
        matches!(stop, Some(StopReason::Saturated)),
        "the rules did not saturate ({stop:?}); try --no-fuse"
    );
    Ok((runner.egraph, roots))
}
