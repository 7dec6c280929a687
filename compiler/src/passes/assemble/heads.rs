//! Cuts the LM head from the MTP layer's entry point, so that a drafter can run it later, or over fewer tokens.

use std::collections::{HashMap, HashSet};

use eitri_ir::layout::Strips;
use eitri_ir::layout::slabs::WEIGHT_TILE_ROWS;
use eitri_ir::operands::matmul::WEIGHTS;
use eitri_ir::step::Output;
use eitri_ir::{Format, Function, Node, Op, SHORTLIST, Signature, Type, Value, WHOLE_HEAD};

/// An agent's context has a few thousand distinct tokens, and the rest of the places go to the commonest ones.
const MAX_PLACES: usize = 8192;

/// The two entry points, each of which has one matmul.
pub struct Heads {
    pub whole: Function,
    pub shortlist: Function,
}

impl Heads {
    /// `draft` is inlined. There are none unless its logits are one product of its hidden vectors, for a vocabulary
    /// that is worth shortening, by a matrix whose rows have scales of their own.
    pub fn of(draft: &Function) -> Option<Self> {
        let vocabulary = draft.ty(*draft.results.get(Output::Logits.index())?).width();
        let places = MAX_PLACES.min(vocabulary / 2 / WEIGHT_TILE_ROWS * WEIGHT_TILE_ROWS);
        let whole = cut(draft, WHOLE_HEAD, None)?;
        let matrix = matrix_name(&whole).filter(|_| places > 0)?;
        let shortlist = cut(draft, SHORTLIST, Some((matrix, places)))?;
        Some(Self { whole, shortlist })
    }
}

/// The only matmul of a head.
pub fn product(head: &Function) -> Option<&Node> {
    let mut products = head.nodes.iter().filter(|node| Strips::of(&Signature::of(head, node)).is_some());
    products.next().filter(|_| products.next().is_none())
}

fn matrix_name(head: &Function) -> Option<&str> {
    let matrix = product(head)?.inputs[WEIGHTS];
    head.weight_name(matrix).filter(|_| head.ty(matrix).format() != Format::BlockFp8)
}

/// Copies what makes the top tokens from the hidden vectors. `shortened` names a matrix, and its new rows.
fn cut(draft: &Function, name: &str, shortened: Option<(&str, usize)>) -> Option<Function> {
    let hidden = draft.results[Output::Hidden.index()];
    let top = *draft.results.get(Output::Top.index())?;
    let mut needed = HashSet::from([top]);
    let mut nodes = vec![];
    for node in draft.nodes.iter().rev() {
        if node.results.iter().any(|result| *result != hidden && needed.contains(result)) {
            needed.extend(&node.inputs);
            nodes.push(node);
        }
    }

    let mut head = Function::new(name);
    let mut copies: HashMap<Value, Value> =
        HashMap::from([(hidden, head.add_param(draft.ty(hidden).clone()))]);
    for node in nodes.into_iter().rev() {
        let inputs: Vec<Value> =
            node.inputs.iter().map(|input| copies.get(input).copied()).collect::<Option<_>>()?;
        let (op, types) = match (&node.op, shortened) {
            (Op::Weight { name }, Some((matrix, rows))) if name == matrix => {
                let ty = draft.ty(node.results[0]);
                let shape = vec![rows, ty.width()];
                (Op::Weight { name: SHORTLIST.into() }, vec![Type::Weight { format: ty.format(), shape }])
            }
            (op, _) if op.is_leaf() => (op.clone(), draft.types(&node.results)),
            (op, _) => (op.clone(), op.infer(&head.types(&inputs)).ok()?),
        };
        copies.extend(node.results.iter().copied().zip(head.push(op, inputs, types)));
    }
    head.results = vec![copies[&top]];
    Some(head)
}
