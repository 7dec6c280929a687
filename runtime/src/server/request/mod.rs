//! Reads the body of a completion request. An option that would change the answer and is not
//! supported is refused by name; unknown fields are ignored.

mod fields;
mod messages;
mod tools;

use fields::{Field, Read};
use serde_json::{Map, Value, json};
use tools::Offer;

use super::Route;
use super::error::ApiError;
use super::job::Job;
use super::reply::Style;
use crate::chat::Chat;
use crate::engine::{Prompt, Request};
use crate::model::Model;
use crate::output::Reasoning;
use crate::sampling::Sampling;

/// OpenAI's defaults and limit.
const TEMPERATURE: f32 = 1.0;
const COMPLETION_MAX_TOKENS: usize = 16;
const MAX_ALTERNATIVES: i128 = 20;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_COUNT: i128 = i64::MAX as i128;

/// OpenAI's and other servers' options, each with the JSON that asks nothing of it. So does an empty value.
const UNSUPPORTED: [(&str, &[&str]); 9] = [
    ("1", &["n", "best_of", "typical_p"]),
    ("0", &["min_tokens", "mirostat", "dry_multiplier", "xtc_probability"]),
    ("false", &["echo", "use_beam_search", "continue_final_message", "include_stop_str_in_output"]),
    ("true", &["add_generation_prompt", "skip_special_tokens"]),
    (r#"["text"]"#, &["modalities"]),
    (r#""none""#, &["function_call"]),
    (
        "null",
        &["functions", "logit_bias", "suffix", "audio", "chat_template", "documents", "prompt_logprobs"],
    ),
    (
        "null",
        &["stop_token_ids", "bad_words", "allowed_token_ids", "truncate_prompt_tokens", "web_search_options"],
    ),
    (
        "null",
        &[
            "grammar",
            "json_schema",
            "structured_outputs",
            "guided_json",
            "guided_regex",
            "guided_choice",
            "guided_grammar",
        ],
    ),
];

pub fn read(route: Route, bytes: &[u8], model: &Model) -> Read<(Job, Style)> {
    let body = fields::parse(bytes).map_err(|error| {
        ApiError::invalid(format_args!("the body must be JSON in UTF-8, nested less than 128 deep: {error}"))
    })?;
    let body = Field::root(
        body.is_object()
            .then_some(&body)
            .ok_or_else(|| ApiError::invalid("the body must be a JSON object"))?,
    );
    refuse_unsupported(&body)?;
    let (sampling, stop, alternatives) =
        (sampling(&body, model)?, stops(&body.get("stop"))?, alternatives(&body)?);
    let max_tokens = max_tokens(route, &body)?;
    let is_set = |field: Field| Ok(field.flag()? == Some(true));
    let style = Style {
        route,
        is_streamed: is_set(body.get("stream"))?,
        includes_usage: is_set(body.get("stream_options").object()?.get("include_usage"))?,
        has_token_ids: is_set(body.get("return_token_ids"))?,
        has_logprobs: alternatives.is_some(),
    };

    let offer = if route == Route::Chat { Offer::read(&body)? } else { Offer::default() };
    if !offer.definitions.is_empty() && model.prompter().map_err(ApiError::invalid)?.dialect.is_none() {
        return Err(body.get("tools").error(
            "needs a chat template with Qwen's or Hermes' tool calls; supply one with --chat-template",
        ));
    }
    let (prompt, reasoning) = match route {
        Route::Completion => (raw_prompt(body.get("prompt"), model)?, Reasoning::Closed),
        Route::Chat => model.chat_prompt(chat(&body, &offer)?).map_err(ApiError::of_prompt)?,
    };
    model.check_prompt(&prompt.tokens).map_err(ApiError::of_prompt)?;
    let request = Request {
        prompt,
        max_tokens,
        sampling,
        stop,
        ignore_eos: is_set(body.get("ignore_eos"))?,
        constraint: offer.constraint(&body, model, reasoning)?,
        alternatives: alternatives.unwrap_or(0),
    };
    Ok((Job { request, ends_at_a_call: offer.is_single, parser: offer.parser(model, reasoning) }, style))
}

/// The chat of a record that is shaped as a request is.
pub fn read_chat(record: &Value) -> anyhow::Result<Chat> {
    let body = Field::root(record);
    Offer::read(&body).and_then(|offer| chat(&body, &offer)).map_err(|error| anyhow::anyhow!(error.message))
}

fn refuse_unsupported(body: &Field) -> Read<()> {
    let empty = [Value::Null, json!(""), json!([]), json!({})];
    for (neutral, names) in UNSUPPORTED {
        for option in names.iter().map(|name| body.get(name)).filter(|option| !empty.contains(option.value)) {
            if option.value.as_f64().map_or_else(|| option.value.to_string(), |number| number.to_string())
                != neutral
            {
                return Err(option.error("is not supported; leave it out"));
            }
        }
    }
    Ok(())
}

fn raw_prompt(prompt: Field, model: &Model) -> Read<Prompt> {
    let id = |id: &Value| u32::try_from(id.as_u64()?).ok();
    let only = match prompt.value.as_array().map(Vec::as_slice) {
        Some([only]) if !only.is_number() => only,
        _ => prompt.value,
    };
    match (only.as_str(), only.as_array().and_then(|ids| ids.iter().map(id).collect())) {
        (Some(text), _) => model.text_prompt(text).map_err(ApiError::of_prompt),
        (_, Some(ids)) => Ok(Prompt::raw(ids)),
        _ => Err(prompt.error("must be one text, or one list of token ids")),
    }
}

fn chat(body: &Field, offer: &Offer) -> Read<Chat> {
    let messages: Vec<_> = body.get("messages").items()?.map(messages::message).collect::<Read<_>>()?;
    if messages.is_empty() {
        return Err(body.get("messages").error("needs at least one message"));
    }
    let mut variables = Map::new();
    if let Some(effort) = body.get("reasoning_effort").text()? {
        variables.insert("reasoning_effort".into(), effort.into());
        variables.extend((effort == "none").then(|| ("enable_thinking".into(), false.into())));
    }
    let given = body.get("chat_template_kwargs");
    for switch in [body.get("enable_thinking"), given.object()?.get("enable_thinking")] {
        variables.extend(switch.flag()?.map(|is_on| ("enable_thinking".into(), is_on.into())));
    }
    for (name, value) in given.value.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        if ["messages", "tools", "add_generation_prompt"].contains(&name.as_str()) {
            return Err(given.get(name).error("is the server's to set; leave it out"));
        }
        variables.insert(name.clone(), value.clone());
    }
    Ok(Chat { messages, tools: offer.definitions.clone(), variables })
}

/// llama.cpp's clients write -1 for no limit.
fn max_tokens(route: Route, body: &Field) -> Read<Option<usize>> {
    let limit = body.first_of(&["max_completion_tokens", "max_tokens"]);
    if *limit.value == -1 {
        return Ok(None);
    }
    let default = (route == Route::Completion).then_some(COMPLETION_MAX_TOKENS);
    Ok(limit.integer(1..=MAX_COUNT)?.map(|limit| limit as usize).or(default))
}

fn sampling(body: &Field, model: &Model) -> Read<Sampling> {
    let default = Sampling::recommended(model.info.sampling, TEMPERATURE);
    let number = |keys: &[&str], default: f32| Ok(body.first_of(keys).number()?.unwrap_or(default));
    let seed = body.get("seed").integer(i64::MIN.into()..=u64::MAX.into())?;
    let sampling = Sampling {
        temperature: number(&["temperature"], default.temperature)?,
        top_k: body.get("top_k").integer(-1..=MAX_COUNT)?.map_or(default.top_k, |k| k.max(0) as usize),
        top_p: number(&["top_p"], default.top_p)?,
        min_p: number(&["min_p"], default.min_p)?,
        presence_penalty: number(&["presence_penalty"], default.presence_penalty)?,
        frequency_penalty: number(&["frequency_penalty"], default.frequency_penalty)?,
        repetition_penalty: number(&["repetition_penalty", "repeat_penalty"], default.repetition_penalty)?,
        seed: seed.map_or(default.seed, |seed| seed as u64),
    };
    sampling.check().map(|()| sampling).map_err(ApiError::invalid)
}

fn stops(stop: &Field) -> Read<Vec<String>> {
    let all =
        if stop.value.is_string() { vec![stop.clone()] } else { stop.items()?.take(MAX_STOPS + 1).collect() };
    let all = all.iter().map(|one| Ok(one.text()?.unwrap_or_default())).collect::<Read<Vec<_>>>()?;
    if all.len() > MAX_STOPS || all.iter().any(|one| one.len() > MAX_STOP_BYTES) {
        return Err(stop.error(format_args!("may have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes")));
    }
    Ok(all.into_iter().filter(|one| !one.is_empty()).map(String::from).collect())
}

/// Text completions give the count as `logprobs`, and chats as `top_logprobs`.
fn alternatives(body: &Field) -> Read<Option<usize>> {
    let (wanted, count) = (body.get("logprobs"), body.get("top_logprobs").integer(0..=MAX_ALTERNATIVES)?);
    let count = match wanted.value {
        Value::Number(_) => wanted.integer(0..=MAX_ALTERNATIVES)?,
        _ if wanted.flag()? == Some(true) => count.or(Some(0)),
        _ => count.filter(|&count| count > 0),
    };
    Ok(count.map(|count| count as usize))
}
