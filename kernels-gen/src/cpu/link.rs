//! Links a kernel's object file into one flat blob, so that a runner needs no loader.

use std::collections::HashMap;

use object::{
    Object, ObjectSection, ObjectSymbol, Relocation, RelocationFlags, RelocationKind, RelocationTarget,
    SectionKind, SymbolKind, elf,
};

use super::Code;
use crate::KernelError;

pub fn flatten(object: &[u8]) -> Result<Code, KernelError> {
    let file = object::File::parse(object).map_err(KernelError::backend)?;
    let is_needed = |kind| matches!(kind, SectionKind::Text | SectionKind::ReadOnlyData);
    let sections =
        || file.sections().filter(|section| is_needed(section.kind()) && section.name() != Ok(".eh_frame"));

    let mut bytes = vec![];
    let mut starts = HashMap::new();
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
            let unknown = || KernelError::backend(format!("a kernel has the relocation {relocation:?}"));
            let RelocationTarget::Symbol(symbol) = relocation.target() else { return Err(unknown()) };
            let place = starts[&section.index()] + offset as usize;
            let target = address(file.symbol_by_index(symbol).map_err(KernelError::backend)?)?;
            let word = bytes[place..].first_chunk_mut().ok_or_else(unknown)?;
            let places = [place as i64, target as i64 + relocation.addend()];
            *word =
                relocated(u32::from_le_bytes(*word), &relocation, places).ok_or_else(unknown)?.to_le_bytes();
        }
    }
    let entry = file.symbols().find(|symbol| symbol.kind() == SymbolKind::Text);
    let entry = entry.ok_or_else(|| KernelError::backend("a kernel has no entry"))?;
    Ok(Code { bytes, entry_offset: address(entry)? })
}

/// Returns the word at `place`, changed to refer to `target`. aarch64 reaches a constant by its 4 KiB page
/// and an offset. A runner may put the blob anywhere in a page, so pages count from the blob's start, and
/// `adrp` becomes an `adr` of such a page.
fn relocated(word: u32, relocation: &Relocation, [place, target]: [i64; 2]) -> Option<u32> {
    const ADR: u32 = 0x1000_0000;
    const ADR_REACH: i64 = 1 << 20;
    const REGISTER: u32 = 0x1f;
    let page = target & !0xfff;
    let within = target as u32 & 0xfff;
    let with_offset = |unit: u32| within.is_multiple_of(unit).then_some(word | (within / unit) << 10);
    let RelocationFlags::Elf { r_type } = relocation.flags() else { return None };
    match (relocation.kind(), relocation.size(), r_type) {
        (RelocationKind::Relative | RelocationKind::PltRelative, 32, _) => Some((target - place) as u32),
        (.., elf::R_AARCH64_ADR_PREL_PG_HI21) if (page - place).abs() < ADR_REACH => {
            let distance = (page - place) as u32;
            Some(ADR | (distance & 3) << 29 | (distance >> 2 & 0x7_ffff) << 5 | word & REGISTER)
        }
        (.., elf::R_AARCH64_ADD_ABS_LO12_NC) => with_offset(1),
        (.., elf::R_AARCH64_LDST32_ABS_LO12_NC) => with_offset(4),
        (.., elf::R_AARCH64_LDST64_ABS_LO12_NC) => with_offset(8),
        (.., elf::R_AARCH64_LDST128_ABS_LO12_NC) => with_offset(16),
        _ => None,
    }
}
