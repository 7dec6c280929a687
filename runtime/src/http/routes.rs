//! The server's routes.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use eitri_api::openai::{self, Route};
use eitri_api::{ApiError, ErrorKind};
use serde_json::{Value, json};

use super::middleware::{self, HEALTH, Queued};
use super::response::{self, Refusal};
use super::state::Server;

pub fn router(server: Arc<Server>) -> Router {
    Router::new()
        .route(HEALTH, get(async || Json(json!({ "status": "ok" }))))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/completions", post(|state, body| complete(Route::Completion, state, body)))
        .route("/v1/chat/completions", post(|state, body| complete(Route::Chat, state, body)))
        .fallback(unknown_route)
        .method_not_allowed_fallback(unknown_method)
        .layer(axum::middleware::from_fn_with_state(server.clone(), middleware::admit))
        .layer(DefaultBodyLimit::disable())
        .with_state(server)
}

async fn unknown_route(uri: Uri) -> Refusal {
    let routes = "/health, /metrics, /v1/models, /v1/completions and /v1/chat/completions";
    Refusal(ApiError::new(
        ErrorKind::NotFound,
        format!("there is no route {}; the routes are {routes}", uri.path()),
    ))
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

async fn complete(route: Route, State(server): State<Arc<Server>>, body: Bytes) -> Result<Response, Refusal> {
    let own = server.clone();
    let prepare =
        move || own.metrics.prepare.observe_closure_duration(|| openai::prepare(route, &body, &own.model));
    let (job, reply) = tokio::task::spawn_blocking(prepare).await.map_err(ApiError::internal)??;
    let events = server.worker.submit(&reply.id, job)?;
    Ok((Extension(Queued), response::send(reply, events).await).into_response())
}
