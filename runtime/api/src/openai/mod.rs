//! OpenAI's `/v1/chat/completions` and `/v1/completions`.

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
pub use request::read_chat;
pub(crate) use style::Route;

use crate::fields::{Field, Read};
use crate::protocol::Writer;
use crate::turn::Turn;

pub(crate) fn read(route: Route, body: &Field, model: &Arc<Model>) -> Read<(Turn, Box<dyn Writer>)> {
    let (turn, style) = request::read(route, body, model)?;
    Ok((turn, Box::new(Reply::new(style, model.clone()))))
}
