//! What the server's routes share.

use std::sync::Arc;

use anyhow::Result;
use eitri_api::unix_time;
use eitri_engine::{Engine, Model};

use super::bodies::Bodies;
use super::cors::Origin;
use super::lanes::{Lane, QUICK_THREADS, SLOW_THREADS};
use super::logbook::Verbosity;
use super::metrics::Metrics;
use super::worker::Worker;

pub struct Settings {
    pub api_key: Option<String>,
    pub max_queue: usize,
    pub cors_origins: Vec<Origin>,
    pub verbosity: Verbosity,
}

pub struct Server {
    pub model: Arc<Model>,
    pub worker: Arc<Worker>,
    pub bodies: Arc<Bodies>,
    pub quick_lane: Lane,
    pub slow_lane: Lane,
    pub metrics: Arc<Metrics>,
    pub settings: Settings,
    /// When it started, in seconds since 1970.
    pub started: u64,
}

impl Server {
    /// Starts the engine's thread.
    pub fn start(model: Arc<Model>, engine: Engine, settings: Settings) -> Result<Arc<Self>> {
        let metrics = Arc::new(Metrics::new()?);
        let worker = Worker::start(
            engine,
            model.parallel.saturating_add(settings.max_queue),
            settings.verbosity,
            metrics.clone(),
        )?;
        Ok(Arc::new(Self {
            bodies: Bodies::new(model.info.vision.is_some()),
            quick_lane: Lane::new(QUICK_THREADS),
            slow_lane: Lane::new(SLOW_THREADS),
            model,
            worker,
            metrics,
            settings,
            started: unix_time(),
        }))
    }
}
