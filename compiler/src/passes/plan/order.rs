//! Orders nodes so that states can be updated in place.

use std::collections::HashMap;

use anyhow::{Result, bail};
use eitri_ir::{Function, Value};
use petgraph::algo::toposort;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::DfsPostOrder;

/// Keeps the order, except that all readers of a state's version come before its writer.
pub fn ordered(mut function: Function) -> Result<Function> {
    let mut needs: DiGraph<(), ()> = DiGraph::new();
    let mut producers: HashMap<Value, NodeIndex> = HashMap::new();
    let mut writers: HashMap<Value, NodeIndex> = HashMap::new();
    for node in &function.nodes {
        let index = needs.add_node(());
        producers.extend(node.results.iter().map(|&result| (result, index)));
        writers.extend(function.updates(node).map(|(old, _)| (old, index)));
    }
    for (index, node) in needs.node_indices().zip(&function.nodes) {
        for input in &node.inputs {
            needs.extend_with_edges(producers.get(input).map(|&producer| (index, producer)));
            needs.extend_with_edges(
                writers.get(input).filter(|&&writer| writer != index).map(|&writer| (writer, index)),
            );
        }
    }
    if let Err(cycle) = toposort(&needs, None) {
        let node = function.node_text(&function.nodes[cycle.node_id().index()]);
        bail!(
            "in @{}, around `{node}`: a state is read after it was updated; read its next version",
            function.name
        );
    }

    let mut walk = DfsPostOrder::empty(&needs);
    let mut nodes = vec![];
    for index in needs.node_indices() {
        walk.move_to(index);
        while let Some(ready) = walk.next(&needs) {
            nodes.push(function.nodes[ready.index()].clone());
        }
    }
    function.nodes = nodes;
    Ok(function)
}

#[cfg(test)]
mod tests {
    use eitri_ir::Module;

    use super::*;

    fn order_of(body: &str) -> Result<Vec<&'static str>> {
        let text = format!("eitri-ir 1 func @f(%q: f32[rows x 16], %kv: kv.f32[1 x 16]) {{ {body} }}");
        let module: Module = text.parse()?;
        module.verify()?;
        Ok(ordered(module.functions[0].clone())?.nodes.iter().map(|node| node.op.name()).collect())
    }

    #[test]
    fn a_reader_of_the_old_version_moves_before_the_writer() {
        let body = "%next = kv-append(%kv, %q, %q) : kv.f32[1 x 16]
                    %x = silu(%q) : f32[rows x 16]
                    %y = attention(%x, %kv) : f32[rows x 16]
                    return(%y, %next)";
        assert_eq!(order_of(body).unwrap(), ["silu", "attention", "kv-append"]);
    }

    #[test]
    fn a_reader_that_needs_the_writer_is_refused() {
        let body = "%next = kv-append(%kv, %q, %q) : kv.f32[1 x 16]
                    %x = attention(%q, %next) : f32[rows x 16]
                    %y = attention(%x, %kv) : f32[rows x 16]
                    return(%y, %next)";
        assert!(order_of(body).unwrap_err().to_string().contains("read after it was updated"));
    }
}
