//! The recurrent state, in memory and in registers.
//!
//! A matrix's columns evolve on their own, so a warp holds a panel of 16 of them. It holds the
//! transpose in tiles: lane `4g + t` has columns g and g + 8 for one key dimension, and then both for the next. That
//! is a first operand of an `mma` in f32. Two tiles have dimensions 4t to 4t + 3 of a block, and memory holds the
//! tiles as the lanes do.

use eitri_ir::Type;
use eitri_ir::artifact::StateLayout;

use super::log;
use crate::emit::{Float, Int, Ptr};
use crate::gpu::frame::Frame;
use crate::gpu::prefetch;
use crate::gpu::ptx::{self, Tile, VECTOR_BYTES, WARP};
use crate::step::SegmentView;
use crate::{Checked, not_lowerable, whole_blocks};

pub const PANEL: usize = 16;
/// One tile covers this many key dimensions.
const TILE_KEYS: usize = 8;
const TILE_BYTES: usize = WARP * VECTOR_BYTES;
/// A larger head would not fit the registers.
const MAX_DIM: usize = 128;

#[derive(Clone, Copy)]
pub struct Matrices {
    pub heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl Matrices {
    pub fn of(ty: &Type) -> Checked<Self> {
        let Type::Recurrent { heads, key_dim, value_dim } = *ty else {
            return not_lowerable();
        };
        whole_blocks("each head size", &[key_dim, value_dim])?;
        if key_dim.max(value_dim) > MAX_DIM {
            return Err(format!("a head of the delta rule has at most {MAX_DIM} columns"));
        }
        Ok(Self { heads, key_dim, value_dim })
    }

    pub fn layout(self) -> StateLayout {
        StateLayout::Slotted {
            log_bytes: 2 * log::half_bytes(self),
            slot_bytes: self.heads * self.key_dim * self.value_dim * size_of::<f32>(),
        }
    }

    /// Returns the number of panels in one head.
    pub fn panels(self) -> usize {
        self.value_dim / PANEL
    }

    /// A warp takes a panel, so all heads' panels take this many threads.
    pub fn threads(self) -> usize {
        self.heads * self.panels() * WARP
    }

    /// The `index`-th panel of all heads, in a sequence's state at argument `arg`.
    pub fn panel<'f, 'k>(
        self,
        f: &'f Frame<'k>,
        arg: usize,
        segment: SegmentView<'k>,
        index: Int<'k>,
    ) -> Panel<'f, 'k> {
        Panel {
            f,
            segment,
            shape: self,
            arg,
            index,
            head: index / self.panels(),
            first_column: index % self.panels() * PANEL,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Panel<'f, 'k> {
    pub f: &'f Frame<'k>,
    pub segment: SegmentView<'k>,
    pub shape: Matrices,
    pub head: Int<'k>,
    pub first_column: Int<'k>,
    arg: usize,
    index: Int<'k>,
}

impl<'k> Panel<'_, 'k> {
    /// The lane's two columns of its head.
    pub fn columns(self) -> [Int<'k>; 2] {
        [0, 8].map(|half| self.first_column + self.f.lane / 4 + half)
    }

    fn bytes(self) -> usize {
        self.shape.key_dim / TILE_KEYS * TILE_BYTES
    }

    fn start(self, slot: Int<'k>) -> Ptr<'k> {
        self.f.slot(self.arg, self.shape.layout(), slot) + self.index * self.bytes()
    }

    fn places(self, slot: Int<'k>) -> impl Iterator<Item = Ptr<'k>> {
        let first = self.start(slot) + self.f.lane * VECTOR_BYTES;
        (0..self.bytes()).step_by(TILE_BYTES).map(move |offset| first + offset)
    }

    /// Asks for so many committed panels, from this one on.
    pub fn prefetch(self, panels: usize) {
        prefetch::own(self.f, self.start(self.segment.source_slot()), panels * self.bytes());
    }

    /// The lane's numbers of the committed state, tile after tile.
    pub fn load(self) -> Vec<Float<'k>> {
        self.places(self.segment.source_slot())
            .flat_map(|place| ptx::load_once(self.f.bucket.gpu, place).each_lane())
            .collect()
    }

    pub fn store(self, slot: Int<'k>, tiles: impl IntoIterator<Item = Tile<'k>>) {
        for (place, tile) in self.places(slot).zip(tiles) {
            ptx::store_once(self.f.bucket.gpu, place, Float::of_lanes(tile));
        }
    }
}

/// Turns a tile into the order of an `mma`'s sums, or back.
pub fn swap_middle(tile: Tile<'_>) -> Tile<'_> {
    [tile[0], tile[2], tile[1], tile[3]]
}

pub fn tiles<'a, 'k>(numbers: &'a [Float<'k>]) -> impl Iterator<Item = Tile<'k>> + 'a {
    numbers.as_chunks().0.iter().copied()
}
