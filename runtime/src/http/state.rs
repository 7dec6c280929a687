//! What the server's routes share.

use std::sync::Arc;

use anyhow::Result;
use eitri_api::openai::unix_time;
use eitri_engine::{Engine, Model};

use super::metrics::Metrics;
use super::worker::Worker;

pub struct Settings {
    pub api_key: Option<String>,
    pub max_queue: usize,
    pub logs_replies: bool,
}

pub struct Server {
    pub model: Arc<Model>,
    pub worker: Arc<Worker>,
    pub metrics: Arc<Metrics>,
    pub api_key: Option<String>,
    /// When it started, in seconds since 1970.
    pub started: u64,
}

impl Server {
    /// Starts the engine's thread.
    pub fn start(model: Arc<Model>, engine: Engine, settings: Settings) -> Result<Arc<Self>> {
        let metrics = Arc::new(Metrics::new()?);
        let worker = Worker::start(engine, settings.max_queue, settings.logs_replies, metrics.clone())?;
        Ok(Arc::new(Self { model, worker, metrics, api_key: settings.api_key, started: unix_time() }))
    }
}
