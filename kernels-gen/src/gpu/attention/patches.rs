//! Attention among an image's patches, on `mma.sync`.
//!
//! A first launch turns queries and keys, rounds them and the values to f16, pads each head with zeros to whole blocks,
//! and sorts all by head. In the second, each warp takes 16 queries through a ring of the head's keys and values.

use eitri_ir::number::BLOCK;
use eitri_ir::{Format, PatchAttention, Scores, Signature};

use super::warp_softmax::{self, KEYS, Softmax, WARP_QUERIES};
use crate::Checked;
use crate::emit::{Float, Int, Ptr};
use crate::gpu::frame::Frame;
use crate::gpu::kv::Pages;
use crate::gpu::pipeline::Pipeline;
use crate::gpu::ptx::{self, Half, VECTOR_BYTES, WARP};
use crate::gpu::{Bucket, Stage, Stages};
use crate::math::sin_cos;

const WARPS: usize = 8;
const TILE_ROWS: usize = WARPS * WARP_QUERIES;
/// A lane keeps half as many sums as a head has columns.
const MAX_DIM: usize = 256;

#[derive(Clone, Copy)]
struct Heads {
    op: PatchAttention,
    /// Keys and values are staged as those of a cache with these pages are.
    padded: Pages,
}

pub fn stages(signature: &Signature, op: PatchAttention, bucket: Bucket) -> Checked<Stages> {
    if op.dim > MAX_DIM {
        return Err(format!("a head has at most {MAX_DIM} columns"));
    }
    let count = signature.outputs[0].width() / op.dim;
    let heads = Heads {
        op,
        padded: Pages { format: Format::F16, heads: count, dim: op.dim.next_multiple_of(BLOCK) },
    };
    let pairs = heads.padded.dim / 2;
    let turn = Stage::of_items(bucket.max_rows * pairs, move |f| {
        f.each_item(f.rows * pairs, |item| heads.turn(f, item / pairs, item % pairs));
    });

    let stage_bytes = KEYS * warp_softmax::entry_stride(heads.padded);
    let pipeline = Pipeline::within(bucket.gpu.shared_bytes.saturating_sub(heads.query_bytes()), stage_bytes);
    let attend = Stage::new(bucket.max_rows.div_ceil(TILE_ROWS) * count, WARPS * WARP, move |f| {
        // Neighbouring blocks take one head, so memory sends its keys and values once.
        let tiles = f.rows.div_ceil(TILE_ROWS);
        f.each_task(tiles * count, |task| heads.attend(f, pipeline, task / tiles, task % tiles * TILE_ROWS));
    });
    let attend = attend
        .with_shared(heads.query_bytes() + pipeline.bytes())
        .on_tensor_cores(bucket.gpu.product.mma_sync_teraflops);
    Ok((vec![turn.named("turn"), attend], bucket.max_rows * count * heads.record_bytes()))
}

impl Heads {
    fn query_bytes(self) -> usize {
        TILE_ROWS * warp_softmax::query_stride(self.padded)
    }

    /// The size of one query, key or value.
    fn part_bytes(self) -> usize {
        Format::F16.element_bytes(self.padded.dim)
    }

    fn record_bytes(self) -> usize {
        3 * self.part_bytes()
    }

    /// Where one head of a row lies between the launches: its query, its key and its value.
    fn record<'k>(self, f: &Frame<'k>, head: Int<'k>, row: Int<'k>) -> Ptr<'k> {
        f.temporary().nth(head * f.rows + row, self.record_bytes())
    }

    /// Writes one word of each query, key and value of a row. A turned pair shares a word, since the order of the
    /// columns does not matter as long as queries and keys agree on it.
    fn turn<'k>(self, f: &Frame<'k>, row: Int<'k>, word: Int<'k>) {
        let k = f.k;
        let dim = self.op.dim;
        let half = dim / 2;
        let pair = word.min(half - 1);
        let place = f.step.place_of(row).map(Int::to_float);
        let mut angle = k.float(0.0);
        for (index, (axis, frequency)) in self.op.pairs().into_iter().enumerate() {
            angle = pair.eq(index).select(place[axis] * frequency, angle);
        }
        let (sin, cos) = sin_cos(angle);
        k.each(0..self.padded.heads, |head| {
            let given = |part: usize, column: Int<'k>| {
                f.input(0).numbers(row, (head + part * self.padded.heads) * dim + column, 1)
            };
            let turned = |part: usize| {
                let [a, b] = [given(part, pair), given(part, pair + half)];
                [a.mul_add(cos, -(b * sin)), b.mul_add(cos, a * sin)]
            };
            let values = [given(2, pair * 2), given(2, pair * 2 + 1)];
            for (part, numbers) in [turned(0), turned(1), values].into_iter().enumerate() {
                let packed = Half::F16.pack_all(Float::of_lanes(numbers)).lane(0);
                let to = self.record(f, head, row) + part * self.part_bytes();
                to.words(word).store(word.lt(half).select(packed, 0));
            }
        });
    }

    fn attend<'k>(self, f: &Frame<'k>, pipeline: Pipeline, head: Int<'k>, first_row: Int<'k>) {
        let k = f.k;
        let query_stride = warp_softmax::query_stride(self.padded);
        let entry_stride = warp_softmax::entry_stride(self.padded);
        let chunks = self.padded.chunks();
        // Rows beyond the last repeat that. Their keys are masked, and their results are dropped.
        let record = |row: Int<'k>| self.record(f, head, row.min(f.rows - 1));
        f.spread(TILE_ROWS * chunks, |item| {
            let offset = item % chunks * VECTOR_BYTES;
            let query = item / chunks;
            ptx::copy_async(
                f.shared + query * query_stride + offset,
                record(first_row + query) + offset,
                None,
            );
        });

        let first_query = f.warp * WARP_QUERIES;
        let softmax = Softmax {
            f,
            scores: Scores { scale: Some((self.op.dim as f64).sqrt().recip().into()), ..Scores::default() },
            reduction: 1.0,
            staged: self.padded,
            query: f.shared + (first_query + f.lane % WARP_QUERIES) * query_stride,
            visible: ([k.index(0); 2], [f.rows; 2]),
        };
        let gather = |block: Int<'k>, stage: Ptr<'k>| {
            f.spread(KEYS * 2 * chunks, |item| {
                let offset = item % (2 * chunks) * VECTOR_BYTES;
                let key = item / (2 * chunks);
                let entry = record(block * KEYS + key) + self.part_bytes();
                ptx::copy_async(stage + key * entry_stride + offset, entry + offset, None);
            });
        };
        let ring = (f.shared + self.query_bytes(), f.rows.div_ceil(KEYS));
        let state = pipeline.run(f, ring, &softmax.start(), gather, |block, stage, state| {
            softmax.absorb(state, block * KEYS, &|key| stage + key * entry_stride)
        });

        for query in 0..2 {
            let row = first_row + first_query + f.lane / 4 + query * 8;
            let (_, pairs) = softmax.means(&state, query);
            for (tile, pair) in pairs.enumerate() {
                let column = f.lane % 4 * 2 + tile * 8;
                k.when(row.lt(f.rows) & column.lt(self.op.dim), || {
                    f.output(0).at(row, head * self.op.dim + column).store(Float::of_lanes(pair));
                });
            }
        }
    }
}
