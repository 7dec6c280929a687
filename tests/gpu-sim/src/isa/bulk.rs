//! `cp.async.bulk`: copies of a run of bytes, or of a box of a tensor, in either direction.

use std::ops::Range;

use super::decoder::{Address, DATACENTER_BLACKWELL};
use super::mbarrier::signal_later;
use super::types::Type;
use super::{Decoded, Decoder, action};
use crate::fault::{Checked, require};
use crate::memory::check_alignment;
use crate::order::Agent;
use crate::ptx::{Operand, Space};
use crate::state::{Context, Register};
use crate::tensor_map::{Swizzle, TensorMap};

const ALIGNMENT: usize = 16;
const BOX_ALIGNMENT: usize = 128;
/// This is more than any block's shared memory. It guards against allocating for a wild size.
const MAX_BYTES: usize = 1 << 20;

/// The global side of a copy.
enum Region {
    Run(Address),
    /// `gathers` takes four boxes of one row each, and a row's coordinate for each.
    Box {
        map: Address,
        coordinates: Vec<Register>,
        gathers: bool,
    },
}

/// A region, once a lane's operands are known.
struct Plan {
    /// Each global address, with where its bytes lie in the dense copy.
    runs: Vec<(u64, Range<usize>)>,
    /// The dense copy, filled with what lies outside the tensor.
    dense: Vec<u8>,
    swizzle: Swizzle,
    alignment: usize,
}

pub fn decode(d: &mut Decoder) -> Decoded {
    let is_prefetch = d.flag("prefetch");
    let has_policy = d.cache_hints();
    let rank = d
        .flag("tensor")
        .then(|| d.choose(&[("1d", 1), ("2d", 2), ("3d", 3), ("4d", 4), ("5d", 5)]))
        .transpose()?;
    let spaces = [d.space(), d.space()];
    let size = |d: &mut Decoder| rank.is_none().then(|| d.source(Type::B32)).transpose();
    let decoded = match spaces {
        [Some(Space::Global), None] if is_prefetch => {
            d.expect(&["L2"])?;
            let region = Region::decode(d, rank)?;
            let size = size(d)?;
            action(move |c| c.each_lane(|c, lane| region.plan(c, lane, size)?.prefetch(c)))
        }
        [Some(Space::Shared), Some(Space::Global)] if !is_prefetch => {
            d.expect(&["mbarrier::complete_tx::bytes"])?;
            d.flag("cta_group::1");
            let to = d.address(spaces[0])?;
            let region = Region::decode(d, rank)?;
            let size = size(d)?;
            let barrier = d.address(spaces[0])?;
            action(move |c| {
                c.each_lane(|c, lane| {
                    region.plan(c, lane, size)?.load(c, lane, to.shared(c, lane)?, barrier.shared(c, lane)?)
                })
            })
        }
        [Some(Space::Global), Some(Space::Shared)] if !is_prefetch => {
            d.expect(&["bulk_group"])?;
            let region = Region::decode(d, rank)?;
            let from = d.address(spaces[1])?;
            let size = size(d)?;
            action(move |c| {
                c.each_lane(|c, lane| region.plan(c, lane, size)?.store(c, lane, from.shared(c, lane)?))
            })
        }
        _ => Err("the simulator copies only between global memory and the block's own shared memory".into()),
    }?;
    d.skip_policy(has_policy)?;
    Ok(decoded)
}

impl Region {
    fn decode(d: &mut Decoder, rank: Option<usize>) -> Decoded<Self> {
        let Some(rank) = rank else { return d.address(Some(Space::Global)).map(Self::Run) };
        let gathers =
            d.choice(&[("tile", false), ("tile::gather4", true), ("tile::scatter4", true)]) == Some(true);
        if gathers {
            d.needs_specific(&DATACENTER_BLACKWELL)?;
        }
        let Operand::Brackets(inner) = d.operand()? else {
            return Err("expected a tensor map and coordinates in brackets".into());
        };
        match &inner[..] {
            [map, Operand::Vector(coordinates)] if coordinates.len() == if gathers { 5 } else { rank } => {
                let coordinates = coordinates
                    .iter()
                    .map(|operand| d.source_of(operand, Type::B32))
                    .collect::<Decoded<_>>()?;
                Ok(Self::Box { map: d.address_of(map, None)?, coordinates, gathers })
            }
            _ => Err("it needs a tensor map, and a coordinate for each dimension".into()),
        }
    }

    fn plan(&self, c: &mut Context, lane: usize, size: Option<Register>) -> Checked<Plan> {
        let (map, coordinates, gathers) = match self {
            Self::Box { map, coordinates, gathers } => (map.of(c, lane), coordinates, *gathers),
            Self::Run(address) => {
                let address = address.of(c, lane).1;
                let len = size.map_or(0, |size| c.get(size)[lane] as usize);
                require!(
                    len.is_multiple_of(ALIGNMENT),
                    Misaligned,
                    "it copies {len} bytes, which is not a multiple of {ALIGNMENT}"
                );
                require!(len <= MAX_BYTES, OutOfBounds, "it copies {len} bytes, more than shared memory has");
                check_alignment(address, ALIGNMENT)?;
                return Ok(Plan {
                    runs: vec![(address, 0..len)],
                    dense: vec![0; len],
                    swizzle: Swizzle::NONE,
                    alignment: ALIGNMENT,
                });
            }
        };
        require!(
            matches!(map.0, Space::Param | Space::Global),
            Undefined,
            "a tensor map must lie in the parameters or in global memory"
        );
        check_alignment(map.1, TensorMap::ALIGNMENT as usize)?;
        let map = TensorMap::decode(c.read(Agent::Thread, lane, map, TensorMap::BYTES)?)?;
        let coordinates: Vec<i64> =
            coordinates.iter().map(|&register| (c.get(register)[lane] as i32).into()).collect();
        let corners: Vec<Vec<i64>> = if gathers {
            coordinates[1..].iter().map(|&row| vec![coordinates[0], row]).collect()
        } else {
            vec![coordinates]
        };
        require!(corners[0].len() == map.rank(), Undefined, "the tensor map has {} dimensions", map.rank());
        require!(
            map.box_bytes() <= MAX_BYTES,
            OutOfBounds,
            "the box has {} bytes, more than shared memory has",
            map.box_bytes()
        );
        let start = corners[0][0] * map.element_bytes() as i64;
        require!(
            start % ALIGNMENT as i64 == 0,
            Misaligned,
            "the box starts {start} bytes into a row, which is not a multiple of {ALIGNMENT}"
        );

        let mut runs = vec![];
        for (index, corner) in corners.iter().enumerate() {
            let offset = index * map.box_bytes();
            runs.extend(
                map.runs(corner).map(|run| (run.address, offset + run.within.start..offset + run.within.end)),
            );
        }
        let dense = vec![if map.fills_with_nan { 0xff } else { 0 }; corners.len() * map.box_bytes()];
        Ok(Plan { runs, dense, swizzle: map.swizzle, alignment: BOX_ALIGNMENT })
    }
}

impl Plan {
    /// Where each piece of the dense copy lies in shared memory, and the size of a piece.
    fn pieces(&self, start: u64) -> Checked<(impl Iterator<Item = u64> + use<>, usize)> {
        check_alignment(start, self.alignment)?;
        let swizzle = self.swizzle;
        let size = if self.swizzle == Swizzle::NONE { self.dense.len().max(1) } else { ALIGNMENT };
        Ok(((start as usize..).step_by(size).map(move |address| swizzle.apply(address, 0) as u64), size))
    }

    /// The whole box counts towards the barrier, however much of it is outside the tensor.
    fn load(mut self, c: &mut Context, lane: usize, to: u64, barrier: u64) -> Checked<()> {
        for (address, within) in std::mem::take(&mut self.runs) {
            let bytes = c.read(Agent::Thread, lane, (Space::Global, address), within.len())?;
            self.dense[within].copy_from_slice(bytes);
        }
        let stamp = c.block.mbarriers.next_bulk_load(barrier, c.thread(lane), c.line);
        let (addresses, size) = self.pieces(to)?;
        let (shared, _, mut access) = c.memories(Agent::Thread, lane);
        access.stamp = stamp;
        for (address, piece) in addresses.zip(self.dense.chunks(size)) {
            shared.write(&access, address, piece)?;
        }
        signal_later(c, lane, barrier, [0, self.dense.len() as i64], c.block.order.completion(stamp))
    }

    /// It changes nothing, but its bytes must exist.
    fn prefetch(self, c: &mut Context) -> Checked<()> {
        self.runs.into_iter().try_for_each(|(address, within)| c.grid.global.check(address, within.len()))
    }

    fn store(mut self, c: &mut Context, lane: usize, from: u64) -> Checked<()> {
        let (addresses, size) = self.pieces(from)?;
        for (address, piece) in addresses.zip(self.dense.chunks_mut(size)) {
            piece.copy_from_slice(c.read(Agent::BulkStore, lane, (Space::Shared, address), piece.len())?);
        }
        for (address, within) in self.runs {
            c.start_bulk_store(lane, address, self.dense[within].to_vec())?;
        }
        Ok(())
    }
}
