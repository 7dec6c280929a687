//! `tcgen05.mma`: dense, with A in shared or tensor memory.

use std::ops::Range;

use super::descriptors::{CHUNK, Kind, Product, SharedMatrix, Side};
use crate::arch::WARP;
use crate::fault::{Checked, require};
use crate::float::Float;
use crate::isa::decoder::Address;
use crate::isa::product::{accumulate_loosely, multiply};
use crate::isa::real::Mode;
use crate::isa::types::Type;
use crate::isa::{Decoded, Decoder, Predicate, action};
use crate::memory::{Access, TMEM_LANES, TensorMemory};
use crate::order::Agent;
use crate::ptx::Operand;
use crate::state::{Context, Register};

const QUARTERS: usize = TMEM_LANES / WARP;
/// The 32 bytes that one instruction takes of a row.
const ROW_WORDS: usize = 8;

#[derive(Clone, Copy)]
enum Location {
    Shared(Register),
    Tensor(Address),
}

struct Mma {
    kind: Kind,
    scale_count: Option<usize>,
    sums: Address,
    a: Location,
    b: Register,
    descriptor: Register,
    scales: Option<[Address; 2]>,
    /// One bit for each lane of tensor memory that is left as it is.
    skipped_lanes: Vec<Register>,
    accumulates: Predicate,
    /// What the old sums are multiplied by.
    carry: f32,
}

pub fn decode(d: &mut Decoder) -> Decoded {
    let (kind, usual_scales) = d.choose(&[
        ("kind::f16", (Kind::F16, None)),
        ("kind::tf32", (Kind::Tf32, None)),
        ("kind::f8f6f4", (Kind::F8f6f4, None)),
        ("kind::mxf8f6f4", (Kind::Mxf8f6f4, Some(1))),
        ("kind::mxf4", (Kind::Mxf4, Some(2))),
        ("kind::mxf4nvf4", (Kind::Mxf4, Some(4))),
    ])?;
    let sizes = [
        ("scale_vec::1X", 1),
        ("scale_vec::2X", 2),
        ("scale_vec::4X", 4),
        ("block16", 4),
        ("block32", kind.depth() / 32),
    ];
    let scale_count = usual_scales
        .map(|usual| d.expect(&["block_scale"]).map(|()| d.choice(&sizes).unwrap_or(usual)))
        .transpose()?;
    d.one_of(&["collector::a::discard", "collector::a::fill", "collector::a::use", "collector::a::lastuse"]);

    let sums = d.address(None)?;
    let a = if let Some(Operand::Brackets(_)) = d.peek() {
        Location::Tensor(d.address(None)?)
    } else {
        Location::Shared(d.source(Type::B64)?)
    };
    let b = d.source(Type::B64)?;
    let descriptor = d.source(Type::B32)?;
    let scales = if scale_count.is_some() { Some([d.address(None)?, d.address(None)?]) } else { None };
    let skipped_lanes =
        if let Some(Operand::Vector(_)) = d.peek() { d.vector(Type::B32, QUARTERS)? } else { vec![] };
    let accumulates = d.predicate()?;
    let carry = if d.operands_left() > 0 { 0.5f32.powi(d.immediate()?.min(15) as i32) } else { 1.0 };
    let mma = Mma { kind, scale_count, sums, a, b, descriptor, scales, skipped_lanes, accumulates, carry };
    action(move |c| c.each_lane(|c, lane| mma.issue(c, lane)))
}

impl Mma {
    fn issue(&self, c: &mut Context, lane: usize) -> Checked<()> {
        let product = Product::decode(c.get(self.descriptor)[lane], self.kind, self.scale_count)?;
        let depth = self.kind.depth();
        let sums = Rows::at(self.sums.tensor(c, lane), product.a.rows)?;
        let mut a = match self.a {
            Location::Shared(descriptor) => from_shared(c, lane, descriptor, product.a, depth)?,
            Location::Tensor(address) => {
                let rows = Rows::at(address.tensor(c, lane), product.a.rows)?;
                require!(
                    rows.first_lane == sums.first_lane,
                    Misaligned,
                    "A and D must start at the same lane of tensor memory"
                );
                let (_, tensor, access) = c.memories(Agent::Mma, lane);
                rows.read_operand(tensor, &access, product.a, depth)?
            }
        };
        let mut b = from_shared(c, lane, self.b, product.b, depth)?;
        for (index, (side, numbers)) in [(product.a, &mut a), (product.b, &mut b)].into_iter().enumerate() {
            if let Some(address) = self.scales.map(|addresses| addresses[index].tensor(c, lane)) {
                let (_, tensor, access) = c.memories(Agent::Mma, lane);
                scale(tensor, &access, address, side, numbers)?;
            }
            if side.is_negated {
                for number in numbers.iter_mut() {
                    *number = -*number;
                }
            }
        }

        let accumulates = self.accumulates.holds(c.registers) >> lane & 1 == 1;
        let skipped = self
            .skipped_lanes
            .iter()
            .rfold(0u128, |all, &word| all << 32 | u128::from(c.get(word)[lane] as u32));
        let columns = sums.column..sums.column + product.b.rows;
        let half = Mode::plain(Float::F16, 1);
        let rounds_loosely = c.grid.rounds_loosely && !product.sums_in_f16;
        let (_, tensor, access) = c.memories(Agent::Mma, lane);
        for lanes in sums.quarters() {
            tensor.check_accumulate(&access, lanes, columns.clone(), accumulates)?;
        }
        let products = if rounds_loosely {
            let mut old = vec![];
            for lane in sums.lanes() {
                let carried = |&word: &u32| if accumulates { f32::from_bits(word) * self.carry } else { 0.0 };
                old.extend(tensor.lane(lane)[columns.clone()].iter().map(carried));
            }
            accumulate_loosely(&a, &b, depth, &mut old);
            old
        } else {
            multiply(&a, &b, depth)
        };
        for (lane, products) in
            sums.lanes().zip(products.chunks(columns.len())).filter(|(lane, _)| skipped >> lane & 1 == 0)
        {
            for (word, &new) in tensor.lane(lane)[columns.clone()].iter_mut().zip(products) {
                let old = if product.sums_in_f16 {
                    half.read((*word).into(), 0) as f32
                } else {
                    f32::from_bits(*word)
                };
                let sum = if accumulates && !rounds_loosely { old * self.carry + new } else { new };
                *word = if product.sums_in_f16 { half.write(sum.into(), 0) as u32 } else { sum.to_bits() };
            }
        }
        Ok(())
    }
}

fn from_shared(
    c: &mut Context,
    lane: usize,
    descriptor: Register,
    side: Side,
    depth: usize,
) -> Checked<Vec<f32>> {
    let matrix = SharedMatrix::decode(c.get(descriptor)[lane])?;
    let mut numbers = vec![0.0; side.rows * depth];
    let (shared, _, access) = c.memories(Agent::Mma, lane);
    let per_chunk = depth / 2;
    if !side.is_transposed {
        for (index, out) in numbers.chunks_mut(per_chunk).enumerate() {
            side.element.unpack(matrix.k_major(shared, &access, index / 2, index % 2)?, out);
        }
        return Ok(numbers);
    }
    let mut along = [0.0; CHUNK];
    for (k, chunk) in (0..depth).flat_map(|k| (0..side.rows / per_chunk).map(move |chunk| (k, chunk))) {
        side.element.unpack(matrix.mn_major(shared, &access, k, chunk)?, &mut along);
        for index in 0..per_chunk {
            numbers[(chunk * per_chunk + index) * depth + k] = along[index];
        }
    }
    Ok(numbers)
}

/// Row r's scales lie in lane `r % 32` of column `r / 32`, in each quarter of the lanes alike.
fn scale(
    tensor: &mut TensorMemory,
    access: &Access,
    (lane, first): (usize, usize),
    side: Side,
    numbers: &mut [f32],
) -> Checked<()> {
    let Some(scales) = side.scales else { return Ok(()) };
    require!(lane == 0, Misaligned, "block scales must start at lane 0 of tensor memory");
    let depth = numbers.len() / side.rows;
    for (column, rows) in (first..).zip(numbers.chunks_mut(WARP * depth)) {
        let count = rows.len() / depth;
        for start in (0..TMEM_LANES).step_by(WARP) {
            tensor.check_read(access, start..start + count, column..column + 1)?;
        }
        for (lane, row) in rows.chunks_mut(depth).enumerate() {
            let copies: [u32; QUARTERS] =
                std::array::from_fn(|quarter| tensor.lane(quarter * WARP + lane)[column]);
            require!(
                copies == [copies[0]; QUARTERS],
                Undefined,
                "the scales at lane {lane}, column {column} differ between the quarters of tensor memory"
            );
            scales.apply(copies[0], row);
        }
    }
    Ok(())
}

/// A matrix in tensor memory. Each quarter of the lanes holds a quarter of its rows.
struct Rows {
    first_lane: usize,
    per_quarter: usize,
    column: usize,
}

impl Rows {
    fn at((first_lane, column): (usize, usize), count: usize) -> Checked<Self> {
        let per_quarter = count / QUARTERS;
        require!(
            first_lane.is_multiple_of(per_quarter) && first_lane < WARP,
            Misaligned,
            "{count} rows cannot start at lane {first_lane} of tensor memory"
        );
        Ok(Self { first_lane, per_quarter, column })
    }

    fn quarters(&self) -> impl Iterator<Item = Range<usize>> {
        (self.first_lane..TMEM_LANES).step_by(WARP).map(|start| start..start + self.per_quarter)
    }

    /// Each row's lane.
    fn lanes(&self) -> impl Iterator<Item = usize> {
        self.quarters().flatten()
    }

    fn read_operand(
        &self,
        tensor: &mut TensorMemory,
        access: &Access,
        side: Side,
        depth: usize,
    ) -> Checked<Vec<f32>> {
        require!(!side.is_transposed, Undefined, "A in tensor memory cannot be transposed");
        require!(
            side.element.bits() as usize * depth == ROW_WORDS * 32,
            Unsupported,
            "padded 4- and 6-bit elements in tensor memory"
        );
        let columns = self.column..self.column + ROW_WORDS;
        let mut numbers = vec![0.0; side.rows * depth];
        for lanes in self.quarters() {
            tensor.check_read(access, lanes, columns.clone())?;
        }
        for (lane, row) in self.lanes().zip(numbers.chunks_mut(depth)) {
            let words: [_; ROW_WORDS] =
                std::array::from_fn(|index| tensor.lane(lane)[self.column + index].to_le_bytes());
            side.element.unpack(words.as_flattened(), row);
        }
        Ok(numbers)
    }
}
