//! One bit for each byte of a memory, set and tested by ranges.

use std::ops::Range;

pub struct Bits {
    words: Vec<u64>,
    pub count: usize,
}

/// Each word that `range` touches, with the mask of its bits there.
fn spans(range: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    let words = if range.is_empty() { 0..0 } else { range.start / 64..range.end.div_ceil(64) };
    words.map(move |word| {
        let low = range.start.saturating_sub(word * 64);
        let high = (range.end - word * 64).min(64);
        (word, u64::MAX >> (64 - (high - low)) << low)
    })
}

impl Bits {
    pub fn new(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(64)], count: 0 }
    }

    pub fn set(&mut self, range: Range<usize>) {
        self.set_noting(range, |_| {});
    }

    /// Tells `note` of each word that gets its first bit.
    #[inline]
    fn set_noting(&mut self, range: Range<usize>, mut note: impl FnMut(usize)) {
        for (word, mask) in spans(range) {
            if self.words[word] == 0 {
                note(word);
            }
            self.count += (mask & !self.words[word]).count_ones() as usize;
            self.words[word] |= mask;
        }
    }

    pub fn clear(&mut self, index: usize) {
        self.count -= usize::from(self.get(index));
        self.words[index / 64] &= !(1 << (index % 64));
    }

    pub fn get(&self, index: usize) -> bool {
        self.words[index / 64] >> (index % 64) & 1 == 1
    }

    pub fn has_any(&self, range: Range<usize>) -> bool {
        self.count > 0 && spans(range).any(|(word, mask)| self.words[word] & mask != 0)
    }

    pub fn first_unset(&self, range: Range<usize>) -> Option<usize> {
        let gap = |(word, mask): (usize, u64)| {
            let unset = mask & !self.words[word];
            (unset != 0).then(|| word * 64 + unset.trailing_zeros() as usize)
        };
        spans(range).find_map(gap)
    }
}

/// Bits that are cleared in time proportional to how many were set.
pub struct Marks {
    pub bits: Bits,
    used_words: Vec<usize>,
}

impl Marks {
    pub fn new(len: usize) -> Self {
        Self { bits: Bits::new(len), used_words: vec![] }
    }

    pub fn set(&mut self, range: Range<usize>) {
        self.bits.set_noting(range, |word| self.used_words.push(word));
    }

    /// Returns how many were set.
    pub fn clear(&mut self) -> usize {
        for word in self.used_words.drain(..) {
            self.bits.words[word] = 0;
        }
        std::mem::take(&mut self.bits.count)
    }
}
