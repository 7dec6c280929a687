//! The OpenAI-compatible HTTP server. One thread speaks HTTP and another owns the engine.

mod door;
mod error;
mod job;
pub(crate) mod local;
mod logprobs;
mod metrics;
mod reply;
pub mod request;
mod worker;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, bail};
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::{Listener, ListenerExt};
use axum::{Extension, Json, Router, middleware};
use error::ApiError;
use metrics::Metrics;
use reply::Reply;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::sleep;
use worker::Worker;

use crate::constraint::STACK_BYTES;
use crate::engine::Engine;
use crate::model::Model;

const HEALTH: &str = "/health";
/// Requests are turned into prompts on this many threads, so that a long one holds up no other.
const PREPARING_THREADS: usize = 2;
/// Once a stopping server has no work, how long its clients get to read their replies.
const LAST_READS: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Completion,
    Chat,
}

pub(crate) struct Settings {
    pub api_key: Option<String>,
    pub max_queue: usize,
    pub logs_replies: bool,
}

struct Server {
    model: Arc<Model>,
    worker: Arc<Worker>,
    metrics: Arc<Metrics>,
    api_key: Option<String>,
    started: u64,
}

impl Server {
    fn start(model: Arc<Model>, engine: Engine, settings: Settings) -> Result<Arc<Self>> {
        let metrics = Arc::new(Metrics::new()?);
        let worker = Worker::start(engine, &settings, metrics.clone())?;
        Ok(Arc::new(Self { model, worker, metrics, api_key: settings.api_key, started: reply::unix_time() }))
    }
}

fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread()
        .max_blocking_threads(PREPARING_THREADS)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
}

/// A streamed token should not wait for the next one; failing to say so only costs time.
fn undelayed(listener: TcpListener) -> io::Result<impl Listener<Addr = SocketAddr>> {
    listener.set_nonblocking(true)?;
    Ok(tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true)))
}

/// Serves this process, on a free port of the loopback, until it ends.
pub(crate) fn serve_in_background(model: Arc<Model>, engine: Engine) -> Result<SocketAddr> {
    let server = Server::start(model, engine, Settings { api_key: None, max_queue: 1, logs_replies: false })?;
    let (runtime, listener) = (runtime()?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
    let address = listener.local_addr()?;
    thread::Builder::new()
        .spawn(move || runtime.block_on(async { axum::serve(undelayed(listener)?, router(server)).await }))?;
    Ok(address)
}

/// It returns once a signal has come and the requests that were taken are answered.
pub(crate) fn serve(
    listener: TcpListener,
    model: Arc<Model>,
    engine: Engine,
    settings: Settings,
) -> Result<()> {
    let server = Server::start(model, engine, settings)?;
    runtime()?.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut signalled =
            async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
        log::info!("serving {} at http://{}", server.model.info.name, listener.local_addr()?);
        if server.api_key.is_none() && !listener.local_addr()?.ip().is_loopback() {
            log::warn!("anyone who can reach this address can use the model; set --api-key");
        }
        let (stop, stopping) = oneshot::channel();
        let serving = axum::serve(undelayed(listener)?, router(server.clone()))
            .with_graceful_shutdown(async { _ = stopping.await });
        let serving = tokio::spawn(serving.into_future());

        signalled().await;
        log::info!("finishing the requests that were taken; a second signal stops at once");
        _ = stop.send(());
        tokio::select! {
            served = serving => Ok(served??),
            () = stays_idle(&server.worker) => Ok(()),
            () = signalled() => bail!("stopped with requests unanswered"),
        }
    })
}

async fn stays_idle(worker: &Worker) {
    let mut last_busy = Instant::now();
    while last_busy.elapsed() < LAST_READS {
        sleep(LAST_READS / 50).await;
        if !worker.is_idle() {
            last_busy = Instant::now();
        }
    }
}

fn router(server: Arc<Server>) -> Router {
    Router::new()
        .route(HEALTH, get(async || Json(json!({ "status": "ok" }))))
        .route("/metrics", get(metrics))
        .route(
            "/v1/models",
            get(async |state| Json(json!({ "object": "list", "data": [model(state).await.0] }))),
        )
        .route("/v1/models/{*name}", get(model))
        .route("/v1/completions", post(|state, body| complete(Route::Completion, state, body)))
        .route("/v1/chat/completions", post(|state, body| complete(Route::Chat, state, body)))
        .fallback(async |uri: Uri| {
            let routes = "/health, /metrics, /v1/models, /v1/completions and /v1/chat/completions";
            ApiError::new(
                StatusCode::NOT_FOUND,
                format!("there is no route {}; the routes are {routes}", uri.path()),
            )
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .layer(middleware::from_fn_with_state(server.clone(), door::admit))
        .layer(DefaultBodyLimit::disable())
        .with_state(server)
}

async fn model(State(server): State<Arc<Server>>) -> Json<Value> {
    let Model { info, context, .. } = &*server.model;
    Json(
        json!({ "id": info.name, "object": "model", "created": server.started, "owned_by": "eitri", "max_model_len": context }),
    )
}

async fn metrics(State(server): State<Arc<Server>>) -> Result<impl IntoResponse, ApiError> {
    Ok((
        [(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)],
        server.metrics.text().map_err(ApiError::internal)?,
    ))
}

async fn complete(
    route: Route,
    State(server): State<Arc<Server>>,
    body: Bytes,
) -> Result<Response, ApiError> {
    let own = server.clone();
    let prepare =
        move || own.metrics.prepare.observe_closure_duration(|| request::read(route, &body, &own.model));
    let (job, style) = tokio::task::spawn_blocking(prepare).await.map_err(ApiError::internal)??;
    let reply = Reply::new(style, server.model.clone(), &job.request.prompt.tokens);
    let events = server.worker.submit(&reply.id, job)?;
    Ok((Extension(door::Queued), reply.send(events).await).into_response())
}
