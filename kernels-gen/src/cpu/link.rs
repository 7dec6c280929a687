//! Links a kernel's object file into one flat blob, so that a runner needs no loader.

use std::collections::HashMap;

use object::{
    Object, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, SectionKind, SymbolKind,
};

use super::Code;
use crate::KernelError;

pub fn flatten(object: &[u8]) -> Result<Code, KernelError> {
    let file = object::File::parse(object).map_err(KernelError::backend)?;
    let is_needed = |kind| matches!(kind, SectionKind::Text | SectionKind::ReadOnlyData);
    let sections =
        || file.sections().filter(|section| is_needed(section.kind()) && section.name() != Ok(".eh_frame"));

    let (mut bytes, mut starts) = (vec![], HashMap::new());
    for section in sections() {
        bytes.resize(bytes.len().next_multiple_of(section.align().max(1) as usize), 0);
        starts.insert(section.index(), bytes.len());
        bytes.extend(section.data().map_err(KernelError::backend)?);
    }

    let address = |symbol: object::Symbol| match symbol
        .section_index()
        .and_then(|section| starts.get(&section))
    {
        Some(start) => Ok(start + symbol.address() as usize),
        None => Err(KernelError::backend(format!("a kernel refers to `{}`", symbol.name().unwrap_or("?")))),
    };
    for section in sections() {
        for (offset, relocation) in section.relocations() {
            let (
                RelocationTarget::Symbol(symbol),
                RelocationKind::Relative | RelocationKind::PltRelative,
                32,
            ) = (relocation.target(), relocation.kind(), relocation.size())
            else {
                return Err(KernelError::backend(format!("a kernel has the relocation {relocation:?}")));
            };
            let place = starts[&section.index()] + offset as usize;
            let target = address(file.symbol_by_index(symbol).map_err(KernelError::backend)?)?;
            let distance = (target as i64 + relocation.addend() - place as i64) as i32;
            bytes[place..][..4].copy_from_slice(&distance.to_le_bytes());
        }
    }
    let entry = file.symbols().find(|symbol| symbol.kind() == SymbolKind::Text);
    let entry = entry.ok_or_else(|| KernelError::backend("a kernel has no entry"))?;
    Ok(Code { bytes, entry_offset: address(entry)? })
}
