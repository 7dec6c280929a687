//! The engine's thread, and the bounded queue of requests that it takes in order.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{io, thread};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::Settings;
use super::error::ApiError;
use super::job::{Client, Ending, Event, Job};
use super::metrics::Metrics;
use crate::constraint::STACK_BYTES;
use crate::engine::Engine;

/// Dropping it cancels the request.
pub type Events = UnboundedReceiver<Event>;

impl Client for UnboundedSender<Event> {
    fn tell(&mut self, event: Event) {
        // A failed send shows in `has_left`.
        _ = self.send(event);
    }

    fn has_left(&self) -> bool {
        self.is_closed()
    }
}

struct Waiting {
    id: String,
    job: Job,
    events: UnboundedSender<Event>,
    since: Instant,
}

pub struct Worker {
    queue: Mutex<VecDeque<Waiting>>,
    has_work: Condvar,
    max_waiting: usize,
    logs_replies: bool,
    metrics: Arc<Metrics>,
}

impl Worker {
    pub fn start(mut engine: Engine, settings: &Settings, metrics: Arc<Metrics>) -> io::Result<Arc<Self>> {
        let Settings { max_queue: max_waiting, logs_replies, .. } = *settings;
        let worker = Arc::new(Self {
            queue: Mutex::default(),
            has_work: Condvar::new(),
            max_waiting,
            logs_replies,
            metrics,
        });
        let own = worker.clone();
        thread::Builder::new().name("engine".into()).stack_size(STACK_BYTES).spawn(move || {
            loop {
                own.serve(&mut engine, own.next());
            }
        })?;
        Ok(worker)
    }

    pub fn submit(&self, id: &str, job: Job) -> Result<Events, ApiError> {
        let mut queue = self.queue();
        if queue.len() + self.metrics.running.get() as usize > self.max_waiting {
            return Err(ApiError::busy(self.metrics.seconds_per_request().clamp(1.0, 60.0).ceil() as u64));
        }
        let (events, receiver) = unbounded_channel();
        queue.push_back(Waiting { id: id.into(), job, events, since: Instant::now() });
        self.metrics.waiting.inc();
        self.has_work.notify_one();
        Ok(receiver)
    }

    pub fn is_idle(&self) -> bool {
        let queue = self.queue();
        queue.is_empty() && self.metrics.running.get() == 0
    }

    /// Without those whose clients have left, which must neither hold a place nor disturb the cache.
    fn queue(&self) -> MutexGuard<'_, VecDeque<Waiting>> {
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some(left) =
            queue.iter().position(|one| one.events.is_closed()).and_then(|index| queue.remove(index))
        {
            self.metrics.waiting.dec();
            self.metrics.count("cancelled");
            log::info!("{} cancelled in the queue", left.id);
        }
        queue
    }

    fn next(&self) -> Waiting {
        loop {
            let mut queue = self.queue();
            if let Some(next) = queue.pop_front() {
                self.metrics.waiting.dec();
                self.metrics.running.inc();
                return next;
            }
            drop(self.has_work.wait(queue));
        }
    }

    fn serve(&self, engine: &mut Engine, Waiting { id, job, mut events, since }: Waiting) {
        let waited = since.elapsed().as_secs_f64();
        self.metrics.queue.observe(waited);
        let last = match job.run(engine, &mut events) {
            Ok(ending @ Ending { outcome, reason, .. }) => {
                self.metrics.add(&outcome);
                self.metrics.count(reason);
                if self.logs_replies {
                    log::info!("{id} {reason}; waited {waited:.2} s; {}", outcome.summary());
                }
                Event::Done(ending)
            }
            Err(cause) => {
                let (told, error) = (format!("{cause:#}"), ApiError::of_engine(cause));
                self.metrics.count(error.status.as_str());
                // A schema's fault may quote the request.
                log::info!(
                    "{id} failed: {}",
                    if error.status.is_server_error() { &told } else { "its schema" }
                );
                Event::Failed(error)
            }
        };
        // The place is free before the client hears, so its next request finds it.
        self.metrics.running.dec();
        events.tell(last);
    }
}
