//! Sends one chat to an OpenAI endpoint, and times the streamed reply as MLPerf's client does.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::Value;
use ureq::Agent;
use ureq::http::Response;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Some servers close a connection after each stream, without saying so.
const IDLE_CONNECTIONS: usize = 0;

pub struct Client {
    agent: Agent,
    /// The address ends in `/v1`.
    base: String,
    authorization: Option<String>,
}

/// Counts that a server does not report are absent.
#[derive(Default, Serialize)]
pub struct Timing {
    pub latency_ms: f64,
    pub ttft_ms: f64,
    /// If the server sends no `usage`, this counts the chunks that had text.
    pub output_tokens: u64,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub accepted_tokens: Option<u64>,
}

impl Client {
    pub fn new(url: &str, api_key: Option<&str>) -> Self {
        let root = url.trim_end_matches('/').trim_end_matches("/chat/completions").trim_end_matches("/v1");
        let scheme = if root.contains("://") { "" } else { "http://" };
        let config = Agent::config_builder()
            .tls_config(crate::tls::config())
            .http_status_as_error(false)
            .proxy(None)
            .max_idle_connections(IDLE_CONNECTIONS)
            .timeout_connect(Some(CONNECT_TIMEOUT));
        Self {
            agent: config.build().into(),
            base: format!("{scheme}{root}/v1"),
            authorization: api_key.map(|key| format!("Bearer {key}")),
        }
    }

    /// Returns the first model that the server lists.
    pub fn model(&self) -> Result<String> {
        let response = self.authorized(self.agent.get(format!("{}/models", self.base))).call();
        let mut body = checked(response.with_context(|| self.unreachable())?)
            .context("cannot list the server's models; check --url and --api-key, or pass --model")?;
        let list: Value = body.read_to_string()?.parse().unwrap_or_default();
        list["data"][0]["id"].as_str().map(String::from).context("the server lists no model; pass --model")
    }

    /// The outer error means that the server cannot be reached, and the inner one that this turn failed.
    pub fn chat(&self, conversation: &str, request: &Value) -> Result<Result<Timing>> {
        let post = self.authorized(self.agent.post(format!("{}/chat/completions", self.base)));
        let post = post
            .header("Content-Type", "application/json")
            .header("Accept", "text/event-stream")
            .header("X-Session-ID", conversation.escape_default().to_string());
        let body = request.to_string();
        let started = Instant::now();
        let response = post.send(body).with_context(|| self.unreachable())?;
        Ok(checked(response).and_then(|body| time_stream(BufReader::new(body.into_reader()), started)))
    }

    fn authorized<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        self.authorization.iter().fold(request, |request, value| request.header("Authorization", value))
    }

    fn unreachable(&self) -> String {
        format!("cannot reach {}; check --url, and that the server is running", self.base)
    }
}

fn checked(response: Response<ureq::Body>) -> Result<ureq::Body> {
    let (head, mut body) = response.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let text = body.read_to_string().unwrap_or_default();
    let json: Value = text.parse().unwrap_or_default();
    bail!("{}: {:.300}", head.status, json["error"]["message"].as_str().unwrap_or(&text))
}

fn time_stream(events: impl BufRead, started: Instant) -> Result<Timing> {
    let elapsed = || 1e3 * started.elapsed().as_secs_f64();
    let mut first = None;
    let mut chunks = 0;
    let mut usage = Value::Null;
    let mut is_finished = false;
    for line in events.lines() {
        let line = line.context("the reply broke off")?;
        let Some(data) = line.strip_prefix("data:").map(str::trim).filter(|&data| data != "[DONE]") else {
            continue;
        };
        let mut chunk: Value = data.parse().context("an event is not JSON")?;
        ensure!(chunk["error"].is_null(), "{:.300}", chunk["error"].to_string());
        let choice = &chunk["choices"][0];
        let says = |key: &str| match &choice["delta"][key] {
            Value::String(text) => !text.is_empty(),
            calls => !calls[0].is_null(),
        };
        if ["content", "reasoning_content", "reasoning", "tool_calls"].into_iter().any(says) {
            first.get_or_insert_with(elapsed);
            chunks += 1;
        }
        is_finished |= choice["finish_reason"].is_string();
        if chunk["usage"].is_object() {
            usage = chunk["usage"].take();
        }
    }
    ensure!(is_finished, "the reply ended without a finish_reason; the server must stream");
    let latency_ms = elapsed();
    Ok(Timing {
        latency_ms,
        ttft_ms: first.unwrap_or(latency_ms),
        output_tokens: usage["completion_tokens"].as_u64().unwrap_or(chunks),
        prompt_tokens: usage["prompt_tokens"].as_u64(),
        cached_tokens: usage["prompt_tokens_details"]["cached_tokens"].as_u64(),
        accepted_tokens: usage["completion_tokens_details"]["accepted_prediction_tokens"].as_u64(),
    })
}
