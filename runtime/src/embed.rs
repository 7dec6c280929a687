//! The stable interface for programs that embed the runner.

use std::fmt;
use std::num::NonZero;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eitri_api::{Protocol, openai};
use eitri_engine::{Engine, LoadOptions, MAX_THREADS, Model};
use serde_json::Value;

use crate::local;

/// How to load a model. The defaults are those of `eitri-runner serve`.
#[derive(Clone, Debug, Default)]
pub struct Options(LoadOptions);

impl Options {
    /// The most tokens in a prompt and its reply. Zero keeps the default: the model's limit, up to 32768.
    pub fn context(self, tokens: usize) -> Self {
        Self(LoadOptions { context: NonZero::new(tokens), ..self.0 })
    }

    /// The threads that run kernels on a CPU. Zero keeps the default: one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self(LoadOptions { threads: NonZero::new(threads.min(MAX_THREADS.into())), ..self.0 })
    }

    /// The memory for KV pages and snapshots. By default there is room for three contexts.
    pub fn cache_memory(self, bytes: usize) -> Self {
        Self(LoadOptions { cache_memory: Some(bytes), ..self.0 })
    }

    /// A Jinja template to use instead of the checkpoint's.
    pub fn chat_template(self, file: impl Into<PathBuf>) -> Self {
        Self(LoadOptions { chat_template: Some(file.into()), ..self.0 })
    }
}

/// A loaded model, with its cache of prefixes. Each call blocks until its reply has ended.
///
/// A runner may move between threads. To share one, put it in a `Mutex`.
pub struct Runner {
    model: Arc<Model>,
    engine: Engine,
}

impl Runner {
    /// Checks an artifact and loads it onto its device. An artifact is code: open only those you trust.
    pub fn open(artifact: impl AsRef<Path>, options: Options) -> Result<Self, Error> {
        let loaded = eitri_engine::load(artifact.as_ref(), &options.0);
        let (model, engine) = loaded.map_err(|error| Error { message: format!("{error:#}"), code: None })?;
        Ok(Self { model, engine })
    }

    /// Answers as `POST /v1/chat/completions` does.
    pub fn chat(&mut self, request: &Value) -> Result<Value, Error> {
        self.whole(Protocol::Chat, request)
    }

    /// Answers as `POST /v1/completions` does.
    pub fn complete(&mut self, request: &Value) -> Result<Value, Error> {
        self.whole(Protocol::Completions, request)
    }

    /// Gives `receive` each chunk of a streamed chat. A break cancels the reply, and the work done stays cached.
    pub fn stream_chat(
        &mut self,
        request: &Value,
        receive: impl FnMut(Value) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.answer(Protocol::Chat, request, true, receive)
    }

    fn whole(&mut self, protocol: Protocol, request: &Value) -> Result<Value, Error> {
        let mut reply = Value::Null;
        self.answer(protocol, request, false, |whole| {
            reply = whole;
            ControlFlow::Continue(())
        })?;
        Ok(reply)
    }

    fn answer(
        &mut self,
        protocol: Protocol,
        request: &Value,
        is_streamed: bool,
        receive: impl FnMut(Value) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut request = request.clone();
        if request.is_object() {
            request["stream"] = is_streamed.into();
        }
        local::answer(&self.model, &mut self.engine, protocol, &request, receive)
            .map_err(|error| Error { message: error.message, code: openai::error_code(error.kind) })
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("model", &self.model.info.name).finish_non_exhaustive()
    }
}

/// Why an artifact or a request was refused, or a reply failed. The runner can take further requests.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    code: Option<&'static str>,
}

impl Error {
    /// OpenAI's code for it, if there is one, such as `context_length_exceeded`.
    pub fn code(&self) -> Option<&str> {
        self.code
    }
}
