//! The engine's thread, which takes requests in order.

use std::sync::mpsc;
use std::{io, thread};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::error::ApiError;
use crate::engine::{Engine, Listener, Outcome, Request, Token};

pub const ENGINE_GONE: &str = "the engine has stopped; restart the server";

pub enum Event {
    Token(u32, String),
    Done(anyhow::Result<Outcome>),
}

/// Dropping it cancels the request.
pub type Events = UnboundedReceiver<Event>;

impl Listener for UnboundedSender<Event> {
    fn token(&mut self, token: Token) {
        // A failed send shows in `has_left`.
        _ = self.send(Event::Token(token.id, token.text));
    }

    fn has_left(&self) -> bool {
        self.is_closed()
    }
}

pub struct Worker(mpsc::Sender<(Request, UnboundedSender<Event>)>);

impl Worker {
    pub fn start(mut engine: Engine) -> io::Result<Self> {
        let (sender, queue) = mpsc::channel::<(Request, UnboundedSender<Event>)>();
        thread::Builder::new().name("engine".into()).spawn(move || {
            // A request whose client left while it waited must not disturb the cache.
            for (request, mut events) in queue.into_iter().filter(|(_, events)| !events.has_left()) {
                let outcome = engine.generate(&request, &mut events);
                match &outcome {
                    Ok(outcome) => {
                        crate::cli::log(format_args!("{} ({:?})", outcome.summary(), outcome.finish))
                    }
                    Err(error) => crate::cli::log(format_args!("a request failed: {error:#}")),
                }
                _ = events.send(Event::Done(outcome));
            }
        })?;
        Ok(Self(sender))
    }

    pub fn submit(&self, request: Request) -> Result<Events, ApiError> {
        let (sender, events) = unbounded_channel();
        self.0.send((request, sender)).map_err(|_| ApiError::internal(ENGINE_GONE))?;
        Ok(events)
    }
}
