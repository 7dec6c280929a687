//! The HTTP server, from its start to its last reply. One thread speaks HTTP and another owns the engine.

mod bodies;
mod connections;
mod cors;
mod lanes;
mod logbook;
mod metrics;
mod middleware;
mod refusal;
mod response;
mod routes;
mod socket;
mod state;
mod worker;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, bail};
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

use crate::printable::on_one_line;

/// Once a stopping server has no work, how long its clients get to read their replies.
const LAST_READS: Duration = Duration::from_secs(5);

fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread()
        .max_blocking_threads(lanes::QUICK_THREADS + lanes::SLOW_THREADS)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
}

fn for_tokio(listener: TcpListener) -> io::Result<tokio::net::TcpListener> {
    listener.set_nonblocking(true)?;
    tokio::net::TcpListener::from_std(listener)
}

/// Serves this process, on a free port of the loopback, until it ends.
pub(crate) fn serve_in_background(model: Arc<Model>, engine: Engine) -> Result<SocketAddr> {
    let settings =
        Settings { api_key: None, max_queue: usize::MAX, cors_origins: vec![], verbosity: Verbosity::Quiet };
    let server = Server::start(model, engine, settings)?;
    let runtime = runtime()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr()?;
    let listener = runtime.block_on(async { for_tokio(listener) })?;
    let serving = connections::serve(listener, router(server), std::future::pending());
    thread::Builder::new().spawn(move || runtime.block_on(serving))?;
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
    let runtime = runtime()?;
    let served = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut signalled =
            async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
        log::info!("serving {} at http://{}", summary(&server.model), listener.local_addr()?);
        if server.settings.api_key.is_none() && !listener.local_addr()?.ip().is_loopback() {
            log::warn!("anyone who can reach this address can use the model; set --api-key");
        }
        let (stop, stopping) = oneshot::channel();
        let stopping = async { _ = stopping.await };
        let serving = tokio::spawn(connections::serve(for_tokio(listener)?, router(server.clone()), stopping));

        tokio::select! {
            () = signalled() => log::info!("finishing the requests that were taken; a second signal stops at once"),
            _ = server.worker.failure.wait() => {}
        }
        _ = stop.send(());
        let drained = async {
            serving.await?;
            stays_idle(&server.worker, Duration::ZERO).await;
            anyhow::Ok(())
        };
        tokio::select! {
            served = drained => served?,
            () = stays_idle(&server.worker, LAST_READS) => {}
            () = signalled() => bail!("stopped with requests unanswered"),
        }
        server.worker.failure.get().map_or(Ok(()), |failure| Err(failure.clone().into()))
    });
    // Dropping it would wait for any request that is still being prepared.
    runtime.shutdown_background();
    served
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
        on_one_line(&info.name)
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
