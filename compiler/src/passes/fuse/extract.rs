//! Extracts the cheapest program as an integer program, so that a shared op is paid for once.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use egg::Id;
use eitri_ir::{Function, Op, Type, Value};
use good_lp::{Expression, ProblemVariables, Solution, SolverModel, Variable, microlp, variable};

use super::Launches;
use super::graph::{Application, Graph, Term, types};

/// A launch takes about as long as moving this much.
const LAUNCH_KIB: f64 = 64.0;
/// The row count at which activations are weighed against weights.
const TYPICAL_ROWS: usize = 16;

pub fn cheapest(graph: &Graph, original: &Function, roots: &[Id], launches: Launches) -> Result<Function> {
    let roots: Vec<Id> = roots.iter().map(|&root| graph.find(root)).collect();
    let priced = |candidate: Application| Some((cost(graph, &candidate, launches)?, candidate));
    let candidates: Vec<(f64, Application)> =
        Application::all(graph).into_iter().filter_map(priced).collect();
    let chosen = choose(graph, &candidates, &roots)?;

    let mut rebuilt =
        Rebuilt { graph, original, chosen, function: Function::new(&original.name), values: HashMap::new() };
    for &param in &original.params {
        let class = graph.lookup(Term::Source(param)).expect("every parameter was imported");
        rebuilt.values.insert(class, rebuilt.function.add_param(original.ty(param).clone()));
    }
    rebuilt.function.results = roots.iter().map(|&root| rebuilt.value(root)).collect();
    Ok(rebuilt.function)
}

/// KiB moved plus launches. A plain op stays a candidate even if the target lacks it, so that
/// lowering can say why.
fn cost(graph: &Graph, candidate: &Application, launches: Launches) -> Option<f64> {
    let (op, signature) = (&candidate.op, candidate.signature(graph));
    let launches = match op {
        Op::Call { .. } => 1,
        _ => launches(&signature).or(op.definition(&signature.inputs).is_none().then_some(1))?,
    };
    let elements = |ty: &Type| match ty {
        Type::Rows { width, .. } => width * TYPICAL_ROWS,
        Type::Weight { shape, .. } => shape.iter().product(),
        _ => 0,
    };
    let bits: f64 = signature
        .inputs
        .iter()
        .chain(&signature.outputs)
        .map(|ty| elements(ty) as f64 * ty.format().bits())
        .sum();
    Some(bits / 8192.0 + launches as f64 * LAUNCH_KIB)
}

fn choose<'c>(
    graph: &Graph,
    candidates: &'c [(f64, Application)],
    roots: &[Id],
) -> Result<Vec<&'c Application>> {
    if candidates.is_empty() {
        return Ok(vec![]);
    }
    let mut variables = ProblemVariables::new();
    let runs: Vec<Variable> = variables.add_vector(variable().binary(), candidates.len());
    let mut total = Expression::default();
    let (mut producers, mut writers) = (BTreeMap::<Id, Expression>::new(), BTreeMap::<Id, Expression>::new());
    for ((cost, candidate), &run) in candidates.iter().zip(&runs) {
        total += *cost * run;
        candidate.results.iter().for_each(|&result| *producers.entry(result).or_default() += run);
        let states = |classes: &'c [Id]| classes.iter().filter(|&&class| graph[class].data[0].is_state());
        for (&old, _) in states(&candidate.inputs).zip(states(&candidate.results)) {
            *writers.entry(old).or_default() += run;
        }
    }

    let mut problem = variables.minimise(total).using(microlp);
    // Sources have no producer and need none.
    for made in roots.iter().filter_map(|root| producers.get(root)) {
        problem.add_constraint(made.clone().geq(1));
    }
    for ((_, candidate), &run) in candidates.iter().zip(&runs) {
        for made in candidate.inputs.iter().filter_map(|input| producers.get(input)) {
            problem.add_constraint(made.clone().geq(run));
        }
    }
    // States are updated in place, so unlike other values they cannot be computed twice.
    for updates in writers.into_values() {
        problem.add_constraint(updates.leq(1));
    }
    let solution = problem.solve().context("the solver found no program; try --no-fuse")?;
    Ok(candidates
        .iter()
        .zip(runs)
        .filter(|(_, run)| solution.value(*run) > 0.5)
        .map(|((_, op), _)| op)
        .collect())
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
