//! The IR as an e-graph language.
//!
//! In patterns an op is `(name [attributes] inputs..)`, so that rules can bind its attributes. An
//! op with several results is a tuple, and `(get0 tuple)` is its first.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::mem::{Discriminant, discriminant};

use egg::{Analysis, DidMerge, EGraph, FromOp, Id, Language};
use eitri_ir::{Function, Module, Op, Signature, Type, Value};

use super::Fusions;

pub type Graph = EGraph<Term, Types>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Term {
    /// A parameter or a weight of the original function.
    Source(Value),
    Attributes(Op),
    Apply(String, Vec<Id>),
    Get(usize, Id),
}

impl Language for Term {
    type Discriminant = Discriminant<Self>;

    fn discriminant(&self) -> Self::Discriminant {
        discriminant(self)
    }

    fn matches(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Apply(a, left), Self::Apply(b, right)) => a == b && left.len() == right.len(),
            (Self::Get(a, _), Self::Get(b, _)) => a == b,
            _ => self == other,
        }
    }

    fn children(&self) -> &[Id] {
        match self {
            Self::Apply(_, children) => children,
            Self::Get(_, tuple) => std::slice::from_ref(tuple),
            _ => &[],
        }
    }

    fn children_mut(&mut self) -> &mut [Id] {
        match self {
            Self::Apply(_, children) => children,
            Self::Get(_, tuple) => std::slice::from_mut(tuple),
            _ => &mut [],
        }
    }
}

impl FromOp for Term {
    type Error = Infallible;

    fn from_op(name: &str, children: Vec<Id>) -> Result<Self, Infallible> {
        Ok(match (name.strip_prefix("get").and_then(|index| index.parse().ok()), &children[..]) {
            (Some(index), &[tuple]) => Self::Get(index, tuple),
            _ => Self::Apply(name.into(), children),
        })
    }
}

/// Gives each class its types: one for a value, several for a tuple, none for attributes.
#[derive(Clone)]
pub struct Types {
    function: Function,
    callee_results: HashMap<String, Vec<Type>>,
    /// Rules record themselves here as they fire.
    pub fusions: Fusions,
}

impl Analysis<Term> for Types {
    type Data = Vec<Type>;

    fn make(graph: &mut Graph, term: &Term, _: Id) -> Vec<Type> {
        match (term, Application::parts(graph, term)) {
            (_, Some((Op::Call { function, .. }, _))) => graph.analysis.callee_results[&function].clone(),
            (_, Some((op, inputs))) => {
                op.infer(&types(graph, inputs)).expect("only well-typed ops are added")
            }
            (Term::Source(value), _) => vec![graph.analysis.function.ty(*value).clone()],
            (Term::Get(index, tuple), _) => vec![graph[*tuple].data[*index].clone()],
            _ => vec![],
        }
    }

    fn merge(&mut self, a: &mut Vec<Type>, b: Vec<Type>) -> DidMerge {
        assert_eq!(*a, b, "a rule equated values of different types");
        DidMerge(false, false)
    }
}

pub fn types(graph: &Graph, values: &[Id]) -> Vec<Type> {
    values.iter().map(|&value| graph[value].data[0].clone()).collect()
}

pub fn attributes(graph: &Graph, class: Id) -> &Op {
    match &graph[class].nodes[..] {
        [Term::Attributes(op)] => op,
        other => unreachable!("expected attributes, found {other:?}"),
    }
}

/// The e-graph of a verified function, and the classes of its results.
pub fn import(module: &Module, function: &Function) -> (Graph, Vec<Id>) {
    let callee_results = module.functions.iter().map(|f| (f.name.clone(), f.types(&f.results))).collect();
    let mut graph = Graph::new(Types { function: function.clone(), callee_results, fusions: Fusions::new() });
    let mut classes: HashMap<Value, Id> =
        function.params.iter().map(|&param| (param, graph.add(Term::Source(param)))).collect();
    for node in &function.nodes {
        let inputs: Vec<Id> = node.inputs.iter().map(|input| classes[input]).collect();
        let results = if node.op.is_leaf() {
            vec![graph.add(Term::Source(node.results[0]))]
        } else {
            add(&mut graph, &node.op, &inputs)
        };
        classes.extend(node.results.iter().copied().zip(results));
    }
    (graph, function.results.iter().map(|result| classes[result]).collect())
}

/// Adds a well-typed op, and returns the classes of its results.
pub fn add(graph: &mut Graph, op: &Op, inputs: &[Id]) -> Vec<Id> {
    let name = op.name();
    let mut children = inputs.to_vec();
    if Op::without_attributes(name).is_none() {
        children.insert(0, graph.add(Term::Attributes(op.clone())));
    }
    let whole = graph.add(Term::Apply(name.into(), children));
    match graph[whole].data.len() {
        1 => vec![whole],
        count => (0..count).map(|index| graph.add(Term::Get(index, whole))).collect(),
    }
}

/// Whether any way to compute one of `values` needs one of `others`.
pub fn depends_on(graph: &Graph, values: &[Id], others: &[Id]) -> bool {
    let mut seen = HashSet::new();
    let mut stack = values.to_vec();
    while let Some(class) = stack.pop() {
        if seen.insert(graph.find(class)) {
            stack.extend(graph[class].nodes.iter().flat_map(Term::children));
        }
    }
    others.iter().any(|&other| seen.contains(&graph.find(other)))
}

/// An op with the classes that it reads and those that it yields.
#[derive(Clone, Debug)]
pub struct Application {
    pub op: Op,
    pub inputs: Vec<Id>,
    pub results: Vec<Id>,
}

impl Application {
    pub fn signature(&self, graph: &Graph) -> Signature {
        Signature {
            op: self.op.clone(),
            inputs: types(graph, &self.inputs),
            outputs: types(graph, &self.results),
        }
    }

    /// Every op of a rebuilt graph, in a fixed order.
    pub fn all(graph: &Graph) -> Vec<Self> {
        let in_class = |class: Id| {
            let results = results_of(graph, class);
            let parts = graph[class].nodes.iter().filter_map(|term| Self::parts(graph, term));
            parts.map(move |(op, inputs)| Self { op, inputs: inputs.to_vec(), results: results.clone() })
        };
        graph.classes().flat_map(|class| in_class(class.id)).collect()
    }

    fn parts<'t>(graph: &Graph, term: &'t Term) -> Option<(Op, &'t [Id])> {
        let Term::Apply(name, children) = term else { return None };
        Some(match Op::without_attributes(name) {
            Some(op) => (op, children),
            None => (attributes(graph, children[0]).clone(), &children[1..]),
        })
    }
}

/// The members of a tuple, or a value itself.
pub fn results_of(graph: &Graph, class: Id) -> Vec<Id> {
    let member = |index| graph.lookup(Term::Get(index, class)).expect("a tuple is added with its members");
    match graph[class].data.len() {
        1 => vec![graph.find(class)],
        count => (0..count).map(member).collect(),
    }
}
