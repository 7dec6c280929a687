//! Continuous batching: requests come and go between ticks, and a tick is one prefill chunk, one forest, or a part
//! of an image's encoding.
//!
//! Nothing here can change an answer. Each request has its own state, sampler and grammar, and a row's bits do
//! not depend on the other rows of its step.

mod admit;
mod decode;
mod encode;
mod prefill;
mod task;
mod turns;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{Result, anyhow};
use eitri_device::Failure;
use task::{Running, Task};
use turns::{Turn, Turns};

use crate::disk::DiskUse;
use crate::engine::Engine;
use crate::request::{Ended, Listener, Outcome, Request};

/// While requests run, copying state out for the disk may add this share of a tick's time to it.
const SAVING_SHARE: f64 = 1.0 / 16.0;

pub struct Scheduler<'e, L: Listener> {
    engine: &'e mut Engine,
    /// These are in the order of their arrival, those that were set aside included.
    waiting: Vec<Task<L>>,
    running: Vec<Running<L>>,
    ended: Vec<Ended<L>>,
    turns: Turns,
    arrivals: u64,
    decoding_steps: u64,
    /// The disk's share of the last tick.
    saving_time: Duration,
}

/// What a tick did.
pub struct Tick<L> {
    /// There is none unless the tick ran a forest.
    pub forest: Option<Forest>,
    pub ended: Vec<Ended<L>>,
}

/// One decoding step.
#[derive(Clone, Copy, Debug)]
pub struct Forest {
    pub requests: usize,
    pub rows: usize,
    /// The host's time before the step. For a tree of fixed shape on a GPU, that is only the time to start its passes.
    pub drafting: Duration,
}

impl Engine {
    /// Runs one request by itself.
    pub fn generate(&mut self, request: &Request, listener: &mut dyn Listener) -> Result<Outcome> {
        let mut scheduler = Scheduler::new(self);
        scheduler.submit(request.clone(), listener);
        loop {
            if let Some(ended) = scheduler.tick().ended.pop() {
                return ended.result;
            }
        }
    }
}

impl<'e, L: Listener> Scheduler<'e, L> {
    pub fn new(engine: &'e mut Engine) -> Self {
        let turns = Turns::new(engine.program.max_rows());
        Self {
            engine,
            waiting: vec![],
            running: vec![],
            ended: vec![],
            turns,
            arrivals: 0,
            decoding_steps: 0,
            saving_time: Duration::ZERO,
        }
    }

    /// Some later tick gives the listener back, with the request's result.
    pub fn submit(&mut self, request: Request, listener: L) {
        self.arrivals += 1;
        match Task::new(self.arrivals, &self.engine.model, request, listener) {
            Ok(task) => self.waiting.push(task),
            Err(ended) => self.ended.push(*ended),
        }
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty() && self.ended.is_empty()
    }

    /// Starts the requests that can start, and runs one prefill chunk, a part of an image's encoding, or one forest.
    pub fn tick(&mut self) -> Tick<L> {
        let mut forest = None;
        let mut failure = self.failure();
        if failure.is_none() {
            match catch_unwind(AssertUnwindSafe(|| self.advance())) {
                Ok(decoded) => forest = decoded,
                Err(_) => self.recover(),
            }
            failure = self.failure();
        }
        if let Some(failure) = failure {
            self.fail_all(&failure);
        }
        Tick { forest, ended: std::mem::take(&mut self.ended) }
    }

    /// Why the device can do no more work, if that is so. Each tick then fails every request.
    pub fn failure(&self) -> Option<Failure> {
        self.engine.device.failure()
    }

    /// Does a little of the work that the disk cache has left, and says whether there was any. It is for idle times.
    pub fn save_a_little(&mut self) -> bool {
        self.failure().is_none() && self.engine.save_a_little()
    }

    pub fn disk_use(&self) -> DiskUse {
        self.engine.disk.as_ref().map(|disk| disk.usage()).unwrap_or_default()
    }

    /// Whether the cache's books account for every page and slot.
    pub fn is_balanced(&self) -> bool {
        self.engine.cache.is_balanced(&self.running.iter().map(|one| &one.state.lease).collect::<Vec<_>>())
    }

    fn advance(&mut self) -> Option<Forest> {
        // This comes first, so that the clients of the last tick have heard of it.
        self.engine.save_for(self.saving_time);
        let left = self.waiting.extract_if(.., |task| task.listener.has_left());
        self.ended.extend(left.map(|task| task.end().0));
        self.end_running(|task| task.listener.has_left());
        self.admit();

        let clock = self.engine.device.clock();
        let started = clock.now();
        let mut forest = None;
        match self.turns.next(&self.running) {
            Some(Turn::Prefill { index, most_rows }) => {
                if let Some(image) = self.image_to_encode(index, most_rows) {
                    self.encode(index, image);
                    self.turns.count_encoding(clock.since(started));
                } else {
                    let rows = self.prefill(index, most_rows);
                    self.turns.count_prefill(rows, clock.since(started));
                }
            }
            Some(Turn::Decode) => {
                forest = self.decode();
                self.turns.count_decode(clock.since(started));
            }
            None => {}
        }
        self.end_running(Task::is_over);
        self.saving_time = clock.since(started).mul_f64(SAVING_SHARE);
        forest
    }

    fn end_running(&mut self, has_ended: impl Fn(&Task<L>) -> bool) {
        for Running { task, state, .. } in self.running.extract_if(.., |one| has_ended(&one.task)) {
            if let Some(disk) = &mut self.engine.disk {
                disk.supersede(&task.symbols(state.lease.len), &task.marks);
            }
            let (ended, tokens) = task.end();
            // It is listed first, so that its client hears of it even if the cache panics.
            self.ended.push(ended);
            let result = &mut self.ended.last_mut().expect("one was just added").result;
            if result.is_err() {
                self.engine.cache.release(state.lease);
            } else if let Err(error) = self.engine.keep(state, &tokens) {
                *result = Err(error);
            }
        }
    }

    fn fail_all(&mut self, failure: &Failure) {
        for Running { task, state, .. } in self.running.drain(..) {
            self.engine.cache.release(state.lease);
            self.ended.push(task.fail(failure.clone().into()));
        }
        self.ended.extend(self.waiting.drain(..).map(|task| task.fail(failure.clone().into())));
    }

    /// Fails the running requests after a panic. If there are none, it came from the first that waits.
    fn recover(&mut self) {
        let mut failed: Vec<Task<L>> = self.running.drain(..).map(|one| one.task).collect();
        if failed.is_empty() && self.ended.is_empty() && !self.waiting.is_empty() {
            failed.push(self.waiting.remove(0));
        }
        for task in failed {
            let error =
                anyhow!("the engine hit a bug, and has cleared its cache; please report the server's log");
            self.ended.push(task.fail(error));
        }
        self.engine.reset();
    }
}

impl<L: Listener> Drop for Scheduler<'_, L> {
    fn drop(&mut self) {
        for Running { state, .. } in self.running.drain(..) {
            self.engine.cache.release(state.lease);
        }
    }
}
