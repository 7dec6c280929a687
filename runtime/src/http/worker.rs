//! The engine's thread, and the bounded queue through which requests reach it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use eitri_api::openai::finish_reason;
use eitri_api::{Answered, ApiError, Batch, Client, ErrorKind, Event, Job};
use eitri_chat::grammar::STACK_BYTES;
use eitri_device::Failure;
use eitri_engine::Engine;
use tokio::sync::SetOnce;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::logbook::{Progress, Verbosity};
use super::metrics::Metrics;

/// An idle engine looks this often whether its device has failed, so that `/health` tells of it.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Each event comes with the index of its choice. Dropping the receiver cancels the request.
pub type Events = UnboundedReceiver<(usize, Event)>;

/// The client of one choice.
struct Connection {
    /// What the log calls it.
    id: String,
    choice: usize,
    events: UnboundedSender<(usize, Event)>,
    verbosity: Verbosity,
    progress: Option<Progress>,
    /// How long it waited for the engine to end a tick and take it.
    handed_over_after: Duration,
}

impl Client for Connection {
    fn tell(&mut self, event: Event) {
        if let Event::Started { prompt, cached_tokens } = &event
            && self.verbosity > Verbosity::Quiet
        {
            self.progress = Some(Progress::start(prompt.len(), *cached_tokens));
        }
        // A failed send shows in `has_left`.
        _ = self.events.send((self.choice, event));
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

struct Arrival {
    id: String,
    job: Job,
    events: UnboundedSender<(usize, Event)>,
    since: Instant,
}

#[derive(Default)]
struct Queue {
    /// The requests that the engine has yet to take.
    arrivals: Vec<Arrival>,
    /// The choices that have arrived and not ended, wherever they are.
    open: usize,
    /// Whether the engine has any work, the disk cache's included.
    is_busy: bool,
}

pub struct Worker {
    queue: Mutex<Queue>,
    has_work: Condvar,
    /// How many choices may run or wait.
    max_open: usize,
    verbosity: Verbosity,
    metrics: Arc<Metrics>,
    /// Once the device has failed, every request gets that for its answer.
    pub failure: SetOnce<Failure>,
}

impl Worker {
    pub fn start(
        mut engine: Engine,
        max_open: usize,
        verbosity: Verbosity,
        metrics: Arc<Metrics>,
    ) -> io::Result<Arc<Self>> {
        let worker = Arc::new(Self {
            queue: Mutex::default(),
            has_work: Condvar::new(),
            max_open,
            verbosity,
            metrics,
            failure: SetOnce::new(),
        });
        let own = worker.clone();
        thread::Builder::new()
            .name("engine".into())
            .stack_size(STACK_BYTES)
            .spawn(move || own.serve(&mut engine))?;
        Ok(worker)
    }

    pub fn submit(&self, id: &str, job: Job) -> Result<Events, ApiError> {
        let mut queue = self.queue();
        if queue.open >= self.max_open {
            let retry_seconds = self.metrics.seconds_per_request().clamp(1.0, 60.0).ceil() as u64;
            let message = "the server's queue is full; try again later, or raise --max-queue";
            return Err(ApiError::new(ErrorKind::Busy { retry_seconds }, message));
        }
        let (events, receiver) = unbounded_channel();
        queue.open += job.choices;
        queue.is_busy = true;
        self.metrics.waiting.add(job.choices as i64);
        queue.arrivals.push(Arrival { id: id.into(), job, events, since: Instant::now() });
        self.has_work.notify_one();
        Ok(receiver)
    }

    /// Whether every request has ended, and the disk cache has all that they left.
    pub fn is_idle(&self) -> bool {
        !self.queue().is_busy
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, engine: &mut Engine) {
        let mut batch = Batch::new(engine);
        loop {
            let arrivals = std::mem::take(&mut self.queue().arrivals);
            for arrival in arrivals {
                batch.submit(&arrival.job, |choice| self.connection(&arrival, choice));
            }
            if !batch.scheduler.is_idle() {
                self.tick(&mut batch);
                continue;
            }
            let has_saved = batch.scheduler.save_a_little();
            self.observe(&batch);
            if !has_saved {
                self.sleep();
            }
        }
    }

    fn observe(&self, batch: &Batch<Connection>) {
        self.metrics.set_disk_use(batch.scheduler.disk_use());
        if let Some(failure) = batch.scheduler.failure() {
            _ = self.failure.set(failure);
        }
    }

    fn sleep(&self) {
        let mut queue = self.queue();
        queue.is_busy = !queue.arrivals.is_empty();
        drop(self.has_work.wait_timeout_while(queue, IDLE_CHECK_INTERVAL, |queue| queue.arrivals.is_empty()));
    }

    fn connection(&self, Arrival { id, job, events, since }: &Arrival, choice: usize) -> Connection {
        Connection {
            id: if job.choices > 1 { format!("{id}/{choice}") } else { id.clone() },
            choice,
            events: events.clone(),
            verbosity: self.verbosity,
            progress: None,
            handed_over_after: since.elapsed(),
        }
    }

    fn tick(&self, batch: &mut Batch<Connection>) {
        let (forest, answered) = batch.tick();
        if let Some(forest) = forest {
            self.metrics.add_forest(forest);
        }
        self.observe(batch);
        // The places are free before the clients hear, so their next requests find them.
        let mut queue = self.queue();
        queue.open -= answered.len();
        let running = batch.scheduler.running();
        self.metrics.running.set(running as i64);
        self.metrics.waiting.set((queue.open - running) as i64);
        drop(queue);
        for one in answered {
            self.report(one);
        }
    }

    fn report(&self, Answered { mut client, result }: Answered<Connection>) {
        let id = &client.id;
        let last = match result {
            Ok(mut ending) => {
                ending.outcome.waited += client.handed_over_after;
                let reason = finish_reason(&ending.reason);
                self.metrics.add(&ending.outcome);
                self.metrics.count(reason);
                if self.verbosity > Verbosity::Quiet {
                    let waited = ending.outcome.waited.as_secs_f64();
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
        client.tell(last);
    }
}
