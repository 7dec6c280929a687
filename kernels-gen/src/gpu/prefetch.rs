//! Brings later weights into the L2 cache while memory would idle.
//!
//! Requests are paced by the kernel's own work, so that few are outstanding when it ends. One thread makes them.
//! A prefetch changes no result, and a runner turns it off by passing an empty span.

use super::frame::Frame;
use super::ptx::tcgen05;
use crate::Prefetch;
use crate::emit::{Int, Integer, Operand, Ptr};

/// Memory reads this much while one matmul ends, a norm runs and the next matmul starts.
const NEXT_BYTES: usize = 3 << 20;
const PIECE_BYTES: usize = 6 << 10;
/// Every other piece is a stripe.
const STRIPE_PERIOD: usize = 2 * PIECE_BYTES;

pub const NEXT: Prefetch = Prefetch::Next(NEXT_BYTES);

/// A span whose stripes come to `bytes`.
pub const fn stripes(bytes: usize) -> Prefetch {
    Prefetch::Stripes(bytes / PIECE_BYTES * STRIPE_PERIOD)
}

/// Asks for one of `shares` equal shares of the span.
pub fn share<'k>(f: &Frame<'k>, share: Int<'k>, shares: Int<'k>) {
    let Some((start, len)) = span(f) else { return };
    f.k.each_by(share * PIECE_BYTES..len, shares * PIECE_BYTES, |offset| {
        tcgen05::prefetch(start + offset, (len - offset).min(PIECE_BYTES))
    });
}

/// Has one thread of a warp make some requests, if the kernel prefetches at all.
pub fn in_one_thread<'k>(f: &Frame<'k>, warp: impl Operand<'k, Integer>, requests: impl FnOnce()) {
    if f.later_weights.is_some() {
        f.in_one_thread_of(warp, requests);
    }
}

/// Asks for a stripe, if the span has so many.
pub fn stripe<'k>(f: &Frame<'k>, index: Int<'k>) {
    let Some((start, len)) = span(f) else { return };
    f.k.when(index.lt(len / STRIPE_PERIOD), || {
        tcgen05::prefetch(start + index * STRIPE_PERIOD, f.k.index(PIECE_BYTES))
    });
}

/// Has each block of a short kernel ask for its share of all stripes at once.
pub fn all_stripes(f: &Frame) {
    let Some((_, len)) = span(f) else { return };
    in_one_thread(f, 0, || f.k.each_by(f.block..len / STRIPE_PERIOD, f.blocks, |index| stripe(f, index)));
}

/// Asks for bytes that the kernel will read itself, unless prefetching is off.
pub fn own<'k>(f: &Frame<'k>, from: Ptr<'k>, bytes: usize) {
    let Some((_, len)) = span(f) else { return };
    f.k.when(len.gt(0), || {
        f.k.each_by(0..bytes, PIECE_BYTES, |offset| {
            tcgen05::prefetch(from + offset, (f.k.index(bytes) - offset).min(PIECE_BYTES))
        })
    });
}

fn span<'k>(f: &Frame<'k>) -> Option<(Ptr<'k>, Int<'k>)> {
    let weights = f.later_weights.as_ref()?;
    Some((weights.start, (weights.end.address() - weights.start.address()).truncate(32)))
}
