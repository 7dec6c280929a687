//! Accepts connections, and bounds their number and the time for which they may do nothing.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use axum::serve::Listener;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;
use tower::Layer;

use super::socket::Socket;

const MAX_CONNECTIONS: u64 = 1024;
/// This many descriptors are left for the artifact, the GPU's driver and the cache on disk, or half if there are few.
const RESERVED_DESCRIPTORS: u64 = 128;
/// The time for a request's head, counted from the connection's start or its last reply.
const HEAD_TIME: Duration = Duration::from_secs(30);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// A connection that has been idle for less keeps its place, since its request may be on the way.
const LEAST_IDLE_TIME: Duration = Duration::from_secs(1);

/// What a connection is doing. Each of its requests has this among its extensions.
pub struct Activity {
    /// There is none while a request that has passed the key and come whole is being answered.
    idle_since: Mutex<Option<Instant>>,
    displaced: Notify,
}

/// Its connection keeps its place for as long as this lives.
pub struct Busy(Arc<Activity>);

impl Activity {
    pub fn begin(self: Arc<Self>) -> Busy {
        *self.idle_since() = None;
        Busy(self)
    }

    fn idle_since(&self) -> MutexGuard<'_, Option<Instant>> {
        self.idle_since.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        *self.0.idle_since() = Some(Instant::now());
    }
}

/// The open connections, and the room for more.
struct Places {
    free: Arc<Semaphore>,
    taken: Vec<Weak<Activity>>,
}

impl Places {
    fn new() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let count = MAX_CONNECTIONS.min(descriptors - RESERVED_DESCRIPTORS.min(descriptors / 2));
        Self { free: Arc::new(Semaphore::new(count as usize)), taken: vec![] }
    }

    /// If all are taken, the connection that has been idle longest makes room. So silent clients lock nobody out.
    async fn take(&mut self) -> (OwnedSemaphorePermit, Arc<Activity>) {
        const RETRY: Duration = Duration::from_millis(50);
        self.taken.retain(|activity| activity.strong_count() > 0);
        let place = loop {
            if self.free.available_permits() == 0 {
                self.displace_longest_idle();
            }
            if let Ok(Ok(place)) = timeout(RETRY, self.free.clone().acquire_owned()).await {
                break place;
            }
        };
        let activity =
            Arc::new(Activity { idle_since: Mutex::new(Some(Instant::now())), displaced: Notify::new() });
        self.taken.push(Arc::downgrade(&activity));
        (place, activity)
    }

    fn displace_longest_idle(&self) {
        let with_time = |activity: Arc<Activity>| {
            let since = (*activity.idle_since())?;
            Some((since, activity))
        };
        let idle = self.taken.iter().filter_map(Weak::upgrade).filter_map(with_time);
        if let Some((since, activity)) = idle.min_by_key(|&(since, _)| since)
            && since.elapsed() >= LEAST_IDLE_TIME
        {
            activity.displaced.notify_one();
        }
    }
}

/// Once `stopping` ends, it closes the port, and returns when the replies that have begun are out.
pub async fn serve(mut listener: TcpListener, router: Router, stopping: impl Future<Output = ()>) {
    let stop = watch::Sender::new(());
    let accept_all = async {
        let mut places = Places::new();
        loop {
            let (stream, _) = Listener::accept(&mut listener).await;
            let (place, activity) = places.take().await;
            let answering = answer(stream, router.clone(), activity, stop.subscribe());
            tokio::spawn(async move {
                answering.await;
                drop(place);
            });
        }
    };
    tokio::select! { () = accept_all => {}, () = stopping => {} }
    drop(listener);
    stop.send_replace(());
    stop.closed().await;
}

/// Returning drops the request that is being answered, which cancels it.
async fn answer(stream: TcpStream, router: Router, activity: Arc<Activity>, mut stop: watch::Receiver<()>) {
    let Ok(socket) = Socket::new(&stream) else { return };
    let service = TowerToHyperService::new(Extension(activity.clone()).layer(router));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIME)
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(socket), service)
    );
    loop {
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            () = socket.closed() => return,
            () = activity.displaced.notified() => return,
            Ok(()) = stop.changed() => connection.as_mut().graceful_shutdown(),
        }
    }
}
