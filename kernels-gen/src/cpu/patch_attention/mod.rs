//! Attention among an image's patches, in 16-bit integers, which CPUs multiply up to twice as fast as floats.
//!
//! A first launch turns queries and keys, rounds them and the values, and sorts all by head. The second runs an
//! online softmax over blocks of keys. Each rounding keeps about as many bits as f16 has, and no sum can overflow.

mod operands;
mod softmax;

use eitri_ir::artifact::Grid;
use eitri_ir::{Extent, PatchAttention, Signature};
use operands::{BLOCK_KEYS, Operands};
use softmax::{TILE_ROWS, Task};

use super::Stage;

pub fn stages(signature: &Signature, op: PatchAttention, max_rows: usize) -> (Vec<Stage>, usize) {
    let operands = Operands { op, heads: signature.outputs[0].width() / op.dim };
    let blocks = Grid { extent: Extent::Rows, tile_rows: BLOCK_KEYS, tasks_per_tile: 1 };
    let turn = Stage::new(blocks, move |f| operands.prepare_block(f));
    let tiles = Grid { extent: Extent::Rows, tile_rows: TILE_ROWS, tasks_per_tile: operands.heads };
    let attend = Stage::new(tiles, move |f| Task::new(f, operands).run());
    let stages = vec![turn.named("turn"), attend.with_scratch(softmax::scratch_bytes(op.dim))];
    (stages, operands.bytes(max_rows))
}
