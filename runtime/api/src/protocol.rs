//! The protocols that a turn may come in. Each is a module with a reader of requests and a [`Writer`].

use std::sync::Arc;
use std::time::SystemTime;

use eitri_chat::counting_limit;
use eitri_engine::Model;
use serde_json::Value;

use crate::error::ApiError;
use crate::event::Event;
use crate::fields::Field;
use crate::openai::Route;
use crate::turn::Turn;
use crate::{json, messages, openai, read, responses};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    /// OpenAI's `/v1/completions`.
    Completions,
    /// OpenAI's `/v1/chat/completions`.
    Chat,
    /// Anthropic's `/v1/messages`.
    Messages,
    /// OpenAI's `/v1/responses`.
    Responses,
}

/// Puts one turn's events into a protocol's shapes.
pub trait Writer: Send {
    fn id(&self) -> &str;

    fn is_streamed(&self) -> bool;

    /// The parts of a stream that an event makes, or else the whole reply once all its choices have finished.
    fn write(&mut self, choice: usize, event: Event) -> Vec<Value>;

    /// Parts that say nothing, for clients whose idle timers do not count a stream's comments.
    fn heartbeat(&mut self) -> Vec<Value> {
        vec![]
    }

    /// Whether clients expect this refusal as a stream's event, and not as a status.
    fn streams_refusal(&self, _error: &ApiError) -> bool {
        false
    }
}

impl Protocol {
    pub fn read(self, body: &[u8], model: &Arc<Model>) -> Result<(Turn, Box<dyn Writer>), ApiError> {
        let token_ids = if self == Self::Completions { counting_limit(model.context) } else { 0 };
        let body = json::parse_body(body, token_ids)?;
        let body = Field::root(&body);
        if matches!(self, Self::Messages | Self::Responses) {
            read::refuse_unless_neutral(&body.first_of(&openai::CHOICES_SPELLINGS), "1")?;
        }
        match self {
            Self::Completions => openai::read(Route::Completion, &body, model),
            Self::Chat => openai::read(Route::Chat, &body, model),
            Self::Messages => messages::read(&body, model),
            Self::Responses => responses::read(&body, model),
        }
    }

    pub fn error_body(self, error: &ApiError) -> Value {
        if self == Self::Messages { messages::error_body(error) } else { openai::error_body(error) }
    }

    /// Whether each part of a stream is an event that is named by its `type`. Else the stream ends with `[DONE]`.
    pub fn names_its_events(self) -> bool {
        matches!(self, Self::Messages | Self::Responses)
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

pub(crate) fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}
