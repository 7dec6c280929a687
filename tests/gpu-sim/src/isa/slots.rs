//! Lets short-lived registers share slots. Compilers use each of thousands of registers once, and
//! a slot for each would not fit the host's caches.

use super::{Instruction, Preset};

/// Each slot's new number, and the new slots' presets. `labels` are where a jump may arrive.
///
/// A register shares only if it is always written before it is read, so none loses its poison.
pub fn share_slots(
    instructions: &[Instruction],
    presets: &[Preset],
    labels: &[usize],
) -> (Vec<u32>, Vec<Preset>) {
    // Each slot's first and last use, and whether the first is a certain write.
    let mut lives: Vec<Option<(usize, usize, bool)>> = vec![None; presets.len()];
    for (index, instruction) in instructions.iter().enumerate() {
        let guard = instruction.guard.map(|guard| guard.register.slot);
        let reads = instruction.reads.iter().copied().chain(guard).map(|slot| (slot, false));
        for (slot, is_certain) in reads.chain(instruction.writes.iter().map(|&slot| (slot, guard.is_none())))
        {
            lives[slot as usize].get_or_insert((index, index, is_certain)).1 = index;
        }
    }
    let short_life = |slot: usize| {
        let (first, last, is_certain) = lives[slot]?;
        (is_certain && !labels.iter().any(|label| (first + 1..=last).contains(label)))
            .then_some((first, last))
    };

    let mut order: Vec<usize> = (0..presets.len()).collect();
    order.sort_by_cached_key(|&slot| short_life(slot));
    let mut numbers = vec![0; presets.len()];
    let mut new_presets = vec![];
    let mut last_uses = Vec::<usize>::new();
    for slot in order {
        let (first, last) = short_life(slot).unwrap_or((0, usize::MAX));
        let number = last_uses.iter().rposition(|&used| used < first).unwrap_or_else(|| {
            new_presets.push(presets[slot]);
            last_uses.push(last);
            last_uses.len() - 1
        });
        numbers[slot] = number as u32;
        last_uses[number] = last;
    }
    (numbers, new_presets)
}
