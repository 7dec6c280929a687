//! What `/metrics` tells Prometheus.

use eitri_engine::Outcome;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result, TextEncoder,
    exponential_buckets,
};

type Count = fn(&Outcome) -> usize;

const COUNTS: [(&str, &str, Count); 6] = [
    ("prompt_tokens_total", "Tokens of prompts", |outcome| outcome.prompt_tokens),
    ("cached_tokens_total", "Tokens of prompts that came from the cache", |outcome| outcome.cached_tokens),
    ("completion_tokens_total", "Tokens of replies", |outcome| outcome.reply_tokens),
    ("drafted_tokens_total", "Guesses that were verified", |outcome| outcome.drafted_tokens),
    ("accepted_tokens_total", "Guesses that were right", |outcome| outcome.accepted_tokens),
    ("decode_steps_total", "Passes over the weights while decoding", |outcome| outcome.decode_steps),
];

pub struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    counts: Vec<(IntCounter, Count)>,
    pub running: IntGauge,
    pub waiting: IntGauge,
    resident: IntGauge,
    pub prepare: Histogram,
    pub queue: Histogram,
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
        let count = |(name, help, count)| Ok((register(&registry, IntCounter::new(name, help))?, count));
        let requests = Opts::new(
            "requests_total",
            "Requests that have ended, by finish reason or by the status of their refusal",
        );
        Ok(Self {
            requests: register(&registry, IntCounterVec::new(requests, &["outcome"]))?,
            counts: COUNTS.into_iter().map(count).collect::<Result<_>>()?,
            running: register(&registry, IntGauge::new("requests_running", "Requests in the engine"))?,
            waiting: register(&registry, IntGauge::new("requests_waiting", "Requests in the queue"))?,
            resident: register(
                &registry,
                IntGauge::new("resident_bytes", "The process's memory, with mapped weights"),
            )?,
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
        self.prefill.observe(outcome.prefill.as_secs_f64());
        self.decode.observe(outcome.decode.as_secs_f64());
    }

    /// The mean time that a request has had the engine.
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
