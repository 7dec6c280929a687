//! The OpenAI-compatible HTTP server. One thread speaks HTTP and another owns the engine.

mod error;
mod reply;
mod request;
mod worker;

use std::net::TcpListener;
use std::sync::Arc;

use anyhow::Result;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::engine::Engine;
use crate::model::Model;
use error::ApiError;
use reply::Reply;
use request::Body;
use worker::Worker;

const MAX_BODY_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Completion,
    Chat,
}

struct Server {
    model: Arc<Model>,
    worker: Worker,
    started: u64,
}

pub fn serve(listener: TcpListener, model: Arc<Model>, engine: Engine) -> Result<()> {
    let server = Arc::new(Server { model, worker: Worker::start(engine)?, started: reply::unix_time() });
    let router = Router::new()
        .route("/health", get(async || Json(json!({ "status": "ok" }))))
        .route("/v1/models", get(models))
        .route("/v1/completions", post(|state, body| complete(Route::Completion, state, body)))
        .route("/v1/chat/completions", post(|state, body| complete(Route::Chat, state, body)))
        .fallback(async |uri: Uri| {
            let routes = "/health, /v1/models, /v1/completions and /v1/chat/completions";
            ApiError::new(
                StatusCode::NOT_FOUND,
                format!("there is no route {}; the routes are {routes}", uri.path()),
            )
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(server);

    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        // A streamed token should not wait for the next one; failing to say so only costs time.
        let listener =
            tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
        Ok(axum::serve(listener, router).await?)
    })
}

async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    let Model { info, context, .. } = &*server.model;
    let model = json!({ "id": info.name, "object": "model", "created": server.started, "owned_by": "eitri", "max_model_len": context });
    Json(json!({ "object": "list", "data": [model] }))
}

async fn complete(
    route: Route,
    State(server): State<Arc<Server>>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, ApiError> {
    let bytes = body.map_err(|rejection| {
        ApiError::new(
            rejection.status(),
            format!("{}; a body may have {MAX_BODY_BYTES} bytes", rejection.body_text()),
        )
    })?;
    let model = server.model.clone();
    // Tokenizing a long prompt would hold up other connections.
    let prepare = move || {
        let body = Body::parse(&bytes)?;
        Ok::<_, ApiError>((body.request(route, &model)?, body))
    };
    let (request, body) = tokio::task::spawn_blocking(prepare).await.map_err(ApiError::internal)??;
    let reply = Reply::new(route, &server.model.info.name, &body, &request.prompt.tokens);
    let events = server.worker.submit(request)?;
    if body.stream == Some(true) { Ok(reply.streamed(events)) } else { reply.whole(events).await }
}
