//! Memory through which one step's results reach a later step without the host seeing them.

use std::any::Any;

use anyhow::{Context, Result};
use eitri_ir::step::Output;

/// A buffer of the backend that made it.
pub struct Relay(Box<dyn Any + Send>);

impl Relay {
    pub fn new(buffer: impl Any + Send) -> Self {
        Self(Box::new(buffer))
    }

    pub fn buffer<T: Any>(relay: Option<&mut Self>) -> Result<Option<&mut T>> {
        relay.map(|relay| relay.0.downcast_mut().context("the relay is another device's")).transpose()
    }
}

/// A place in a relay, in bytes from its start.
#[derive(Clone, Copy)]
pub struct RelayOffset(pub usize);

/// A row of a step, and its place in a relay.
#[derive(Clone, Copy)]
pub struct RowLink {
    pub row: usize,
    pub offset: RelayOffset,
}

/// A row of a result that goes to a relay.
#[derive(Clone, Copy)]
pub struct KeptOutput {
    pub output: Output,
    pub link: RowLink,
}

/// What a step takes from a relay and leaves there.
pub struct Links<'a> {
    pub relay: &'a mut Relay,
    /// These rows get their tokens from the relay, which must be ids that the device chose.
    pub tokens: &'a [RowLink],
    /// These rows get their last input from the relay. The host's need reach only as far as the last other row.
    pub inputs: &'a [RowLink],
    pub kept: &'a [KeptOutput],
    /// Of the results that have every row, the host gets those from this row on.
    pub first_fetched_row: usize,
}

impl<'a> Links<'a> {
    /// There are no links yet.
    pub fn to(relay: &'a mut Relay) -> Self {
        Self { relay, tokens: &[], inputs: &[], kept: &[], first_fetched_row: 0 }
    }
}

/// A copy between a relay and a program's own memory.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub direction: Direction,
    pub relay_offset: usize,
    pub own_offset: usize,
    pub len: usize,
}

impl Transfer {
    /// Adds it to a list, as part of the last one if it goes on from that on both sides.
    pub(crate) fn join(self, transfers: &mut Vec<Self>) {
        let goes_on = |last: &&mut Self| {
            last.direction == self.direction
                && last.relay_offset + last.len == self.relay_offset
                && last.own_offset + last.len == self.own_offset
        };
        match transfers.last_mut().filter(goes_on) {
            Some(last) => last.len += self.len,
            None => transfers.push(self),
        }
    }

    /// Does the copies that come before a step, on a device whose memory is the host's.
    pub fn copy_in(transfers: &[Self], relay: &[u8], descriptor: &mut [u8], arena: &mut [u8]) {
        for &Self { direction, relay_offset, own_offset, len } in transfers {
            let memory = match direction {
                Direction::IntoArena => &mut *arena,
                Direction::IntoDescriptor => &mut *descriptor,
                Direction::OutOfArena => continue,
            };
            memory[own_offset..][..len].copy_from_slice(&relay[relay_offset..][..len]);
        }
    }

    /// Does the copies that come after a step, likewise.
    pub fn copy_out(transfers: &[Self], arena: &[u8], relay: &mut [u8]) {
        for &Self { direction, relay_offset, own_offset, len } in transfers {
            if direction == Direction::OutOfArena {
                relay[relay_offset..][..len].copy_from_slice(&arena[own_offset..][..len]);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    IntoDescriptor,
    IntoArena,
    OutOfArena,
}
