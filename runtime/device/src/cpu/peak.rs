//! How fast the pool's threads can multiply bytes and add the products, with nothing to load.

use std::arch::asm;
use std::time::{Duration, Instant};

use super::pool::Pool;

/// A round has this many independent multiply-adds, which hides their latency on every core that we know.
const REGISTERS: usize = 12;
const ROUNDS: usize = 1 << 19;
const TASKS_A_THREAD: usize = 8;
/// Tries go on for this long and the best one counts, since other work may hold a core for a while.
const TRYING: Duration = Duration::from_secs(1);

/// Measures the multiply-adds a second of the best instructions among `features`, which this CPU must have.
pub fn multiply_adds_per_second(pool: &mut Pool, threads: usize, features: &[String]) -> f64 {
    let has = |feature: &str| features.iter().any(|own| own == feature);
    let (products, rounds) = instructions(has);
    let tasks = TASKS_A_THREAD * threads;
    let end = Instant::now() + TRYING;
    let mut best = Duration::MAX;
    loop {
        let started = Instant::now();
        // SAFETY: the device was opened only because the CPU has these features.
        pool.run(tasks, &|_, _| unsafe { rounds() });
        best = best.min(started.elapsed());
        if Instant::now() >= end {
            return (tasks * ROUNDS * REGISTERS * products) as f64 / best.as_secs_f64();
        }
    }
}

/// Makes a function that repeats some instructions for each register, whose number is `\n`.
macro_rules! rounds {
    ($before:literal, $each:literal, $repeat:literal, $after:literal) => {{
        unsafe fn rounds() {
            // SAFETY: the caller has checked the features. It changes only registers that a call may change.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!(
                    $before, "2:", ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11", $each, ".endr", $repeat, $after,
                    inout("rdi") ROUNDS => _, clobber_abi("C"), options(nomem, nostack),
                );
                #[cfg(target_arch = "aarch64")]
                asm!(
                    $before, "2:", ".irp n, 16,17,18,19,20,21,22,23,24,25,26,27", $each, ".endr", $repeat, $after,
                    inout("x0") ROUNDS => _, clobber_abi("C"), options(nomem, nostack),
                );
            }
        }
        rounds
    }};
}

/// The products of one multiply-add, and a function that does [`ROUNDS`] rounds of them.
#[cfg(target_arch = "x86_64")]
fn instructions(has: impl Fn(&str) -> bool) -> (usize, unsafe fn()) {
    if has("avx512vnni") {
        (64, rounds!("", r"vpdpbusd zmm\n, zmm14, zmm15", "dec rdi; jnz 2b", "vzeroupper"))
    } else {
        (
            32,
            rounds!(
                "",
                r"vpmaddubsw ymm13, ymm14, ymm15; vpaddw ymm\n, ymm\n, ymm13",
                "dec rdi; jnz 2b",
                "vzeroupper"
            ),
        )
    }
}

#[cfg(target_arch = "aarch64")]
fn instructions(has: impl Fn(&str) -> bool) -> (usize, unsafe fn()) {
    if has("i8mm") {
        (
            32,
            rounds!(
                ".arch_extension i8mm",
                r"smmla v\n\().4s, v0.16b, v1.16b",
                "subs x0, x0, 1; b.ne 2b",
                ""
            ),
        )
    } else {
        (
            16,
            rounds!(
                ".arch_extension dotprod",
                r"sdot v\n\().4s, v0.16b, v1.16b",
                "subs x0, x0, 1; b.ne 2b",
                ""
            ),
        )
    }
}
