//! Moves data into and out of tensor memory.

use super::descriptors::{CHUNK, SharedMatrix};
use super::whole_warp;
use crate::arch::WARP;
use crate::fault::require;
use crate::isa::types::{Type, field};
use crate::isa::{Decoded, Decoder, action};
use crate::memory::{LANE_GROUP, TMEM_LANES};
use crate::order::Agent;
use crate::state::Flow;

/// How a warp's registers cover tensor memory.
#[derive(Clone, Copy)]
struct Shape {
    lanes: usize,
    /// The registers and the columns of one repeat.
    registers: usize,
    columns: usize,
    /// The lane and the column of a thread's register.
    place: fn(usize, usize) -> (usize, usize),
    /// Whether the upper half of the warp goes to other columns.
    is_split: bool,
}

const fn shape(
    lanes: usize,
    registers: usize,
    columns: usize,
    place: fn(usize, usize) -> (usize, usize),
) -> Shape {
    Shape { lanes, registers, columns, place, is_split: false }
}

const SHAPES: [(&str, Shape); 5] = [
    ("32x32b", shape(32, 1, 1, |t, i| (t, i))),
    ("16x32bx2", Shape { is_split: true, ..shape(16, 1, 1, |t, i| (t % 16, i)) }),
    ("16x64b", shape(16, 1, 2, |t, i| (t / 4 + t % 2 * 8, t / 2 % 2 + 2 * i))),
    ("16x128b", shape(16, 2, 4, |t, i| (t / 4 + i % 2 * 8, t % 4 + i / 2 * 4))),
    ("16x256b", shape(16, 4, 8, |t, i| (t / 4 + i / 2 % 2 * 8, t % 4 * 2 + i % 2 + i / 4 * 8))),
];

/// Decodes `tcgen05.ld` and `tcgen05.st`.
pub fn registers(d: &mut Decoder, agent: Agent) -> Decoded {
    whole_warp(d)?;
    d.expect(&["b32"])?;
    let is_load = agent == Agent::TensorLoad;
    let shape = d.choose(&SHAPES)?;
    let repeats = d.count("x").ok_or("it lacks a count such as .x1")?;
    // Packing spreads each register over the low halves of two columns.
    let parts = if d.flag(if is_load { "pack::16b" } else { "unpack::16b" }) { 2 } else { 1 };
    let count = shape.registers * repeats;
    let loaded = is_load.then(|| d.results(count)).transpose()?;
    let address = d.address(None)?;
    let split = if shape.is_split { d.immediate()? } else { 0 };
    let registers = loaded.map_or_else(|| d.vector(Type::B32, count), Ok)?;

    action(move |c| {
        let (first_lane, first_column) = address.tensor(c, 0);
        require!(
            (1..WARP).all(|lane| address.tensor(c, lane) == (first_lane, first_column)),
            Undefined,
            "the warp's lanes disagree on the address"
        );
        let lanes = first_lane..first_lane + shape.lanes;
        let own = c.warp * WARP % TMEM_LANES;
        require!(
            own <= lanes.start && lanes.end <= own + WARP,
            OutOfBounds,
            "warp {} cannot reach lanes {lanes:?} of tensor memory",
            c.warp
        );
        let bits = 32 / parts as u32;
        let starts = [first_column, first_column + split];
        let ranges = || {
            starts[..if split == 0 { 1 } else { 2 }]
                .iter()
                .map(|&start| start..start + shape.columns * repeats * parts)
        };
        for columns in ranges() {
            c.block.tensor.check_bounds(&lanes, &columns)?;
        }

        let mut is_repeat = true;
        for (index, &register) in registers.iter().enumerate() {
            let mut values = *c.get(register);
            for (thread, value) in values.iter_mut().enumerate() {
                let (lane, column) = (shape.place)(thread, index);
                let words = &mut c.block.tensor.lane(first_lane + lane)
                    [starts[thread / LANE_GROUP] + column * parts..][..parts];
                let held = words.iter().rfold(0, |all, &word| all << bits | field(word.into(), 0, bits));
                if is_load {
                    *value = held;
                } else {
                    is_repeat &= *value == held;
                    for (part, word) in (0..).zip(words) {
                        *word = field(*value, part, bits) as u32;
                    }
                }
            }
            if is_load {
                c.set(register, &values);
            }
        }
        let (_, tensor, access) = c.memories(agent, 0);
        for columns in ranges() {
            if is_load {
                tensor.check_read(&access, lanes.clone(), columns)
            } else {
                tensor.check_write(&access, lanes.clone(), columns, is_repeat)
            }?;
        }
        Ok(Flow::Next)
    })
}

/// Decodes `tcgen05.cp`.
pub fn copy(d: &mut Decoder) -> Decoded {
    let (rows, chunks) = d.choose(&[
        ("128x256b", (128, 2)),
        ("128x128b", (128, 1)),
        ("64x128b", (64, 1)),
        ("32x128b", (32, 1)),
    ])?;
    // Which 32 rows each quarter of the lanes receives.
    let sources: [usize; 4] = match rows {
        32 => d.choose(&[("warpx4", [0; 4])])?,
        64 => d.choose(&[("warpx2::02_13", [0, 1, 0, 1]), ("warpx2::01_23", [0, 0, 1, 1])])?,
        _ => [0, 1, 2, 3],
    };
    let address = d.address(None)?;
    let descriptor = d.source(Type::B64)?;
    action(move |c| {
        c.each_lane(|c, lane| {
            let (first_lane, first) = address.tensor(c, lane);
            let matrix = SharedMatrix::decode(c.get(descriptor)[lane])?;
            let (shared, tensor, access) = c.memories(Agent::TensorCopy, lane);
            let words = CHUNK / 4;
            tensor.check_write(
                &access,
                first_lane..first_lane + TMEM_LANES,
                first..first + chunks * words,
                false,
            )?;
            for (row, chunk) in (0..rows).flat_map(|row| (0..chunks).map(move |chunk| (row, chunk))) {
                let (bytes, _) = matrix.k_major(shared, &access, row, chunk)?.as_chunks();
                for quarter in (0..sources.len()).filter(|&quarter| sources[quarter] == row / WARP) {
                    let out = &mut tensor.lane(quarter * WARP + row % WARP)[first + chunk * words..];
                    for (word, &bytes) in out.iter_mut().zip(bytes) {
                        *word = u32::from_le_bytes(bytes);
                    }
                }
            }
            Ok(())
        })
    })
}
