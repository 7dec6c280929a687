//! Places buffers in one arena, sharing memory between those that are never live together.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use eitri_ir::artifact::ALIGNMENT;

#[derive(Clone, Debug)]
pub struct Buffer {
    pub bytes: usize,
    /// A buffer is live from the op that writes it to the last op that reads it.
    pub live: RangeInclusive<usize>,
}

impl Buffer {
    fn meets(&self, other: &Self) -> bool {
        self.live.start() <= other.live.end() && other.live.start() <= self.live.end()
    }
}

/// Buffers that are never live together, and all start at one offset. The first is the largest.
struct Shelf {
    offset: usize,
    buffers: Vec<usize>,
}

/// Returns each buffer's offset, and the arena's size. The largest buffers go first, each onto the first shelf that
/// is free. A step of few rows uses only the start of each buffer, so with few starts it stays within a cache.
pub fn place(buffers: &[Buffer]) -> (Vec<usize>, usize) {
    let mut by_size: Vec<usize> = (0..buffers.len()).collect();
    by_size.sort_by_key(|&index| Reverse(buffers[index].bytes));
    let mut shelves: Vec<Shelf> = vec![];
    let mut offsets = vec![0; buffers.len()];
    let mut size = 0;
    for index in by_size {
        let buffer = &buffers[index];
        let is_free = |shelf: &Shelf| shelf.buffers.iter().all(|&other| !buffers[other].meets(buffer));
        let shelf = shelves.iter().position(is_free).unwrap_or_else(|| {
            shelves.push(Shelf { offset: size, buffers: vec![] });
            size += buffer.bytes.next_multiple_of(ALIGNMENT);
            shelves.len() - 1
        });
        shelves[shelf].buffers.push(index);
        offsets[index] = shelves[shelf].offset;
    }
    (offsets, size)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_pipeline_needs_two_buffers_however_long() {
        let buffers: Vec<Buffer> = (0..50).map(|op| Buffer { bytes: 640, live: op..=op + 1 }).collect();
        assert_eq!(place(&buffers).1, 2 * 640);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn live_buffers_never_overlap(shapes in prop::collection::vec((1..5000usize, 0..20usize, 0..6usize), 0..40)) {
            let buffers: Vec<Buffer> =
                shapes.iter().map(|&(bytes, first, span)| Buffer { bytes, live: first..=first + span }).collect();
            let (offsets, size) = place(&buffers);
            for op in 0..26 {
                let live = buffers.iter().zip(&offsets).filter(|(buffer, _)| buffer.live.contains(&op));
                let mut ranges: Vec<_> = live.map(|(buffer, &offset)| (offset, offset + buffer.bytes)).collect();
                ranges.sort();
                prop_assert!(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0));
                prop_assert!(ranges.iter().all(|&(start, end)| start % ALIGNMENT == 0 && end <= size));
            }
        }
    }
}
