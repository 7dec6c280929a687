//! The HTTP server, from its start to its last reply. One thread speaks HTTP and another owns the engine.

mod cors;
mod logbook;
mod metrics;
mod middleware;
mod refusal;
mod response;
mod routes;
mod state;
mod worker;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, bail};
use axum::serve::{Listener, ListenerExt};
pub use cors::Origin;
use eitri_chat::grammar::STACK_BYTES;
use eitri_engine::{Engine, Model};
use eitri_ir::human_bytes;
pub use logbook::Verbosity;
use routes::router;
use state::Server;
pub use state::Settings;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::sleep;
use worker::Worker;

/// Requests are turned into prompts on this many threads, so that a long one holds up no other.
const PREPARING_THREADS: usize = 2;
/// Once a stopping server has no work, how long its clients get to read their replies.
const LAST_READS: Duration = Duration::from_secs(5);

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
    let settings =
        Settings { api_key: None, max_queue: usize::MAX, cors_origins: vec![], verbosity: Verbosity::Quiet };
    let server = Server::start(model, engine, settings)?;
    let runtime = runtime()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr()?;
    thread::Builder::new()
        .spawn(move || runtime.block_on(async { axum::serve(undelayed(listener)?, router(server)).await }))?;
    Ok(address)
}

/// It returns once a signal has come and the requests that were taken are answered and saved. If the device fails,
/// it answers them with that, and returns the error, since only a new process can use the device again.
pub(crate) fn serve(
    listener: TcpListener,
    model: Arc<Model>,
    engine: Engine,
    settings: Settings,
) -> Result<()> {
    let server = Server::start(model, engine, settings)?;
    runtime()?.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut signalled =
            async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
        log::info!("serving {} at http://{}", summary(&server.model), listener.local_addr()?);
        if server.settings.api_key.is_none() && !listener.local_addr()?.ip().is_loopback() {
            log::warn!("anyone who can reach this address can use the model; set --api-key");
        }
        let (stop, stopping) = oneshot::channel();
        let serving = axum::serve(undelayed(listener)?, router(server.clone()))
            .with_graceful_shutdown(async { _ = stopping.await });
        let serving = tokio::spawn(serving.into_future());

        tokio::select! {
            () = signalled() => log::info!("finishing the requests that were taken; a second signal stops at once"),
            _ = server.worker.failure.wait() => {}
        }
        _ = stop.send(());
        let drained = async {
            serving.await??;
            stays_idle(&server.worker, Duration::ZERO).await;
            anyhow::Ok(())
        };
        tokio::select! {
            served = drained => served?,
            () = stays_idle(&server.worker, LAST_READS) => {}
            () = signalled() => bail!("stopped with requests unanswered"),
        }
        server.worker.failure.get().map_or(Ok(()), |failure| Err(failure.clone().into()))
    })
}

fn summary(model: &Model) -> String {
    let chats = match model.prompter() {
        Ok(prompter) => format!("tool calls in {}", prompter.template.dialect),
        Err(_) => "no usable chat template".into(),
    };
    let memory = human_bytes(model.memory_bytes);
    let Model { info, context, parallel, .. } = model;
    format!(
        "{} (a context of {context} tokens; {memory} of memory; {parallel} at a time; {chats})",
        info.name
    )
}

async fn stays_idle(worker: &Worker, time: Duration) {
    const POLL: Duration = Duration::from_millis(20);
    let mut last_busy = Instant::now();
    loop {
        if !worker.is_idle() {
            last_busy = Instant::now();
        } else if last_busy.elapsed() >= time {
            return;
        }
        sleep(POLL).await;
    }
}
