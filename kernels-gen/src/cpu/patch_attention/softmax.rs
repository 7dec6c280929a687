//! One head's online softmax for a tile of queries.
//!
//! Each lane of a vector is one query. Keys and values are then read as they lie, one word at a time, so a head needs
//! no padding and nothing is summed across lanes.

use eitri_ir::Extent;

use super::operands::{BLOCK_KEYS, Block, Operands, WEIGHT_BITS, paired};
use crate::cpu::frame::Frame;
use crate::emit::{Float, Int, Ptr};
use crate::math::{nearest_int, rough_exp2};

pub const TILE_ROWS: usize = 256;
/// How many vectors of sums are in registers at a time. Both keys and columns come in multiples of four.
const SUM_TILES: [usize; 3] = [6, 4, 2];

/// Scratch has the scores of one block, and then each query's [`Running`] softmax.
pub fn scratch_bytes(dim: usize) -> usize {
    TILE_ROWS * (BLOCK_KEYS + running_words(dim)) * size_of::<u32>()
}

fn running_words(dim: usize) -> usize {
    dim / 2 + dim + 3
}

/// The softmax so far of one vector of queries. Each field has a vector for each of its words.
struct Running<'k> {
    query: Ptr<'k>,
    query_scale: Ptr<'k>,
    /// The weighted sum of values.
    mixed: Ptr<'k>,
    total: Ptr<'k>,
    max: Ptr<'k>,
}

/// What a block's sums and the earlier ones are each multiplied by, before they are added.
struct Shares<'k> {
    block: Float<'k>,
    earlier: Float<'k>,
}

pub struct Task<'f, 'k> {
    f: &'f Frame<'k>,
    operands: Operands,
    dim: usize,
    lanes: usize,
}

impl<'f, 'k> Task<'f, 'k> {
    pub fn new(f: &'f Frame<'k>, operands: Operands) -> Self {
        Self { f, operands, dim: operands.op.dim, lanes: f.isa.attention_columns() }
    }

    pub fn run(&self) {
        let f = self.f;
        let patches = f.step.count(Extent::Rows);
        self.each_vector(|first_row, running| self.start(first_row, &running));
        f.k.each_by(f.k.index(0)..patches, BLOCK_KEYS, |first_key| {
            let block = self.operands.block(f, f.part, first_key);
            let keys = (patches - first_key).min(BLOCK_KEYS);
            self.each_vector(|_, running| {
                self.score(&block, keys, &running);
                let shares = self.weigh(keys, &running);
                self.mix(&block, keys, shares, &running);
            });
        });
        self.each_vector(|first_row, running| self.finish(first_row, &running));
    }

    /// Visits each vector of the tile's queries, with its first row.
    fn each_vector(&self, body: impl FnOnce(Int<'k>, Running<'k>)) {
        let Self { f, dim, lanes, .. } = *self;
        f.k.each_by(f.rows.clone(), lanes, |first_row| {
            let query = f.scratch.words((first_row - f.rows.start) * running_words(dim) + BLOCK_KEYS * lanes);
            let query_scale = query.words(dim / 2 * lanes);
            let mixed = query_scale.words(lanes);
            let total = mixed.words(dim * lanes);
            body(first_row, Running { query, query_scale, mixed, total, max: total.words(lanes) });
        });
    }

    /// Where the `index`-th of some vectors lies.
    fn vector(&self, vectors: Ptr<'k>, index: Int<'k>) -> Ptr<'k> {
        vectors.words(index * self.lanes)
    }

    /// Lanes beyond the last row repeat that.
    fn start(&self, first_row: Int<'k>, running: &Running<'k>) {
        let Self { f, dim, lanes, .. } = *self;
        f.k.each(0..lanes, |lane| {
            let row = (first_row + lane).min(f.rows.end - 1);
            let queries = self.operands.block(f, f.part, row).queries;
            running.query_scale.words(lane).store(queries.scales.words(row % BLOCK_KEYS).floats(1));
            f.k.each(0..dim / 2, |pair| {
                let word = queries.pairs.words(row % BLOCK_KEYS * (dim / 2) + pair).ints(32, 1);
                self.vector(running.query, pair).words(lane).store(word);
            });
        });
        f.k.each(0..dim, |column| self.vector(running.mixed, column).store(f.k.zeros(lanes)));
        running.total.store(f.k.zeros(lanes));
        running.max.store(f.k.float(f32::NEG_INFINITY).splat(lanes));
    }

    /// The scores still lack their queries' scales.
    fn score(&self, block: &Block<'k>, keys: Int<'k>, running: &Running<'k>) {
        let k = self.f.k;
        let pairs = self.dim / 2;
        k.each_tile(k.index(0)..keys, &SUM_TILES, |first, count| {
            let word =
                |key: usize, pair: Int<'k>| block.keys.pairs.words(first * pairs + pair).words(key * pairs);
            for (key, sum) in
                self.multiply(running.query, k.index(pairs), count, word).into_iter().enumerate()
            {
                let scale = block.keys.scales.words(first + key).floats(1);
                self.vector(self.f.scratch, first + key).store(sum * scale);
            }
        });
    }

    /// Replaces the block's scores with pairs of weights. Those are relative to the block's own greatest, so that a
    /// block which weighs little keeps its precision.
    fn weigh(&self, keys: Int<'k>, running: &Running<'k>) -> Shares<'k> {
        let Self { f, lanes, .. } = *self;
        let k = f.k;
        let scores = |key: Int<'k>| self.vector(f.scratch, key).floats(lanes);
        let scale = running.query_scale.floats(lanes);
        let greatest = k.fold(k.index(0)..keys, 2, &[scores(k.index(0))], |key, most| {
            vec![scores(key).max(scores(key + 1)).max(most[0])]
        })[0];
        let weights = k.fold(k.index(0)..keys, 2, &[k.int(32, 0).splat(lanes)], |key, sum| {
            let both = [key, key + 1].map(|key| {
                nearest_int(rough_exp2((scores(key) - greatest).mul_add(scale, WEIGHT_BITS as f32)))
            });
            self.vector(f.scratch, key / 2).store(paired(both));
            vec![sum[0] + both[0] + both[1]]
        })[0];

        let block_max = greatest * scale;
        let earlier_max = running.max.floats(lanes);
        let max = block_max.max(earlier_max);
        let shares = Shares { block: rough_exp2(block_max - max), earlier: rough_exp2(earlier_max - max) };
        running.max.store(max);
        running
            .total
            .store(weights.to_float().mul_add(shares.block, running.total.floats(lanes) * shares.earlier));
        shares
    }

    fn mix(&self, block: &Block<'k>, keys: Int<'k>, shares: Shares<'k>, running: &Running<'k>) {
        let Self { f, dim, lanes, .. } = *self;
        f.k.each_tile(f.k.index(0)..f.k.index(dim), &SUM_TILES, |first, count| {
            let word = |column: usize, pair: Int<'k>| block.values.words(pair * dim + first).words(column);
            for (column, sum) in self.multiply(f.scratch, keys / 2, count, word).into_iter().enumerate() {
                let place = self.vector(running.mixed, first + column);
                let values = sum * block.value_scales.words(first + column).floats(1);
                place.store(values.mul_add(shares.block, place.floats(lanes) * shares.earlier));
            }
        });
    }

    /// Gives `count` sums, each of the products of `depth` vectors with the words at `word(sum, vector)`.
    fn multiply(
        &self,
        vectors: Ptr<'k>,
        depth: Int<'k>,
        count: usize,
        word: impl Fn(usize, Int<'k>) -> Ptr<'k>,
    ) -> Vec<Float<'k>> {
        let Self { f, lanes, .. } = *self;
        let registers = lanes / f.isa.lanes();
        let zeros = vec![f.k.int(32, 0).splat(f.isa.lanes()); count * registers];
        let sums = f.k.fold(f.k.index(0)..depth, 1, &zeros, |index, sums| {
            let add = |(place, &sum): (usize, &Int<'k>)| {
                let pairs = self.vector(vectors, index).words(place % registers * f.isa.lanes());
                sum + f.isa.pair_dot(pairs, word(place / registers, index))
            };
            sums.iter().enumerate().map(add).collect()
        });
        let joined =
            |parts: &[Int<'k>]| Int::of_lanes(parts.iter().flat_map(|part| part.each_lane())).to_float();
        sums.chunks(registers).map(joined).collect()
    }

    fn finish(&self, first_row: Int<'k>, running: &Running<'k>) {
        let Self { f, dim, lanes, .. } = *self;
        f.k.each(f.k.index(0)..(f.rows.end - first_row).min(lanes), |lane| {
            let factor = f.k.float(1.0) / running.total.words(lane).floats(1);
            f.k.each(0..dim, |column| {
                let mixed = self.vector(running.mixed, column).words(lane).floats(1);
                f.output(0).at(first_row + lane, f.part * dim + column).store(mixed * factor);
            });
        });
    }
}
