//! A function while it is being read: its names, and the states that it declares on the way.

use std::collections::{HashMap, HashSet};

use super::Parsed;
use super::bulk::Bulk;
use crate::{Function, Op, Type, Value};

pub(super) struct Body<'a> {
    pub function: Function,
    /// How many bytes were left at its header, at each node and at `return`.
    pub starts: Vec<usize>,
    pub bulk: Bulk,
    names: HashMap<&'a str, Value>,
    /// The latest version of each state that it declared, with the state's place among those.
    latest_states: HashMap<Value, usize>,
    /// Where the statement that is being read starts.
    pub statement_start: usize,
}

impl<'a> Body<'a> {
    pub fn new(name: &str, start: usize) -> Self {
        Self {
            function: Function::new(name),
            starts: vec![start],
            bulk: Bulk::default(),
            names: HashMap::new(),
            latest_states: HashMap::new(),
            statement_start: start,
        }
    }

    pub fn bind(&mut self, name: &'a str, value: Value) -> Parsed<()> {
        self.function.rename(value, name);
        match self.names.insert(name, value) {
            Some(_) => Err(format!("%{name} is defined twice")),
            None => Ok(()),
        }
    }

    pub fn value(&self, name: &str) -> Parsed<Value> {
        self.names.get(name).copied().ok_or_else(|| format!("%{name} is not defined above"))
    }

    /// The state becomes a further parameter, and its last version a further result.
    pub fn declare_state(&mut self, ty: Type) -> Value {
        let state = self.function.add_param(ty);
        self.latest_states.insert(state, self.latest_states.len());
        state
    }

    pub fn push(&mut self, op: Op, inputs: Vec<Value>, types: Vec<Type>) -> Vec<Value> {
        self.bulk.add_node(&op, &types);
        let results = self.function.push(op, inputs, types);
        let node = self.function.nodes.last().expect("a node was just added");
        for (old, new) in self.function.updates(node) {
            if let Some(place) = self.latest_states.remove(&old) {
                self.latest_states.insert(new, place);
            }
        }
        self.starts.push(self.statement_start);
        results
    }

    pub fn finish(&mut self, mut results: Vec<Value>) {
        let mut states: Vec<(usize, Value)> =
            self.latest_states.iter().map(|(&state, &place)| (place, state)).collect();
        states.sort();
        let unlisted: Vec<Value> =
            states.into_iter().map(|(_, state)| state).filter(|state| !results.contains(state)).collect();
        results.extend(unlisted);
        self.function.results = results;
        self.starts.push(self.statement_start);
        self.name_the_rest();
    }

    /// A value without a name of the writer's has its number, unless the writer took that.
    fn name_the_rest(&mut self) {
        let named: HashSet<Value> = self.names.values().copied().collect();
        let results = self.function.nodes.iter().flat_map(|node| &node.results);
        let all: Vec<Value> = self.function.params.iter().chain(results).copied().collect();
        for value in all.into_iter().filter(|value| !named.contains(value)) {
            let mut name = self.function.value_name(value).to_string();
            while self.names.contains_key(name.as_str()) {
                name.push('_');
            }
            self.function.rename(value, &name);
        }
    }
}
