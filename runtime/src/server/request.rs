//! Reads the body of a completion request. An option that would change the answer and is not
//! supported is refused by name; unknown fields are ignored.

use std::num::NonZero;

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Route;
use super::error::ApiError;
use crate::chat::Message;
use crate::engine::{self, Request};
use crate::model::Model;
use crate::sampling::Sampling;

/// OpenAI's defaults.
const TEMPERATURE: f32 = 1.0;
const COMPLETION_MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
pub struct Body {
    prompt: Option<Prompt>,
    messages: Option<Vec<WireMessage>>,
    tools: Option<Vec<Value>>,
    max_tokens: Option<NonZero<usize>>,
    max_completion_tokens: Option<NonZero<usize>>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    /// Clients turn it off with 0 or -1.
    top_k: Option<i64>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: Option<i128>,
    stop: Option<Stop>,
    ignore_eos: Option<bool>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    pub return_token_ids: Option<bool>,
}

#[derive(Deserialize)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one text, or one list of token ids")]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    BatchOfOne([Box<Prompt>; 1]),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct WireMessage {
    role: String,
    content: Option<Content>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Value>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of typed parts")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    r#type: String,
    text: Option<String>,
}

/// Each unsupported option, with the values that ask nothing of it.
fn unsupported_options() -> [(&'static str, Vec<Value>); 11] {
    let number = |neutral: u8| vec![json!(neutral), json!(f64::from(neutral))];
    [
        ("n", number(1)),
        ("best_of", number(1)),
        ("echo", vec![json!(false)]),
        ("suffix", vec![json!("")]),
        ("logprobs", vec![json!(false)]),
        ("top_logprobs", number(0)),
        ("logit_bias", vec![json!({})]),
        ("functions", vec![json!([])]),
        ("tool_choice", vec![json!("none"), json!("auto")]),
        ("response_format", vec![json!({ "type": "text" })]),
        ("chat_template_kwargs", vec![json!({})]),
    ]
}

impl Body {
    pub fn parse(bytes: &[u8]) -> Result<Self, ApiError> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let fields: serde_json::Map<String, Value> = serde_json::from_slice(bytes)
            .map_err(|error| ApiError::invalid(format!("the body must be a JSON object: {error}")))?;
        for (name, harmless) in unsupported_options() {
            if fields.get(name).is_some_and(|value| !value.is_null() && !harmless.contains(value)) {
                return Err(ApiError::invalid(format!("`{name}` is not supported; leave it out")));
            }
        }
        Json::from_bytes(bytes)
            .map(|Json(body)| body)
            .map_err(|rejection| ApiError::invalid(rejection.body_text()))
    }

    pub fn request(&self, route: Route, model: &Model) -> Result<Request, ApiError> {
        let prompt = match (route, &self.prompt, self.messages.as_deref()) {
            (Route::Completion, Some(prompt), _) => prompt.tokens(model).map(engine::Prompt::raw),
            (Route::Completion, None, _) => return Err(ApiError::invalid("the request needs `prompt`")),
            (Route::Chat, _, Some(messages @ [_, ..])) => model.chat_prompt(
                &messages.iter().map(WireMessage::plain).collect::<Result<Vec<_>, _>>()?,
                self.tools.as_deref().unwrap_or_default(),
            ),
            (Route::Chat, ..) => {
                return Err(ApiError::invalid("the request needs `messages`, with at least one"));
            }
        };
        let prompt = prompt.map_err(ApiError::invalid)?;
        model.check_prompt(&prompt.tokens)?;

        let recommended = Sampling::recommended(model.info.sampling, TEMPERATURE);
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(recommended.temperature),
            top_k: self.top_k.map_or(recommended.top_k, |k| k.max(0) as usize),
            top_p: self.top_p.unwrap_or(recommended.top_p),
            min_p: self.min_p.unwrap_or(recommended.min_p),
            presence_penalty: self.presence_penalty.unwrap_or(recommended.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(recommended.frequency_penalty),
            repetition_penalty: self.repetition_penalty.unwrap_or(recommended.repetition_penalty),
            seed: self.seed.map_or(recommended.seed, |seed| seed as u64),
        };
        sampling.check().map_err(ApiError::invalid)?;

        let mut stop = match &self.stop {
            Some(Stop::One(stop)) => vec![stop.clone()],
            Some(Stop::Many(stops)) => stops.clone(),
            None => vec![],
        };
        stop.retain(|stop| !stop.is_empty());
        let default_limit = (route == Route::Completion).then_some(COMPLETION_MAX_TOKENS);
        let max_tokens = self.max_completion_tokens.or(self.max_tokens).map(NonZero::get).or(default_limit);
        Ok(Request { prompt, max_tokens, sampling, stop, ignore_eos: self.ignore_eos == Some(true) })
    }
}

impl Prompt {
    fn tokens(&self, model: &Model) -> anyhow::Result<Vec<u32>> {
        match self {
            Self::Text(text) => model.tokenizer.encode(text, true),
            Self::Tokens(tokens) => Ok(tokens.clone()),
            Self::BatchOfOne([prompt]) => prompt.tokens(model),
        }
    }
}

impl WireMessage {
    fn plain(&self) -> Result<Message, ApiError> {
        let role = match self.role.as_str() {
            "developer" => "system",
            role @ ("system" | "user" | "assistant" | "tool") => role,
            other => {
                return Err(ApiError::invalid(format!(
                    "the role `{other}` is not supported; use system, user, assistant or tool"
                )));
            }
        };
        let text_of = |part: &Part| match (part.r#type.as_str(), &part.text) {
            ("text", Some(text)) => Ok(text.clone()),
            (kind, _) => Err(ApiError::invalid(format!(
                "a content part of type `{kind}` without text is not supported; send text"
            ))),
        };
        let content = match &self.content {
            Some(Content::Text(text)) => text.clone(),
            Some(Content::Parts(parts)) => parts.iter().map(text_of).collect::<Result<_, _>>()?,
            None if role == "assistant" => String::new(),
            None => return Err(ApiError::invalid(format!("a {role} message needs `content`"))),
        };
        Ok(Message {
            role: role.into(),
            content,
            reasoning_content: self.reasoning_content.clone(),
            tool_calls: self
                .tool_calls
                .iter()
                .flatten()
                .map(with_parsed_arguments)
                .collect::<Result<_, _>>()?,
            tool_call_id: self.tool_call_id.clone(),
        })
    }
}

fn with_parsed_arguments(call: &Value) -> Result<Value, ApiError> {
    let mut call = call.clone();
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(text) = arguments.as_str()
    {
        let refusal = |error| {
            ApiError::invalid(format!(
                "the `arguments` of one of `tool_calls` must be a JSON object: {error}"
            ))
        };
        *arguments =
            Value::Object(serde_json::from_str(if text.is_empty() { "{}" } else { text }).map_err(refusal)?);
    }
    Ok(call)
}
