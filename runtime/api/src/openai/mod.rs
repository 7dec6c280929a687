//! OpenAI's `/v1/chat/completions` and `/v1/completions`.

mod choice;
mod error;
mod history;
mod logprobs;
mod reply;
mod request;
mod style;

use std::sync::Arc;

use eitri_engine::Model;
pub(crate) use error::error_body;
pub use error::error_code;
use reply::Reply;
pub use reply::finish_reason;
pub(crate) use request::CHOICES_SPELLINGS;
pub use request::read_chat;
pub(crate) use style::Route;

use crate::fields::{Field, Read};
use crate::protocol::Writer;
use crate::turn::Turn;

pub(crate) fn read(route: Route, body: &Field, model: &Arc<Model>) -> Read<(Turn, Box<dyn Writer>)> {
    let (turn, style) = request::read(route, body, model)?;
    let reply = Reply::new(style, turn.choices, model.clone());
    Ok((turn, Box::new(reply)))
}
