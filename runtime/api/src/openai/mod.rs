//! OpenAI's `/v1/chat/completions` and `/v1/completions`.

mod error;
mod logprobs;
mod reply;
mod request;
mod style;

use std::sync::Arc;

use eitri_engine::Model;
pub use error::{error_body, error_code};
pub use reply::{Reply, finish_reason, unix_time};
pub use request::read_chat;
pub use style::Route;

use crate::error::ApiError;
use crate::job::Job;

/// Reads a request's body. It gives the job for the engine, and what writes that job's events.
pub fn prepare(route: Route, body: &[u8], model: &Arc<Model>) -> Result<(Job, Reply), ApiError> {
    let (turn, style) = request::read(route, body, model.info.sampling)?;
    let job = Job::prepare(turn, model).map_err(error::of_turn)?;
    Ok((job, Reply::new(style, model.clone())))
}
