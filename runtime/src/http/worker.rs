//! The engine's thread, and the bounded queue of requests that it takes in order.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{io, thread};

use eitri_api::openai::finish_reason;
use eitri_api::{ApiError, Client, ErrorKind, Event, Job};
use eitri_chat::grammar::STACK_BYTES;
use eitri_engine::Engine;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::logbook::{Progress, Verbosity};
use super::metrics::Metrics;

/// Dropping it cancels the request.
pub type Events = UnboundedReceiver<Event>;

struct Connection {
    id: String,
    events: UnboundedSender<Event>,
    verbosity: Verbosity,
    progress: Option<Progress>,
}

impl Client for Connection {
    fn tell(&mut self, event: Event) {
        if let Event::Started { prompt, cached_tokens } = &event
            && self.verbosity > Verbosity::Quiet
        {
            self.progress = Some(Progress::start(prompt.len(), *cached_tokens));
        }
        // A failed send shows in `has_left`.
        _ = self.events.send(event);
    }

    fn prefilled(&mut self, tokens: usize) {
        if let Some(progress) = &mut self.progress {
            progress.reach(&self.id, tokens);
        }
    }

    fn has_left(&self) -> bool {
        self.events.is_closed()
    }
}

struct Waiting {
    job: Job,
    client: Connection,
    since: Instant,
}

pub struct Worker {
    queue: Mutex<VecDeque<Waiting>>,
    has_work: Condvar,
    max_waiting: usize,
    verbosity: Verbosity,
    metrics: Arc<Metrics>,
}

impl Worker {
    pub fn start(
        mut engine: Engine,
        max_waiting: usize,
        verbosity: Verbosity,
        metrics: Arc<Metrics>,
    ) -> io::Result<Arc<Self>> {
        let worker = Arc::new(Self {
            queue: Mutex::default(),
            has_work: Condvar::new(),
            max_waiting,
            verbosity,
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
            let retry_seconds = self.metrics.seconds_per_request().clamp(1.0, 60.0).ceil() as u64;
            let message = "the server's queue is full; try again later, or raise --max-queue";
            return Err(ApiError::new(ErrorKind::Busy { retry_seconds }, message));
        }
        let (events, receiver) = unbounded_channel();
        let client = Connection { id: id.into(), events, verbosity: self.verbosity, progress: None };
        queue.push_back(Waiting { job, client, since: Instant::now() });
        self.metrics.waiting.inc();
        self.has_work.notify_one();
        Ok(receiver)
    }

    pub fn is_idle(&self) -> bool {
        let queue = self.queue();
        queue.is_empty() && self.metrics.running.get() == 0
    }

    /// Locks the queue, and drops the requests whose clients have left. Those must neither hold a place nor disturb the cache.
    fn queue(&self) -> MutexGuard<'_, VecDeque<Waiting>> {
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some(left) =
            queue.iter().position(|one| one.client.has_left()).and_then(|index| queue.remove(index))
        {
            self.metrics.waiting.dec();
            self.metrics.count("cancelled");
            log::info!("{} cancelled in the queue", left.client.id);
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

    fn serve(&self, engine: &mut Engine, Waiting { job, mut client, since }: Waiting) {
        let id = client.id.clone();
        let waited = since.elapsed().as_secs_f64();
        self.metrics.queue.observe(waited);
        let last = match job.run(engine, &mut client) {
            Ok(ending) => {
                let reason = finish_reason(&ending.reason);
                self.metrics.add(&ending.outcome);
                self.metrics.count(reason);
                if self.verbosity > Verbosity::Quiet {
                    log::info!("{id} {reason}; waited {waited:.2} s; {}", ending.outcome.summary());
                }
                Event::Finished(ending)
            }
            Err(error) => {
                self.metrics.count(&error.kind.http_status().to_string());
                log::info!("{id} failed: {}", self.verbosity.cause_of(&error));
                Event::Failed(error)
            }
        };
        // The place is free before the client hears, so its next request finds it.
        self.metrics.running.dec();
        client.tell(last);
    }
}
