//! The kernel with which a runner measures a GPU's memory, its L2 cache and its launches.
//!
//! It reads a buffer a number of times, past the L1 cache and into shared memory, and does nothing with it. The
//! runner has no LLVM, so it holds a copy of this PTX, which a test keeps current.

use eitri_ir::gpu::SM80;

use super::frame::function_type;
use super::ptx::{self, VECTOR_BYTES};
use super::target;
use crate::KernelError;
use crate::emit::Ptr;

const THREADS: usize = 256;
/// Each thread has this many copies in flight.
const DEPTH: usize = 8;

/// The entry `probe` takes the buffer, and the address of two words: its length in vectors of 16 bytes, which is
/// a power of two, and how many vectors to read in all. A block needs 32 KiB of shared memory.
pub fn probe_ptx() -> Result<Vec<u8>, KernelError> {
    target::compile(
        SM80,
        "probe",
        [THREADS, 1],
        |context| function_type(context, 2),
        |k| {
            let [thread, block, blocks] =
                ["tid.x", "ctaid.x", "nctaid.x"].map(|name| ptx::special_register(k, name));
            let buffer: Ptr = k.param(0);
            let sizes: Ptr = k.param(1);
            let [length, total] = [0, 1].map(|word: usize| sizes.words(word).index());
            let stride = blocks * THREADS;
            k.each_by(block * THREADS + thread..total, stride * DEPTH, |first| {
                for slot in 0..DEPTH {
                    let vector = first + stride * slot;
                    let to = ptx::shared_memory(k) + (thread + slot * THREADS) * VECTOR_BYTES;
                    let from = buffer.nth(vector & (length - 1), VECTOR_BYTES);
                    ptx::wait_for_copies(k, DEPTH - 1);
                    ptx::copy_async(to, from, Some(vector.lt(total)));
                    ptx::commit_copies(k);
                }
            });
            ptx::wait_for_copies(k, 0);
        },
    )
}
