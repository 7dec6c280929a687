//! Fusion: rules add fused ops to a function's e-graph, and the cheapest program is extracted.

mod extract;
mod graph;
mod rule;
mod rules;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use egg::{Runner, SimpleScheduler, StopReason};
use eitri_ir::{Function, Module};
use eitri_kernels_gen::Signature;

pub use rule::Rule;
pub use rules::rules;

const MAX_ITERATIONS: usize = 64;
const MAX_NODES: usize = 1 << 20;

/// How many launches a target needs for an op, or `None` if it has no kernel for it.
pub type Launches<'a> = &'a dyn Fn(&Signature) -> Option<usize>;

/// Optimises each function of a verified module once.
pub fn fuse(module: &Module, rules: &[Rule], launches: Launches) -> Result<Module> {
    let fuse_one = |function: &Function| {
        fuse_function(module, function, rules, launches)
            .with_context(|| format!("cannot fuse @{}", function.name))
    };
    let fused = Module { functions: module.functions.iter().map(fuse_one).collect::<Result<_>>()? };
    fused.verify().context("fusion broke the graph, which is a bug in Eitri; try --no-fuse")?;
    Ok(fused)
}

fn fuse_function(
    module: &Module,
    function: &Function,
    rules: &[Rule],
    launches: Launches,
) -> Result<Function> {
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
    extract::cheapest(&runner.egraph, function, &roots, launches)
}
