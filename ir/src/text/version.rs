//! Which version a text has. The printer writes the lowest that suffices, so that older runners still read it.

use super::{HEADER, Parsed};
use crate::{Format, Function, Module, Node, Op, Rope, RopeAppend, RopeScaling, Type};

pub(super) fn check(word: &str, newest: u32) -> Parsed<()> {
    match word.parse::<u64>() {
        Ok(version) if version > newest.into() => Err(format!(
            "this is version {version} of the IR, which is newer than this Eitri's version {newest}; upgrade Eitri"
        )),
        Ok(1..) => Ok(()),
        _ => Err(format!("`{word}` is not a version; start the text with `{HEADER} {newest}`")),
    }
}

pub(super) fn lowest(module: &Module) -> u32 {
    if module.functions.iter().any(needs_version_2) { 2 } else { 1 }
}

/// Whether a printed text is one that every release reads.
pub(crate) fn is_of_version_1(text: &str) -> bool {
    text.split_whitespace().take(2).eq([HEADER, "1"])
}

fn needs_version_2(function: &Function) -> bool {
    let is_new_type = |ty: &Type| matches!(ty, Type::Routes { .. }) || ty.format() == Format::BlockFp8;
    let is_new_node =
        |node: &Node| is_new_op(&node.op) || function.types(&node.results).iter().any(is_new_type);
    function.types(&function.params).iter().any(is_new_type) || function.nodes.iter().any(is_new_node)
}

/// The ops of experts are told by their routes.
fn is_new_op(op: &Op) -> bool {
    match *op {
        Op::LayerNorm { .. } | Op::MulRows | Op::Gelu { .. } | Op::Scale { .. } | Op::SoftCap { .. } => true,
        Op::Rope(Rope { scaling, .. }) | Op::RopeAppend(RopeAppend { rope: Rope { scaling, .. }, .. }) => {
            !matches!(scaling, None | Some(RopeScaling::Llama3(_)))
        }
        _ => op.scores().is_some_and(|scores| !scores.is_plain()),
    }
}

#[cfg(test)]
mod tests {
    use super::check;

    #[test]
    fn raising_the_version_keeps_the_earlier_ones() {
        for released in ["1", "2", "3"] {
            assert_eq!(check(released, 3), Ok(()));
        }
        assert!(check("4", 3).unwrap_err().contains("newer than this Eitri"));
        for word in ["0", "one", "1.5", "func"] {
            assert!(check(word, 3).unwrap_err().contains("is not a version"));
        }
    }
}
