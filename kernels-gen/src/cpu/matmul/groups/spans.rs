//! Decodes NVFP4 weights for integer products, a span at a time.
//!
//! A span is what one register sums before the block scales are applied. That is one block, or on AVX2 two, each in
//! one half of every word.

use std::ops::Range;

use eitri_ir::layout::STRIP;
use eitri_ir::layout::lanes::{GROUP_BLOCKS, GROUP_CODE_BYTES, HALF_BYTES};
use eitri_ir::number::{BLOCK, GROUP, e2m1};

use crate::cpu::activations::ELEMENT_OFFSET;
use crate::cpu::isa::Isa;
use crate::cpu::matmul::weights::Strip;
use crate::emit::{Int, Ptr};

/// A block scale is multiplied by this and cut to an integer, so that a group's sum fits in 32 bits. Packing puts a
/// row's largest scale above 224, so only those that are over 896 times smaller lose any bits.
pub const SCALE_STEPS: f32 = 32.0;
/// An unpacked group has the words of each column, and then for each block two words of room for its scale.
pub const UNPACKED_GROUP_BYTES: usize = STRIP * (GROUP + 2 * GROUP_BLOCKS * size_of::<u32>());

/// The blocks of a span.
pub fn span_blocks(isa: Isa) -> usize {
    if isa == Isa::Avx2 { 2 } else { 1 }
}

/// The words of a span, each of four inputs. They come in twins, which are the low and the high nibbles of some bytes.
pub fn span_words(isa: Isa) -> &'static [[usize; 2]] {
    if isa == Isa::Avx2 { &[[0, 2], [1, 3], [4, 6], [5, 7]] } else { &[[0, 1], [2, 3]] }
}

#[derive(Clone, Copy)]
pub enum Source<'k> {
    Packed(Strip<'k>),
    /// The groups from `first` on are decoded already.
    Unpacked {
        buffer: Ptr<'k>,
        first: Int<'k>,
    },
}

impl<'k> Source<'k> {
    /// With `i8mm`, the buffer has the words and the scales as that instruction takes them.
    pub fn unpack(strip: Strip<'k>, groups: Range<Int<'k>>, buffer: Ptr<'k>) -> Self {
        let k = buffer.k;
        let isa = strip.isa;
        let unpacked = Self::Unpacked { buffer, first: groups.start };
        k.each(groups, |group| {
            k.each_by(0..STRIP, isa.lanes(), |column| {
                for block in (0..GROUP_BLOCKS).step_by(span_blocks(isa)) {
                    let from = Span { isa, source: Self::Packed(strip), group, block, column };
                    let to = Span { source: unpacked, ..from };
                    if isa == Isa::NeonI8mm {
                        to.store_squares(from);
                        continue;
                    }
                    for &words in span_words(isa) {
                        let twins = from.twins(words);
                        (0..2).for_each(|twin| to.word_place(words[twin]).store(twins(twin)));
                    }
                    to.scale_place(0).store(from.scales());
                }
            });
        });
        unpacked
    }
}

/// One span, from `block` on, of one register of columns.
#[derive(Clone, Copy)]
pub struct Span<'k> {
    pub isa: Isa,
    pub source: Source<'k>,
    pub group: Int<'k>,
    pub block: usize,
    pub column: Int<'k>,
}

impl<'k> Span<'k> {
    /// Each column's four weights for twin words of the activations, doubled. On x86 they have an offset. A twin is
    /// loaded or decoded only when it is asked for, which spares registers.
    pub fn twins(self, words: [usize; 2]) -> impl Fn(usize) -> Int<'k> {
        let codes = match self.source {
            Source::Packed(strip) => Some(self.codes(strip, words[0])),
            Source::Unpacked { .. } => None,
        };
        move |twin| match codes {
            Some(codes) => self.decode(codes, twin),
            None => self.word_place(words[twin]).ints(8, 4 * self.isa.lanes()),
        }
    }

    /// The bytes whose low nibbles go with a word of the activations.
    fn codes(self, strip: Strip<'k>, word: usize) -> Int<'k> {
        let lanes = self.isa.lanes();
        let codes = (strip.group(self.group) + self.block * 2 * HALF_BYTES).words(self.column);
        if self.isa != Isa::Avx2 {
            return (codes + word / 2 * HALF_BYTES).ints(32, lanes);
        }
        // Loads that are half a word apart bring the two blocks' codes into the halves that they go to.
        let first = codes + word / 4 * HALF_BYTES + word % 2 * 2;
        let [own, next] = [first, first + (2 * HALF_BYTES - 2)].map(|place| place.ints(16, 2 * lanes));
        own.concat(next).shuffle((0..2 * lanes).map(|half| half + half % 2 * 2 * lanes)).as_ints(32)
    }

    /// Takes the low or the high nibble of each byte.
    fn decode(self, codes: Int<'k>, nibble: usize) -> Int<'k> {
        let offset = if self.isa.is_neon() { 0 } else { ELEMENT_OFFSET };
        let table = std::array::from_fn(|code| (2.0 * e2m1::decode(code as u8)) as i64 + offset);
        let indices = if self.isa.is_neon() {
            codes.as_ints(8) >> (nibble * 4) & 0xf
        } else {
            (codes >> (nibble * 4) & 0x0f0f_0f0f).as_ints(8)
        };
        self.isa.look_up(table, indices)
    }

    /// Each column's word has the scale of each of the span's blocks, in 16 bits.
    pub fn scales(self) -> Int<'k> {
        let lanes = self.isa.lanes();
        let Source::Packed(strip) = self.source else { return self.scale_place(0).ints(32, lanes) };
        let place = strip.group(self.group) + GROUP_CODE_BYTES + self.block * STRIP + self.column;
        if self.isa == Isa::Avx2 {
            return paired_scales(place);
        }
        // E4M3 is worth `mantissa * 2^(exponent - 10)`. A subnormal one comes to 0 here, as it should.
        let codes = place.ints(8, lanes).zero_extend(32);
        (codes & 7 | 8) << (codes >> 3) >> 5
    }

    /// `smmla` takes eight weights of each of two columns. For either half of the register, this gives those for
    /// the even words of the activations, those for the odd words, and the scales for two rows.
    pub fn squares(self, half: usize) -> [Int<'k>; 3] {
        let [even, odd] = [0, 1].map(|parity| self.word_place(2 * half + parity).ints(8, BLOCK));
        [even, odd, self.scale_place(half).ints(32, 4)]
    }

    fn store_squares(self, from: Self) {
        let Source::Packed(strip) = from.source else { unreachable!("it is unpacked only once") };
        let words = from.codes(strip, 0).concat(from.codes(strip, 2));
        let scales = from.scales();
        for half in 0..2 {
            let [left, right] = [2 * half, 2 * half + 1];
            let zipped = words.shuffle([left, 4 + left, right, 4 + right]);
            for parity in 0..2 {
                self.word_place(2 * half + parity).store(self.decode(zipped, parity));
            }
            self.scale_place(half).store(scales.shuffle([left, right, left, right]));
        }
    }

    fn word_place(self, word: usize) -> Ptr<'k> {
        self.unpacked().words((self.block * BLOCK / 4 + word) * STRIP)
    }

    fn scale_place(self, half: usize) -> Ptr<'k> {
        self.unpacked().words((GROUP / 4 + half * GROUP_BLOCKS + self.block / span_blocks(self.isa)) * STRIP)
    }

    fn unpacked(self) -> Ptr<'k> {
        let Source::Unpacked { buffer, first } = self.source else { unreachable!("it has no buffer") };
        (buffer + (self.group - first) * UNPACKED_GROUP_BYTES).words(self.column)
    }
}

/// The same integers for two blocks. AVX2 cannot shift each half of a word by its own count, so the power of two is
/// looked up byte by byte, and multiplied.
fn paired_scales(place: Ptr<'_>) -> Int<'_> {
    let both = place.ints(8, 8).concat((place + STRIP).ints(8, 8));
    let codes = both.shuffle((0..16).map(|half| half / 2 + half % 2 * 8)).zero_extend(16);
    // The low byte takes exponents from 1 to 8, and the high byte those above. A negative index gives 0.
    let indices = (codes >> 3) * 0x0101 - 0x0901;
    let table = std::array::from_fn(|index| if index < 8 { 1 << index } else { 0 });
    let powers = Isa::Avx2.look_up(table, indices.as_ints(8)).as_ints(16);
    let mantissas = codes << 12 | 0x8000;
    ((mantissas.zero_extend(32) * powers.zero_extend(32)) >> 16).truncate(16).as_ints(32)
}
