//! One thread's online softmax for one query, between two products on tcgen05.
//!
//! Weights are powers of two of the scores less an origin. The origin moves only when a score rises well above it,
//! so the sums in tensor memory seldom need to fade.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use eitri_ir::Format;

use super::shares::NO_SCORE;
use crate::emit::{Emitter, Float, Int};
use crate::gpu::kv::Pages;
use crate::gpu::ptx::tcgen05::{Element, greatest_of_three};
use crate::gpu::ptx::{self, Half};
use crate::gpu_math::exp2;

/// No weight is above 2^8, which E4M3 holds. A new origin gives the greatest one 2^6.
const HIGHEST_POWER: f32 = 8.0;
const FRESH_POWER: f32 = 6.0;
/// Sums and maxima run in this many chains, so that one instruction need not wait for the last.
const CHAINS: usize = 4;

/// The terms in which queries and weights meet a cache of this format.
pub fn terms(format: Format) -> &'static [Element] {
    if format == Format::E4m3 { &[Element::E4m3, Element::E5m2] } else { &[Element::F16] }
}

/// The words of each of those terms.
pub fn encode<'k>(format: Format, numbers: &[Float<'k>]) -> Vec<Vec<Int<'k>>> {
    if format != Format::E4m3 {
        return vec![numbers.chunks(2).map(|pair| Half::F16.pack_finite(pair[0], pair[1])).collect()];
    }
    let split: Vec<[Int; 2]> = numbers.as_chunks().0.iter().map(ptx::split_into_fp8).collect();
    (0..2).map(|term| split.iter().map(|words| words[term]).collect()).collect()
}

#[derive(Clone, Copy)]
pub struct Softmax<'k> {
    /// What turns a product into a score for `exp2`.
    scale: f32,
    origin: Float<'k>,
    pub total: Float<'k>,
}

impl<'k> Softmax<'k> {
    pub fn new(k: Emitter<'k>, pages: Pages) -> Self {
        Self::with_state(pages, &[k.float(NO_SCORE), k.float(0.0)])
    }

    pub fn with_state(pages: Pages, state: &[Float<'k>]) -> Self {
        Self { scale: LOG2_E / (pages.dim as f32).sqrt(), origin: state[0], total: state[1] }
    }

    pub fn state(self) -> [Float<'k>; 2] {
        [self.origin, self.total]
    }

    /// Moves the origin if some of the products need that. It also returns what earlier sums must then be multiplied
    /// by, which is exactly 1 if the origin stays.
    pub fn make_room_for(self, products: &[Float<'k>]) -> (Self, Float<'k>) {
        let greatest = greatest(products) * self.scale;
        let origin = greatest.gt(self.origin + HIGHEST_POWER).select(greatest - FRESH_POWER, self.origin);
        let fading = exp2(self.origin - origin);
        (Self { origin, total: self.total * fading, ..self }, fading)
    }

    /// Takes products that it has room for, and gives their weights.
    pub fn absorb(&mut self, products: &[Float<'k>]) -> Vec<Float<'k>> {
        let offset = -self.origin;
        let weights: Vec<Float> =
            products.iter().map(|product| exp2(product.mul_add(self.scale, offset))).collect();
        let added = Float::of_lanes(weights.iter().copied()).fold_to(CHAINS, |a, b| a + b).sum();
        self.total = ptx::settled(self.total + added);
        weights
    }
}

/// Of the products of the keys from the KV index `first` on, those that are not visible become -∞.
pub fn masked<'k>(products: &[Float<'k>], first: Int<'k>, visible: Range<Int<'k>>) -> Vec<Float<'k>> {
    let [start, end] = [visible.start - first, visible.end - first];
    first.k.update_when(start.gt(0) | end.lt(products.len()), products, || {
        let mask = |(key, &product): (usize, &Float<'k>)| {
            (start.lt(key + 1) & end.gt(key)).select(product, f32::NEG_INFINITY)
        };
        products.iter().enumerate().map(mask).collect()
    })
}

fn greatest<'k>(numbers: &[Float<'k>]) -> Float<'k> {
    let of_chain = |chain: &[Float<'k>]| {
        chain.chunks(2).fold(chain[0], |greatest, pair| greatest_of_three([greatest, pair[0], pair[1]]))
    };
    Float::of_lanes(numbers.chunks(numbers.len() / CHAINS).map(of_chain)).greatest()
}
