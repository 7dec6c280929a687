//! Generates kernels through LLVM, and lays out the weights that they read.
//!
//! A kernel is a skeleton plus prologue and epilogue data. [`emit`] is the typed builder that all
//! kernels are written in. `math`, `rounding` and `strips` are shared by the targets; [`cpu`] and
//! [`thor`] own their skeletons and layouts.
//!
//! This crate is internal to Eitri.

pub mod cpu;
mod emit;
mod math;
mod rounding;
mod strips;
pub mod thor;

use eitri_ir::{Function, Module, Node, Op, Type};

/// An op with its types: all that a kernel is specialised to.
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

    fn unsupported(&self, target: &'static str, reason: String) -> KernelError {
        let inputs: Vec<String> = self.inputs.iter().map(Type::to_string).collect();
        KernelError::Unsupported { target, op: format!("{}({})", self.op.name(), inputs.join(", ")), reason }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("the {target} target cannot run `{op}`: {reason}")]
    Unsupported { target: &'static str, op: String, reason: String },
    #[error("code generation failed, which is a bug in Eitri: {0}")]
    Backend(String),
}

impl KernelError {
    fn backend(cause: impl ToString) -> Self {
        Self::Backend(cause.to_string())
    }
}
