//! Extracts the cheapest program as an integer program, so that a shared op is paid for once.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result};
use egg::Id;
use eitri_ir::cost::{StepSize, Work};
use eitri_ir::{Function, Signature, Value};
use eitri_kernels_gen::Target;
use microlp::{ComparisonOp, OptimizationDirection, Problem, SolveOptions, Variable};

use super::graph::{Application, Graph, Term, types};

/// Programs are compared on a draft tree of the usual size, since most steps are decoding.
const TYPICAL_STEP: StepSize = StepSize::tree(16, 0);
/// The solver then gives the best program that it has found. A time limit would make that depend on the machine.
const MAX_BRANCHES: u64 = 2000;

/// There is none if the solver has found no program within its limit.
pub fn cheapest(
    graph: &Graph,
    original: &Function,
    roots: &[Id],
    target: Target,
) -> Result<Option<Function>> {
    let roots: Vec<Id> = roots.iter().map(|&root| graph.find(root)).collect();
    let mut candidates = vec![];
    for candidate in Application::all(graph) {
        if let Some(seconds) = modelled_seconds(&candidate.signature(graph), target) {
            // The solver's tolerances are absolute, and would take a few microseconds for zero.
            candidates.push((seconds * 1e9, candidate));
        }
    }
    let Some(chosen) = choose(graph, &candidates, &roots)? else { return Ok(None) };

    let mut rebuilt =
        Rebuilt { graph, original, chosen, function: Function::new(&original.name), values: HashMap::new() };
    for &param in &original.params {
        let class = graph.lookup(Term::Source(param)).expect("every parameter was imported");
        rebuilt.values.insert(class, rebuilt.function.add_param(original.ty(param).clone()));
    }
    rebuilt.function.results = roots.iter().map(|&root| rebuilt.value(root)).collect();
    Ok(Some(rebuilt.function))
}

/// The time of an op in the typical step, or `None` for a fused op that some bucket has no kernel for.
fn modelled_seconds(signature: &Signature, target: Target) -> Option<f64> {
    let model = target.cost_model();
    let seconds =
        |name: &str, teraflops| model.seconds(Work::of_stage(signature, name, TYPICAL_STEP), teraflops);
    let lowerings: Result<Vec<_>, _> =
        target.buckets().iter().map(|&max_rows| target.lower(signature, max_rows)).collect();
    match lowerings {
        Ok(lowerings) => {
            let decoding = &lowerings[0].stages;
            Some(decoding.iter().map(|stage| seconds(&stage.name, stage.schedule.tensor_teraflops())).sum())
        }
        Err(_) if signature.op.is_fused() => None,
        // A call is inlined later. Any other plain op stays a candidate, so that lowering can say what it lacks.
        Err(_) => Some(seconds(signature.op.name(), None)),
    }
}

fn choose<'c>(
    graph: &Graph,
    candidates: &'c [(f64, Application)],
    roots: &[Id],
) -> Result<Option<Vec<&'c Application>>> {
    if candidates.is_empty() {
        return Ok(Some(vec![]));
    }
    let mut problem = Problem::new(OptimizationDirection::Minimize);
    let runs: Vec<Variable> = candidates.iter().map(|&(cost, _)| problem.add_binary_var(cost)).collect();
    let mut producers = BTreeMap::<Id, BTreeSet<Variable>>::new();
    let mut writers = BTreeMap::<Id, BTreeSet<Variable>>::new();
    for ((_, candidate), &run) in candidates.iter().zip(&runs) {
        for &result in candidate.results.iter() {
            producers.entry(result).or_default().insert(run);
        }
        let states = |classes: &'c [Id]| classes.iter().filter(|&&class| graph[class].data[0].is_state());
        for (&old, _) in states(&candidate.inputs).zip(states(&candidate.results)) {
            writers.entry(old).or_default().insert(run);
        }
    }

    let sum = |runs: &BTreeSet<Variable>| runs.iter().map(|&run| (run, 1.0)).collect::<Vec<_>>();
    // Sources have no producer and need none.
    for made in roots.iter().filter_map(|root| producers.get(root)) {
        problem.add_constraint(sum(made), ComparisonOp::Ge, 1.0);
    }
    for ((_, candidate), &run) in candidates.iter().zip(&runs) {
        for made in candidate.inputs.iter().filter_map(|input| producers.get(input)) {
            problem.add_constraint([sum(made), vec![(run, -1.0)]].concat(), ComparisonOp::Ge, 0.0);
        }
    }
    // States are updated in place, so unlike other values they cannot be computed twice.
    for updates in writers.values() {
        problem.add_constraint(sum(updates), ComparisonOp::Le, 1.0);
    }
    let mut options = SolveOptions::default();
    options.node_limit = Some(MAX_BRANCHES);
    let outcome = problem.solve_with(options).context("the solver found no program; try --no-fuse")?;
    let Some(solution) = outcome.solution() else { return Ok(None) };
    let chosen = candidates.iter().zip(runs).filter(|&(_, run)| solution.var_value(run) > 0.5);
    Ok(Some(chosen.map(|((_, op), _)| op).collect()))
}

/// The chosen ops, written out as each is first needed.
struct Rebuilt<'a> {
    graph: &'a Graph,
    original: &'a Function,
    chosen: Vec<&'a Application>,
    function: Function,
    values: HashMap<Id, Value>,
}

impl Rebuilt<'_> {
    fn value(&mut self, class: Id) -> Value {
        if !self.values.contains_key(&class) {
            match self.chosen.iter().find(|chosen| chosen.results.contains(&class)) {
                Some(&producer) => self.emit(producer),
                None => self.emit(&self.leaf(class)),
            }
        }
        self.values[&class]
    }

    fn leaf(&self, class: Id) -> Application {
        let is_it = |value: Value| self.graph[class].nodes == [Term::Source(value)];
        let node = self.original.nodes.iter().find(|node| node.results.first().copied().is_some_and(is_it));
        Application {
            op: node.expect("what nothing computes is a leaf").op.clone(),
            inputs: vec![],
            results: vec![class],
        }
    }

    fn emit(&mut self, application: &Application) {
        let inputs = application.inputs.iter().map(|&input| self.value(input)).collect();
        let results =
            self.function.push(application.op.clone(), inputs, types(self.graph, &application.results));
        for (&class, value) in application.results.iter().zip(results) {
            self.values.entry(class).or_insert(value);
        }
    }
}
