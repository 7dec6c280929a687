//! The server's answers without HTTP, for a program that embeds the runner.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use serde_json::Value;

use super::job::{Client, Event};
use super::reply::Reply;
use super::{ApiError, Route, request};
use crate::constraint::STACK_BYTES;
use crate::engine::Engine;
use crate::model::Model;

/// Gives `receive` each chunk or the whole reply, on this thread. The work runs on another, since
/// schemas need more stack than a caller may have.
pub fn answer(
    (model, engine): (&Arc<Model>, &mut Engine),
    route: Route,
    body: &Value,
    receive: impl FnMut(Value) -> ControlFlow<()>,
) -> Result<(), ApiError> {
    let (parts, received) = sync_channel(0);
    let work = move || {
        let (job, style) = request::read(route, body.to_string().as_bytes(), model)?;
        let reply = Reply::new(style, model.clone(), &job.request.prompt.tokens);
        let mut caller = Caller { reply, parts, has_left: false };
        let ending = job.run(engine, &mut caller).map_err(ApiError::of_engine)?;
        caller.tell(Event::Done(ending));
        Ok(())
    };
    thread::scope(|scope| {
        let working = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        _ = received.into_iter().try_for_each(receive);
        let ended = working.map_err(ApiError::internal)?.join();
        ended.map_err(|_| ApiError::internal("reading the request hit a bug; please report it"))?
    })
}

struct Caller {
    reply: Reply,
    parts: SyncSender<Value>,
    has_left: bool,
}

impl Client for Caller {
    fn tell(&mut self, event: Event) {
        for part in self.reply.write(event).into_iter().flatten() {
            self.has_left = self.parts.send(part).is_err();
        }
    }

    fn has_left(&self) -> bool {
        self.has_left
    }
}
