//! An op with its types: all that a kernel is specialised to.

use std::fmt;

use super::{Function, Module, Node, Op, Type};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    pub op: Op,
    pub inputs: Vec<Type>,
    pub outputs: Vec<Type>,
}

impl Signature {
    pub fn of(function: &Function, node: &Node) -> Self {
        Self {
            op: node.op.clone(),
            inputs: function.types(&node.inputs),
            outputs: function.types(&node.results),
        }
    }

    /// The op as a module of its own, which the interpreter can run.
    pub fn module(&self) -> Module {
        Module {
            functions: vec![Function::of_op("kernel", self.op.clone(), &self.inputs, self.outputs.clone())],
        }
    }

    /// The reverse of [`Signature::module`].
    pub fn of_module(module: &Module) -> Option<Self> {
        let function = module.functions.first()?;
        Some(Self::of(function, function.nodes.first()?))
    }

    /// For an op that reads experts, how many there are and how many a row chooses.
    pub fn routing(&self) -> Option<[usize; 2]> {
        self.inputs.iter().find_map(|ty| match *ty {
            Type::Routes { experts, chosen } if self.op.reads_experts() => Some([experts, chosen]),
            _ => None,
        })
    }

    /// How many of the results are not states.
    pub fn activation_results(&self) -> usize {
        self.outputs.iter().filter(|ty| !ty.is_state()).count()
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.op.name(), crate::list(&self.inputs))
    }
}
