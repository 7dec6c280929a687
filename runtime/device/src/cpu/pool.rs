//! A fork-join pool for launches that last microseconds.
//!
//! Each thread gets a run of consecutive tasks, so that it streams consecutive weights, and steals
//! from the far end of other runs when it is done. A launch waits only for tasks that were taken,
//! never for a thread, so a worker that sleeps or has no core holds nothing up.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// A waiting thread polls this often before it offers its core to others.
const SPINS: usize = 256;
/// This is longer than the pause between two steps, so that workers sleep only when the engine is idle.
const PATIENCE: Duration = Duration::from_millis(3);

/// A job takes a thread's index and a task's index.
type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// A thread's untaken tasks: the first in the low half, the end in the high half.
#[derive(Default)]
#[repr(align(128))]
struct Queue {
    tasks: AtomicU64,
    is_asleep: AtomicBool,
}

impl Queue {
    fn take(&self, from_front: bool) -> Option<usize> {
        let untaken = |word: u64| word as u32 as usize..(word >> 32) as usize;
        let shrink = |word: u64| {
            if untaken(word).is_empty() {
                None
            } else if from_front {
                Some(word + 1)
            } else {
                Some(word - (1 << 32))
            }
        };
        let before = untaken(self.tasks.fetch_update(Acquire, Relaxed, shrink).ok()?);
        Some(if from_front { before.start } else { before.end - 1 })
    }
}

struct Shared {
    queues: Vec<Queue>,
    job: AtomicPtr<Job<'static>>,
    unfinished: AtomicUsize,
    is_closed: AtomicBool,
}

impl Shared {
    /// Runs tasks until none is left to take, and says whether it ran any.
    fn work(&self, thread: usize) -> bool {
        let mut done = 0;
        for owner in (thread..self.queues.len()).chain(0..thread) {
            while let Some(task) = self.queues[owner].take(owner == thread) {
                // SAFETY: `Pool::run` stored the job before the tasks, and keeps it alive until
                // every task that was taken has been counted below.
                let job = unsafe { *self.job.load(Relaxed) };
                job(thread, task);
                done += 1;
            }
        }
        if done > 0 {
            self.unfinished.fetch_sub(done, Release);
        }
        done > 0
    }

    fn serve(&self, thread: usize) {
        while !self.is_closed.load(Relaxed) {
            if !poll_for(PATIENCE, || self.work(thread)) {
                // A wake-up that this misses is made good by the next launch.
                self.queues[thread].is_asleep.store(true, Relaxed);
                thread::park();
            }
        }
    }
}

/// Whether `condition` came to hold within about `limit`.
fn poll_for(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..SPINS {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > limit {
            return false;
        }
        thread::yield_now();
    }
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// The thread that calls [`Pool::run`] counts as one of `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        let queues = (0..threads).map(|_| Queue::default()).collect();
        let shared =
            Shared { queues, job: AtomicPtr::default(), unfinished: 0.into(), is_closed: false.into() };
        let mut pool = Self { shared: Arc::new(shared), workers: vec![] };
        for index in 1..threads {
            let shared = pool.shared.clone();
            pool.workers.push(
                thread::Builder::new().name(format!("kernels-{index}")).spawn(move || shared.serve(index))?,
            );
        }
        Ok(pool)
    }

    /// Runs each task once. `job` must not unwind.
    pub fn run(&mut self, tasks: usize, job: Job) {
        let shared = &self.shared;
        let threads = self.shared.queues.len();
        if tasks <= 1 || threads == 1 {
            for task in 0..tasks {
                job(0, task);
            }
            return;
        }
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        let start = |thread: usize| (tasks * thread).div_ceil(threads) as u64;
        for (thread, queue) in shared.queues.iter().enumerate() {
            queue.tasks.store(start(thread) | start(thread + 1) << 32, Release);
        }
        for (queue, worker) in shared.queues[1..].iter().zip(&self.workers) {
            if queue.is_asleep.load(Relaxed) && queue.is_asleep.swap(false, Relaxed) {
                worker.thread().unpark();
            }
        }
        shared.work(0);
        poll_for(Duration::MAX, || shared.unfinished.load(Acquire) == 0);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker's panic was already printed, and a destructor can do no more about it.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_before_run_returns() {
        for threads in [1, 2, 5] {
            let mut pool = Pool::new(threads).unwrap();
            for tasks in (0..3000).map(|round| round % 41) {
                let runs: Vec<AtomicUsize> = (0..tasks).map(|_| 0.into()).collect();
                pool.run(tasks, &|_, task| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn a_worker_that_fell_asleep_is_woken() {
        let mut pool = Pool::new(2).unwrap();
        assert!(poll_for(Duration::from_secs(60), || pool.shared.queues[1].is_asleep.load(Relaxed)));
        let worker_ran = AtomicBool::new(false);
        pool.run(2, &|thread, _| match thread {
            0 => _ = poll_for(Duration::from_secs(60), || worker_ran.load(Relaxed)),
            _ => worker_ran.store(true, Relaxed),
        });
        assert!(worker_ran.load(Relaxed));
    }
}
