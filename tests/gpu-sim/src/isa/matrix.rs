//! Moves square matrices whose rows are 16 bytes: 8 x 8 of 16 bits, or 16 x 16 of 8.
//!
//! A register holds eight rows, and lane `4r + i` has the i-th word of row r. In memory, each lane
//! in turn gives the address of one row, and the access is in its name.

use super::decoder::BLACKWELL;
use super::types::Type;
use super::{Decoded, Decoder, Meeting, action};
use crate::memory::{check_alignment, from_bytes};
use crate::order::Agent;
use crate::ptx::Space;
use crate::state::{Context, Flow, Register};

const ROW_BYTES: usize = 16;
const WORD: usize = 4;

fn gather(c: &Context, registers: &[Register]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(registers.len() * 8 * ROW_BYTES);
    for &register in registers {
        bytes.extend(c.get(register).map(|word| (word as u32).to_le_bytes()).as_flattened());
    }
    bytes
}

fn scatter(c: &mut Context, registers: &[Register], bytes: &[u8]) {
    for (&register, bytes) in registers.iter().zip(bytes.chunks(8 * ROW_BYTES)) {
        c.set(register, &std::array::from_fn(|lane| from_bytes(&bytes[lane * WORD..][..WORD])));
    }
}

/// Transposes each matrix, if given the size of an element.
fn oriented(bytes: Vec<u8>, element: Option<usize>) -> Vec<u8> {
    let Some(element) = element else { return bytes };
    let side = ROW_BYTES / element;
    let mut transposed = vec![0; bytes.len()];
    for matrix in (0..bytes.len()).step_by(side * ROW_BYTES) {
        for row in 0..side {
            for column in 0..side {
                let from = matrix + column * ROW_BYTES + row * element;
                let to = matrix + row * ROW_BYTES + column * element;
                // An element has one byte or two.
                transposed[to] = bytes[from];
                transposed[to + element - 1] = bytes[from + element - 1];
            }
        }
    }
    transposed
}

pub fn decode(d: &mut Decoder) -> Decoded {
    d.expect(&["sync", "aligned"])?;
    d.meeting = Meeting::WholeWarp;
    let is_load = d.mnemonic == "ldmatrix";
    let space = d.space();
    let (transposed, registers_each) = if is_load && d.flag("m16n16") {
        d.needs_specific(&BLACKWELL)?;
        d.expect(&["trans", "b8"]).map(|()| (Some(1), 2))?
    } else {
        d.expect(&["m8n8", "b16"]).map(|()| (d.flag("trans").then_some(2), 1))?
    };
    if d.mnemonic == "movmatrix" {
        let result = d.result()?;
        let source = d.source(Type::B32)?;
        return action(move |c| {
            scatter(c, &[result], &oriented(gather(c, &[source]), transposed));
            Ok(Flow::Next)
        });
    }

    let count = d
        .count("x")
        .map(|count| count * registers_each)
        .filter(|&count| count <= 4)
        .ok_or("it moves 1, 2 or 4 registers")?;
    let (registers, address) = if is_load {
        (d.results(count)?, d.address(space)?)
    } else {
        d.needs_sm(90)?;
        let address = d.address(space)?;
        (d.vector(Type::B32, count)?, address)
    };
    action(move |c| {
        let mut bytes = if is_load {
            vec![0; count * 8 * ROW_BYTES]
        } else {
            oriented(gather(c, &registers), transposed)
        };
        c.each_lane(|c, lane| {
            let Some(row) = bytes.as_chunks_mut::<ROW_BYTES>().0.get_mut(lane) else { return Ok(()) };
            let place = (Space::Shared, address.shared(c, lane)?);
            check_alignment(place.1, ROW_BYTES)?;
            if is_load {
                c.read(Agent::Thread, lane, place, ROW_BYTES).map(|read| row.copy_from_slice(read))
            } else {
                c.write(Agent::Thread, lane, place, row)
            }
        })?;
        if is_load {
            scatter(c, &registers, &oriented(bytes, transposed));
        }
        Ok(Flow::Next)
    })
}
