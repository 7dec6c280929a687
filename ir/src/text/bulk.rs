//! How large a function becomes once its calls are inlined, which decides the work of all that follows parsing.

use super::Parsed;
use crate::experts::{MAX_EXPERTS, stack_len};
use crate::{Op, Type};

/// The 27B has about 3000 nodes once its calls are inlined.
pub(super) const MAX_NODES: usize = 200_000;
const MAX_CALL_DEPTH: usize = 64;
const MAX_NAME_BYTES: usize = 1024;
/// A stack counts as one node for this many of its experts.
const EXPERTS_PER_NODE: usize = 8;

#[derive(Clone, Copy, Default)]
pub(super) struct Bulk {
    nodes: usize,
    call_depth: usize,
    /// The longest name of a weight, with the scopes before it.
    name_bytes: usize,
}

impl Bulk {
    pub fn add_node(&mut self, op: &Op, types: &[Type]) {
        self.nodes += 1;
        if let (Op::Weight { name }, [ty]) = (op, types) {
            self.nodes += stack_len(op, ty).unwrap_or(0).min(MAX_EXPERTS) / EXPERTS_PER_NODE;
            self.name_bytes = self.name_bytes.max(name.len());
        }
    }

    /// Passing values counts too, since a call may pass many states without naming any.
    pub fn add_callee(&mut self, callee: Self, scope: &str, passed_values: usize) {
        self.nodes += callee.nodes + passed_values / 4;
        self.call_depth = self.call_depth.max(callee.call_depth + 1);
        self.name_bytes = self.name_bytes.max(scope.len() + callee.name_bytes);
    }

    pub fn check(self) -> Parsed<()> {
        if self.nodes > MAX_NODES {
            return Err(too_many_statements());
        }
        if self.call_depth > MAX_CALL_DEPTH {
            return Err(format!("calls may nest {MAX_CALL_DEPTH} deep"));
        }
        if self.name_bytes > MAX_NAME_BYTES {
            return Err(format!("with its scopes, a weight's name may have {MAX_NAME_BYTES} bytes"));
        }
        Ok(())
    }
}

pub(super) fn too_many_statements() -> String {
    format!("with its repeats and calls, the text has over {MAX_NODES} statements")
}
