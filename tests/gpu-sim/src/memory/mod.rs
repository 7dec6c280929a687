//! The state spaces. Each checks its accesses.

mod bits;
mod global;
mod history;
mod plain;
mod races;
mod shared;
mod tensor;

pub use global::{Counters, Global, Traffic};
pub use history::Access;
pub use plain::Plain;
pub use races::{AccessLog, Accessor};
pub use shared::Shared;
pub use tensor::{LANE_GROUP, TMEM_LANES, TensorMemory};

use crate::fault::{Checked, require};
use crate::ptx::Space;

const WINDOW_BITS: u32 = 32;
const WINDOWS: [Space; 3] = [Space::Shared, Space::Local, Space::Param];
const FIRST_WINDOW: u64 = 1 << 28;

impl Space {
    /// The generic address of this space's address 0.
    pub fn window(self) -> u64 {
        WINDOWS
            .iter()
            .position(|&space| space == self)
            .map_or(0, |index| (FIRST_WINDOW + index as u64) << WINDOW_BITS)
    }

    /// The space that a generic address lies in, and the address there.
    pub fn of_generic(address: u64) -> (Self, u64) {
        let space = WINDOWS
            .get((address >> WINDOW_BITS).wrapping_sub(FIRST_WINDOW) as usize)
            .map_or(Self::Global, |&space| space);
        (space, address - space.window())
    }
}

/// Does what `copy_from_slice` does, without a call for the sizes that threads usually move.
#[inline(always)]
pub fn copy_bytes(to: &mut [u8], from: &[u8]) {
    match from.len() {
        4 => to[..4].copy_from_slice(from),
        8 => to[..8].copy_from_slice(from),
        16 => to[..16].copy_from_slice(from),
        len => to[..len].copy_from_slice(from),
    }
}

/// Up to eight little-endian bytes as a number.
pub fn from_bytes(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)),
    }
}

#[inline]
pub fn check_alignment(address: u64, alignment: usize) -> Checked<()> {
    require!(
        address & (alignment as u64 - 1) == 0,
        Misaligned,
        "address {address:#x} is not a multiple of {alignment}"
    );
    Ok(())
}
