//! How fast the pool's threads can read memory.

use std::hint::black_box;
use std::io;
use std::time::{Duration, Instant};

use memmap2::{Advice, MmapMut};

use super::pool::Pool;

const CACHE_LINE: usize = 64;
const TASK_BYTES: usize = 4 << 20;
const TRIES: usize = 4;

/// One byte of each line brings the whole line. Some CPUs need several streams to reach their limit.
pub fn time_reading(pool: &mut Pool, bytes: usize) -> io::Result<Duration> {
    let mut memory = MmapMut::map_anon(bytes)?;
    // Without huge pages it still measures, only less of what the hardware can do.
    _ = memory.advise(Advice::HugePage);
    memory.fill(1);
    let reads: [fn(&[u8]) -> u8; 4] = [read::<1>, read::<2>, read::<4>, read::<8>];
    let times = reads.into_iter().cycle().take(TRIES * reads.len()).map(|read| {
        let started = Instant::now();
        pool.run(bytes / TASK_BYTES, &|_, task| {
            _ = black_box(read(&memory[task * TASK_BYTES..][..TASK_BYTES]))
        });
        started.elapsed()
    });
    Ok(times.min().unwrap_or_default())
}

fn read<const STREAMS: usize>(bytes: &[u8]) -> u8 {
    let bytes = &bytes[..TASK_BYTES];
    let stride = TASK_BYTES / STREAMS;
    let lines = (0..stride / CACHE_LINE).map(|line| line * CACHE_LINE);
    lines.fold(0, |sum, offset| (0..STREAMS).fold(sum, |sum, stream| sum ^ bytes[stream * stride + offset]))
}
