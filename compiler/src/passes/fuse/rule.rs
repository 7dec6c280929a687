//! What a rule is made of: patterns that find a region, and a function that proposes a fused op.

use egg::{Applier, Id, MultiPattern, PatternAst, Rewrite, SearchMatches, Subst, Symbol};
use eitri_ir::{Op, Type};

use super::graph::{self, Application, Graph, Term, Types};

#[derive(Clone)]
pub struct Rule {
    pub name: &'static str,
    patterns: Vec<String>,
    propose: fn(&Match) -> Vec<Proposal>,
}

/// A fused op that a rule offers for a region.
pub(super) struct Proposal {
    pub fused: Application,
    /// This is the fused op that the proposal extends, if an earlier rule made one.
    pub grown_from: Option<Op>,
}

impl Rule {
    /// Notes that the proposed op comes of this rule, and of those that made what it grew from.
    fn record(&self, graph: &mut Graph, proposal: Proposal) {
        let fusions = &mut graph.analysis.fusions;
        let keeps_its_op = proposal.grown_from.as_ref() == Some(&proposal.fused.op);
        let mut names = proposal.grown_from.and_then(|op| fusions.get(&op).cloned()).unwrap_or_default();
        if !names.contains(&self.name) {
            names.push(self.name);
        }
        if keeps_its_op || !fusions.contains_key(&proposal.fused.op) {
            fusions.insert(proposal.fused.op, names);
        }
    }
    /// Each of `patterns` is one way to write the region. `propose` declines by giving nothing.
    pub(super) fn new<P: Into<String>>(
        name: &'static str,
        patterns: impl IntoIterator<Item = P>,
        propose: fn(&Match) -> Vec<Proposal>,
    ) -> Self {
        Self { name, patterns: patterns.into_iter().map(P::into).collect(), propose }
    }

    pub(super) fn rewrites(&self) -> impl Iterator<Item = Rewrite<Term, Types>> {
        self.patterns.iter().enumerate().map(|(index, pattern)| {
            let searcher: MultiPattern<Term> = pattern.parse().expect("a rule's pattern parses");
            Rewrite::new(format!("{}.{index}", self.name), searcher, self.clone())
                .expect("a rule binds nothing new")
        })
    }
}

impl Applier<Term, Types> for Rule {
    fn apply_matches(&self, graph: &mut Graph, matches: &[SearchMatches<Term>], _: Symbol) -> Vec<Id> {
        let substitutions = matches.iter().flat_map(|found| &found.substs);
        let proposals: Vec<Proposal> =
            substitutions.flat_map(|subst| (self.propose)(&Match { graph, subst })).collect();
        let mut changed = vec![];
        for proposal in proposals {
            let classes = accept(graph, &proposal.fused);
            if !classes.is_empty() {
                self.record(graph, proposal);
            }
            changed.extend(classes);
        }
        graph.rebuild();
        changed
    }

    fn apply_one(&self, _: &mut Graph, _: Id, _: &Subst, _: Option<&PatternAst<Term>>, _: Symbol) -> Vec<Id> {
        unreachable!("matches are applied together")
    }
}

/// Equates a fused op's results with the region's, and returns the classes that this changed.
/// It refuses an op that is ill-typed, or that reads what it yields: the e-graph stays acyclic.
fn accept(graph: &mut Graph, fused: &Application) -> Vec<Id> {
    let fits = fused.op.infer(&graph::types(graph, &fused.inputs)) == Ok(graph::types(graph, &fused.results));
    if !fits || graph::depends_on(graph, &fused.inputs, &fused.results) {
        return vec![];
    }
    let added = graph::add(graph, &fused.op, &fused.inputs);
    let mut changed = vec![];
    for (new, &old) in added.into_iter().zip(&fused.results) {
        if graph.union(new, old) {
            changed.push(new);
        }
    }
    changed
}

/// One place where a pattern matched. Variables are named without their `?`.
pub(super) struct Match<'g> {
    graph: &'g Graph,
    subst: &'g Subst,
}

impl Match<'_> {
    fn bound(&self, variable: &str) -> Option<Id> {
        let variable = format!("?{variable}").parse().expect("a variable's name");
        self.subst.get(variable).map(|&class| self.graph.find(class))
    }

    pub fn class(&self, variable: &str) -> Id {
        self.bound(variable).expect("the pattern binds this variable")
    }

    /// The classes of those of the space-separated variables that the pattern binds.
    pub fn classes(&self, variables: &str) -> Vec<Id> {
        variables.split_whitespace().filter_map(|variable| self.bound(variable)).collect()
    }

    pub fn ty(&self, class: Id) -> &Type {
        &self.graph[class].data[0]
    }

    /// The op whose attributes a variable is bound to.
    pub fn op(&self, variable: &str) -> &Op {
        graph::attributes(self.graph, self.class(variable))
    }

    pub fn all_ops(&self) -> Vec<Application> {
        Application::all(self.graph)
    }

    /// Proposes that `op` of `inputs` yields `results`, where a tuple stands for its members.
    /// If the pattern binds `?op`, that is the fused op which this one grows.
    pub fn fuse(&self, op: Op, inputs: &str, results: &str) -> Vec<Proposal> {
        let members = |class| graph::results_of(self.graph, class);
        let results = self.classes(results).into_iter().flat_map(members).collect();
        let fused = Application { op, inputs: self.classes(inputs), results };
        let grown_from = self.bound("op").map(|class| graph::attributes(self.graph, class).clone());
        vec![Proposal { fused, grown_from }]
    }
}
