//! The server's answers without HTTP, for a program that embeds the runner.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use eitri_api::{Answered, ApiError, Batch, Client, Event, Job, Protocol, Writer};
use eitri_chat::grammar::STACK_BYTES;
use eitri_engine::{Engine, Model};
use serde_json::Value;

/// Gives `receive` each chunk or the whole reply, on this thread. The work runs on another, since
/// schemas need more stack than a caller may have.
pub fn answer(
    model: &Arc<Model>,
    engine: &mut Engine,
    protocol: Protocol,
    body: &Value,
    mut receive: impl FnMut(Value) -> ControlFlow<()>,
) -> Result<(), ApiError> {
    let (parts, received) = sync_channel(0);
    let work = move || {
        let (turn, writer) = protocol.read(body.to_string().as_bytes(), model)?;
        let job = Job::prepare(turn, model)?;
        let caller = RefCell::new(Caller { writer, parts, has_left: false });
        let mut batch = Batch::new(engine);
        batch.submit(&job, |index| Choice { index, caller: &caller });
        while !batch.scheduler.is_idle() {
            for Answered { mut client, result } in batch.tick().1 {
                client.tell(Event::Finished(result?));
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        let working = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        // A break drops the receiver, which is how the work learns that its caller has left.
        for part in received {
            if receive(part).is_break() {
                break;
            }
        }
        let ended = working.map_err(ApiError::internal)?.join();
        ended.map_err(|_| ApiError::internal("reading the request hit a bug; please report it"))?
    })
}

struct Caller {
    writer: Box<dyn Writer>,
    parts: SyncSender<Value>,
    has_left: bool,
}

/// All the choices of a reply go through one writer.
struct Choice<'a> {
    index: usize,
    caller: &'a RefCell<Caller>,
}

impl Client for Choice<'_> {
    fn tell(&mut self, event: Event) {
        let caller = &mut *self.caller.borrow_mut();
        for part in caller.writer.write(self.index, event) {
            caller.has_left = caller.parts.send(part).is_err();
        }
    }

    fn has_left(&self) -> bool {
        self.caller.borrow().has_left
    }
}
