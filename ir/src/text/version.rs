//! Which version a text has. The printer writes the lowest that suffices, so that older runners still read it.

use super::{HEADER, Parsed};
use crate::{Extent, Format, Function, Module, Op, Rope, RopeAppend, RopeScaling, Type};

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
    module.functions.iter().map(lowest_for).max().unwrap_or(1)
}

/// The version that a printed text states.
pub(crate) fn version_of(text: &str) -> Option<u32> {
    text.strip_prefix(HEADER)?.split_whitespace().next()?.parse().ok()
}

fn lowest_for(function: &Function) -> u32 {
    let results = function.nodes.iter().flat_map(|node| &node.results);
    let types: Vec<&Type> = function.params.iter().chain(results).map(|&value| function.ty(value)).collect();
    let has_type = |is_wanted: fn(&Type) -> bool| types.iter().any(|ty| is_wanted(ty));
    let has_op = |is_wanted: fn(&Op) -> bool| function.nodes.iter().any(|node| is_wanted(&node.op));
    if has_type(|ty| ty.format() == Format::Int8x64) {
        4
    } else if has_op(is_of_version_3) || has_type(|ty| ty.extent() == Extent::Groups) {
        3
    } else if has_op(is_of_version_2)
        || has_type(|ty| matches!(ty, Type::Routes { .. }) || ty.format() == Format::BlockFp8)
    {
        2
    } else {
        1
    }
}

fn is_of_version_3(op: &Op) -> bool {
    match *op {
        Op::EmbedOrInput | Op::AddGrid | Op::PatchAttention(_) | Op::FusedLayerNorm { .. } => true,
        Op::Matmul(op) => op.epilogue.bias().is_some(),
        Op::Rope(rope) | Op::RopeAppend(RopeAppend { rope, .. }) => rope.axes.is_some(),
        _ => false,
    }
}

/// The ops of experts are told by their routes.
fn is_of_version_2(op: &Op) -> bool {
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
