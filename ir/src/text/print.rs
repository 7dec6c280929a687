//! Prints IR text.

use std::fmt::{self, Display};

use serde_json::Value as Json;

use super::{HEADER, version};
use crate::{Function, Module, Node, Value, list};

fn attribute(value: &Json) -> String {
    match value {
        Json::Object(fields) => {
            let given = fields.iter().filter(|(_, value)| !value.is_null());
            format!("{{{}}}", list(given.map(|(key, value)| format!("{key}={}", attribute(value)))))
        }
        other => other.to_string(),
    }
}

impl Function {
    /// One node as it is printed, without its result types.
    pub fn node_text(&self, node: &Node) -> String {
        let name = node.op.name();
        let mut fields = node.op.attributes();
        fields.retain(|_, value| !value.is_null());
        let inputs =
            if node.inputs.is_empty() { String::new() } else { format!("({})", self.names(&node.inputs)) };
        let attributes =
            if fields.is_empty() { String::new() } else { format!(" {}", attribute(&fields.into())) };
        format!("{} = {name}{inputs}{attributes}", self.names(&node.results))
    }

    pub(crate) fn names(&self, values: &[Value]) -> String {
        list(values.iter().map(|&value| format!("%{}", self.value_name(value))))
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let params =
            self.params.iter().map(|&param| format!("%{}: {}", self.value_name(param), self.ty(param)));
        writeln!(f, "func @{}({}) {{", self.name, list(params))?;
        for node in &self.nodes {
            writeln!(f, "  {} : {}", self.node_text(node), list(self.types(&node.results)))?;
        }
        writeln!(f, "  return({})\n}}", self.names(&self.results))
    }
}

impl Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADER} {}", version::lowest(self))?;
        for function in self.functions.iter() {
            write!(f, "\n{function}")?;
        }
        Ok(())
    }
}
