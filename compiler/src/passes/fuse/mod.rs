//! Fusion: rules add fused ops to a function's e-graph, and the cheapest program is extracted.

mod extract;
mod graph;
mod rule;
mod rules;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use egg::{Id, Runner, SimpleScheduler, StopReason};
use eitri_ir::{Function, Module, Signature};
use graph::{Application, Graph};
pub use rule::Rule;
pub use rules::rules;

const MAX_ITERATIONS: usize = 64;
const MAX_NODES: usize = 1 << 20;

/// How many launches a target needs for an op, or `None` if it has no kernel for it.
pub type Launches<'a> = &'a dyn Fn(&Signature) -> Option<usize>;

/// Optimises each function of a verified module once.
pub fn fuse(module: &Module, rules: &[Rule], launches: Launches) -> Result<Module> {
    let fuse_one = |function: &Function| {
        saturate(module, function, rules.iter())
            .and_then(|(graph, roots)| extract::cheapest(&graph, function, &roots, launches))
            .with_context(|| format!("cannot fuse @{}", function.name))
    };
    let fused = Module { functions: module.functions.iter().map(fuse_one).collect::<Result<_>>()? };
    fused.verify().context("fusion broke the graph, which is a bug in Eitri; try --no-fuse")?;
    Ok(fused)
}

/// The names of the rules that made each fused op.
pub type Fusions = HashMap<Signature, Vec<String>>;

/// A rule made an op if the other rules do not reach that op without it.
pub fn explain(plain: &Module, fused: &Module, rules: &[Rule]) -> Result<Fusions> {
    let mut fusions = Fusions::new();
    for (before, after) in plain.functions.iter().zip(&fused.functions) {
        let is_new = |op: &Signature| op.op.definition(&op.inputs).is_some() && !fusions.contains_key(op);
        let ops: HashSet<Signature> =
            after.nodes.iter().map(|node| Signature::of(after, node)).filter(is_new).collect();
        for rule in rules.iter().filter(|_| !ops.is_empty()) {
            let (graph, _) = saturate(plain, before, rules.iter().filter(|other| other.name != rule.name))?;
            let reached: Vec<Signature> =
                Application::all(&graph).iter().map(|op| op.signature(&graph)).collect();
            for op in ops.iter().filter(|op| !reached.contains(op)) {
                fusions.entry(op.clone()).or_default().push(rule.name.into());
            }
        }
    }
    Ok(fusions)
}

/// The function's e-graph with all that the rules add, and the classes of its results.
fn saturate<'r>(
    module: &Module,
    function: &Function,
    rules: impl Iterator<Item = &'r Rule>,
) -> Result<(Graph, Vec<Id>)> {
    let (graph, roots) = graph::import(module, function);
    let rewrites: Vec<_> = rules.flat_map(Rule::rewrites).collect();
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
