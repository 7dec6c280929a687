//! Prefill's first stage: all of a chunk of 16 rows that does not depend on the state.
//!
//! With γ the running product of decays and S the state before the chunk, its corrections are
//! `Δ = T (V - γ K S)` and its results `γ Q S + M Δ`, where for s ≤ t
//! - `M[t, s] = γ[t] / γ[s] q[t]·k[s]`, and
//! - `T[t, s] = γ[t] / γ[s] X[t, s] β[s]`, with X the inverse of `I + (β[t] k[t]·k[s] for s < t)`.

use eitri_ir::Format;
use eitri_ir::number::BLOCK;

use super::mixer::Mixer;
use crate::emit::{Float, Int, Ptr};
use crate::gpu::activations::Floats;
use crate::gpu::frame::Frame;
use crate::gpu::ptx::{self, Half, VECTOR_BYTES};
use crate::gpu::{Bucket, Stage};
use crate::gpu_math::exp;

pub const CHUNK: usize = 16;
const THREADS: usize = 256;
const ROW_BYTES: usize = CHUNK * size_of::<f32>();

/// A chunk's rows of f16 in shared memory, padded so that eight of them lie in different banks.
#[derive(Clone, Copy)]
pub struct Halves<'k> {
    base: Ptr<'k>,
    stride: usize,
}

impl<'k> Halves<'k> {
    fn stride(width: usize) -> usize {
        Format::F16.element_bytes(width) + VECTOR_BYTES
    }

    fn at(self, row: Int<'k>, column: Int<'k>) -> Ptr<'k> {
        self.base + (row * self.stride + column * 2)
    }

    /// Loads the 16 columns from `first` as four quarters: rows 0-7, rows 8-15, and then both again for the
    /// next eight columns.
    pub fn quarters(self, lane: Int<'k>, first: usize, transposes: bool) -> [Int<'k>; 4] {
        ptx::load_matrices(
            self.at(lane % CHUNK, lane / CHUNK * 8),
            Format::F16.element_bytes(first),
            transposes,
        )
    }

    pub fn starting_at(self, row: Int<'k>, column: Int<'k>) -> Self {
        Self { base: self.at(row, column), ..self }
    }
}

/// What is prepared for one chunk of one key head: its queries and keys, then a part for each of
/// its value heads.
#[derive(Clone, Copy)]
pub struct Record(pub Mixer);

/// `t` and `m` are transposed.
pub struct HeadPart<'k> {
    pub v: Halves<'k>,
    pub t: Halves<'k>,
    pub m: Halves<'k>,
    /// These are the logarithms of the cumulative decays γ.
    pub log_decays: Ptr<'k>,
}

impl Record {
    pub fn key_part_bytes(self) -> usize {
        2 * CHUNK * Halves::stride(self.0.shape.key_dim)
    }

    pub fn head_part_bytes(self) -> usize {
        CHUNK * (Halves::stride(self.0.shape.value_dim) + 2 * Halves::stride(CHUNK)) + ROW_BYTES
    }

    pub fn bytes(self) -> usize {
        self.key_part_bytes() + self.0.group * self.head_part_bytes()
    }

    pub fn place<'k>(self, f: &Frame<'k>, chunk: Int<'k>, key_head: Int<'k>) -> Ptr<'k> {
        f.temporary().nth(chunk * self.0.key_heads + key_head, self.bytes())
    }

    /// Returns where the record's queries and keys lie.
    pub fn key_part(self, base: Ptr<'_>) -> [Halves<'_>; 2] {
        let stride = Halves::stride(self.0.shape.key_dim);
        [0, CHUNK * stride].map(|offset| Halves { base: base + offset, stride })
    }

    pub fn head_part<'k>(self, base: Ptr<'k>, member: Int<'k>) -> HeadPart<'k> {
        let base = base + self.key_part_bytes() + member * self.head_part_bytes();
        let v = Halves { base, stride: Halves::stride(self.0.shape.value_dim) };
        let after = |last: Halves<'k>| Halves {
            base: last.base + CHUNK * last.stride,
            stride: Halves::stride(CHUNK),
        };
        HeadPart { v, t: after(v), m: after(after(v)), log_decays: after(after(after(v))).base }
    }
}

pub fn stage(record: Record, bucket: Bucket) -> Stage {
    let Mixer { key_heads, group, .. } = record.0;
    let stage = Stage::new(bucket.max_rows.div_ceil(CHUNK) * key_heads, THREADS, move |f| {
        // The padding is copied out with the rest.
        f.spread(record.bytes() / VECTOR_BYTES, |vector| {
            (f.shared + vector * VECTOR_BYTES).store(f.k.zeros(4))
        });
        f.each_task(f.rows.div_ceil(CHUNK) * key_heads, |task| {
            f.sync();
            prepare(f, record, task / key_heads, task % key_heads);
        });
    });
    stage
        .with_shared(record.bytes() + 2 * (CHUNK + group) * ROW_BYTES)
        .with_resident_blocks(2)
        .named("prepare")
}

fn prepare<'k>(f: &Frame<'k>, record: Record, chunk: Int<'k>, key_head: Int<'k>) {
    let mixer @ Mixer { shape, group, .. } = record.0;
    let k = f.k;
    let rows =
        |first: usize| Floats { base: f.shared + (record.bytes() + first * ROW_BYTES), stride: ROW_BYTES };
    let [products, log_decays, betas] = [0, 2 * CHUNK, 2 * CHUNK + group].map(rows);
    let [queries, keys] = record.key_part(f.shared);

    // Rows beyond the step's repeat its last, with gates that make them change nothing.
    let first_row = chunk * CHUNK;
    let row_of = |index: Int<'k>| (first_row + index).min(f.rows - 1);
    mixer.convolve(
        f,
        f.segment(k.index(0)),
        key_head,
        first_row..first_row + CHUNK,
        |row, column, vector| {
            let index = row - first_row;
            let value_column = column - 2 * shape.key_dim;
            let of_value = record
                .head_part(f.shared, value_column / shape.value_dim)
                .v
                .at(index, value_column % shape.value_dim);
            // Keys and queries lie in the order in which the state's tiles have their dimensions.
            let place = column % shape.key_dim / BLOCK * BLOCK + column % BLOCK / 2;
            let of_key = queries.at(index + column / shape.key_dim * CHUNK, place);
            let is_key = value_column.lt(0);
            let pairs = Half::F16.pack_all(vector);
            is_key.select(of_key, of_value).store(pairs.lane(0));
            is_key.select(of_key + VECTOR_BYTES, of_value.words(1)).store(pairs.lane(1));
        },
    );
    f.spread(group * CHUNK, |item| {
        let member = item / CHUNK;
        let index = item % CHUNK;
        for (table, gate) in
            [log_decays, betas].into_iter().zip(Mixer::gates(f, row_of(index), key_head * group + member))
        {
            table.at(member, index).store((first_row + index).lt(f.rows).select(gate, 0.0));
        }
    });
    f.sync();

    // One warp makes each of Q Kᵀ and K Kᵀ.
    k.when(f.warp.lt(2), || {
        let left = queries.starting_at(f.warp * CHUNK, k.index(0));
        let tiles = (0..shape.key_dim).step_by(CHUNK).fold([[k.float(0.0); 4]; 2], |tiles, first| {
            let [a, b] = [left, keys].map(|x| x.quarters(f.lane, first, false));
            [0, 1].map(|half| ptx::mma(Half::F16, a, [b[half], b[half + 2]], tiles[half]))
        });
        for (index, pair) in tiles.as_flattened().chunks(2).enumerate() {
            let place =
                products.at(f.warp * CHUNK + f.lane / 4 + index % 2 * 8, f.lane % 4 * 2 + index / 2 * 8);
            place.store(Float::of_lanes(pair.iter().copied()));
        }
    });
    f.sync();

    f.spread(group * CHUNK, |item| {
        let member = item / CHUNK;
        let column = item % CHUNK;
        solve(
            record.head_part(f.shared, member),
            products,
            [log_decays, betas].map(|gates| gates.at(member, 0)),
            column,
        );
    });
    f.sync();
    f.spread(record.bytes() / VECTOR_BYTES, |vector| {
        let offset = vector * VECTOR_BYTES;
        (record.place(f, chunk, key_head) + offset).store((f.shared + offset).ints(32, 4));
    });
}

/// One thread makes column `s` of T, by forward substitution, and of M.
fn solve<'k>(part: HeadPart<'k>, products: Floats<'k>, [log_decays, betas]: [Ptr<'k>; 2], s: Int<'k>) {
    let k = s.k;
    let running: Vec<Float> = log_decays
        .floats(CHUNK)
        .each_lane()
        .scan(k.float(0.0), |sum, next| {
            *sum = *sum + next;
            Some(*sum)
        })
        .collect();
    let own = (0..CHUNK).fold(running[0], |own, t| s.eq(t).select(running[t], own));
    let ratios = k.ints(32, 0..CHUNK as i64).ge(s).select(exp(Float::of_lanes(running) - own), 0.0);

    let mut inverse: Vec<Float> = vec![];
    for t in 0..CHUNK {
        let earlier = products.load(k.index(CHUNK + t), 0).each_lane().zip(&inverse);
        let sum = earlier.fold(k.float(0.0), |sum, (product, &x)| product.mul_add(x, sum));
        inverse.push(s.eq(t).select(k.float(1.0), -(sum * betas.words(t).floats(1))));
    }
    let scores = Float::of_lanes((0..CHUNK).map(|t| products.at(k.index(t), s).floats(1)));
    part.t
        .at(s, k.index(0))
        .store(Half::F16.pack_all(ratios * Float::of_lanes(inverse) * betas.words(s).floats(1)));
    part.m.at(s, k.index(0)).store(Half::F16.pack_all(ratios * scores));
    part.log_decays.words(s).store(own);
}
