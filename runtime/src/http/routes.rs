//! The server's routes.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use eitri_api::{ApiError, ErrorKind, Event, Job, Protocol, Turn, Writer, text};
use eitri_chat::Cancellation;
use eitri_engine::Model;
use futures_util::stream;
use serde_json::{Value, json};

use super::logbook::Verbosity;
use super::middleware::{self, HEALTH};
use super::refusal::{Refusal, Told};
use super::response;
use super::state::Server;
use crate::printable::on_one_line;

/// Answers a body with the model's tokenizer and template alone.
type TextRoute = fn(&[u8], &Arc<Model>, Cancellation) -> Result<Value, ApiError>;

const TURN_ROUTES: [(&str, Protocol); 4] = [
    ("/v1/chat/completions", Protocol::Chat),
    ("/v1/completions", Protocol::Completions),
    ("/v1/messages", Protocol::Messages),
    ("/v1/responses", Protocol::Responses),
];
const TEXT_ROUTES: [(&str, TextRoute); 4] = [
    ("/v1/messages/count_tokens", text::count_tokens),
    ("/tokenize", text::tokenize),
    ("/detokenize", text::detokenize),
    ("/apply-template", text::apply_template),
];

pub fn router(server: Arc<Server>) -> Router {
    let mut router = Router::new();
    for (path, protocol) in TURN_ROUTES {
        router = router.route(path, post(move |state, body| answer_turn(protocol, state, body)));
    }
    for (path, route) in TEXT_ROUTES {
        router = router.route(path, post(move |state, body| answer_text(route, state, body)));
    }
    router
        .route(HEALTH, get(health))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .fallback(unknown_route)
        .method_not_allowed_fallback(unknown_method)
        .layer(axum::middleware::from_fn_with_state(server.clone(), middleware::admit))
        .layer(DefaultBodyLimit::disable())
        .with_state(server)
}

async fn health(State(server): State<Arc<Server>>) -> (StatusCode, Json<Value>) {
    match server.worker.failure.get() {
        None => (StatusCode::OK, Json(json!({ "status": "ok" }))),
        Some(_) => (StatusCode::SERVICE_UNAVAILABLE, Json(json!({ "status": "failed" }))),
    }
}

async fn unknown_route(uri: Uri) -> Refusal {
    let posted = [TURN_ROUTES.map(|(path, _)| path), TEXT_ROUTES.map(|(path, _)| path)].concat().join(", ");
    let path = uri.path();
    let message =
        format!("there is no route {path:.200}; the routes are {posted}, /v1/models, /metrics and /health");
    Refusal(ApiError::new(ErrorKind::NotFound, message))
}

async fn unknown_method(method: Method, uri: Uri) -> Refusal {
    Refusal(ApiError::new(ErrorKind::MethodNotAllowed, format!("{} does not take {method}", uri.path())))
}

async fn models(state: State<Arc<Server>>) -> Json<Value> {
    let Json(only) = model(state).await;
    Json(json!({ "object": "list", "data": [only] }))
}

async fn model(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({
        "id": server.model.info.name,
        "object": "model",
        "created": server.started,
        "owned_by": "eitri",
        "max_model_len": server.model.context,
    }))
}

async fn metrics(State(server): State<Arc<Server>>) -> Result<impl IntoResponse, Refusal> {
    let text = server.metrics.text().map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

/// These never wait for the engine.
async fn answer_text(
    route: TextRoute,
    State(server): State<Arc<Server>>,
    body: Bytes,
) -> Result<Json<Value>, Refusal> {
    let model = server.model.clone();
    Ok(Json(server.slow_lane.run(move |cancellation| route(&body, &model, cancellation)).await?))
}

async fn answer_turn(
    protocol: Protocol,
    State(server): State<Arc<Server>>,
    body: Bytes,
) -> Result<Response, Refusal> {
    let (job, mut writer) = prepare(protocol, &server, body).await?;
    match job {
        Ok(job) => {
            let events = server.worker.submit(writer.id(), job)?;
            Ok(response::send(protocol, writer, events).await)
        }
        Err(error) if writer.streams_refusal(&error) => {
            let parts = stream::iter(writer.write(0, Event::Failed(error.clone())));
            Ok((Extension(Told(error.into())), response::streamed(protocol, parts)).into_response())
        }
        Err(error) => Err(error.into()),
    }
}

/// A body that could be read has a writer, even if it makes no job.
type Prepared = (Result<Job, ApiError>, Box<dyn Writer>);

/// A slow turn is read a second time in its own lane, since a body that waits takes far less memory than a turn.
async fn prepare(protocol: Protocol, server: &Arc<Server>, body: Bytes) -> Result<Prepared, ApiError> {
    let (own, own_body) = (server.clone(), body.clone());
    let if_quick = move |cancellation| {
        let started = Instant::now();
        let (turn, writer) = protocol.read(&own_body, &own.model)?;
        let is_quick = !turn.may_be_slow_to_prepare(&own.model);
        Ok(is_quick.then(|| prepare_turn(Turn { cancellation, ..turn }, writer, &own, started)))
    };
    if let Some(prepared) = server.quick_lane.run(if_quick).await? {
        return Ok(prepared);
    }
    let own = server.clone();
    let slowly = move |cancellation| {
        let started = Instant::now();
        let (turn, writer) = protocol.read(&body, &own.model)?;
        Ok(prepare_turn(Turn { cancellation, ..turn }, writer, &own, started))
    };
    server.slow_lane.run(slowly).await
}

fn prepare_turn(turn: Turn, writer: Box<dyn Writer>, server: &Server, started: Instant) -> Prepared {
    let job = Job::prepare(turn, &server.model).inspect(|job| log_prompt(writer.id(), job, server));
    server.metrics.prepare.observe(started.elapsed().as_secs_f64());
    (job, writer)
}

fn log_prompt(id: &str, job: &Job, server: &Server) {
    if server.settings.verbosity == Verbosity::Verbose
        && let Ok(text) = server.model.tokenizer.decode_all(&job.request.prompt.tokens)
    {
        log::info!("{id} prompt: {}", on_one_line(&text));
    }
}
