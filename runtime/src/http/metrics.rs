//! What `/metrics` tells Prometheus.

use eitri_engine::{DiskUse, Forest, Outcome};
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result, TextEncoder,
    exponential_buckets,
};

type Count = fn(&Outcome) -> usize;

const COUNTS: [(&str, &str, Count); 9] = [
    ("prompt_tokens_total", "Tokens of prompts", |outcome| outcome.prompt_tokens),
    ("cached_tokens_total", "Tokens of prompts that came from the cache", |outcome| outcome.cached_tokens),
    ("completion_tokens_total", "Tokens of replies", |outcome| outcome.reply_tokens),
    ("drafted_tokens_total", "Guesses that were verified", |outcome| outcome.drafted_tokens),
    ("accepted_tokens_total", "Guesses that were right", |outcome| outcome.accepted_tokens),
    ("images_encoded_total", "Images that went through the vision tower", |outcome| outcome.encoded_images),
    ("disk_hits_total", "Requests that resumed from the disk", |outcome| {
        usize::from(outcome.disk_tokens > 0)
    }),
    ("disk_tokens_total", "Cached tokens that came from the disk", |outcome| outcome.disk_tokens),
    ("set_aside_total", "Times that a request gave its memory to an older one", |outcome| {
        outcome.times_set_aside
    }),
];

pub struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    counts: Vec<(IntCounter, Count)>,
    pub running: IntGauge,
    pub waiting: IntGauge,
    resident: IntGauge,
    disk_bytes: IntGauge,
    disk_unsaved: IntGauge,
    disk_faults: IntCounter,
    decode_steps: IntCounter,
    step_rows: Histogram,
    step_requests: Histogram,
    draft: Histogram,
    pub prepare: Histogram,
    queue: Histogram,
    prefill: Histogram,
    decode: Histogram,
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: Result<M>) -> Result<M> {
    metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new_custom(Some("eitri".into()), None)?;
        let seconds = |name: &str, help: &str| {
            let options = HistogramOpts::new(name, help).buckets(exponential_buckets(0.001, 2.0, 19)?);
            register(&registry, Histogram::with_opts(options))
        };
        let sizes = |name: &str, help: &str| {
            let options = HistogramOpts::new(name, help).buckets(exponential_buckets(1.0, 2.0, 7)?);
            register(&registry, Histogram::with_opts(options))
        };
        let counter = |name: &str, help: &str| register(&registry, IntCounter::new(name, help));
        let gauge = |name: &str, help: &str| register(&registry, IntGauge::new(name, help));
        let count = |(name, help, count)| Ok((counter(name, help)?, count));
        let requests = Opts::new(
            "requests_total",
            "Requests that have ended, by finish reason or by the status of their refusal",
        );
        Ok(Self {
            requests: register(&registry, IntCounterVec::new(requests, &["outcome"]))?,
            counts: COUNTS.into_iter().map(count).collect::<Result<_>>()?,
            running: gauge("requests_running", "Requests in the engine")?,
            waiting: gauge("requests_waiting", "Requests in the queue, or set aside")?,
            resident: gauge("resident_bytes", "The process's memory, with mapped weights")?,
            disk_bytes: gauge("disk_bytes", "The files in --cache-dir")?,
            disk_unsaved: gauge("disk_unsaved_entries", "Entries that have yet to be written there")?,
            disk_faults: counter(
                "disk_faults_total",
                "Files in --cache-dir that could not be read or written",
            )?,
            decode_steps: counter("decode_steps_total", "Passes over the weights while decoding")?,
            step_rows: sizes("step_rows", "Rows in a decoding step")?,
            step_requests: sizes("step_requests", "Requests in a decoding step")?,
            draft: seconds("draft_seconds", "Drafting the trees of a decoding step")?,
            prepare: seconds("prepare_seconds", "Parsing, rendering and tokenizing a request")?,
            queue: seconds("queue_seconds", "Waiting for the engine")?,
            prefill: seconds("prefill_seconds", "Matching a prompt in the cache and running the rest")?,
            decode: seconds("decode_seconds", "Generating a reply")?,
            registry,
        })
    }

    pub fn count(&self, outcome: &str) {
        self.requests.with_label_values(&[outcome]).inc();
    }

    pub fn add(&self, outcome: &Outcome) {
        for (counter, count) in self.counts.iter() {
            counter.inc_by(count(outcome) as u64);
        }
        self.queue.observe(outcome.waited.as_secs_f64());
        self.prefill.observe(outcome.prefill.as_secs_f64());
        self.decode.observe(outcome.decode.as_secs_f64());
    }

    pub fn add_forest(&self, Forest { requests, rows, drafting }: Forest) {
        self.decode_steps.inc();
        self.step_rows.observe(rows as f64);
        self.step_requests.observe(requests as f64);
        self.draft.observe(drafting.as_secs_f64());
    }

    pub fn set_disk_use(&self, DiskUse { bytes, unsaved, faults }: DiskUse) {
        self.disk_bytes.set(bytes as i64);
        self.disk_unsaved.set(unsaved as i64);
        self.disk_faults.inc_by(faults as u64 - self.disk_faults.get());
    }

    /// The mean time that a request has run.
    pub fn seconds_per_request(&self) -> f64 {
        (self.prefill.get_sample_sum() + self.decode.get_sample_sum())
            / self.decode.get_sample_count().max(1) as f64
    }

    pub fn text(&self) -> Result<String> {
        self.resident.set(resident_bytes().unwrap_or(0));
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

fn resident_bytes() -> Option<i64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: i64 = status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes << 10)
}
